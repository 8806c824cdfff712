"""A frozen detector is recorded once for all shapes, unless its code could tell them apart."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import yolo_kernels as yk
from tests.models.support import small_config
from yolo_kernels.frozen import body


class Plain(nn.Module):
    def forward(self, x):
        return F.relu(x)


class BySize(nn.Module):
    def forward(self, x):
        return F.relu(x) if x.shape[2] > 64 else F.silu(x)


class ByBatch(nn.Module):
    def forward(self, x):
        return F.relu(x) if len(x) > 1 else F.silu(x)


class ToFixedSize(nn.Module):
    def forward(self, x):
        return F.interpolate(x, (128, 128))


@pytest.mark.parametrize("kind", [Plain, BySize, ByBatch, ToFixedSize])
@torch.no_grad()
def test_other_shapes(kind):
    model = yk.models.build(small_config()).eval()
    first = model.model[0]
    first.conv = nn.Sequential(nn.Conv2d(3, 3, 1), kind(), first.conv)
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d):
            nn.init.kaiming_normal_(conv.weight)
    frozen, shapes = yk.freeze(model), [(1, 3, 64, 64), (2, 3, 96, 32), (1, 3, 32, 32)]
    with mock.patch.object(body, "Recorder", wraps=body.Recorder) as recorder:
        for x in (4 * torch.randn(shape) for shape in shapes):
            torch.testing.assert_close(frozen(x), model(x)[0], rtol=1e-3, atol=1e-3)
    assert recorder.call_count == (1 if kind is Plain else 3)
