"""What a convolution of a fused network reads and writes, and the three calls that compute one.

Every map is channels-last, and may be a slice of a wider map's channels (see ops/layout.py). The maps and the
weight of a call share one dtype. A weight is (outputs, inputs / groups, height, width), in either layout.
Its input channels run through the operands in turn, and its output channels through the *shares*: one per
block, where several blocks that read the same input run as one convolution.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .arguments import Normalization, RunningStatistics


class Geometry(NamedTuple):
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = (
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in zip((height, width), *self[:4], strict=True)
        )
        return rows, columns


POINTWISE = Geometry((1, 1), (1, 1), (0, 0))


def new_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class Operand(NamedTuple):
    """Some input channels: `x` normalised, activated and rounded to its dtype, then enlarged and padded."""

    x: Tensor
    norm: Normalization | None = None
    scale: int = 1
    """Of nearest-neighbour upsampling."""


class Result(NamedTuple):
    """A share in inference: `out` is filled with activation(normalised convolution) + residual."""

    out: Tensor
    norm: Normalization
    residual: Tensor | None = None


class OutputGroup(NamedTuple):
    """A share in training. With `running`, it is measured as by `batch_norm_forward` with no `out`."""

    channels: int
    norm: Normalization
    running: RunningStatistics | None


class OutputGrad(NamedTuple):
    """A share in the backward pass. The fields are `batch_norm_backward`'s, with the sums already taken."""

    x: Tensor
    grad_out: Tensor
    norm: Normalization
    grad_weight: Tensor | None
    grad_bias: Tensor | None
    count: int  # type: ignore[assignment]


class InputGradRequest(NamedTuple):
    """A request for an operand's gradient: at its activation's output, in the shape of its `x`."""

    addend: Tensor | None = None
    """What the operand's other readers have contributed. It is added, and left as it is."""
    sums: tuple[Tensor, Tensor] | None = None
    """To fill with the float32 gradients of the weight and bias of the operand's `norm`."""


class ConvBackend(Protocol):
    def convolve(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, results: Sequence[Result]
    ) -> None: ...

    def convolve_with_stats(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, shares: Sequence[OutputGroup]
    ) -> tuple[Tensor, Tensor | None]:
        """The bare convolution, and its whole input as one map if that had to be written out."""

    def convolve_backward(
        self,
        operands: Sequence[Operand],
        joined: Tensor | None,
        weight: Tensor,
        geometry: Geometry,
        shares: Sequence[OutputGrad],
        requests: Sequence[InputGradRequest | None],
        needs_weight: bool,
    ) -> tuple[list[Tensor | None], Tensor | None]:
        """Each operand's gradient, and the weight's in any floating-point dtype and layout.

        `joined` is what `convolve_with_stats` wrote out, if it was kept.
        """
