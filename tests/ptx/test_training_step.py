"""yolov5n.pt takes a half-precision training step on the GPU path, and agrees with upstream.

Every block runs as the compiled PTX of our Triton kernels, and the loss as our CUDA kernels on host threads.
"""

import collections
import copy
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import yolo_kernels as yk
from tests.ptx import process
from tests.support import emulation
from tests.support.backends import spying_on
from tests.support.tensors import assert_same_bits
from yolo_kernels.bench import upstream as upstream_package
from yolo_kernels.kernels import loading
from yolo_kernels.runtime import dispatch

card, sass = pytest.importorskip("tests.ptx.card"), pytest.importorskip("tests.ptx.sass")

PICTURES = "000000000009", "000000000036", "000000000049", "000000000074"
HEIGHT, WIDTH = 96, 128
LOSS_SCALE = 256  # as GradScaler applies one, so that small gradients do not underflow
BLOCKS = 57  # each a convolution with its BatchNorm
MERGED_PAIRS = 8  # the first two convolutions of each C3 run as one
SPPF = 9  # its index among the layers
STEPS = 4  # by then, the launches are replayed from a recording


class Outcome(NamedTuple):
    loss: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]
    statistics: dict[str, torch.Tensor]


def batch(data):
    folder, images, targets = data / "coco128", [], []
    for index, name in enumerate(PICTURES):
        with Image.open(folder / f"images/train2017/{name}.jpg") as picture:
            images.append(np.asarray(picture.convert("RGB").resize((WIDTH, HEIGHT))))
        targets += [[index, *row] for row in np.loadtxt(folder / f"labels/train2017/{name}.txt", ndmin=2)]
    pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2).contiguous()
    return pixels / 255, torch.tensor(targets, dtype=torch.float32)


def upstream_model(data):
    loaded = yk.models.load(data / "yolov5n.pt")
    model = upstream_package.load("models.yolo").Model(copy.deepcopy(loaded.yaml))
    model.load_state_dict(loaded.state_dict())
    model.hyp = loaded.hyp
    return model.train()


def step(model, criterion, images, targets):
    model.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=images.dtype == torch.float32):
        loss, parts = criterion(model(images), targets)
    (loss * LOSS_SCALE).backward()
    gradients = {name: weight.grad.double() / LOSS_SCALE for name, weight in model.named_parameters()}
    statistics = {name: buffer.double().clone() for name, buffer in model.named_buffers() if ".bn." in name}
    losses = dict(
        zip(("box", "objectness", "class"), parts.double(), strict=True), total=loss.detach().double()
    )
    return Outcome(losses, gradients, statistics)


def upstream_step(model, images, targets):
    return step(model, upstream_package.load("utils.loss").ComputeLoss(model), images, targets)


def stock_step(data):
    """The outcome under autocast, and the input of SPPF's pools."""
    model, pooled = upstream_model(data), []
    model.model[SPPF].cv1.register_forward_hook(lambda _, __, out: pooled.append(out.detach()))
    return upstream_step(model, *batch(data)), *pooled


def exact_step(data, pooled):
    """The outcome in float64, with SPPF's pools picking the positions that are the maxima of `pooled`.

    Where two values nearly tie, rounding decides which of them gets the whole gradient. A few such picks move
    the backbone's gradients by 2 to 12%, which would hide a fault. So each run is judged with its own picks.
    """
    model, (images, targets) = upstream_model(data).double(), batch(data)

    def pick(pool, inputs, maxima):
        nonlocal pooled
        pooled, positions = F.max_pool2d(
            pooled.float(), pool.kernel_size, 1, pool.padding, return_indices=True
        )
        picked = inputs[0].flatten(2).gather(2, positions.flatten(2)).view_as(maxima)
        torch.testing.assert_close(picked, maxima, rtol=0, atol=5e-3 * maxima.max().item())
        return picked

    model.model[SPPF].m.register_forward_hook(pick)
    return upstream_step(model, images.double(), targets)


def our_steps(data):
    model, given, kernels = yk.patch(upstream_model(data)), batch(data), loading.triton().kernels
    criterion, cuda_launches = yk.ComputeLoss(model), emulation.launches()
    with dispatch.use(spying_on(loading.triton(), loading.Backend("emulated", emulation.kernels()))):
        with (
            card.launching() as launched,
            mock.patch.object(kernels, "pool_forward", wraps=kernels.pool_forward) as pool,
        ):
            first = step(model, criterion, *given)
        pooled = pool.call_args.args[0].clone()
        assert emulation.launches() > cuda_launches, "the CUDA loss did not run"
        with card.launching() as later:
            *_, last = (step(model, criterion, *given) for _ in range(STEPS - 1))
    assert len(later) == (STEPS - 1) * len(launched)
    assert_same_bits((last.loss, last.gradients), (first.loss, first.gradients))
    spilling = [cubin for cubin in {kernel.cubin for kernel in launched} if sass.spilled_bytes(cubin)]
    assert not spilling, f"{spilling} spill"
    return first, pooled, collections.Counter(kernel.name for kernel in launched)


def errors(actual, exact):
    """Each tensor's, relative to its norm."""
    return torch.stack([(actual[name] - own).norm() / own.norm() for name, own in exact.items()])


@pytest.mark.usefixtures("upstream")
@pytest.mark.parametrize("capability", [90, 86])
def test_a_training_step_agrees_with_upstream(capability, data):
    ours, pooled, launches = process.run(capability, our_steps, data)
    assert launches["merge_statistics_kernel"] == launches["merge_sums_kernel"] == BLOCKS
    assert launches["convolve_kernel"] == launches["weight_gradient_kernel"] == BLOCKS - MERGED_PAIRS
    assert launches["input_gradient_kernel"] > 0
    assert launches["forward_kernel"] == launches["backward_kernel"] == 1  # SPPF's

    # Half precision is noise about the exact result. Ours must be small, and no more than about stock's.
    stock, stock_pooled = stock_step(data)
    runs = (ours, exact_step(data, pooled)), (stock, exact_step(data, stock_pooled))
    loss, gradients, statistics = (
        [errors(getattr(actual, field), getattr(exact, field)) for actual, exact in runs]
        for field in Outcome._fields
    )
    for (own, stocks), bound in (gradients, 3e-2), (statistics, 1e-4):
        assert own.max() < min(bound, 2 * stocks.max())
        assert own.mean() < 1.5 * stocks.mean()
    # Stock's four losses can be close by chance, so one rounding to float16 is allowed beyond their error.
    own, stocks = loss
    assert own.max() < min(2e-3, stocks.max() + 2**-11)
