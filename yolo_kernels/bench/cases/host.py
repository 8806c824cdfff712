"""The host's time for one CBS block, forward and backward, which bounds a GPU at small batch sizes.

It runs on CPU tensors so small that their arithmetic takes no time, whatever device the run is for. The
Triton entry takes the GPU's whole path, down to a launcher that does nothing.
"""

import copy
from collections.abc import Iterator
from unittest import mock

import torch
from torch import nn

from ... import models, patch
from ...kernels import loading
from ...kernels.compiler.release import is_checked
from ...plan.replay import PLAIN_RUNS
from ...runtime import dispatch
from ..case import Case, Contest, Run, Setup

_STUBBED = "Triton, stubbed"


def _variants() -> tuple[str, ...]:
    """A Triton that we have not checked is launched through its own Python, which cannot be stubbed."""
    return ("C++", _STUBBED) if loading.triton().kernels and is_checked() else ("C++",)


def _contest() -> Contest:
    stock = models.Conv(6, 6)
    fused = patch(copy.deepcopy(stock))
    x = torch.randn(1, 6, 2, 2).requires_grad_()
    incoming = torch.ones_like(x)

    def run(block: nn.Module) -> Run:
        inputs = [x, *block.parameters()]
        return lambda: torch.autograd.grad(block(x), inputs, incoming)

    ours, triton = {"C++": run(fused)}, loading.triton()
    if _STUBBED in _variants():
        ours[_STUBBED] = stubbed = dispatch.use(triton)(run(fused))
        with mock.patch("yolo_kernels.kernels.triton.launch.Launch._load", return_value=lambda *_: None):
            for _ in range(PLAIN_RUNS + 1):
                stubbed()  # the launches, and any replay of them, remember what they loaded
    return Contest(ours, {"eager": run(stock)}, tolerance=None)


def block(_: Setup) -> Iterator[Case]:
    yield Case("host", "one CBS block", _contest, _variants())
