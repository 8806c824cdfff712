"""A known head with constant weights: from its features to decoded rows, or to boxes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import ops
from ....kernels.convolver import POINTWISE
from ....plan.builder import Builder
from ....plan.frozen.frozen_plan import FrozenPlan
from ....plan.params import ConvParams
from ....reference.head_loss import by_anchor
from ..params import HeadParams
from .cpu import CpuHead

_LOGIT_ALIGNMENT = 8  # channels: the usual 255 would rule out wide loads and stores


class FrozenDetect:
    """A float32 head on a CPU is one kernel that writes no logits. Any other is a plan, then an op."""

    takes_16_bit_features = True
    """Their dtype is then the precision of its convolutions."""

    def __init__(self, params: HeadParams) -> None:
        self._params, self._on_cpu = params, CpuHead(params)
        builder, padded, logits = Builder(), [], []
        for weight, bias in zip(params.weights, params.biases, strict=True):
            padding = 0, -len(weight) % _LOGIT_ALIGNMENT
            padded.append(ConvParams(F.pad(weight, (0, 0) * 3 + padding), F.pad(bias, padding)))
            logits.append(builder.convolve(builder.input(weight.shape[1]), POINTWISE, len(padded[-1].weight)))
        self._plan, self._padded = builder.finish(logits), padded
        self._convolutions: dict[torch.dtype, FrozenPlan] = {}

    def decoded(self, features: Sequence[Tensor], threshold: float | None = None) -> Tensor:
        if (rows := self._on_cpu(features, threshold)) is not None:
            return rows
        return ops.decode(
            self.logits(features), self._params.anchors, self._params.strides, self._params.classic
        )

    def boxes(self, features: Sequence[Tensor], options: dict[str, Any]) -> ops.PaddedBoxes:
        if (rows := self._on_cpu(features, options["conf_thres"])) is not None:
            return ops.nms(rows, **options)
        params = self._params
        return ops.nms_from_logits(
            self.logits(features), params.anchors, params.strides, classic=params.classic, **options
        )

    def logits(self, features: Sequence[Tensor]) -> list[Tensor]:
        outputs, anchors = len(self._params.biases[0]), self._params.anchors.shape[1]
        if (dtype := features[0].dtype) not in self._convolutions:
            self._convolutions.setdefault(dtype, FrozenPlan(self._plan, self._padded, dtype))
        return [by_anchor(x[:, :outputs], anchors) for x in self._convolutions[dtype](features)]
