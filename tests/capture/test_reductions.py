"""Reductions over a channels-last map give stock's values, strides and gradients, at ties too."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.networks import Between, assert_like_stock

REDUCTIONS = {
    "mean of channels": lambda x: x.mean(1, keepdim=True),
    "sum of pixels": lambda x: torch.sum(input=x, dim=(-1, -2), keepdim=True),
    "mean of images": lambda x: torch.mean(x, 0, True),
    "maximum of channels": lambda x: x.max(dim=1, keepdim=True)[0],
    "index of a maximum": lambda x: torch.max(x, 3, True).indices,
    "minimum of rows": lambda x: x.amin(2, True),
    "global average": lambda x: F.adaptive_avg_pool2d(x, 1),
    "average of each row": lambda x: F.adaptive_avg_pool2d(x, (None, 1)),
    "global maximum": lambda x: F.adaptive_max_pool2d(x, 1),
    "maximum of each column": lambda x: F.adaptive_max_pool2d(x, (1, None)),
    "a coarser grid": lambda x: F.interpolate(F.adaptive_avg_pool2d(x, (1, 3)), (1, 7)),
    "a dropped axis": lambda x: x.mean(1)[:, None],
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction(name):
    assert_like_stock(Between(lambda _, x: x * REDUCTIONS[name](x.clamp(max=0.5))))
