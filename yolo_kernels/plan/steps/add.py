"""The sum of two feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...conv import operands as maps
from ..ir import Source, Step
from ..native import NativeBuilder
from ..passes.backward import Backward
from ..passes.base import Pass
from ..passes.reference import Reference


@dataclass(frozen=True, eq=False)
class Add(Step):
    """Neither source is upsampled, and the one that is computed later comes second."""

    concatenates = False

    def split(self, sources: Sequence[Sequence[Source]], outputs: Sequence[Sequence[int]]) -> list[Step]:
        pieces = zip(*sources, *outputs, strict=True)
        return [Add((first, second), (output,)) for first, second, output in pieces]

    def compute(self, run: Pass) -> Tensor:
        return maps.summed(run.kernels, *run.operands(self))

    def backward(self, run: Backward) -> None:
        gradient = run.result_gradient(self)
        for source in self.sources:
            run.contribute(source, gradient)

    def reference(self, run: Reference) -> Tensor:
        first, second = map(run.value, self.sources)
        return first + second

    def emit(self, native: NativeBuilder) -> bool:
        first, second = (native.views[source.tensor_id] for source in self.sources)
        native.elementwise(second, native.destination(self.outputs), residual=first)
        return True
