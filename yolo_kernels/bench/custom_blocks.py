"""Blocks that people add to YOLOv5, written from their papers in the usual style."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import Bottleneck, Conv, Detect
from ..models.head import decode


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, reduction: int = 8) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        hidden = max(channels // reduction, 4)
        self.gate = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(True), nn.Linear(hidden, channels), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, _, _ = x.size()
        return x * self.gate(self.pool(x).view(batch, channels)).view(batch, channels, 1, 1).expand_as(x)


class Cbam(nn.Module):
    """Channel attention, then spatial attention."""

    def __init__(self, channels: int, reduction: int = 8) -> None:
        super().__init__()
        hidden = max(channels // reduction, 4)
        self.average, self.largest = nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1)
        self.mix = nn.Sequential(
            nn.Conv2d(channels, hidden, 1, bias=False), nn.ReLU(), nn.Conv2d(hidden, channels, 1, bias=False)
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x * torch.sigmoid(self.mix(self.average(x)) + self.mix(self.largest(x)))
        summary = torch.cat([torch.mean(x, dim=1, keepdim=True), torch.max(x, dim=1, keepdim=True)[0]], dim=1)
        return x * torch.sigmoid(self.spatial(summary))


class CoordinateAttention(nn.Module):
    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = max(channels // reduction, 8)
        self.rows, self.columns = nn.AdaptiveAvgPool2d((None, 1)), nn.AdaptiveAvgPool2d((1, None))
        self.mix = nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.BatchNorm2d(hidden), nn.Hardswish())
        self.row_gate, self.column_gate = nn.Conv2d(hidden, channels, 1), nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.mix(torch.cat([self.rows(x), self.columns(x).permute(0, 1, 3, 2)], dim=2))
        rows, columns = torch.split(mixed, list(x.shape[2:]), dim=2)
        return x * self.column_gate(columns.permute(0, 1, 3, 2)).sigmoid() * self.row_gate(rows).sigmoid()


class WeightedConcat(nn.Module):
    """BiFPN's fusion, with a learned weight for each input."""

    def __init__(self, inputs: int = 2) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(inputs))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        weights = self.weights / (self.weights.sum() + 1e-4)
        return torch.cat([weights[index] * x for index, x in enumerate(maps)], 1)


class C2f(nn.Module):
    def __init__(self, inputs: int, outputs: int, repeats: int, shortcut: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = Conv(inputs, 2 * half), Conv((2 + repeats) * half, outputs)
        self.blocks = nn.ModuleList(
            Bottleneck(half, half, shortcut, 1, 1.0, kernel_sizes=(3, 3)) for _ in range(repeats)
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return self.leave(torch.cat(maps, 1))


class RenamedC3(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.deep, self.shallow, self.merge = nn.Sequential(block.cv1, block.m), block.cv2, block.cv3

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat((self.deep(x), self.shallow(x)), dim=1))


class InvertedResidual(nn.Module):
    """MobileNet's block, of bare PyTorch layers."""

    def __init__(
        self, inputs: int, outputs: int, stride: int = 1, kernel: int = 3, expansion: int = 4
    ) -> None:
        super().__init__()
        hidden = expansion * inputs
        self.has_shortcut = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *(nn.Conv2d(inputs, hidden, 1, bias=False), nn.BatchNorm2d(hidden), nn.ReLU6(True)),
            nn.Conv2d(hidden, hidden, kernel, stride, kernel // 2, groups=hidden, bias=False),
            *(nn.BatchNorm2d(hidden), nn.Hardswish(True)),
            *(nn.Conv2d(hidden, outputs, 1, bias=False), nn.BatchNorm2d(outputs)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.has_shortcut else self.layers(x)


class ResNetBlock(nn.Module):
    """Its convolutions have biases, and its activation follows an in-place sum."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, half, 1), nn.BatchNorm2d(half), nn.GELU()),
            *(nn.Conv2d(half, outputs, 3, padding=1), nn.BatchNorm2d(outputs)),
        )
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        out = self.body(x)
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


class _Branches(nn.Module):
    def __init__(self, channels: int, width: int, anchors: int, classes: int) -> None:
        super().__init__()
        self.stem = Conv(channels, width)
        self.box = nn.Sequential(Conv(width, width, 3), nn.Conv2d(width, anchors * 5, 1))
        self.cls = nn.Sequential(Conv(width, width, 3), nn.Conv2d(width, anchors * classes, 1))

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        return [self.box(x), self.cls(x)]


class DecoupledHead(nn.Module):
    """As in YOLOX, boxes and classes have convolutions of their own."""

    anchors: Tensor
    stride: Tensor

    def __init__(self, head: Detect) -> None:
        super().__init__()
        self.nc, self.nl, self.na = head.nc, head.nl, head.na
        self.register_buffer("anchors", head.anchors)
        self.register_buffer("stride", head.stride)
        widths: list[Any] = [conv.in_channels for conv in head.m]
        self.levels = nn.ModuleList(_Branches(width, widths[0], self.na, self.nc) for width in widths)

    def forward(self, maps: Sequence[Tensor]) -> Any:
        levels = []
        for branches, x in zip(self.levels, maps, strict=True):
            parts = [part.reshape(len(x), self.na, -1, *x.shape[2:]) for part in branches(x)]
            levels.append(torch.cat(parts, 2).permute(0, 1, 3, 4, 2).contiguous())
        return levels if self.training else (decode(levels, self.anchors, self.stride), levels)
