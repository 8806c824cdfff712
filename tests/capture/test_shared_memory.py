"""A layer sees the memory that it shares with NumPy as it was when the layer was called."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.support.backends import cpu_calls


class WritingThroughNumpy(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x, array):
        first = self.block(x)
        seen = float(array.sum())
        array[...] = 2
        return first, self.block(x), seen


class Wrapped(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize("is_borrowed", [False, True])
@pytest.mark.parametrize("target", ["input", "weight", "statistics"])
def test_memory_that_numpy_shares(target, is_borrowed, is_known, is_training):
    block, results = yk.models.Conv(8, 8, 3), []
    stock = WritingThroughNumpy(block if is_known else Wrapped(*block.children())).train(is_training)
    start = torch.randn(2, 8, 6, 7)
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        conv, norm, _ = model.block.children()
        x = start.clone()
        tensor = {"input": x, "weight": conv.weight, "statistics": norm.running_mean}[target]
        initial = tensor.detach().clone()
        with torch.no_grad():
            for _ in range(3):
                model(x, np.zeros(1))
            array = initial.clone().numpy() if is_borrowed else tensor.detach().numpy()
            if is_borrowed:
                tensor.data = torch.from_numpy(array)
            results.append([])
            for _ in range(4):
                tensor.copy_(initial)
                with cpu_calls() as calls:
                    results[-1].append((model(x, array), norm.running_mean.clone()))
                assert bool(calls) == (model is not stock)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
