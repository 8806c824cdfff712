"""In inference a view waits its turn. It has stock's strides, and shares memory where stock's does."""

import copy

import pytest
import torch

import yolo_kernels as yk
from tests.support.networks import Between
from yolo_kernels.capture.deferred import Deferred

WAITING = {
    "view": lambda x: x.view(2, 4, -1),
    "view of a view": lambda x: x[:, 2:].permute(0, 2, 3, 1)[1, 1:, ::2],
    "reshape that shares": lambda x: x.reshape(2, 8, -1),
    "reshape that copies": lambda x: x.permute(0, 2, 3, 1).reshape(2, -1, 8),
    "flatten": lambda x: torch.flatten(x, 2).transpose(1, 2),
    "contiguous": lambda x: x.permute(0, 2, 3, 1).contiguous(),
    "split": lambda x: torch.split(x, [2, 4], dim=2)[1],
    "chunk": lambda x: x.chunk(2)[1].squeeze(0),
    "index": lambda x: x[..., None, 3],
    "expand": lambda x: x[:, :, :1].expand_as(x),
    "matmul": lambda x: x @ x.transpose(2, 3),
}
AT_ONCE = {
    "list": lambda x: x[[1, 0]],
    "inner list": lambda x: x[:, [3, 0]],
    "mask": lambda x: x[x > 0.5],
    "bool": lambda x: x[True],
    "dtype": lambda x: x.view(torch.int32).view(torch.float32),
}


@pytest.mark.parametrize("writes_to", ["nothing", "base", "view"])
@pytest.mark.parametrize("name", WAITING | AT_ONCE)
@torch.no_grad()
def test_a_view(name, writes_to):
    def code(self, x):
        self.view = (WAITING | AT_ONCE)[name](x)
        self.has_waited = is_deferred(self.view)
        self.before = self.view * 2
        if writes_to != "nothing":
            (x if writes_to == "base" or name == "expand" else self.view).mul_(3)
        return x

    stock, x, results = Between(code).eval(), torch.randn(2, 8, 6, 7), []
    for model in (stock, yk.patch(copy.deepcopy(stock))):
        for _ in range(2):
            out = model(x)
        results.append((out, model.view, model.before, model.view.stride(), model.view.storage_offset()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert model.has_waited == (name in WAITING)


def is_deferred(x):
    return type(x) is Deferred


@torch.no_grad()
def test_a_view_that_stock_refuses():
    model = yk.patch(Between(lambda _, x: x.permute(0, 2, 3, 1).view(2, -1)))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        model(torch.randn(2, 8, 6, 7))
