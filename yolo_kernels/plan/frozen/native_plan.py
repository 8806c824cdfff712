"""A frozen plan at one input size as a single native call, with its feature maps in a workspace."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ...conv.arenas import Workspace
from ...conv.cpu import CpuConv
from ...runtime.layout import conform
from ..bind import BoundPlan
from ..fusion import fuse_residuals
from ..native import NativeBuilder

_PIXELS_PER_PASS = 640 * 640  # smaller images go through together, and share each read of the weights
_IMAGE_CHANNELS = 4  # a convolution reads up to so many planes as fast as they could be transposed


def _take_map(memory: Workspace, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return memory.take(name, shape, channels_last=True)
    (images, channels, height, width), size = shape, math.prod(shape)
    values = memory.take(name, (math.ceil(size * dtype.itemsize / torch.float32.itemsize),)).view(dtype)
    return values[:size].view(images, height, width, channels).permute(0, 3, 1, 2)


class NativePlan:
    def __init__(self, native: NativeBuilder) -> None:
        plan, shapes = native.plan, native.schedule.shapes
        views, self._floats = native.layout()
        self._plan, self._images_per_pass = plan, native.images
        self._output_shapes = [shapes[step.outputs[0]] for step in plan.outputs]
        self._output_dtype = native.output_dtype
        self._may_be_planar = [
            position not in native.channels_last and sum(plan.widths(step.outputs)) <= _IMAGE_CHANNELS
            for position, step in enumerate(plan.inputs)
        ]
        self._steps = native.steps  # the native call only points to their tensors
        self._run = native.conv.kernels.bind_network(views, native.steps)

    @staticmethod
    def build(
        bound: BoundPlan,
        conv: CpuConv,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> "NativePlan | None":
        """None unless every step has a native form, and all inputs have one batch size.

        The dtypes are `NativeBuilder`'s.
        """
        schedule = bound.schedule
        if schedule.dtype == torch.float16 or len({shape[0] for shape in schedule.shapes.values()}) > 1:
            return None
        images, _, height, width = schedule.shapes[bound.plan.inputs[0].outputs[0]]
        images_per_pass = max(1, min(images, _PIXELS_PER_PASS // (height * width)))
        fused = bound._replace(plan=fuse_residuals(bound.plan))
        native = NativeBuilder(fused, conv, images_per_pass, dtype, output_dtype)
        return NativePlan(native) if all(step.emit(native) for step in native.plan.steps) else None

    def __call__(self, inputs: Sequence[Tensor], memory: Workspace, for_outputs: Workspace) -> list[Tensor]:
        inputs = [
            x if may_be_planar and x.is_contiguous() else conform(x, True)
            for x, may_be_planar in zip(inputs, self._may_be_planar, strict=True)
        ]
        outputs = [
            _take_map(for_outputs, (self._plan, position), shape, self._output_dtype)
            for position, shape in enumerate(self._output_shapes)
        ]
        images, threads = len(inputs[0]), torch.get_num_threads()
        threads = threads if images >= threads * self._images_per_pass else 1
        workspace = memory.take("workspace", (threads, self._images_per_pass, self._floats))
        self._run([*inputs, *outputs], workspace)
        return outputs
