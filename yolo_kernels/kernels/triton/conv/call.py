"""A convolution's call without its tensors: the key of its plans, and the source of their constants."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ... import devices
from ...convolver import POINTWISE, Geometry
from ..normalization import IDENTITY, Settings
from .implicit_gemm import Window
from .parts import Norm, Part, Parts, Span
from .tiling import Chip


class Layout(NamedTuple):
    """How a channels-last map lies in memory."""

    step: int
    is_aligned: bool
    """16 divides its address."""


class PartSpec(NamedTuple):
    """One operand or output group."""

    channels: int
    settings: Settings | None = None
    """Of its normalisation and activation, if it has them."""
    scale: int = 1


class Side(NamedTuple):
    """All the input channels or all the output channels, part by part."""

    parts: Sequence[PartSpec]

    @property
    def channels(self) -> int:
        return sum(part.channels for part in self.parts)

    def ranges(self) -> list[range]:
        edges = itertools.accumulate((part.channels for part in self.parts), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def dense(self) -> list[Layout]:
        """The layouts of a new map for each part."""
        return [Layout(part.channels, True) for part in self.parts]

    def spans(self, layouts: Sequence[Layout | None]) -> Parts[Span] | None:
        """The spans of one map per part. A part whose layout is None is left out."""
        return _parts_of(
            Span(
                own.start,
                own.stop,
                layout.step,
                part.scale,
                layout.is_aligned and own.start % 8 == layout.step % 8 == 0,
            )
            for own, part, layout in zip(self.ranges(), self.parts, layouts, strict=True)
            if layout
        )

    def norms(self) -> Parts[Norm] | None:
        return _parts_of(
            Norm(own.start, own.stop, settings.activation, settings.negative_slope)
            for own, settings in zip(self.ranges(), self._settings(), strict=False)
        )

    def epsilons(self) -> tuple[float, ...] | None:
        return tuple(settings.epsilon for settings in self._settings()) or None

    def _settings(self) -> list[Settings]:
        """Empty if no part has a norm."""
        settings = [part.settings for part in self.parts]
        return [own or IDENTITY for own in settings] if any(settings) else []


def _parts_of(members: Iterable[Part]) -> Parts[Part] | None:
    return Parts(tuple(members)) or None


class Call(NamedTuple):
    """What all plans of a call depend on."""

    device: torch.device
    dtype: torch.dtype
    precision: str
    geometry: Geometry
    outputs: int
    input_size: tuple[int, int, int]
    """Images, height and width, after upsampling."""
    operands: tuple[PartSpec, ...]
    layouts: tuple[Layout, ...]

    def output_shape(self) -> tuple[int, int, int, int]:
        images, height, width = self.input_size
        return images, self.outputs, *self.geometry.output_size(height, width)

    def chip(self) -> Chip:
        has_warp_groups = devices.capability(self.device) // 10 == 9
        return Chip(self.dtype.itemsize, self.precision, devices.shared_memory(self.device), has_warp_groups)

    def window(self) -> Window:
        inputs, geometry = Side(self.operands).channels, self.geometry
        is_pointwise = geometry == POINTWISE and all(operand.scale == 1 for operand in self.operands)
        columns = math.prod(geometry.kernel) * inputs
        sizes = *geometry.kernel, *geometry.stride, *geometry.padding
        return Window(inputs, self.outputs, *sizes, columns, is_pointwise)

    def is_activated(self) -> bool:
        return any(operand.settings for operand in self.operands)
