"""The ways that people deploy: `torch.hub`'s AutoShape, and a patched model in evaluation."""

import copy
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ... import freeze, patch
from .. import upstream
from ..case import Case, Contest, Setup, shape_label, tolerance_for
from ..runtimes import Runtime, all_runtimes
from ..workload import skeleton
from .detection import weighted_sums
from .frozen import SETTLING_SECONDS, enliven

_FRAME = 720, 1280


def _around(hub: Any, runtime: Runtime) -> Any:
    """A copy of an AutoShape with a runtime in place of its network, as it loads an exported model."""
    hub = copy.deepcopy(hub)
    hub.model.forward = lambda images, **_: (runtime(images),)
    return hub


def _autoshape_contest(setup: Setup, count: int) -> Contest:
    from ...detection import Detector  # the other cases need not load Pillow

    frames = torch.randint(256, (count, *_FRAME, 3), dtype=torch.uint8)
    stride = int(skeleton(setup.model).stride.max())
    height = stride * -(-setup.size * _FRAME[0] // (_FRAME[1] * stride))
    ours = copy.deepcopy(skeleton(setup.model))
    enliven(ours, F.interpolate(frames[:1].permute(0, 3, 1, 2) / 255, (height, setup.size), mode="bilinear"))
    model = upstream.load("models.yolo").DetectionModel(copy.deepcopy(ours.yaml))
    model.load_state_dict(ours.state_dict())
    hub = upstream.load("models.common").AutoShape(model.fuse()).to(setup.device)
    is_float32 = setup.dtype == torch.float32
    stand_in = freeze(hub, None if is_float32 else setup.dtype)
    detector, pictures = Detector(stand_in, size=setup.size), [*frames.numpy()]

    found = all_runtimes(hub.model, torch.rand(count, 3, height, setup.size, device=setup.device), int8=False)
    hubs = {"AutoShape": hub} | {
        f"AutoShape on {name}": _around(hub, run) for name, run in found.defaults.items()
    }

    def stock(hub: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of its own autocast
            return hub(pictures, setup.size).xyxy

    return Contest(
        ours={"": lambda: stand_in(pictures, setup.size).xyxy},
        peers={name: functools.partial(stock, own) for name, own in hubs.items()},
        beside={"Detector": lambda: [own.boxes.to(setup.device) for own in detector(pictures)]},
        tolerance=0.1 if is_float32 else None,
        approximate={f"AutoShape on {name}": math.inf for name in found.rounding},
        comparable=weighted_sums,
        settling_seconds=SETTLING_SECONDS,
    )


def autoshape(setup: Setup) -> Iterator[Case]:
    """From 720p frames to `Detections`: `freeze` of AutoShape, against AutoShape on each runtime."""
    if upstream.is_installed() and not getattr(skeleton(setup.model).head, "classic", False):
        for count in dict.fromkeys((1, setup.batch)):
            label = f"{setup.model}, {count} x 720p at {setup.size} px"
            yield Case("autoshape", label, functools.partial(_autoshape_contest, setup, count))


def _evaluation_contest(setup: Setup, shape: tuple[int, ...]) -> Contest:
    model = copy.deepcopy(skeleton(setup.model)).fuse().to(setup.device, setup.dtype)
    images = torch.rand(shape, device=setup.device, dtype=setup.dtype)
    frozen, patched = freeze(model), patch(model)
    return Contest(
        ours={"": torch.no_grad()(lambda: patched(images)[0])},
        peers={"frozen": functools.partial(frozen, images)},
        tolerance=tolerance_for(setup.dtype),
    )


def evaluation(setup: Setup) -> Iterator[Case]:
    """What it costs a patched model to watch its code and weights, and to return its logits too."""
    model = skeleton(setup.model)
    stride = int(model.stride.max())
    small = stride * -(-setup.size // (2 * stride))
    for images, side in dict.fromkeys(((1, setup.size), (1, small), (setup.batch, setup.size))):
        shape = images, model.yaml.get("ch", 3), side, side
        label = f"{setup.model} {shape_label(shape)}, patched against frozen"
        yield Case("evaluation", label, functools.partial(_evaluation_contest, setup, shape))
