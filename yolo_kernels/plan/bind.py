"""Checks a plan against its weights and inputs.

The checks, the shapes and the choice of back ends depend only on metadata. They are done once for each
signature and kept as a `Schedule`, so that a later call only has to read the metadata again.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..conv import backends
from ..conv.autotune.backend import current_mode
from ..conv.cpu import takes_dtype
from ..kernels.convolver import ConvBackend
from ..kernels.interfaces import LayerKernels
from ..kernels.loading import Backend
from ..kernels.recording import recordable
from ..runtime.checks import ArgumentError
from ..runtime.dispatch import KERNEL_DTYPES, Op, is_traced
from .gradient_layout import GradientLayout, gradient_strides
from .ir import Key, Plan, Shape, Size
from .params import LEARNABLE, RUNNING, Params, flatten, keys_of, norm_act_of

_MOST_SCHEDULES = 64  # for each plan; multi-scale training uses about 20 sizes


@dataclass(frozen=True)
class Refusal:
    """The kernels cannot run a plan with these arguments."""

    reason: str
    is_invalid: bool = False
    """Whether the arguments do not fit the plan, so that plain PyTorch would raise too."""


@dataclass(eq=False)
class Schedule:
    """What all calls with one signature share. It holds no tensor."""

    shapes: dict[int, Shape]
    dtype: torch.dtype
    device: torch.device
    kernels: LayerKernels
    convs: Sequence[ConvBackend]
    keys: list[Key]
    """The names of the params' tensors that are not None."""
    learned: dict[Key, GradientLayout]
    """The inputs and weights that require gradients."""
    updated: list[Key]
    """The running statistics that a call changes."""
    takes_statistics: bool
    cache: dict[Hashable, Any] = field(default_factory=dict)


class BoundPlan(NamedTuple):
    plan: Plan
    params: Params
    tensors: dict[Key, Tensor]
    """The tensors of `params`."""
    schedule: Schedule


def bind(plan: Plan, params: Params, inputs: Sequence[Tensor]) -> BoundPlan | Refusal:
    if any(map(is_traced, inputs)):
        return Refusal("something is tracing or transforming PyTorch's operators")
    first = inputs[0]
    backend = Op.registry["batch_norm_act"].select(first)
    if backend.kernels is None:
        return Refusal(f"no kernels are in use for {first.dtype} on {first.device}")
    tensors, settings = flatten(params)
    forms = [
        x if x is None else (type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
        for x in (*inputs, *tensors)
    ]
    signature = backend, backend.triton_conv and current_mode(), autocast_dtype(first), *settings, *forms
    schedules = plan.cache.setdefault(Schedule, {})
    if (schedule := schedules.get(signature)) is None:
        if len(schedules) >= _MOST_SCHEDULES:
            schedules.pop(next(iter(schedules.copy())), None)
        schedule = schedules[signature] = _schedule(plan, params, inputs, backend)
    if isinstance(schedule, Refusal):
        return schedule
    present = [x for x in tensors if x is not None]
    return BoundPlan(plan, params, dict(zip(schedule.keys, present, strict=True)), schedule)


def runs_on_cpu_kernels(x: Tensor) -> bool:
    """Whether a convolution of `x` would, as far as its dtype, autocast and the processor decide."""
    kernels, wanted = Op.registry["batch_norm_act"].select(x).cpu_conv, autocast_dtype(x)
    return takes_dtype(kernels, wanted if wanted and x.dtype in KERNEL_DTYPES else x.dtype)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _schedule(plan: Plan, params: Params, inputs: Sequence[Tensor], backend: Backend) -> Schedule | Refusal:
    named = zip(keys_of(params), flatten(params)[0], strict=True)
    tensors = {key: x for key, x in named if x is not None}
    convolved = [x for (name, _), x in tensors.items() if name in ("weight", "bias")]
    if any(map(is_traced, tensors.values())) or any(x.layout != torch.strided for x in (*inputs, *convolved)):
        return Refusal("a weight or an input is not a plain, strided tensor")
    if len(inputs) != len(plan.inputs) or any(x.dim() != 4 or not x.numel() for x in inputs):
        return Refusal(f"it takes {len(plan.inputs)} inputs that have four axes and are not empty")
    device = inputs[0].device
    if any(x.device != device for x in (*inputs, *convolved)):
        return Refusal("its inputs and weights are on several devices")
    dtypes = {x.dtype for x in (*inputs, *convolved)}
    autocast = autocast_dtype(inputs[0]) if convolved else None
    if not dtypes <= KERNEL_DTYPES or (len(dtypes) > 1 and not autocast):
        return Refusal(f"its inputs and weights have the dtypes {sorted(map(str, dtypes))}")
    try:
        shapes = _shapes(plan, params, inputs)
    except ArgumentError as error:
        return Refusal(str(error), is_invalid=not isinstance(error, NoKernelError))

    arguments = {key: x for key, x in tensors.items() if key[0] in LEARNABLE}
    arguments |= {step.result: x for step, x in zip(plan.inputs, inputs, strict=True)}
    norm_acts = [*map(norm_act_of, params)]
    if backend.cpu_conv:
        kernels: Any = recordable(backend.cpu_conv)
        backend = backend._replace(kernels=kernels, cpu_conv=kernels)
    return Schedule(
        shapes,
        autocast or dtypes.pop(),
        device,
        backend.kernels,
        backends.available(backend),
        list(tensors),
        learned={
            key: GradientLayout(x.dtype, gradient_strides(x))
            for key, x in arguments.items()
            if x.requires_grad
        },
        updated=[(name, index) for name, index in tensors if name in RUNNING and norm_acts[index].training],
        takes_statistics=any(args.training for args in norm_acts),
    )


class NoKernelError(ArgumentError):
    """Raised by a step's `size` for arguments that are valid, but that the kernels cannot take."""


def _shapes(plan: Plan, params: Params, inputs: Sequence[Tensor]) -> dict[int, Shape]:
    shapes: dict[int, Shape] = {}
    for step in plan.steps:
        sizes: set[Size] = set()
        for source in step.sources:
            images, _, height, width = shapes[source.tensor_id]
            sizes.add((images, source.scale * height, source.scale * width))
        if len(sizes) > 1:
            raise ArgumentError(
                f"feature maps of the sizes {sorted(sizes)} do not line up. "
                "Make the images' sides multiples of the model's stride"
            )
        images, height, width = step.size(sizes.pop() if sizes else (0, 0, 0), plan, params, inputs)
        shapes |= {output: (images, plan.channels[output], height, width) for output in step.outputs}
    return shapes
