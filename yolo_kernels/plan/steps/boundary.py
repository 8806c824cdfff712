"""A plan's inputs and outputs.

The caller may change one in place after the forward pass wherever PyTorch would allow it. For example,
`y = conv(cat([a, b])); a.relu_()` is legal, since PyTorch saves the concatenation. A plan saves `a` itself,
so there it takes a copy.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...conv import operands as maps
from ...kernels.allocation import empty
from ...runtime.checks import ArgumentError
from ...runtime.layout import conform, prefers_channels_last
from ..bind import BoundPlan
from ..gradient_layout import gradient_strides, laid_out
from ..ir import Key, Plan, Size, Step
from ..native import NativeBuilder
from ..params import Params
from ..passes.backward import Backward
from ..passes.base import Pass
from ..passes.forward import Forward
from ..passes.reference import Reference
from .join import Join

_MOST_COLOURS = 4


def is_saved_by_stock(bound: BoundPlan, step: Step, needs: Collection[int]) -> bool:
    """Whether PyTorch too would save the step's result, or a view of it, for the backward pass."""
    return any(
        any(own in needs for own in reader.outputs)
        and reader.stock_saves_input(bound, needs)
        and reader.reads == step.outputs[position : position + len(reader.reads)]
        and all(source.scale == 1 for source in reader.sources)
        for position, output in enumerate(step.outputs)
        for reader in bound.plan.readers[output]
    )


def admit(bound: BoundPlan, inputs: Sequence[Tensor], private: Collection[Step] = ()) -> dict[Key, Tensor]:
    """The inputs in the plan's dtype and layout. Autograd sees any copy that this makes."""
    admitted, dtype = {}, bound.schedule.dtype
    for step, x in zip(bound.plan.inputs, inputs, strict=True):
        is_ready = x.dtype == dtype and step not in private
        admitted[step.result] = conform(x, True) if is_ready else _converted(x, dtype)
    return admitted


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    out = empty(x, x.shape, dtype, channels_last=True)
    if not x.is_cpu or x.requires_grad or x.shape[1] > _MOST_COLOURS or not x.is_contiguous():
        return out.copy_(x)
    # One copy of a planar image would cast three values at a time, and take three times as long.
    for target, plane in zip(out.unbind(1), x.to(dtype).unbind(1), strict=True):
        target.copy_(plane)
    return out


@dataclass(frozen=True, eq=False)
class Input(Step):
    """Its result is there from the start: see `admit`."""

    position: int

    is_recomputable = False

    def size(self, size: Size, plan: Plan, params: Params, inputs: Sequence[Tensor]) -> Size:
        images, channels, height, width = inputs[self.position].shape
        if channels != (expected := sum(plan.widths(self.outputs))):
            raise ArgumentError(f"input {self.position} must have {expected} channels, not {channels}")
        return images, height, width

    def compute(self, run: Pass) -> Tensor:
        return run.tensors[self.result]

    def arguments(self, tensor_id: int) -> Iterable[Key]:
        return [self.result]

    def backward(self, run: Backward) -> None:
        x, (_, strides) = run.tensors.get(self.result), run.schedule.learned[self.result]
        if x is not None and not prefers_channels_last(x):  # the caller has changed its layout since
            strides = gradient_strides(x)
        gradient = laid_out(run.result_gradient(self), run.schedule.dtype, strides)
        run.tensors["delivered", self.result] = gradient

    def reference(self, run: Reference) -> Tensor:
        return run.tensors[self.result]

    def emit(self, native: NativeBuilder) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Output(Join):
    position: int

    def compute(self, run: Pass) -> Tensor:
        """A result that nothing else shares is handed over, and anything else is written out."""
        operands = run.operands(self)
        x, tensor_id = maps.joined(run.kernels, operands), self.reads[0]
        if x is not operands[0].x:
            return x
        is_whole = x.untyped_storage().nbytes() == x.nbytes
        is_first = next(step for step in run.plan.outputs if tensor_id in step.reads) is self
        is_input = run.plan.producers[tensor_id] in run.plan.inputs
        return x if is_whole and is_first and not is_input else maps.copied(x)

    def forward(self, run: Forward) -> None:
        x, tensor_id = self.compute(run), self.reads[0]
        producer, readers = run.plan.producers[tensor_id], run.plan.readers[tensor_id]
        is_shared = any(x is run.tensors.get(key) for key in (producer.result, ("activated", tensor_id)))
        is_read = any(reader not in run.plan.outputs for reader in readers)
        if run.needs and is_shared and is_read and not is_saved_by_stock(run.bound, producer, run.needs):
            x = maps.copied(x)
        run.tensors[self.result] = x

    def emit(self, native: NativeBuilder) -> bool:
        native.write(self.sources, native.views[self.outputs[0]])
        return True
