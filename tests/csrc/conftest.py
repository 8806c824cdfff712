import pytest
import torch

from tests.support.backends import running_on
from yolo_kernels.kernels.loading import INSTRUCTION_SETS
from yolo_kernels.ops.batch_norm_act import OP


@pytest.fixture(params=INSTRUCTION_SETS)
def kernels(request):
    with running_on(request.param):
        yield OP.kernels(torch.empty(0))
