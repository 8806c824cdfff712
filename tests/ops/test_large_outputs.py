"""Outputs of 4 MiB and more, which the CPU kernels stream past the cache where their alignment allows."""

import pytest
import torch

from tests.ops import test_batch_norm_act, test_detection_loss, test_pool
from tests.support.backends import running_on
from tests.support.tensors import LAYOUTS, arrange, random_targets
from yolo_kernels.kernels.loading import INSTRUCTION_SETS

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str),
    pytest.mark.parametrize("layout", LAYOUTS),
]


@pytest.fixture(autouse=True, params=INSTRUCTION_SETS)
def instruction_set(request):
    with running_on(request.param):
        yield


@pytest.mark.parametrize("shape", [(3, 32, 160, 144), (3, 35, 143, 143)], ids=["aligned", "odd"])
def test_batch_norm(layout, dtype, shape):
    test_batch_norm_act.check(
        test_batch_norm_act.feature_map(shape, "cpu", dtype, layout), gradient_layout=layout
    )


def test_pooling(layout, dtype):
    test_pool.check(arrange(torch.randn(7, 784, 20, 20).to(dtype), layout), ((3,), True), layout)


def test_loss(layout, dtype):
    levels = test_detection_loss.logits(
        "cpu", dtype, 80, test_detection_loss.ORDERS[layout], ((79, 81), (2, 2))
    )
    test_detection_loss.check(levels, random_targets(30, 2, 80))
