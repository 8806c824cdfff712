"""The detection head, and the decoding of its logits into boxes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

# The biases start out expecting this many objects in a square image of this side.
_PRIOR_OBJECTS = 8
_PRIOR_IMAGE_SIDE = 640

_LARGEST_CLASSIC_SCALE = 1000


def decode(levels: Sequence[Tensor], anchors: Tensor, strides: Tensor, classic: bool = False) -> Tensor:
    """Turn each level's (batch, anchors, height, width, 5 + nc) logits into (batch, rows, 5 + nc).

    A row holds a box's centre and size in pixels, its objectness and its class probabilities. Rows go by
    level, anchor, y and x. `anchors` is (levels, anchors, 2), in grid units.
    """
    rows = []
    for level, logits in enumerate(levels):
        y, x = (torch.arange(size, dtype=anchors.dtype, device=logits.device) for size in logits.shape[2:4])
        cells = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
        probabilities = logits.sigmoid()
        if classic:
            centres = probabilities[..., :2] + cells
            scales = logits[..., 2:4].exp().clamp(max=_LARGEST_CLASSIC_SCALE)
        else:
            centres = 2 * probabilities[..., :2] + (cells - 0.5)
            scales = (2 * probabilities[..., 2:4]) ** 2
        sizes = scales * (anchors[level, :, None, None] * strides[level])
        rows.append(torch.cat([centres * strides[level], sizes, probabilities[..., 4:]], -1).flatten(1, 3))
    return torch.cat(rows, 1)


class Detect(nn.Module):
    """One 1 x 1 convolution per level, to a box, an objectness and `nc` classes for each anchor.

    Returns the list of logits in training, `(decoded, logits)` in evaluation, and `(decoded,)` when
    `export` is set. It takes each level's anchors as a flat list of widths and heights in pixels, and
    keeps them in grid units. `classic` selects the exponential decode of the original YOLOv3.
    """

    anchors: Tensor
    stride: Tensor
    export = False

    def __init__(
        self,
        nc: int,
        anchors: Sequence[Sequence[float]],
        in_channels: Sequence[int],
        strides: Sequence[float],
        classic: bool = False,
    ) -> None:
        super().__init__()
        self.nc = nc
        self.no = 5 + nc
        self.nl = len(anchors)
        self.na = len(anchors[0]) // 2
        self.classic = classic
        self.register_buffer("stride", torch.tensor(strides, dtype=torch.float32), persistent=False)
        pixels = torch.tensor(anchors, dtype=torch.float32).reshape(self.nl, self.na, 2)
        self.register_buffer("anchors", pixels / self.stride[:, None, None])
        self.m = nn.ModuleList(map(self._predictor, in_channels, strides))

    def _predictor(self, in_channels: int, stride: float) -> nn.Conv2d:
        conv = nn.Conv2d(in_channels, self.na * self.no, 1)
        assert conv.bias is not None
        bias = conv.bias.detach().view(self.na, self.no)
        bias[:, 4] += math.log(_PRIOR_OBJECTS * (stride / _PRIOR_IMAGE_SIDE) ** 2)
        bias[:, 5:] += math.log(0.6 / (self.nc - 0.99999))
        return conv

    def forward(self, x: Sequence[Tensor]) -> list[Tensor] | tuple[Tensor, list[Tensor]] | tuple[Tensor]:
        levels = []
        for conv, features in zip(self.m, x, strict=True):
            batch, _, height, width = features.shape
            logits = conv(features).reshape(batch, self.na, self.no, height, width)
            levels.append(logits.permute(0, 1, 3, 4, 2).contiguous())
        if self.training:
            return levels
        decoded = decode(levels, self.anchors, self.stride, self.classic)
        return (decoded,) if self.export else (decoded, levels)
