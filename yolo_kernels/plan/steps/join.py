"""A concatenation or an upsampling, for the few readers that need it written out."""

from dataclasses import dataclass

from torch import Tensor

from ..ir import Step
from ..native import NativeBuilder
from ..passes.backward import Backward
from ..passes.base import Pass
from ..passes.reference import Reference


@dataclass(frozen=True, eq=False)
class Join(Step):
    def compute(self, run: Pass) -> Tensor:
        return run.joined(self)

    def backward(self, run: Backward) -> None:
        run.distribute(self, run.result_gradient(self))

    def reference(self, run: Reference) -> Tensor:
        return run.joined(self)

    def emit(self, native: NativeBuilder) -> bool:
        native.write(self.sources, native.destination(self.outputs))
        return True
