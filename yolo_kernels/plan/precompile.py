"""Compiles all of a plan's Triton kernels at once, on all cores, before its first run on a GPU.

Left to its launches, a plan would compile them one after another. So it is first rehearsed, forward and
backward, with the launches held back (see kernels/rehearsal.py). The rehearsal reads the real weights through
aliases and has its own running statistics, so it leaves no gradient, fires no hook and changes nothing.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..conv.autotune.backend import current_mode
from ..kernels import compiler, devices
from ..kernels.rehearsal import is_rehearsing, rehearsing
from ..runtime.fallback import report_fallback
from ..runtime.normalization import NormActArgs
from ..runtime.torch_compat import tree_map_only
from .bind import BoundPlan, bind
from .params import ConvParams, Params, flatten

Run = Callable[[BoundPlan, Sequence[Tensor], bool], list[Tensor]]


def precompile(run: Run, bound: BoundPlan, inputs: Sequence[Tensor], recompute: bool) -> None:
    """Prepares for `run(bound, inputs, recompute)`. Batch and image sizes do not change the kernels."""
    device = bound.schedule.device
    if device.type != "cuda" or is_rehearsing() or devices.is_capturing(device):
        return
    tensors, settings = flatten(bound.params)
    forms = [None if x is None else (x.dtype, x.requires_grad) for x in (*inputs, *tensors)]
    mode = current_mode()._replace(is_graphed=False)
    key = device, bound.schedule.dtype, mode, torch.is_grad_enabled(), recompute, *settings, *forms
    rehearsed = bound.plan.cache.setdefault(precompile, set())
    if key in rehearsed or not compiler.pool().processes:
        return
    rehearsed.add(key)
    with rehearsing() as variants:
        try:
            _rehearse(run, bound, inputs, recompute)
        except torch.OutOfMemoryError:
            rehearsed.remove(key)  # a smaller batch may follow, as when a script searches for the largest
        except Exception as error:
            report_fallback("compiling its kernels one at a time", f"listing them failed ({error!r})")
    compiler.pool().compile(variants)


def _alias(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


def _stand_ins(params: Params) -> Params:
    """With no process group, since another rank may not be rehearsing."""

    def own(args: NormActArgs) -> NormActArgs:
        if not args.training:
            return args
        running = {
            name: getattr(args, name) for name in ("running_mean", "running_var", "num_batches_tracked")
        }
        return args._replace(process_group=None, **tree_map_only(Tensor, Tensor.clone, running))

    entries = [
        entry._replace(norm_act=own(entry.norm_act)) if isinstance(entry, ConvParams) else own(entry)
        for entry in params
    ]
    return tree_map_only(Tensor, _alias, entries)


def _rehearse(run: Run, bound: BoundPlan, inputs: Sequence[Tensor], recompute: bool) -> None:
    params, inputs = _stand_ins(bound.params), [*map(_alias, inputs)]
    rehearsal = bind(copy.copy(bound.plan), params, inputs)  # the copy has schedules of its own
    assert isinstance(rehearsal, BoundPlan), rehearsal.reason
    with (
        torch.autograd.set_multithreading_enabled(False),  # a rehearsal holds for one thread
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # hides the user's
    ):
        outputs = [x for x in run(rehearsal, inputs, recompute) if x.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, [x.detach() for x in outputs])
