"""A convolution's call without its tensors, and the compile-time constants that follow from that."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ....reference.batch_norm_act import ACTIVATIONS
from ... import devices
from ...convolver import POINTWISE, Geometry
from ..feature_map import pixel_step
from .implicit_gemm import Window
from .parts import Norm, Part, Parts, Span
from .tiling import Chip

Layout = tuple[tuple[int, ...], bool]  # a map's strides, and whether 16 divides its address
Settings = tuple[float, int, float]


class Call(NamedTuple):
    """What all plans of a call depend on. Each operand is its shape, layout, norm's settings and scale."""

    device: torch.device
    dtype: torch.dtype
    precision: str
    geometry: Geometry
    outputs: int
    operands: tuple[tuple[tuple[int, ...], Layout, Settings | None, int], ...]

    def input_size(self) -> tuple[int, int, int]:
        (images, _, height, width), _, _, scale = self.operands[0]
        return images, scale * height, scale * width

    def output_shape(self) -> tuple[int, int, int, int]:
        images, height, width = self.input_size()
        return images, self.outputs, *self.geometry.output_size(height, width)

    def chip(self) -> Chip:
        has_warp_groups = devices.capability(self.device) // 10 == 9
        return Chip(self.dtype.itemsize, self.precision, devices.shared_memory(self.device), has_warp_groups)

    def window(self) -> Window:
        inputs, (kernel, stride, padding, _, _) = sum(shape[1] for shape, *_ in self.operands), self.geometry
        is_pointwise = self.geometry[:3] == POINTWISE[:3] and all(scale == 1 for *_, scale in self.operands)
        columns = kernel[0] * kernel[1] * inputs
        return Window(inputs, self.outputs, *kernel, *stride, *padding, columns, is_pointwise)

    def is_activated(self) -> bool:
        return any(settings for _, _, settings, _ in self.operands)

    def spans(self, layouts: Sequence[Layout | None]) -> Parts[Span] | None:
        """Of maps that are shaped like the operands."""
        shapes, _, _, scales = zip(*self.operands, strict=True)
        return _spans(shapes, layouts, scales)

    def norms(self) -> Parts[Norm] | None:
        shapes, _, settings, _ = zip(*self.operands, strict=True)
        return norms_of([shape[1] for shape in shapes], settings)

    def share_spans(self, widths: Sequence[int], layouts: Sequence[Layout | None]) -> Parts[Span] | None:
        images, _, height, width = self.output_shape()
        return _spans([(images, channels, height, width) for channels in widths], layouts, [1] * len(widths))


def parts_of(members: Iterable[Part]) -> Parts[Part] | None:
    return Parts(tuple(members)) or None


def ranges(widths: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(widths, initial=0)))


def _spans(
    shapes: Sequence[tuple[int, ...]], layouts: Sequence[Layout | None], scales: Sequence[int]
) -> Parts[Span] | None:
    """Of the parts that have layouts."""
    rows = zip(ranges([shape[1] for shape in shapes]), shapes, layouts, scales, strict=True)
    return parts_of(
        _span(*own, pixel_step(shape, layout[0]), scale, layout[1])
        for own, shape, layout, scale in rows
        if layout
    )


def _span(start: int, stop: int, step: int, scale: int, is_aligned: bool) -> Span:
    return Span(start, stop, step, scale, is_aligned and start % 8 == step % 8 == 0)


def dense(start: int, stop: int, scale: int = 1) -> Span:
    """Of a new map."""
    return _span(start, stop, stop - start, scale, True)


def norms_of(widths: Sequence[int], settings: Sequence[Settings | None]) -> Parts[Norm] | None:
    if not any(settings):
        return None
    rows = zip(ranges(widths), (own or (0.0, 0, 0.0) for own in settings), strict=True)
    return parts_of(
        Norm(*own, float(epsilon), ACTIVATIONS[act], float(slope)) for own, (epsilon, act, slope) in rows
    )
