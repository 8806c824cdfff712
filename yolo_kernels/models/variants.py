"""The other blocks that a model YAML can name: those of older releases, and the light and attention kinds.

As in `blocks`, upstream's formats fix the names of children and the order of positional arguments.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .blocks import C3, SPP, Bottleneck, Conv, Size, batch_norm, bottlenecks


class Focus(nn.Module):
    """Moves each 2 x 2 patch of pixels into the channels, then applies a Conv."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        padding: Size | None = None,
        groups: int = 1,
        activation: nn.Module | bool = True,
    ) -> None:
        super().__init__()
        self.conv = Conv(
            4 * in_channels, out_channels, kernel_size, stride, padding, groups, activation=activation
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


class BottleneckCSP(nn.Module):
    """C3's forerunner: both branches end in a bare convolution, and are normalised together."""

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
        self.cv2 = nn.Conv2d(in_channels, hidden, 1, bias=False)
        self.cv3 = nn.Conv2d(hidden, hidden, 1, bias=False)
        self.cv4 = Conv(2 * hidden, out_channels)
        self.bn = batch_norm(2 * hidden)
        self.act = nn.SiLU(inplace=True)
        self.m = bottlenecks(hidden, repeats, shortcut, groups)

    def forward(self, x: Tensor) -> Tensor:
        branches = torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], 1)
        return self.cv4(self.act(self.bn(branches)))


class DWConv(Conv):
    """A Conv with as many groups as its widths allow."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        dilation: Size = 1,
        activation: nn.Module | bool = True,
    ) -> None:
        groups = math.gcd(in_channels, out_channels)
        super().__init__(in_channels, out_channels, kernel_size, stride, None, groups, dilation, activation)


class DWConvTranspose2d(nn.ConvTranspose2d):
    """A transposed convolution with as many groups as its widths allow."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
    ) -> None:
        groups = math.gcd(in_channels, out_channels)
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, output_padding, groups)


class CrossConv(Bottleneck):
    """A Bottleneck that convolves along rows and then along columns."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        groups: int = 1,
        expansion: float = 1.0,
        shortcut: bool = False,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            shortcut,
            groups,
            expansion,
            kernel_sizes=((1, kernel_size), (kernel_size, 1)),
            strides=((1, stride), (stride, 1)),
        )


class MixConv2d(nn.Module):
    """Convolutions of several sizes side by side, each with an equal share of the channels or the weights."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_sizes: Sequence[int] = (1, 3),
        stride: int = 1,
        equal_channels: bool = True,
    ) -> None:
        super().__init__()
        if equal_channels:
            # The rounding of this fp32 ramp decides the shapes in upstream's weights.
            owners = torch.linspace(0, len(kernel_sizes) - 1e-6, out_channels, device="cpu").long()
            widths = owners.bincount().tolist()
        else:
            shares = [size**-2 for size in kernel_sizes]
            widths = [round(out_channels * share / sum(shares)) for share in shares]
        self.m = nn.ModuleList(
            nn.Conv2d(
                in_channels, width, size, stride, size // 2, groups=math.gcd(in_channels, width), bias=False
            )
            for size, width in zip(kernel_sizes, widths, strict=True)
        )
        self.bn = batch_norm(out_channels)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(torch.cat([conv(x) for conv in self.m], 1)))


class GhostConv(nn.Module):
    """Computes half of its channels in full, and derives the rest from them depthwise."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        groups: int = 1,
        activation: nn.Module | bool = True,
    ) -> None:
        super().__init__()
        half = out_channels // 2
        self.cv1 = Conv(in_channels, half, kernel_size, stride, groups=groups, activation=activation)
        self.cv2 = Conv(half, half, 5, groups=half, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return torch.cat([x, self.cv2(x)], 1)


class GhostBottleneck(nn.Module):
    """A residual pair of GhostConvs. At a stride of 2, both paths shrink depthwise."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: Size = 3, stride: int = 1) -> None:
        super().__init__()

        def shrink(channels: int) -> nn.Module:
            if stride != 2:
                return nn.Identity()
            return DWConv(channels, channels, kernel_size, stride, activation=False)

        half = out_channels // 2
        self.conv = nn.Sequential(
            GhostConv(in_channels, half), shrink(half), GhostConv(half, out_channels, activation=False)
        )
        self.shortcut = shrink(in_channels)
        if stride == 2:
            self.shortcut = nn.Sequential(self.shortcut, Conv(in_channels, out_channels, activation=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + self.shortcut(x)


class TransformerLayer(nn.Module):
    """Self-attention and a linear feed-forward pair, both residual, on (pixels, batch, channels)."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(channels, channels, bias=False) for _ in range(3))
        self.ma = nn.MultiheadAttention(channels, heads)
        self.fc1, self.fc2 = (nn.Linear(channels, channels, bias=False) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        attended, _ = self.ma(self.q(tokens), self.k(tokens), self.v(tokens))
        tokens = tokens + attended
        return tokens + self.fc2(self.fc1(tokens))


class TransformerBlock(nn.Module):
    """Transformer layers over the pixels of a feature map, after a learned linear embedding."""

    def __init__(self, channels: int, heads: int, repeats: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, channels)
        self.tr = nn.Sequential(*[TransformerLayer(channels, heads) for _ in range(repeats)])

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).permute(2, 0, 1)
        tokens = self.tr(tokens + self.linear(tokens))
        return tokens.permute(1, 2, 0).reshape(x.shape)


class C3x(C3):
    """C3 around CrossConvs."""

    @staticmethod
    def deep_branch(channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return nn.Sequential(
            *[CrossConv(channels, channels, groups=groups, shortcut=shortcut) for _ in range(repeats)]
        )


class C3Ghost(C3):
    """C3 around GhostBottlenecks."""

    @staticmethod
    def deep_branch(channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return nn.Sequential(*[GhostBottleneck(channels, channels) for _ in range(repeats)])


class C3TR(C3):
    """C3 around a transformer."""

    @staticmethod
    def deep_branch(channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return TransformerBlock(channels, heads=4, repeats=repeats)


class C3SPP(C3):
    """C3 around one SPP. The format has places for `repeats`, `shortcut` and `groups`, which do nothing."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_sizes: Sequence[int] = (5, 9, 13),
        repeats: int = 1,
        shortcut: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        super().__init__(in_channels, out_channels, repeats=0, expansion=expansion)
        hidden = self.cv1.conv.out_channels
        self.m = SPP(hidden, hidden, kernel_sizes)
