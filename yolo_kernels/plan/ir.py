"""A network as a list of steps over numbered tensors, whatever its input size and its weights.

Concatenation, channel slices and upsampling are not steps. They are part of how a step reads its input: the
neck's `cat([upsample(a), b])` is the two sources `(a, scale 2), (b, scale 1)`.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor

from ..kernels.arguments import Normalization

if TYPE_CHECKING:
    from .bind import BoundPlan
    from .native import NativeBuilder
    from .params import Params
    from .passes.backward import Backward
    from .passes.base import Pass
    from .passes.forward import Forward
    from .passes.inference import Inference
    from .passes.reference import Reference

Shape = tuple[int, ...]
Size = tuple[int, int, int]
"""Images, height and width."""

Key = tuple[str, Any]
"""Names a tensor while a plan runs. ("weight", 3) is of `params[3]`, and ("gradient", 7) of tensor 7.

params.py names the weights. A step leaves its "result", and perhaps its "statistics", its "converted" weight,
its "joined" input or a pool's "positions". The backward pass adds "gradient", "weight_sum" and "bias_sum",
and ("delivered", key) for the gradient of one of the caller's tensors.
"""


class Source(NamedTuple):
    """The channels from `start` to `stop` of a tensor, upsampled by `scale`.

    A finished plan is split wherever a range ends (see builder.py), so there each source is a whole tensor.
    """

    tensor_id: int
    start: int
    stop: int
    scale: int = 1

    @property
    def channels(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, eq=False)
class Step:
    """One kind of step is one subclass, in steps/, which holds all its rules.

    A step reads `sources` and computes one channels-last map, its *result*. `outputs` numbers the consecutive
    channel ranges of the result that other steps read. A kind without weights needs only `compute`,
    `backward` and `reference`.
    """

    sources: tuple[Source, ...]
    outputs: tuple[int, ...]

    concatenates: ClassVar[bool] = True
    """Whether it reads its sources as one concatenation. Otherwise it combines them channel by channel."""
    is_recomputable: ClassVar[bool] = True
    """Whether the backward pass may call `compute` again, in place of keeping the result."""

    # Structure.

    @property
    def result(self) -> Key:
        return "result", self.outputs[0]

    @property
    def reads(self) -> tuple[int, ...]:
        return tuple(source.tensor_id for source in self.sources)

    def split(self, sources: Sequence[Sequence[Source]], outputs: Sequence[Sequence[int]]) -> list[Step]:
        """The steps that replace this one once each source and output has become a list of pieces."""
        return [replace(self, sources=_flat(sources), outputs=_flat(outputs))]

    def size(self, size: Size, plan: Plan, params: Params, inputs: Sequence[Tensor]) -> Size:
        """The result's size, given the sources'. Raises an `ArgumentError` if the kernels cannot take it."""
        return size

    # Training.

    def compute(self, run: Pass) -> Tensor:
        """The result, from `run.operands(self)`."""
        raise NotImplementedError

    def forward(self, run: Forward) -> None:
        run.tensors[self.result] = self.compute(run)

    def pending(self, run: Pass, tensor_id: int) -> Normalization | None:
        """What a reader must still apply to an output after `forward`."""
        return None

    def wants_sums(self, run: Backward, tensor_id: int) -> bool:
        """Whether `backward` needs the two sums of an output's pending BatchNorm."""
        return False

    def backward(self, run: Backward) -> None:
        """Take the outputs' gradients from `run`, and give it those of the sources and the arguments."""
        raise NotImplementedError

    def arguments(self, tensor_id: int) -> Iterable[Key]:
        """The caller's tensors that an output directly depends on, and that may need gradients."""
        return ()

    def operand_keys(self, tensor_id: int) -> Iterable[Key]:
        """What a reader of an output needs besides the result."""
        return ()

    def saves(self, bound: BoundPlan, recompute: bool) -> tuple[Iterable[Key], Iterable[int]]:
        """What `backward` needs: tensors by their keys, and the plan's tensors that it reads as operands."""
        return (), ()

    def stock_saves_input(self, bound: BoundPlan, needs: Collection[int]) -> bool:
        """Whether PyTorch's own operator keeps its input for backward, so that no caller can change it.

        It is asked only of a step with an output in `needs`, the tensors that need gradients.
        """
        return False

    # The other ways to run.

    def infer(self, run: Inference) -> None:
        run.finish(self, self.compute(run))

    def reference(self, run: Reference) -> Tensor | Sequence[Tensor]:
        """The result, or each of the outputs, in plain and differentiable PyTorch."""
        raise NotImplementedError

    def emit(self, native: NativeBuilder) -> bool:
        """Add this step to a frozen network's one native call, or return False if it has no native form."""
        return False


def _flat(lists: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(item for items in lists for item in items)


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps in the order that they run. `inputs` and `outputs` are among them, the outputs last."""

    steps: tuple[Step, ...]
    channels: tuple[int, ...]
    """Of each tensor."""
    inputs: tuple[Step, ...]
    outputs: tuple[Step, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.steps, self.channels, self.inputs, self.outputs)

    @functools.cached_property
    def producers(self) -> dict[int, Step]:
        return {tensor_id: step for step in self.steps for tensor_id in step.outputs}

    @functools.cached_property
    def readers(self) -> dict[int, list[Step]]:
        """The steps that read each tensor, in order."""
        readers: dict[int, list[Step]] = {tensor_id: [] for tensor_id in self.producers}
        for step in self.steps:
            for tensor_id in step.reads:
                readers[tensor_id].append(step)
        return readers

    @functools.cached_property
    def cache(self) -> dict[Any, Any]:
        """For what the passes work out about this plan. It holds no tensor."""
        return {}

    def widths(self, tensor_ids: Iterable[int]) -> list[int]:
        return [self.channels[tensor_id] for tensor_id in tensor_ids]
