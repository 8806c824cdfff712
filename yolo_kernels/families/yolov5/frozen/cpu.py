"""A frozen head on the CPU: from its features to decoded rows, with no logits in between."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....conv import operands
from ....conv.cpu import pack
from ....conv.output_pool import OutputPool
from ....kernels.convolver import POINTWISE
from ....kernels.interfaces import CpuConvKernels
from ....ops.decode import check_size
from ....ops.nms import OP as NMS
from ....runtime.dispatch import is_traced
from ....runtime.target_checks import readable
from ..params import HeadParams

_OBJECTNESS = 4


class Linear(NamedTuple):
    """A 1 x 1 convolution. Like the next two, it mirrors a struct of csrc/frozen.h."""

    packed: Tensor
    bias: Tensor
    algorithm: int


class Level(NamedTuple):
    features: Tensor
    anchors: list[Linear]
    """The part of the level's convolution that makes each anchor's row."""
    objectness: Linear
    """The part that makes every anchor's objectness."""
    logits: Tensor | None
    """Where to keep a contiguous copy of the logits, if anywhere."""


class Head(NamedTuple):
    levels: list[Level]
    anchors: Tensor
    strides: Tensor
    classic: bool


class CpuHead:
    def __init__(self, params: HeadParams) -> None:
        self._weights, self._biases = params.weights, params.biases
        self._anchors, self._strides, self._classic = params.anchors, params.strides, params.classic
        self._channels = len(self._biases[0]) // self._anchors.shape[1]
        self._linears: dict[tuple[CpuConvKernels, torch.dtype], list[tuple[list[Linear], Linear]]] = {}
        self._results = OutputPool()

    def __call__(
        self,
        features: Sequence[Tensor],
        threshold: float | None = None,
        decoded: Tensor | None = None,
        logits: Sequence[Tensor] = (),
    ) -> Tensor | None:
        """The decoded rows, or None if the kernels cannot make them.

        With a `threshold`, only the rows whose objectness is above it, in order, and then zeros. bfloat16
        features are multiplied in that precision, and the logits are float32 all the same.
        With no threshold, the caller may give contiguous tensors to fill, for the rows and the logits.
        """
        kernels = NMS.select(features[0]).cpu_conv
        if kernels is None or not self._fits(features):
            return None
        images = len(features[0])
        rows = self._anchors.shape[1] * sum(x.shape[2] * x.shape[3] for x in features)
        check_size(rows, self._channels)
        if (key := (kernels, features[0].dtype)) not in self._linears:
            self._linears[key] = [
                self._split(*key, *own) for own in zip(self._weights, self._biases, strict=True)
            ]
        levels = [
            Level(operands.dense(x), anchors, objectness, copy)
            for x, (anchors, objectness), copy in itertools.zip_longest(features, self._linears[key], logits)
        ]
        head, passed, counts = Head(levels, self._anchors, readable(self._strides), self._classic), None, None
        if threshold is not None:
            passed = features[0].new_empty((images, rows), dtype=torch.int32)
            counts = passed.new_empty(images)
            kernels.screen(head, threshold, passed, counts)
            rows = max(counts.tolist())
        if decoded is None:
            decoded = self._results.take((images, rows, self._channels))
        if rows:
            kernels.predict(head, passed, counts, decoded)
        return decoded

    def _fits(self, features: Sequence[Tensor]) -> bool:
        return len(features) == len(self._weights) and all(
            not is_traced(x)
            and x.is_cpu
            and x.dtype in (torch.float32, torch.bfloat16)
            and weight.dtype == self._anchors.dtype == torch.float32
            and x.dim() == 4
            and x.numel() > 0
            and x.shape[:2] == (len(features[0]), weight.shape[1])
            for x, weight in zip(features, self._weights, strict=True)
        )

    def _split(
        self, kernels: CpuConvKernels, precision: torch.dtype, weight: Tensor, bias: Tensor
    ) -> tuple[list[Linear], Linear]:
        def linear(outputs: slice) -> Linear:
            part = weight[outputs]
            algorithm = kernels.choose_algorithm(part, POINTWISE, (1, 1, 1), True, precision)
            return Linear(
                pack(kernels, part, [len(part)], algorithm).values, bias[outputs].contiguous(), algorithm
            )

        step = self._channels
        by_anchor = [linear(slice(first, first + step)) for first in range(0, len(bias), step)]
        return by_anchor, linear(slice(_OBJECTNESS, None, step))
