"""What a convolution of a plan reads and writes, and the interface of a convolution back end.

Every feature map is channels-last, and may be a slice of a wider map's channels (see runtime/layout.py). The
maps and the weight of a call share one dtype, but see `ConvBackend.packs_weights`. A weight is
(outputs, inputs / groups, height, width), in either layout.

Take a C3 block. Its last convolution reads a concatenation, so it has two *operands*, and the weight's input
channels run through them in turn. Its first two convolutions read the same input and run as one, which has
two *output groups*, each with its own BatchNorm. The weight's output channels run through those.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .allocation import empty
from .arguments import Normalization, RunningStatistics


class Geometry(NamedTuple):
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        axes = zip((height, width), self.kernel, self.stride, self.padding, self.dilation, strict=True)
        rows, columns = (
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in axes
        )
        return rows, columns


POINTWISE = Geometry((1, 1), (1, 1), (0, 0))


def new_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty(like, shape, channels_last=True)


def split_channels(x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return x.split_with_sizes(widths, 1) if len(widths) > 1 else (x,)


class Operand(NamedTuple):
    """Some input channels: `x` normalised, activated and rounded to its dtype, then upsampled and padded."""

    x: Tensor
    norm: Normalization | None = None
    scale: int = 1
    """The factor of nearest-neighbour upsampling."""


class Result(NamedTuple):
    """An output group with its epilogue: `out` becomes activation(normalised convolution) + residual."""

    out: Tensor
    norm: Normalization
    residual: Tensor | None = None


class OutputGroup(NamedTuple):
    """An output group in training. With `running`, its batch statistics are written to `norm` and blended."""

    channels: int
    norm: Normalization
    running: RunningStatistics | None


class OutputGrad(NamedTuple):
    """An output group in the backward pass. The fields are `batch_norm_backward`'s, with the sums taken."""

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


def only_shifts(norm: Normalization) -> bool:
    """Whether `norm` at most adds a bias, so that a gradient passes through it unchanged."""
    return norm.weight is None and norm.variance is None and norm.activation == 0


def convolved_gradient(batch_norm_backward: Callable[..., None], groups: Sequence[OutputGrad]) -> Tensor:
    """The gradient at the convolution's own output, as one dense, aligned map. Callers must not change it."""
    first, widths = groups[0].grad_out, [group.x.shape[1] for group in groups]
    is_dense = first.is_contiguous(memory_format=torch.channels_last) and first.data_ptr() % 16 == 0
    if len(groups) == 1 and is_dense and only_shifts(groups[0].norm):
        return first
    gradient = new_map(first, (first.shape[0], sum(widths), *first.shape[2:]))
    for part, (x, grad_out, norm, *sums) in zip(split_channels(gradient, widths), groups, strict=True):
        batch_norm_backward(x, grad_out, part, True, norm, False, *sums)
    return gradient


class ConvProblem(NamedTuple):
    """What a back end needs to know in order to accept or decline a convolution."""

    geometry: Geometry
    dtype: torch.dtype
    inputs: int
    outputs: tuple[int, ...]
    """The channels of each output group."""
    is_backward: bool = False
    needs_dgrad: bool = False


class ConvBackend(Protocol):
    """One way to compute convolutions. conv/backends.py lists them in the order that they are tried."""

    @property
    def name(self) -> str: ...

    @property
    def packs_weights(self) -> bool:
        """Whether it reorders each weight itself. It then has no favourite layout, and its forward pass also
        takes a float32 weight with half-precision maps."""

    def supports(self, problem: ConvProblem, /) -> bool: ...

    def convolve(
        self, operands: Sequence[Operand], weight: Tensor, geometry: Geometry, results: Sequence[Result], /
    ) -> Tensor | None:
        """Fills the results. Returns the whole input as one map, if that had to be written out."""

    def convolve_with_stats(
        self,
        operands: Sequence[Operand],
        weight: Tensor,
        geometry: Geometry,
        groups: Sequence[OutputGroup],
        /,
    ) -> tuple[Tensor, Tensor | None]:
        """The bare convolution, and its whole input as one map if that had to be written out."""

    def convolve_backward(
        self,
        operands: Sequence[Operand],
        joined: Tensor | None,
        weight: Tensor,
        geometry: Geometry,
        groups: Sequence[OutputGrad],
        requests: Sequence[InputGradRequest | None],
        needs_weight: bool,
        /,
    ) -> tuple[list[Tensor | None], Tensor | None]:
        """Each operand's gradient (dgrad), and the weight's (wgrad) in any floating-point dtype and layout.

        `joined` is the input that the forward pass wrote out, if it was kept.
        """
