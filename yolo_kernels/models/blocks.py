"""The blocks of standard YOLOv5 and YOLOv3.

The names of children are fixed by upstream's state-dict keys, and the order of positional arguments by
its YAML format.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Size = int | tuple[int, int]


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def _pair(size: Size) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _same_padding(kernel_size: Size, dilation: Size) -> tuple[int, int]:
    height, width = (
        (step * (size - 1) + 1) // 2 for size, step in zip(_pair(kernel_size), _pair(dilation), strict=True)
    )
    return height, width


def _same_size_pool(kernel_size: int) -> nn.MaxPool2d:
    return nn.MaxPool2d(kernel_size, stride=1, padding=kernel_size // 2)


class Conv(nn.Module):
    """Convolution, batch normalisation and an activation: SiLU for `True`, none for `False`, or a module."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        padding: Size | None = None,
        groups: int = 1,
        dilation: Size = 1,
        activation: nn.Module | bool | None = True,
    ) -> None:
        super().__init__()
        if padding is None:
            padding = _same_padding(kernel_size, dilation)
        if not isinstance(activation, nn.Module):
            activation = nn.SiLU(inplace=True) if activation is True else nn.Identity()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False
        )
        self.bn = batch_norm(out_channels)
        self.act = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def forward_fuse(self, x: Tensor) -> Tensor:
        return self.act(self.conv(x))


class Bottleneck(nn.Module):
    """Two Convs, plus the input when the shortcut is on and the widths agree."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shortcut: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
        *,
        kernel_sizes: tuple[Size, Size] = (1, 3),
        strides: tuple[Size, Size] = (1, 1),
    ) -> None:
        super().__init__()
        hidden = int(out_channels * expansion)
        self.cv1 = Conv(in_channels, hidden, kernel_sizes[0], strides[0])
        self.cv2 = Conv(hidden, out_channels, kernel_sizes[1], strides[1], groups=groups)
        self.add = bool(shortcut) and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


def bottlenecks(channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Sequential:
    return nn.Sequential(*[Bottleneck(channels, channels, shortcut, groups, 1.0) for _ in range(repeats)])


class C3(nn.Module):
    """Two narrow branches, one of them deep, concatenated and mixed."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        repeats: int = 1,
        shortcut: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(out_channels * expansion)
        self.cv1 = Conv(in_channels, hidden)
        self.cv2 = Conv(in_channels, hidden)
        self.cv3 = Conv(2 * hidden, out_channels)
        self.m = self.deep_branch(hidden, repeats, shortcut, groups)

    @staticmethod
    def deep_branch(channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        """What follows `cv1`. The variants of C3 differ only here."""
        return bottlenecks(channels, repeats, shortcut, groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class SPP(nn.Module):
    """Spatial pyramid pooling: max-pools of several sizes, side by side."""

    def __init__(self, in_channels: int, out_channels: int, kernel_sizes: Sequence[int] = (5, 9, 13)) -> None:
        super().__init__()
        hidden = in_channels // 2
        self.cv1 = Conv(in_channels, hidden)
        self.cv2 = Conv((1 + len(kernel_sizes)) * hidden, out_channels)
        self.m = nn.ModuleList(map(_same_size_pool, kernel_sizes))

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(torch.cat([x] + [pool(x) for pool in self.m], 1))


class SPPF(nn.Module):
    """SPP by one max-pool, applied three times over."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 5) -> None:
        super().__init__()
        hidden = in_channels // 2
        self.cv1 = Conv(in_channels, hidden)
        self.cv2 = Conv(4 * hidden, out_channels)
        self.m = _same_size_pool(kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        once = self.m(x)
        twice = self.m(once)
        return self.cv2(torch.cat([x, once, twice, self.m(twice)], 1))


class Concat(nn.Module):
    """Joins the outputs of several layers."""

    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        self.d = dimension

    def forward(self, x: list[Tensor]) -> Tensor:
        return torch.cat(x, self.d)
