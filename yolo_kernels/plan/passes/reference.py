"""Runs a plan in plain PyTorch. It needs no kernels, and can be traced and differentiated to any order."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import Key, Plan, Source, Step
from ..params import Params, flatten, keys_of


class Reference:
    """`tensors` holds the inputs and weights, and `values` the plan's tensors that are known so far."""

    def __init__(
        self, plan: Plan, params: Params, tensors: dict[Key, Tensor], values: dict[int, Tensor]
    ) -> None:
        self.plan, self.params, self.tensors, self.values = plan, params, tensors, values

    def value(self, source: Source) -> Tensor:
        x = self.values[source.tensor_id]
        if source.scale == 1:
            return x
        return F.interpolate(x, (source.scale * x.shape[2], source.scale * x.shape[3]))

    def joined(self, step: Step) -> Tensor:
        parts = [*map(self.value, step.sources)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def pieces(self, tensor_ids: Sequence[int], x: Tensor) -> Sequence[Tensor]:
        return x.split(self.plan.widths(tensor_ids), 1) if len(tensor_ids) > 1 else [x]

    def run(self, steps: Iterable[Step]) -> dict[int, Tensor]:
        for step in steps:
            result = step.reference(self)
            pieces = self.pieces(step.outputs, result) if isinstance(result, Tensor) else result
            self.values.update(zip(step.outputs, pieces, strict=True))
        return self.values


def evaluate(plan: Plan, params: Params, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The plan's outputs. In training, it updates the running statistics."""
    named = zip(keys_of(params), flatten(params)[0], strict=True)
    tensors = {key: x for key, x in named if x is not None}
    tensors.update(zip((step.result for step in plan.inputs), inputs, strict=True))
    values = Reference(plan, params, tensors, {}).run(plan.steps)
    return [values[step.outputs[0]].clone() for step in plan.outputs]
