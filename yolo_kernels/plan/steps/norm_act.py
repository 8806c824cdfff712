"""What convolutions and lone BatchNorms share: a result whose BatchNorm and activation are pending.

A convolution's bias takes no pass of its own. With no BatchNorm, it is the bias that the kernels add. Before
constant statistics, it is subtracted from their mean. Batch statistics cancel it, so that it only moves the
running mean, and its gradient is zero.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...kernels.allocation import empty
from ...kernels.arguments import Normalization
from ...kernels.convolver import OutputGrad, OutputGroup
from ...reference.batch_norm_act import batch_norm_act
from ...runtime.normalization import (
    NormActArgs,
    check_norm_act,
    check_vector,
    empty_sums,
    values_per_channel,
)
from ...runtime.sync_batch_norm import finish_statistics, finish_sums, running_for_kernels
from ..bind import NoKernelError
from ..ir import Key, Plan, Size, Source, Step
from ..params import LEARNABLE, RUNNING, Params, norm_act_of
from ..passes.backward import Backward
from ..passes.base import Pass
from ..passes.reference import Reference


def _arguments(run: Pass | Reference, param: int) -> NormActArgs:
    """An entry's settings, with the tensors that this pass was given for it."""
    named: dict[str, Any] = {name: run.tensors.get((name, param)) for name in RUNNING}
    named |= {name: run.tensors.get((f"norm_{name}", param)) for name in ("weight", "bias")}
    return norm_act_of(run.params[param])._replace(**named)


def _slice(vector: Tensor | None, start: int, length: int) -> Tensor | None:
    return vector if vector is None or length == vector.shape[0] else vector.narrow(0, start, length)


@dataclass(frozen=True, eq=False)
class NormActStep(Step):
    params: tuple[int, ...]
    """For each output, its entry of the plan's `params`. An entry has several outputs if it is sliced."""

    @functools.cached_property
    def entries(self) -> dict[int, list[int]]:
        """The outputs of each entry."""
        entries: dict[int, list[int]] = {}
        for param, output in zip(self.params, self.outputs, strict=True):
            entries.setdefault(param, []).append(output)
        return entries

    def entry_widths(self, plan: Plan) -> list[int]:
        return [sum(plan.widths(outputs)) for outputs in self.entries.values()]

    def _locate(self, plan: Plan, tensor_id: int) -> tuple[int, int, int]:
        """An output's entry, its first channel within that, and its width."""
        param = self.params[self.outputs.index(tensor_id)]
        outputs = self.entries[param]
        return param, sum(plan.widths(outputs[: outputs.index(tensor_id)])), plan.channels[tensor_id]

    def split(self, sources: Sequence[Sequence[Source]], outputs: Sequence[Sequence[int]]) -> list[Step]:
        params = tuple(param for param, pieces in zip(self.params, outputs, strict=True) for _ in pieces)
        return Step.split(replace(self, params=params), sources, outputs)

    def check_entries(self, size: Size, plan: Plan, params: Params, device: torch.device) -> None:
        images, height, width = size
        for param, channels in zip(self.entries, self.entry_widths(plan), strict=True):
            entry, args = params[param], norm_act_of(params[param])
            bias = None if entry is args else entry.bias
            is_readable = check_norm_act(args, (images, channels, height, width), device)
            if not (check_vector("a convolution's bias", bias, channels, device) and is_readable):
                raise NoKernelError("a bias or a BatchNorm's vector is strided, or has an unusual dtype")
            if bias is not None and not args.normalizes and (args.weight, args.bias) != (None, None):
                raise NoKernelError("a convolution's bias is followed by an affine map with no statistics")

    def arguments(self, tensor_id: int) -> Iterable[Key]:
        return [(name, self.params[self.outputs.index(tensor_id)]) for name in LEARNABLE]

    def operand_keys(self, tensor_id: int) -> Iterable[Key]:
        param = self.params[self.outputs.index(tensor_id)]
        return [(name, param) for name in ("statistics", "norm_weight", "norm_bias", "bias")]

    def norm_keys(self) -> list[Key]:
        """What the backward pass of the BatchNorms and activations needs, besides the result."""
        keys = [key for output in self.outputs for key in self.operand_keys(output)]
        return keys + [("total", param) for param in self.entries]

    # Forward.

    def prepare_statistics(self, run: Pass, like: Tensor, for_backward: bool) -> None:
        """Give each entry that needs it a (2, channels) tensor of means and variances."""
        for param, channels in zip(self.entries, self.entry_widths(run.plan), strict=True):
            args, bias = _arguments(run, param), run.tensors.get(("bias", param))
            # The backward pass needs a copy of running statistics, since a training call may move them first.
            if args.training or (args.normalizes and (for_backward or bias is not None)):
                statistics = run.tensors["statistics", param] = empty(like, (2, channels), torch.float32)
                if not args.training and args.running_mean is not None and args.running_var is not None:
                    torch.stack([args.running_mean, args.running_var], out=statistics)
                    if bias is not None:
                        statistics[0].sub_(bias)

    def norm(self, run: Pass, tensor_id: int) -> Normalization:
        """An output's BatchNorm and activation."""
        param, start, width = self._locate(run.plan, tensor_id)
        args, find = norm_act_of(run.params[param]), run.tensors.get
        mean, variance = find(("running_mean", param)), find(("running_var", param))
        if (statistics := find(("statistics", param))) is not None:
            mean, variance = statistics.contiguous().unbind()
        bias = find(("norm_bias", param), None if args.normalizes else find(("bias", param)))
        vectors = find(("norm_weight", param)), bias, mean, variance
        return args.for_kernels(*(_slice(vector, start, width) for vector in vectors))

    def pending(self, run: Pass, tensor_id: int) -> Normalization | None:
        return self.norm(run, tensor_id)

    def output_groups(self, run: Pass) -> list[OutputGroup]:
        groups = []
        for output in self.outputs:
            param, start, width = self._locate(run.plan, output)
            if running := running_for_kernels(_arguments(run, param)):
                running = running._replace(
                    mean=_slice(running.mean, start, width),
                    variance=_slice(running.variance, start, width),
                    batches=None if start else running.batches,
                )
            groups.append(OutputGroup(width, self.norm(run, output), running))
        return groups

    def finish_statistics(self, run: Pass) -> None:
        """Called once the kernels have taken the batch statistics of the result."""
        for param in self.entries:
            args, bias = _arguments(run, param), run.tensors.get(("bias", param))
            if args.training:
                mean, variance = run.tensors["statistics", param].unbind()
                total = finish_statistics(args, mean, variance, values_per_channel(run.result(self)))
                if total is not None:
                    run.tensors["total", param] = total
                if bias is not None and args.running_mean is not None:
                    args.running_mean.add_(bias, alpha=args.momentum)

    # Backward.

    def _needs_sums(self, run: Backward, param: int) -> bool:
        is_learned = any((name, param) in run.learned for name in ("norm_weight", "norm_bias", "bias"))
        return is_learned or norm_act_of(run.params[param]).training

    def wants_sums(self, run: Backward, tensor_id: int) -> bool:
        param = self.params[self.outputs.index(tensor_id)]
        return self._needs_sums(run, param) and self.pending(run, tensor_id) is not None

    def output_grads(self, run: Backward, propagates: bool) -> list[OutputGrad]:
        """Deliver the gradients of the vectors. Returns what the gradient of the result is computed from."""
        reached = self.reached_entries(run)
        gradients = dict(zip(self.outputs, run.take_gradients(self), strict=True))
        groups = []
        for param, outputs in self.entries.items():
            args, own = norm_act_of(run.params[param]), []
            for output in outputs:
                # The kernels want an input even where they do not use its values.
                source = Source(output, 0, run.plan.channels[output])
                x = gradients[output] if args.is_linear else run.operand(source).x
                own.append(OutputGrad(x, gradients[output], self.norm(run, output), None, None, 0))
            if self._needs_sums(run, param):
                parts = zip(*map(functools.partial(_sums, run), outputs, own), strict=True)
                weight_sum, bias_sum = (torch.cat(part) if len(part) > 1 else part[0] for part in parts)
                if param in reached:
                    _deliver_vectors(run, param, weight_sum, bias_sum)
                total = run.tensors.get(("total", param)) if propagates else None
                *sums, count = finish_sums(args, weight_sum, bias_sum, values_per_channel(own[0].x), total)
                for index, output in enumerate(outputs):
                    first, second = (_slice(whole, *self._locate(run.plan, output)[1:]) for whole in sums)
                    own[index] = own[index]._replace(grad_weight=first, grad_bias=second, count=count)
            groups += own
        return groups

    def reached_entries(self, run: Backward) -> list[int]:
        """Those that a gradient has reached. The others' weights get None, as in PyTorch, and not zeros."""
        return [param for param, outputs in self.entries.items() if any(map(run.is_reached, outputs))]

    @staticmethod
    def reference_norm_act(run: Reference, param: int, x: Tensor) -> Tensor:
        args = _arguments(run, param)
        if (statistics := run.tensors.get(("statistics", param))) is not None:  # the step has run before
            mean = variance = None
            if not args.training and args.running_mean is not None:
                bias = run.tensors.get(("bias", param))
                mean = statistics[0] if bias is None else statistics[0] + bias.detach()
                mean, variance = (own.to(args.running_mean.dtype) for own in (mean, statistics[1]))
            args = args._replace(running_mean=mean, running_var=variance, num_batches_tracked=None)
            if x.is_cuda:
                x = x.contiguous()  # cuDNN's channels-last backward cannot take batched gradients
        return batch_norm_act(x, *args._replace(residual=None))


def _sums(run: Backward, tensor_id: int, group: OutputGrad) -> tuple[Tensor, Tensor]:
    """The gradients of an output's BatchNorm weight and bias. Its first reader may have taken them."""
    if ("weight_sum", tensor_id) in run.tensors:
        return run.tensors.pop(("weight_sum", tensor_id)), run.tensors.pop(("bias_sum", tensor_id))
    sums = empty_sums(group.x)
    run.kernels.batch_norm_backward(group.x, group.grad_out, None, True, group.norm, True, *sums, 0)
    return sums


def _deliver_vectors(run: Backward, param: int, weight_sum: Tensor, bias_sum: Tensor) -> None:
    run.deliver(("norm_weight", param), weight_sum)
    run.deliver(("norm_bias", param), bias_sum)
    if ("bias", param) in run.learned:
        args, gradient = norm_act_of(run.params[param]), bias_sum
        if args.training:
            gradient = empty(bias_sum, bias_sum.shape).zero_()
        elif args.normalizes:
            gradient = (run.tensors["statistics", param][1] + args.eps).rsqrt_().mul_(bias_sum)
            if args.weight is not None:
                gradient.mul_(run.tensors["norm_weight", param])
        run.deliver(("bias", param), gradient)
