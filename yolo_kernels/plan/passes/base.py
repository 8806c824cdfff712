"""What all the passes share: finding a step's operands."""

from collections.abc import Collection, Sequence

from torch import Tensor

from ...conv import operands as maps
from ...kernels.convolver import Operand, split_channels
from ..bind import BoundPlan
from ..ir import Key, Source, Step


class Pass:
    """Runs some steps. They find every tensor in `tensors`, and only their other settings in `params`.

    `needs` holds the plan's tensors that need gradients.
    """

    def __init__(self, bound: BoundPlan, tensors: dict[Key, Tensor], needs: Collection[int] = ()) -> None:
        self.bound, self.plan, self.params, self.schedule = bound, bound.plan, bound.params, bound.schedule
        self.kernels, self.tensors, self.needs = bound.schedule.kernels, tensors, needs

    def result(self, step: Step) -> Tensor:
        return self.tensors[step.result]

    def pieces(self, step: Step, result: Tensor) -> Sequence[Tensor]:
        """A view of `result` for each of the step's outputs."""
        return split_channels(result, self.plan.widths(step.outputs))

    def operand(self, source: Source) -> Operand:
        step = self.plan.producers[source.tensor_id]
        x = self.pieces(step, self.result(step))[step.outputs.index(source.tensor_id)]
        return Operand(x, step.pending(self, source.tensor_id), source.scale)

    def operands(self, step: Step) -> list[Operand]:
        return [*map(self.operand, step.sources)]

    def joined(self, step: Step) -> Tensor:
        """The step's sources as one finished map, which is a copy only if it has to be."""
        return maps.joined(self.kernels, self.operands(step))
