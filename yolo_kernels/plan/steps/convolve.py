"""A convolution with its bias, BatchNorm and activation."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...conv.backends import choose
from ...kernels.allocation import empty
from ...kernels.arguments import Normalization
from ...kernels.convolver import ConvBackend, ConvProblem, Geometry, Result, new_map, only_shifts
from ...runtime.checks import ArgumentError
from ...runtime.layout import conform
from ..bind import BoundPlan
from ..ir import Key, Plan, Size
from ..native import NativeBuilder
from ..params import ConvParams, Params, norm_act_of
from ..passes.backward import Backward
from ..passes.base import Pass
from ..passes.forward import Forward
from ..passes.inference import Inference
from ..passes.reference import Reference
from .norm_act import NormActStep


@dataclass(frozen=True, eq=False)
class Convolve(NormActStep):
    """Several entries of `params` are several convolutions of one input, which run as one.

    The first entry may hold the weight for all of them. The others are then plain `NormActArgs`.
    """

    geometry: Geometry
    residual: int | None = None
    """A tensor to add after the activation. Only `fuse_residuals` sets it, for inference."""

    is_recomputable = False

    @property
    def reads(self) -> tuple[int, ...]:
        return super().reads if self.residual is None else (*super().reads, self.residual)

    def size(self, size: Size, plan: Plan, params: Params, inputs: Sequence[Tensor]) -> Size:
        geometry, widths, (images, height, width) = self.geometry, self.entry_widths(plan), size
        entries = map(params.__getitem__, self.entries)
        shapes = [tuple(entry.weight.shape) for entry in entries if isinstance(entry, ConvParams)]
        channels = sum(source.channels for source in self.sources)
        rows = widths if len(shapes) > 1 else [sum(widths)]
        expected = [(own, channels / geometry.groups, *geometry.kernel) for own in rows]
        size = images, *geometry.output_size(height, width)
        if shapes != expected or sum(widths) % geometry.groups or min(size) < 1:
            raise ArgumentError(
                f"a weight of the shape {', '.join(map(str, shapes))} does not fit a convolution of "
                f"{channels} channels of {height} x {width} pixels to {sum(widths)} channels"
            )
        self.check_entries(size, plan, params, inputs[0].device)
        return size

    def stock_saves_input(self, bound: BoundPlan, needs: Collection[int]) -> bool:
        params = {param for param, output in zip(self.params, self.outputs, strict=True) if output in needs}
        is_learned = any(
            (name, own) in bound.schedule.learned for name in ("weight", "bias") for own in params
        )
        return is_learned or any(tensor_id in needs for tensor_id in self.reads)

    def _backend(self, run: Pass, is_backward: bool = False, needs_dgrad: bool = False) -> ConvBackend:
        inputs, outputs = sum(source.channels for source in self.sources), run.plan.widths(self.outputs)
        problem = ConvProblem(
            self.geometry, run.schedule.dtype, inputs, tuple(outputs), is_backward, needs_dgrad
        )
        return choose(run.schedule.convs, problem)

    def _weights(self, run: Pass | Reference) -> list[Tensor]:
        return [run.tensors["weight", param] for param in self.entries if ("weight", param) in run.tensors]

    def _weight(self, run: Pass, backend: ConvBackend, is_saved: bool = False) -> tuple[Tensor, bool]:
        """One weight for all the entries, and whether it had to be cast or transposed.

        Autocast saves a cast weight for the backward pass, so the caller may change the original before that.
        One that `is_saved` is therefore a copy there, even if the back end could read the original.
        """
        weights, dtype = self._weights(run), run.schedule.dtype
        if backend.packs_weights and not is_saved and all(own.dtype == torch.float32 for own in weights):
            dtype = torch.float32
        is_converted = any(
            own.dtype != dtype or not (own.is_cpu or own.is_contiguous(memory_format=torch.channels_last))
            for own in weights
        )
        if not is_converted and len(weights) == 1:
            return weights[0], False
        rows = [own.shape[0] for own in weights]
        channels_last = (is_converted and not backend.packs_weights) or not weights[0].is_contiguous()
        whole = empty(weights[0], (sum(rows), *weights[0].shape[1:]), dtype, channels_last)
        if len(weights) == 1:
            return whole.copy_(weights[0]), True
        if all(own.dtype == dtype for own in weights):
            return torch.cat(weights, out=whole), is_converted
        for part, own in zip(whole.split_with_sizes(rows), weights, strict=True):
            part.copy_(own)
        return whole, True

    # Training.

    def _is_linear(self, params: Params) -> bool:
        """With no BatchNorm or activation, the epilogue adds the bias, and nothing is left pending."""
        return all(norm_act_of(params[param]).is_linear for param in self.entries)

    def pending(self, run: Pass, tensor_id: int) -> Normalization | None:
        if self._is_linear(run.params) or _is_identity(norm := self.norm(run, tensor_id)):
            return None
        return norm

    def forward(self, run: Forward) -> None:
        operands, backend = run.operands(self), self._backend(run)
        weight, is_converted = self._weight(run, backend, is_saved=True)
        self.prepare_statistics(run, weight, for_backward=True)
        groups, first = self.output_groups(run), self.outputs[0]
        if self._is_linear(run.params) and not all(_is_identity(group.norm) for group in groups):
            images, _, height, width = run.schedule.shapes[first]
            result = new_map(weight, (images, weight.shape[0], height, width))
            results = [
                Result(out, own.norm) for out, own in zip(run.pieces(self, result), groups, strict=True)
            ]
            joined = backend.convolve(operands, weight, self.geometry, results)
        else:
            result, joined = backend.convolve_with_stats(operands, weight, self.geometry, groups)
        run.tensors[self.result] = result
        self.finish_statistics(run)
        if is_converted:
            run.tensors["converted", first] = weight
        if joined is not None and joined is not operands[0].x:
            run.tensors["joined", first] = joined
            if len(operands) == operands[0].scale == 1:
                run.tensors["activated", self.reads[0]] = joined

    def saves(self, bound: BoundPlan, recompute: bool) -> tuple[Iterable[Key], Iterable[int]]:
        weights = [("weight", param) for param in self.entries if ("weight", param) in bound.tensors]
        keys = [*self.norm_keys(), ("converted", self.outputs[0])]
        if all(bound.tensors[key].dtype == bound.schedule.dtype for key in weights):
            keys += weights
        if not recompute and any(key in bound.schedule.learned for key in weights):
            keys.append(("joined", self.outputs[0]))
        return keys, self.reads if self._is_linear(bound.params) else (*self.reads, *self.outputs)

    def backward(self, run: Backward) -> None:
        reached, first = self.reached_entries(run), self.outputs[0]
        needs_weight = any(("weight", param) in run.learned for param in reached)
        needs_dgrad = any(tensor_id in run.needs for tensor_id in self.reads)
        groups = self.output_grads(run, needs_weight or needs_dgrad)
        if not (needs_weight or needs_dgrad):
            return
        requests = [run.request(self, source) for source in self.sources]
        joined, weight = run.tensors.get(("joined", first)), run.tensors.get(("converted", first))
        backend = self._backend(run, True, needs_dgrad)
        gradients, grad_weight = backend.convolve_backward(
            run.operands(self),
            None if joined is None else conform(joined, True),
            self._weight(run, backend, is_saved=True)[0] if weight is None else weight,
            self.geometry,
            groups,
            requests,
            needs_weight,
        )
        for tensor_id, gradient in zip(self.reads, gradients, strict=True):
            if gradient is not None:
                run.tensors["gradient", tensor_id] = gradient
        if grad_weight is not None:
            widths = self.entry_widths(run.plan)
            parts = grad_weight.split_with_sizes(widths) if len(widths) > 1 else [grad_weight]
            for param, part in zip(self.entries, parts, strict=True):
                if param in reached:
                    run.deliver(("weight", param), part)

    # The other ways to run.

    def infer(self, run: Inference) -> None:
        operands, backend = run.operands(self), self._backend(run)
        weight, _ = self._weight(run, backend)
        self.prepare_statistics(run, weight, for_backward=False)
        groups = self.output_groups(run)
        residual = None if self.residual is None else run.values[self.residual]
        is_bare = residual is None and all(_is_identity(group.norm) for group in groups)
        if is_bare and len(groups) == 1 and self.outputs[0] not in run.buffers:
            run.finish(self, backend.convolve_with_stats(operands, weight, self.geometry, groups)[0])
        else:
            outs = run.destinations(self, operands[0].x)
            results = [Result(out, group.norm, residual) for out, group in zip(outs, groups, strict=True)]
            backend.convolve(operands, weight, self.geometry, results)

    def reference(self, run: Reference) -> list[Tensor]:
        x, widths = run.joined(self), self.entry_widths(run.plan)
        _, stride, padding, dilation, groups = self.geometry
        weights = self._weights(run)
        if len(weights) < len(widths):
            weights = [*weights[0].split(widths)]
        results: list[Tensor] = []
        for (param, outputs), weight in zip(self.entries.items(), weights, strict=True):
            bias = run.tensors["bias", param].to(x.dtype) if ("bias", param) in run.tensors else None
            y = F.conv2d(x, weight.to(x.dtype), bias, stride, padding, dilation, groups)
            results += run.pieces(outputs, self.reference_norm_act(run, param, y))
        return results

    def emit(self, native: NativeBuilder) -> bool:
        (weight,) = self._weights(native)
        sources = [(native.views[source.tensor_id], source.scale) for source in self.sources]
        outputs = [(native.destination([output]), self.norm(native, output)) for output in self.outputs]
        residual = None if self.residual is None else native.views[self.residual]
        return native.convolve(sources, weight, self.geometry, outputs, residual)


def _is_identity(norm: Normalization) -> bool:
    return only_shifts(norm) and norm.bias is None
