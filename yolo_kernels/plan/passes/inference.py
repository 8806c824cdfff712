"""Runs a plan with constant statistics and no gradients. Each convolution writes finished values."""

from collections.abc import Sequence

from torch import Tensor

from ...kernels.convolver import Operand, new_map, split_channels
from ..bind import BoundPlan
from ..ir import Key, Source, Step
from .base import Pass


class Inference(Pass):
    """`buffers` is the result of `fusion.shared_buffers`."""

    def __init__(
        self, bound: BoundPlan, tensors: dict[Key, Tensor], buffers: dict[int, tuple[Source, ...]]
    ) -> None:
        super().__init__(bound, tensors)
        self.values: dict[int, Tensor] = {}
        self.buffers = buffers
        self._concatenations: dict[tuple[Source, ...], Tensor] = {}

    def run(self) -> dict[Key, Tensor]:
        """The plan's outputs."""
        for step in self.plan.steps:
            step.infer(self)
            for tensor_id in step.reads:
                if self.plan.readers[tensor_id][-1] is step:
                    self.values.pop(tensor_id, None)
        return {step.result: self.values[step.outputs[0]] for step in self.plan.outputs}

    def operand(self, source: Source) -> Operand:
        return Operand(self.values[source.tensor_id], None, source.scale)

    def operands(self, step: Step) -> list[Operand]:
        if step.concatenates and step.sources in self._concatenations:
            return [Operand(self._concatenations.pop(step.sources))]
        return super().operands(step)

    def finish(self, step: Step, result: Tensor) -> None:
        self.values.update(zip(step.outputs, self.pieces(step, result), strict=True))

    def destinations(self, step: Step, like: Tensor) -> Sequence[Tensor]:
        """Where a step is to write each of its outputs."""
        for tensor_id in step.outputs:
            shape = self.schedule.shapes[tensor_id]
            if tensor_id not in self.buffers:
                self.values[tensor_id] = new_map(like, shape)
            elif tensor_id not in self.values:
                sources, (images, _, height, width) = self.buffers[tensor_id], shape
                widths = [source.channels for source in sources]
                whole = self._concatenations[sources] = new_map(like, (images, sum(widths), height, width))
                members = (source.tensor_id for source in sources)
                self.values.update(zip(members, split_channels(whole, widths), strict=True))
        return [self.values[tensor_id] for tensor_id in step.outputs]
