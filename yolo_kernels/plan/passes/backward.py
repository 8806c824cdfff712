"""The backward pass of a plan, a step at a time from the last.

The gradient of a tensor is always taken after its pending BatchNorm and activation. Gradients may share
memory, so none is changed in place.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from ...conv import operands as maps
from ...kernels.convolver import InputGradRequest, new_map, split_channels
from ...runtime.layout import conform
from ...runtime.normalization import empty_sums
from ..bind import BoundPlan
from ..gradient_layout import laid_out
from ..ir import Key, Source, Step
from .base import Pass


class Backward(Pass):
    """`learned` holds the caller's tensors that need gradients."""

    def __init__(
        self, bound: BoundPlan, tensors: dict[Key, Tensor], needs: Collection[int], learned: Collection[Key]
    ) -> None:
        super().__init__(bound, tensors, needs)
        self.learned = learned

    def result(self, step: Step) -> Tensor:
        """It may have to be recomputed. A saved-tensor hook may also have changed its layout."""
        if step.result not in self.tensors:
            self.tensors["recomputed", step.outputs[0]] = self.tensors[step.result] = self._recomputed(step)
        return conform(self.tensors[step.result], True)

    def _recomputed(self, step: Step) -> Tensor:
        """A later link may have left it under this second name."""
        earlier = self.tensors.get(("recomputed", step.outputs[0]))
        return step.compute(self) if earlier is None else earlier

    def is_reached(self, tensor_id: int) -> bool:
        return ("gradient", tensor_id) in self.tensors

    def take_gradient(self, tensor_id: int, like: Tensor) -> Tensor:
        """Zeros, of the dtype of `like`, if no gradient reached the tensor."""
        if not self.is_reached(tensor_id):
            return new_map(like, self.schedule.shapes[tensor_id]).zero_()
        return conform(self.tensors.pop(("gradient", tensor_id)), True)

    def take_gradients(self, step: Step) -> list[Tensor]:
        """One for each output. At least one of them must have been reached."""
        like = next(self.tensors["gradient", own] for own in step.outputs if self.is_reached(own))
        return [self.take_gradient(tensor_id, like) for tensor_id in step.outputs]

    def result_gradient(self, step: Step) -> Tensor:
        """The gradients of the step's outputs as one map."""
        return maps.concatenated(self.take_gradients(step))

    def contribute(self, source: Source, gradient: Tensor) -> None:
        if source.tensor_id in self.needs:
            key, gradient = ("gradient", source.tensor_id), maps.upsampling_gradient(gradient, source.scale)
            if key in self.tensors:
                gradient = torch.add(self.tensors[key], gradient, out=new_map(gradient, gradient.shape))
            self.tensors[key] = gradient

    def distribute(self, step: Step, gradient: Tensor) -> None:
        """Give the sources their parts of the gradient of their concatenation."""
        parts = split_channels(gradient, [source.channels for source in step.sources])
        for source, part in zip(step.sources, parts, strict=True):
            self.contribute(source, part)

    def request(self, step: Step, source: Source) -> InputGradRequest | None:
        """What a convolution is to compute for a source. The gradient that it returns replaces the old one.

        A tensor's first reader is the last to add to its gradient, so it can take the BatchNorm's sums too.
        """
        tensor_id, sums = source.tensor_id, None
        if tensor_id not in self.needs:
            return None
        producer = self.plan.producers[tensor_id]
        if self.plan.readers[tensor_id][0] is step and producer.wants_sums(self, tensor_id):
            sums = empty_sums(self.operand(source).x)
            self.tensors["weight_sum", tensor_id], self.tensors["bias_sum", tensor_id] = sums
        return InputGradRequest(self.tensors.pop(("gradient", tensor_id), None), sums)

    def deliver(self, key: Key, gradient: Tensor) -> None:
        """Hand over the gradient of one of the caller's tensors, in that tensor's dtype and layout."""
        if key in self.learned:
            self.tensors["delivered", key] = laid_out(gradient, *self.schedule.learned[key])
