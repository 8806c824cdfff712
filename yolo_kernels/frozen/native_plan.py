"""A program at one input size as a single native call, with its maps laid out in a workspace."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..conv.arenas import ALIGNMENT, Workspace
from ..conv.cpu import PrepackedCpuConv, takes
from ..plan.bind import BoundPlan
from ..plan.inference import Weights, place
from ..plan.ir import Convolve, Input, Output, Plan, Pool

_PIXELS_PER_PASS = 640 * 640  # smaller images go through together, and share each read of the weights
_IMAGE_CHANNELS = 4  # a convolution reads up to so many planes as fast as they could be transposed
_NONE = -1


def can_run(job: BoundPlan) -> bool:
    """Whether every step has a kernel, and each output can be written where it is wanted."""
    if len({shape[0] for shape in job.shapes.values()}) > 1:  # an odd layer has changed the batch size
        return False
    plan = place(job.plan).plan
    returned = [step.sources for step in plan.steps if isinstance(step, Output)]
    written = {
        ((map, 1),) for step in plan.steps if isinstance(step, Convolve | Pool) for map in step.outputs
    }
    return len(written.intersection(returned)) == len(returned) and all(
        takes(job.units[step.units[0]].weight, step.geometry)
        if isinstance(step, Convolve)
        else isinstance(step, Input | Pool | Output)
        for step in plan.steps
    )


def _offsets(plan: Plan, sizes: dict[int, int]) -> tuple[dict[int, int], int]:
    """Where the maps that have sizes go, and the room that they need.

    A map replaces only one of its own size. Each thread then writes the cache lines that it wrote before,
    and does not have to take them from another core.
    """
    offsets: dict[int, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for step, finished in zip(plan.steps, plan.last_reads, strict=True):
        for map in filter(sizes.__contains__, step.outputs):
            if not free[size := sizes[map]]:
                free[size].append(end)
                end += size + -size % ALIGNMENT
            offsets[map] = free[size].pop()
        for map in filter(sizes.__contains__, sorted(finished)):
            free[sizes[map]].append(offsets[map])
    return offsets, end


class NativePlan:
    def __init__(self, job: BoundPlan, weights: Callable[[BoundPlan, Convolve], Weights]) -> None:
        """`weights` must keep what it returns."""
        assert isinstance(job.convolver, PrepackedCpuConv)
        self._job, (plan, residuals, _) = job, place(job.plan)
        inputs = [step.outputs[0] for step in plan.steps if isinstance(step, Input)]
        outputs = [step.sources[0].map for step in plan.steps if isinstance(step, Output)]
        tensors = {map: position for position, map in enumerate(inputs + outputs)}
        inner = [map for map in plan.producers if map not in tensors and map not in plan.outputs]
        offsets, self._floats = _offsets(plan, {map: math.prod(job.shapes[map][1:]) for map in inner})
        images, _, height, width = job.shapes[inputs[0]]
        self._group = max(1, min(images, _PIXELS_PER_PASS // (height * width)))
        self._output_shapes = [(images, *job.shapes[map][2:], job.shapes[map][1]) for map in outputs]
        self._may_be_planar = [job.shapes[map][1] <= _IMAGE_CHANNELS for map in inputs]

        steps: list[Any] = []
        for step in plan.steps:
            if isinstance(step, Pool):
                self._needs_channels_last(inputs, step.sources[0].map)
                steps.append((step.sources[0].map, step.outputs[0], step.sizes, step.chained))
            elif isinstance(step, Convolve):
                sources, (weight, norms) = list(step.sources), weights(job, step)
                residual = sources.pop().map if step.outputs[0] in residuals else _NONE
                self._needs_channels_last(inputs, residual)
                shares = [job.shapes[map][1] for map in step.outputs]
                size = self._group, *job.shapes[step.outputs[0]][2:]
                values, algorithm = job.convolver.packed(weight, step.geometry, shares, size)
                results = list(zip(step.outputs, norms, strict=True))
                steps.append((sources, results, residual, values, step.geometry[:3], algorithm))
        places = [
            (tensors.get(map, _NONE), offsets.get(map, 0), *job.shapes[map][1:])
            for map in range(len(job.shapes))
        ]
        self._run = job.kernels.bind_network(places, steps)

    def _needs_channels_last(self, inputs: list[int], map: int) -> None:
        if map in inputs:
            self._may_be_planar[inputs.index(map)] = False

    def __call__(self, inputs: Sequence[Tensor], memory: Workspace, for_outputs: Workspace) -> list[Tensor]:
        inputs = [
            x if may_be_planar and x.is_contiguous() else self._job.admit(x)
            for x, may_be_planar in zip(inputs, self._may_be_planar, strict=True)
        ]
        outputs = [
            for_outputs.take((self._job.plan, position), shape).permute(0, 3, 1, 2)
            for position, shape in enumerate(self._output_shapes)
        ]
        images, threads = len(inputs[0]), torch.get_num_threads()
        threads = threads if images >= threads * self._group else 1
        self._run([*inputs, *outputs], memory.take("workspace", (threads, self._group, self._floats)))
        return outputs
