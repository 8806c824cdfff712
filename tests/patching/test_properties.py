"""Random detectors, patched and frozen, against the stock model in float64."""

import copy

import pytest
import torch
from hypothesis import strategies as st

import yolo_kernels as yk
from tests.support.backends import GPU, running_on
from tests.support.strategies import examples, stored
from tests.support.tensors import TINY_MODEL, random_targets
from yolo_kernels.kernels.loading import INSTRUCTION_SETS

WIDTHS = st.sampled_from([8, 16, 24, 40, 6])


def rows_of(draw, index):
    """One or more rows that keep the size of the map, and may read the row before `index`."""
    width, size = draw(WIDTHS), draw(st.sampled_from([1, 3, 5]))
    upsample = [-1, 1, "nn.Upsample", [None, 2, "nearest"]]
    choices = [
        [[-1, 1, "Conv", [width, size]]],
        [[-1, draw(st.integers(1, 2)), "C3", [width, draw(st.booleans())]]],
        [[-1, 1, "Bottleneck", [width]]],
        [[-1, 1, "SPPF", [width, size]]],
        [[-1, 1, "SPP", [width, [3, size]]]],
        [[-1, 1, "DWConv", [width, size]]],
        [[-1, 1, "GhostBottleneck", [8, 3, 2]], upsample],
        [[-1, 1, "Conv", [width, 3, 2]], upsample, [[-1, index - 1], 1, "Concat", [1]]],
        [[[-1, 0], 1, "Concat", [1]]],
    ]
    return draw(st.sampled_from(choices))


def detector(draw):
    rows = [[-1, 1, "Conv", [draw(WIDTHS), *draw(st.sampled_from([(6, 2, 2), (3, 2)]))]]]
    for _ in range(draw(st.integers(1, 3))):
        rows += rows_of(draw, len(rows))
    levels = draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=2))
    head = {"anchors": [[4, 4, 8, 8]] * len(levels), "head": [[levels, 1, "Detect", ["nc", "anchors"]]]}
    model = yk.models.build(TINY_MODEL | head | {"backbone": rows, "channel_multiple": 2})
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.weight.data.uniform_(0.5, 1.5), norm.bias.data.normal_(), norm.running_mean.normal_(0, 0.2)
        norm.train(draw(st.integers(0, 5)) < 5)
    for parameter in list(model.model[:-1].parameters())[: draw(st.sampled_from([0, 0, 1, 3, 7]))]:
        parameter.requires_grad_(False)
    return model


def assert_near(actual, expected, scale=0.0):
    """By norm, since a pool's choice between two near values moves a single gradient."""
    assert (actual is None) == (expected is None)
    if actual is not None:
        assert (actual.cpu().double() - expected).norm() <= 1e-3 * (expected.double().norm() + scale)


def images_for(draw, device):
    shape = draw(st.tuples(st.integers(1, 3), st.just(3), st.integers(3, 7), st.integers(3, 9)))
    images = stored(draw, torch.rand(*shape[:2], 4 * shape[2], 4 * shape[3], device=device))
    return images if 0 not in images.stride() else images + 0.5 * torch.rand_like(images)


def training(draw, device):
    model, images = detector(draw), images_for(draw, device)
    stock, targets = copy.deepcopy(model).double(), random_targets(draw(st.integers(0, 9)), len(images), 2)
    yk.patch(model.to(device), recompute=draw(st.booleans()))
    expected = yk.ComputeLoss(stock)(stock(images.cpu().double()), targets)[0]
    expected.backward()
    found = yk.ComputeLoss(model).from_images(model, images, targets.to(device))[0]
    found.backward()
    assert_near(found, expected)
    scale = 0.01 * max(
        parameter.grad.norm() for parameter in stock.parameters() if parameter.grad is not None
    )
    for own, oracle in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(own.grad, oracle.grad, scale)
    for own, oracle in zip(model.buffers(), stock.buffers(), strict=True):
        assert_near(own, oracle)


@torch.no_grad()
def inference(draw, device):
    model, images = detector(draw).eval(), images_for(draw, device)
    expected = copy.deepcopy(model).double()(images.cpu().double())[0]
    for found in (yk.freeze(model.to(device))(images), yk.patch(model)(images)[0]):
        torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("check", [training, inference])
@pytest.mark.parametrize("back_end", [*INSTRUCTION_SETS, GPU])
def test_a_random_detector(back_end, check):
    with running_on(back_end) as device, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        examples(10)(check)(device)
