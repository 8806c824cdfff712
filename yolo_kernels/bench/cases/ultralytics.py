"""Models of the `ultralytics` package, patched or frozen, against the package itself and against runtimes."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import freeze, patch
from .. import upstream
from ..case import Case, Contest, Run, Setup, tolerance_for
from ..runtimes import runtimes
from ..workload import random_targets
from .frozen import SETTLING_SECONDS
from .model import stock_peers

MODELS = "yolov5su", "yolov8s", "yolo11n", "yolo26n"
_LEAST_FULL_SIZE = 320  # pixels. A smaller run only tries the benchmark out, and takes the last model alone


def _built(setup: Setup, name: str) -> Any:
    # The "u" marks the weights. The package's YOLOv5 configuration has no other head.
    model = upstream.load("nn.tasks", "ultralytics").DetectionModel(
        f"{name.removesuffix('u')}.yaml", verbose=False
    )
    model.args = upstream.load("cfg", "ultralytics").get_cfg()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.constant_(norm.weight, 0.5)  # at 1, a random network magnifies every rounding error
    return model.to(setup.device)


def step_contest(setup: Setup, name: str) -> Contest:
    """`model(batch)` and `backward`, as the package's trainer calls them."""
    model = _built(setup, name).train()
    images, peers = stock_peers(setup, model, torch.float32)
    targets = random_targets(setup, model.model[-1].nc)
    labels = {"batch_idx": targets[:, 0], "cls": targets[:, 1:2], "bboxes": targets[:, 2:]}

    def run(network: Any, batch: Tensor) -> Run:
        def step() -> Tensor:
            with torch.autocast(setup.device.type, setup.dtype, setup.dtype != torch.float32):
                loss, _ = network(labels | {"img": batch})
            loss.sum().backward()
            network.zero_grad()
            return loss.detach()

        return step

    return Contest(
        ours={"": run(patch(model), images)},
        peers={title: run(*peer) for title, peer in peers.items()},
        # In half precision, rounding changes which anchors a target takes.
        tolerance=1e-3 if setup.dtype == torch.float32 else 0.1,
    )


@torch.no_grad()
def frozen_contest(setup: Setup, name: str) -> Contest:
    """The peers have the package's `fuse` applied, and return the predictions alone, as in its own export."""
    model = _built(setup, name)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    # As built, its maps fade to zero. In half precision, two correct runs of a livelier one differ too much.
    if setup.dtype == torch.float32:
        model.train()(torch.rand(2, 3, setup.size, setup.size, device=setup.device))
    model = model.eval().to(setup.dtype)
    frozen, exported = freeze(model), copy.deepcopy(model).fuse(verbose=False)
    exported.model[-1].export = True
    images, stock = stock_peers(setup, exported, setup.dtype)
    calls: dict[str, Any] = {
        title: (peer, images) for title, peer in runtimes(exported, images).items()
    } or stock
    return Contest(
        ours={"": functools.partial(frozen, images)},
        peers={title: torch.no_grad()(functools.partial(*call)) for title, call in calls.items()},
        tolerance=tolerance_for(setup.dtype),
        settling_seconds=SETTLING_SECONDS,
    )


def models(setup: Setup) -> Iterator[Case]:
    """A training step, and one image frozen. No peer is compiled."""
    if not upstream.is_installed("ultralytics"):
        return
    training = replace(setup, compile=False)
    for name in MODELS if setup.size >= _LEAST_FULL_SIZE else MODELS[-1:]:
        yield Case(
            "ultralytics", f"{name}, step of {setup.batch}", functools.partial(step_contest, training, name)
        )
        yield Case(
            "ultralytics",
            f"{name}, frozen",
            functools.partial(frozen_contest, replace(training, batch=1), name),
        )
