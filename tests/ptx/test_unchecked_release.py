"""A release of Triton that is not checked runs BatchNorm and pooling alone, through its public interface."""

import copy
import sys

import pytest
import torch

import yolo_kernels as yk
from tests.ptx import process
from tests.support.backends import spying_on
from yolo_kernels.conv.backends import conv_backends
from yolo_kernels.kernels import compiler, loading
from yolo_kernels.plan.replay import PLAIN_RUNS
from yolo_kernels.runtime import dispatch

card = pytest.importorskip("tests.ptx.card")


def results(model, images):
    model.zero_grad()
    out = model.train()(images)
    out.sin().sum().backward()
    with torch.no_grad():
        return out, [own.grad for own in model.parameters()], list(model.buffers()), model.eval()(images)


def train_and_infer():
    blocks = yk.models.Conv(4, 16, 3), yk.models.Bottleneck(16, 16), yk.models.SPPF(16, 16)
    stock, backend = torch.nn.Sequential(*blocks), spying_on(loading.triton())
    fused = yk.patch(copy.deepcopy(stock))
    with dispatch.use(backend), card.launching() as launched:
        for _ in range(PLAIN_RUNS + 2):  # the last is a replay
            images = torch.randn(2, 4, 6, 5)
            torch.testing.assert_close(results(fused, images), results(stock, images), rtol=1e-3, atol=1e-4)
    assert len(conv_backends(backend)) == 1
    assert not [name for name in sys.modules if name.endswith(("compiler.variant", "compiler.launcher"))]
    return {kernel.name for kernel in launched}


def test_a_model_gives_stocks_results():
    names = "statistics merge_statistics apply reduce merge_sums gradient forward backward".split()
    assert process.run(86, train_and_infer, unchecked=True) == {f"{name}_kernel" for name in names}


def test_nothing_is_compiled_by_other_processes(monkeypatch):
    monkeypatch.setenv("YOLO_KERNELS_COMPILE_PROCESSES", "2")
    monkeypatch.setattr(compiler.release, "CHECKED_RELEASES", ())
    assert compiler.pool.__wrapped__().processes == 0
