"""A frozen model against ONNX Runtime and OpenVINO, or where they do not apply, against PyTorch."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import freeze
from ...cuda_graphs.cache import GraphCache
from ..case import Case, Contest, Setup, shape_label, tolerance_for
from ..runtimes import runtimes
from ..workload import skeleton
from .detection import stock_nms, weighted_sums

_PASSING_ROWS = 0.003  # at a confidence of 0.25: 75 rows at 640 px, a little more than yolov5n has on COCO
SETTLING_SECONDS = 0.03


@torch.no_grad()
def _enliven(model: Any, images: Tensor) -> None:
    """As built, a model's maps fade to zero and it finds nothing, which would flatter `detect`."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.constant_(norm.weight, 0.5)  # at 1, a random network magnifies every rounding error
    for conv, logits in zip(model.head.m, model.train()(images), strict=True):
        biases = conv.bias.view(model.head.na, -1)
        biases[:, 4] -= logits[..., 4].quantile(1 - _PASSING_ROWS) + torch.tensor(3.0).log()
        biases[:, 5] = 12


def _graphed(peer: Any) -> Any:
    graphs = GraphCache()
    return torch.no_grad()(lambda x: graphs(lambda inputs, _: [peer(*inputs)], [x], [], peer, 0)[0])


@functools.lru_cache(1)
def _entrants(setup: Setup, shape: tuple[int, ...], is_lifelike: bool) -> tuple[Any, Tensor, dict[str, Any]]:
    """The frozen model, its images, and the peers."""
    images = torch.rand(shape, device=setup.device)
    model = copy.deepcopy(skeleton(setup.model)).to(setup.device)
    model.head.export = True
    if is_lifelike:
        _enliven(model, images[:1])
    model, images = model.eval().fuse().to(setup.dtype), images.to(setup.dtype)
    stock = copy.deepcopy(model).to(memory_format=torch.channels_last)
    eager = torch.no_grad()(lambda x: stock(x.contiguous(memory_format=torch.channels_last))[0])
    peers = runtimes(model, images) or setup.compiled({"channels-last eager": eager})
    if images.is_cuda:
        for name, peer in list(peers.items()):
            peers[f"{name}, CUDA graph"] = _graphed(peer)
    return freeze(model), images, peers


def _forward_contest(setup: Setup, shape: tuple[int, ...]) -> Contest:
    # In half precision, two correct runs of a lifelike random model differ too much to be compared.
    frozen, images, peers = _entrants(setup, shape, setup.dtype == torch.float32)
    return Contest(
        ours={"": functools.partial(frozen, images)},
        peers={name: functools.partial(peer, images) for name, peer in peers.items()},
        tolerance=tolerance_for(setup.dtype),
        settling_seconds=SETTLING_SECONDS,
    )


def _detect_contest(setup: Setup, shape: tuple[int, ...]) -> Contest:
    (frozen, images, peers), (nms_name, nms) = _entrants(setup, shape, True), stock_nms()

    def boxes(peer: Any) -> list[Tensor]:
        return nms(peer(images))

    return Contest(
        ours={"": functools.partial(frozen.detect, images)},
        peers={f"{name}, {nms_name} NMS": functools.partial(boxes, peer) for name, peer in peers.items()},
        tolerance=0.1 if setup.dtype == torch.float32 else None,
        comparable=weighted_sums,
        settling_seconds=SETTLING_SECONDS,
    )


def frozen(setup: Setup) -> Iterator[Case]:
    """One square image, and a batch of video frames. `all_shapes` adds the other two combinations."""
    model = skeleton(setup.model)
    stride, batch = (
        int(model.stride.max()),
        max(1, setup.batch // 2) if setup.device.type == "cpu" else setup.batch,
    )
    height = stride * -(-setup.size * 9 // (16 * stride))
    sizes = [
        (1, setup.size),
        (batch, height),
        *([(1, height), (batch, setup.size)] if setup.all_shapes else []),
    ]
    for images, rows in dict.fromkeys(sizes):
        shape = images, model.yaml.get("ch", 3), rows, setup.size
        for label, contest in (("forward", _forward_contest), ("to boxes", _detect_contest)):
            yield Case(
                "frozen",
                f"{setup.model} {shape_label(shape)}, {label}",
                functools.partial(contest, setup, shape),
            )
