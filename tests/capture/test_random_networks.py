"""Seeded random networks of the blocks that people write, against stock PyTorch in float64."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import yolo_kernels as yk
from tests.support.networks import assert_like_stock, assert_near, enlivened, plan_stages
from yolo_kernels.bench import custom_blocks as custom
from yolo_kernels.bench.edited_models import EDITS, edited
from yolo_kernels.models import C3, SPP, SPPF, Conv, variants

WIDTH = 16
ACTIVATIONS = [nn.SiLU, nn.ReLU, nn.ReLU6, nn.Mish, nn.GELU, nn.Hardswish, nn.ELU, nn.LeakyReLU, nn.Identity]


class Lambda(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def bare_layers(pick):
    kernel, groups = pick.choice([1, 3, 5]), pick.choice([1, 1, 2, WIDTH])
    padding = pick.choice([kernel // 2, "same"])
    layers = [nn.Conv2d(WIDTH, WIDTH, kernel, 1, padding, groups=groups, bias=pick.random() < 0.5)]
    layers += [nn.BatchNorm2d(WIDTH, affine=pick.random() < 0.8), pick.choice(ACTIVATIONS)()]
    layers = pick.sample(layers, pick.choice([1, 2, 3])) if pick.random() < 0.4 else layers
    return nn.Sequential(*layers)


def shuffled(x):
    batch, channels, *size = x.shape
    return x.reshape(batch, 2, channels // 2, *size).transpose(1, 2).reshape(x.shape)


def partial_convolution(x, conv):
    first, rest = torch.split(x, [5, WIDTH - 5], dim=1)
    return torch.cat((conv(first), rest), 1)


def halves(x, conv, merge):
    first, second = x.chunk(2, 1)
    return merge(torch.cat([second, conv(first) + second, x[:, 3:11], first], 1))


def down_and_up(x, down, merge):
    return merge(torch.cat([F.interpolate(down(x), size=x.shape[2:]), x], 1))


BLOCKS = [
    *[bare_layers] * 4,
    lambda pick: C3(WIDTH, WIDTH, pick.choice([1, 2]), pick.random() < 0.5),
    lambda pick: custom.C2f(WIDTH, WIDTH, pick.choice([1, 2]), pick.random() < 0.5),
    lambda pick: custom.InvertedResidual(WIDTH, WIDTH, 1, pick.choice([3, 5]), 2),
    lambda pick: pick.choice([SPP, SPPF, variants.BottleneckCSP, variants.C3Ghost, custom.ResNetBlock])(
        WIDTH, WIDTH
    ),
    lambda pick: pick.choice([custom.SqueezeExcite, custom.Cbam, custom.CoordinateAttention])(WIDTH),
    lambda _: Lambda(shuffled),
    lambda _: Lambda(partial_convolution, nn.Conv2d(5, 5, 3, padding=1)),
    lambda _: Lambda(halves, Conv(8, 8, 3), Conv(2 * WIDTH, WIDTH)),
    lambda _: Lambda(down_and_up, Conv(WIDTH, 8, 3, 2), Conv(WIDTH + 8, WIDTH, 3)),
    lambda _: Lambda(
        lambda x, a, b, c: F.silu(a(x) + b(x) + c(x)),
        Conv(WIDTH, WIDTH, 3),
        Conv(WIDTH, WIDTH),
        nn.BatchNorm2d(WIDTH),
    ),
    lambda _: Lambda(lambda x, unused: (unused(x), x + F.max_pool2d(x, 3, 1, 1))[1], Conv(WIDTH, 8)),
]


class Network(nn.Module):
    """Each block reads an earlier result. What its hook sees of strides is part of the outcome."""

    def __init__(self, seed):
        super().__init__()
        pick = random.Random(seed)
        self.blocks = nn.ModuleList([Conv(8, WIDTH, 3), *(pick.choice(BLOCKS)(pick) for _ in range(6))])
        self.sources = [
            pick.choice([index, index, pick.randint(1, index)]) if index else 0 for index in range(7)
        ]
        self.looks = [pick.random() < 0.2 for _ in self.blocks]
        if seed % 4 == 1:
            for module in self.modules():
                if isinstance(module, nn.Conv2d | nn.BatchNorm2d) and pick.random() < 0.3:
                    module.requires_grad_(False).train(pick.random() < 0.5)

    def forward(self, x):
        maps, strides = [x], []
        for block, source, looks in zip(self.blocks, self.sources, self.looks, strict=True):
            maps.append(block(maps[source]))
            strides += maps[-1].stride()
            if looks:
                strides += maps[-1].detach().stride()
        return maps[-1], maps[3], torch.tensor(strides)


@pytest.mark.parametrize("seed", range(48))
def test_a_random_network(seed):
    model, x = enlivened(Network(seed)), torch.randn(2, 8, 10, 12)
    if seed % 6 == 2:
        x = x.contiguous(memory_format=torch.channels_last)
    if seed % 6 == 3:
        model = model.to(memory_format=torch.channels_last)
    assert_like_stock(model, x, recompute=seed % 2 == 0, tolerance=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_network_under_autocast(seed):
    stock, x = enlivened(Network(seed)).eval(), torch.randn(2, 8, 20, 24)
    exact = stock(x)
    with torch.autocast("cpu"):
        ours, theirs = yk.patch(copy.deepcopy(stock))(x), stock(x)
    for own, other, expected in zip(ours, theirs, exact, strict=True):
        assert (own.dtype, own.stride()) == (other.dtype, other.stride())
        assert (own - expected).float().norm() <= 2 * (other - expected).float().norm()


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_yolov5_is_fused_and_gives_stocks_results(name):
    model, images = enlivened(edited(yk.models.build("yolov5n", nc=3), name)), torch.rand(2, 3, 96, 128)
    patched = yk.patch(copy.deepcopy(model))
    assert yk.explain(patched).share > 0.8
    assert_near(*(dict(enumerate(own(images))) for own in (patched, model)), 2e-3)
    frozen, expected = yk.freeze(model)(images), model.eval()(images)[0]
    assert_near({0: frozen[0] if name == "decoupled head" else frozen}, {0: expected})


def test_attention_inside_a_c3_leaves_its_first_convolutions_merged():
    block = C3(WIDTH, WIDTH)
    block.m.append(custom.Cbam(WIDTH // 2))
    model, x = assert_like_stock(enlivened(block), torch.randn(2, WIDTH, 6, 7)), torch.randn(2, WIDTH, 6, 7)
    assert [len(stage.layers) for stage in plan_stages(model, x)] == [4, 1]
