"""Turns a plan into the steps of one native call on the CPU. csrc/ has a struct for each record here.

The steps name their feature maps by number. Each is a view of some channels of one of the caller's tensors,
or of a buffer in a workspace.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..conv.arenas import ALIGNMENT
from ..conv.cpu import CpuConv
from ..kernels.arguments import Normalization
from ..kernels.convolver import ConvProblem, Geometry
from .bind import BoundPlan
from .ir import Source, Step
from .passes.base import Pass

_NONE = -1
_LEAST_GROUP_CHANNELS = 8  # narrower groups would leave most of a register idle


class MapView(NamedTuple):
    tensor: int
    """The position among the caller's inputs and outputs, or -1 for a buffer."""
    offset: int
    """Of a buffer in the workspace, in floats for one image. Until `layout`, it is the buffer's number."""
    channels: int
    height: int
    width: int
    start: int
    stop: int
    dtype: torch.dtype = torch.float32

    def narrow(self, start: int, stop: int) -> "MapView":
        return self._replace(start=self.start + start, stop=self.start + stop)

    def split(self, widths: Sequence[int]) -> list["MapView"]:
        return [self.narrow(*edges) for edges in itertools.pairwise(itertools.accumulate(widths, initial=0))]


class ConvolutionStep(NamedTuple):
    sources: list[tuple[int, int]]
    outputs: list[tuple[int, Normalization]]
    residual: int
    packed: Tensor
    geometry: Geometry
    algorithm: int


class PoolStep(NamedTuple):
    source: int
    output: int
    kernel_sizes: tuple[int, ...]
    chained: bool


class ElementwiseStep(NamedTuple):
    """output = activation(norm(upsample(source))) + residual."""

    source: int
    scale: int
    norm: Normalization | None
    residual: int
    output: int


class NativeBuilder(Pass):
    """Each step's `emit` adds to `steps`. Convolutions are packed for `images` images at a time.

    Buffers have `dtype` and outputs have `output_dtype`, each the plan's own by default. A convolution takes
    any mix of dtypes, and other steps get a converted copy.
    """

    def __init__(
        self,
        bound: BoundPlan,
        conv: CpuConv,
        images: int,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(bound, bound.tensors)
        self.conv, self.images = conv, images
        self.dtype, self.output_dtype = dtype or self.schedule.dtype, output_dtype or self.schedule.dtype
        self.steps: list[ConvolutionStep | PoolStep | ElementwiseStep] = []
        self.views: dict[int, MapView] = {}
        self.channels_last: set[int] = set()
        """The caller's tensors that some kernel cannot read if they are planar."""
        self._numbers: dict[MapView, int] = {}
        self._uses: dict[int, list[int]] = defaultdict(list)  # the steps that use each buffer
        self._sizes: list[int] = []

        for position, step in enumerate(self.plan.inputs + self.plan.outputs):
            _, _, height, width = self.schedule.shapes[step.outputs[0]]
            channels = sum(self.plan.widths(step.outputs))
            own = self.schedule.dtype if position < len(self.plan.inputs) else self.output_dtype
            self._place(step.outputs, MapView(position, 0, channels, height, width, 0, channels, own))
        # A tensor that is returned is written straight to its place in the first output that holds it.
        self._returned: dict[int, MapView] = {}
        for step in reversed(self.plan.outputs):
            parts = self.views[step.outputs[0]].split([source.channels for source in step.sources])
            pairs = zip(step.sources, parts, strict=True)
            self._returned |= {source.tensor_id: part for source, part in pairs if source.scale == 1}

    def _place(self, tensor_ids: Sequence[int], whole: MapView) -> MapView:
        self.views.update(zip(tensor_ids, whole.split(self.plan.widths(tensor_ids)), strict=True))
        return whole

    def _buffer(self, channels: int, height: int, width: int, dtype: torch.dtype) -> MapView:
        self._sizes.append(math.ceil(channels * height * width * dtype.itemsize / torch.float32.itemsize))
        return MapView(_NONE, len(self._sizes) - 1, channels, height, width, 0, channels, dtype)

    def _returned_view(self, tensor_ids: Sequence[int]) -> MapView | None:
        return self._returned.get(tensor_ids[0]) if len(tensor_ids) == 1 else None

    def destination(self, tensor_ids: Sequence[int]) -> MapView:
        """Where to write these tensors, side by side."""
        _, _, height, width = self.schedule.shapes[tensor_ids[0]]
        channels = sum(self.plan.widths(tensor_ids))
        view = self._returned_view(tensor_ids) or self._buffer(channels, height, width, self.dtype)
        return self._place(tensor_ids, view)

    def use(self, view: MapView | None, may_be_planar: bool = False) -> int:
        """The number of a view that the next step reads or writes."""
        if view is None:
            return _NONE
        if view.tensor == _NONE:
            self._uses[view.offset].append(len(self.steps))
        elif not may_be_planar:
            self.channels_last.add(view.tensor)
        return self._numbers.setdefault(view, len(self._numbers))

    def elementwise(
        self,
        x: MapView,
        out: MapView,
        scale: int = 1,
        norm: Normalization | None = None,
        residual: MapView | None = None,
    ) -> None:
        if residual is not None and residual.dtype != out.dtype:
            converted = self._buffer(out.stop - out.start, out.height, out.width, out.dtype)
            self.elementwise(residual, converted)
            residual = converted
        self.steps.append(ElementwiseStep(self.use(x), scale, norm, self.use(residual), self.use(out)))

    def write(self, sources: Sequence[Source], out: MapView) -> None:
        """Concatenate the sources in `out`, unless they are there already."""
        for source, part in zip(sources, out.split([source.channels for source in sources]), strict=True):
            if self.views[source.tensor_id] != part:
                self.elementwise(self.views[source.tensor_id], part, source.scale)

    def concatenated(self, step: Step) -> MapView:
        """The step's sources as one view, in the dtype of its destination."""
        first, scale = self.views[step.sources[0].tensor_id], step.sources[0].scale
        dtype = self.output_dtype if self._returned_view(step.outputs) else self.dtype
        if len(step.sources) == scale == 1 and first.dtype == dtype:
            return first
        channels = sum(own.channels for own in step.sources)
        out = self._buffer(channels, scale * first.height, scale * first.width, dtype)
        self.write(step.sources, out)
        return out

    def convolve(
        self,
        sources: Sequence[tuple[MapView, int]],
        weight: Tensor,
        geometry: Geometry,
        outputs: Sequence[tuple[MapView, Normalization]],
        residual: MapView | None,
    ) -> bool:
        """Returns False if there is no kernel for it."""
        widths, first = [out.stop - out.start for out, _ in outputs], outputs[0][0]
        problem = ConvProblem(geometry, weight.dtype, weight.shape[1] * geometry.groups, tuple(widths))
        if not self.conv.supports(problem):
            return geometry.groups > 1 and self._convolve_in_parts(
                sources, weight, geometry, outputs, residual
            )
        values, algorithm = self.conv.packed(
            weight, geometry, widths, (self.images, first.height, first.width)
        )
        reads = [(self.use(view, may_be_planar=geometry.groups == 1), scale) for view, scale in sources]
        writes = [(self.use(out), norm) for out, norm in outputs]
        self.steps.append(ConvolutionStep(reads, writes, self.use(residual), values, geometry, algorithm))
        return True

    def _convolve_in_parts(
        self,
        sources: Sequence[tuple[MapView, int]],
        weight: Tensor,
        geometry: Geometry,
        outputs: Sequence[tuple[MapView, Normalization]],
        residual: MapView | None,
    ) -> bool:
        """A grouped convolution as one step for each group, or a depthwise one as one for each output."""
        rows, columns = weight.shape[0] // geometry.groups, weight.shape[1]
        is_depthwise = rows == columns == 1
        if is_depthwise and len(outputs) == 1:  # it has no smaller parts
            return False
        if geometry.dilation != (1, 1) or (rows < _LEAST_GROUP_CHANNELS and not is_depthwise):
            return False
        first = 0
        for out, norm in outputs:
            last = first + out.stop - out.start
            edges = (
                {first, last} if is_depthwise else {first, last, *range(first + -first % rows, last, rows)}
            )
            for start, stop in itertools.pairwise(sorted(edges)):
                groups = range(start // rows, (stop - 1) // rows + 1)
                own = _narrowed(sources, groups.start * columns, groups.stop * columns)
                within = slice(start - first, stop - first)
                vectors: dict[str, Any] = {
                    name: x[within] for name, x in norm._asdict().items() if isinstance(x, Tensor)
                }
                result = out.narrow(within.start, within.stop), norm._replace(**vectors)
                added = residual and residual.narrow(start, stop)
                part = geometry._replace(groups=len(groups))
                if not self.convolve(own, weight[start:stop], part, [result], added):
                    return False
            first = last
        return True

    def layout(self) -> tuple[list[MapView], int]:
        """The views in order, and the floats that the workspace needs for one image.

        A buffer replaces only one of its own size. Each thread then writes the cache lines that it wrote
        before, and does not have to take them from another core.
        """
        events = sorted(
            (uses[-1 if is_end else 0], is_end, buffer)
            for buffer, uses in self._uses.items()
            for is_end in (False, True)
        )
        offsets: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        end = 0
        for _, is_end, buffer in events:
            size = self._sizes[buffer]
            if is_end:
                free[size].append(offsets[buffer])
            elif free[size]:
                offsets[buffer] = free[size].pop()
            else:
                offsets[buffer], end = end, end + ALIGNMENT * math.ceil(size / ALIGNMENT)
        views = [
            own._replace(offset=offsets[own.offset]) if own.tensor == _NONE else own for own in self._numbers
        ]
        return views, end


def _narrowed(sources: Sequence[tuple[MapView, int]], start: int, stop: int) -> list[tuple[MapView, int]]:
    """Some channels of a concatenation."""
    narrowed = []
    for view, scale in sources:
        width = view.stop - view.start
        if start < width and stop > 0:
            narrowed.append((view.narrow(max(start, 0), min(stop, width)), scale))
        start, stop = start - width, stop - width
    return narrowed
