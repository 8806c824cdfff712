"""The forward pass of a plan in training.

A convolution's result stays as it is, with its BatchNorm and activation *pending*. Whichever step reads it
applies them on the way. So that result is all that the backward pass needs to have kept.
"""

from ...kernels.convolver import Operand
from ..ir import Source
from .base import Pass


class Forward(Pass):
    def operand(self, source: Source) -> Operand:
        """If a back end has already written a tensor out activated, later readers use that."""
        activated = self.tensors.get(("activated", source.tensor_id))
        return super().operand(source) if activated is None else Operand(activated, None, source.scale)
