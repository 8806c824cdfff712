"""The host's part in a training step and in one image's inference: its time, and what it asks of the GPU."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import yolo_kernels as yk
from tests import stub_gpu
from yolo_kernels.bench.case import Setup
from yolo_kernels.bench.workload import random_targets, stock_loss
from yolo_kernels.conv.autotune.backend import settle

_WARM_UPS = 4  # after the kernels are chosen, for plans to be recorded and graphs to be captured


@dataclass
class Entrant:
    call: Callable[[], Any]
    uses_graphs: bool = False

    def running(self) -> Any:
        return mock.patch.dict(os.environ, YOLO_KERNELS_GRAPHS=str(int(self.uses_graphs)))

    def count(self) -> stub_gpu.Counts:
        """Of one call, once everything is warm. `compiled` is of the warm-up."""
        with self.running():
            with stub_gpu.counting() as warm_up:
                settle(self.call)
                for _ in range(_WARM_UPS):
                    self.call()
            with stub_gpu.counting() as counts:
                self.call()
        counts.compiled_kernels = warm_up.compiled_kernels
        return counts

    def seconds(self, calls: int = 50) -> float:
        """The least processor time of one call, over all threads."""
        times = []
        with self.running():
            for _ in range(calls):
                start = time.process_time()
                self.call()
                times.append(time.process_time() - start)
        return min(times)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """As upstream's `train.py` runs."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _model(setup: Setup) -> Any:
    return yk.models.build(setup.model).to(setup.device)


def _step(
    setup: Setup, model: Any, forward: Callable[[Tensor, Tensor], Any], accumulates: bool = False
) -> Any:
    images = torch.empty(setup.batch, 3, setup.size, setup.size, device=setup.device)
    targets, parameters = random_targets(setup, model.nc), list(model.parameters())

    def step() -> None:
        with torch.autocast("cuda"):
            results = [x for x in forward(images, targets) if x.requires_grad]
        torch.autograd.backward(results, [x.detach() for x in results])
        if not accumulates:
            for parameter in parameters:
                parameter.grad = None

    return step


def network(setup: Setup) -> dict[str, Entrant]:
    """The forward and backward passes without a loss."""
    stock, fused = _model(setup), yk.patch(_model(setup))
    return {
        "stock": Entrant(_step(setup, stock, lambda images, _: stock(images))),
        "patched": Entrant(_step(setup, fused, lambda images, _: fused(images))),
        "replayed": Entrant(_step(setup, fused, yk.graphed(fused, lambda levels, _: levels)), True),
    }


def training(setup: Setup) -> dict[str, Entrant]:
    """The forward pass, the loss and the backward pass."""
    stock, fused = _model(setup), yk.patch(_model(setup))
    (name, criterion), loss = stock_loss(stock), yk.ComputeLoss(fused)
    graphed, apart = yk.graphed(fused, loss), yk.graphed(fused, loss.__call__)
    return {
        f"stock, with the {name} loss": Entrant(
            _step(setup, stock, lambda x, targets: criterion(stock(x), targets))
        ),
        "from_images": Entrant(_step(setup, fused, lambda x, targets: loss.from_images(fused, x, targets))),
        "replayed, the loss apart as under run": Entrant(_step(setup, fused, apart), True),
        "replayed by graphed": Entrant(_step(setup, fused, graphed), True),
        "the same, accumulating gradients": Entrant(_step(setup, fused, graphed, accumulates=True), True),
    }


def inference(setup: Setup) -> dict[str, Entrant]:
    """One video frame in half precision, with BatchNorm folded."""
    stock, fused = (_model(setup).eval().fuse().half() for _ in range(2))
    frozen, _ = yk.freeze(stock), yk.patch(fused)
    height = 32 * -(-setup.size * 9 // (16 * 32))
    image = torch.empty(1, 3, height, setup.size, dtype=torch.half, device=setup.device)

    def calling(model: Any) -> Callable[[], Any]:
        return torch.inference_mode()(lambda: model(image))

    return {
        "stock": Entrant(calling(stock)),
        "patched": Entrant(calling(fused)),
        "patched, replayed": Entrant(calling(fused), True),
        "frozen, replayed": Entrant(calling(frozen), True),
    }
