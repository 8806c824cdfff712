"""A frozen model against ONNX Runtime and OpenVINO, or where they do not apply, against PyTorch.

On a CPU, a 16-bit dtype is given to `freeze`. The model and its images stay float32, as for OpenVINO.
"""

import copy
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import freeze, non_max_suppression
from ...cuda_graphs.cache import GraphCache
from ...kernels.precision import has_fast_bfloat16
from ..case import Case, Contest, Setup, shape_label, tolerance_for
from ..runtimes import ROUNDING_TOLERANCE, all_runtimes
from ..workload import skeleton
from .detection import stock_nms, weighted_sums

_PASSING_ROWS = 0.003  # at a confidence of 0.25: 75 rows at 640 px, a little more than yolov5n has on COCO
SETTLING_SECONDS = 0.03


@torch.no_grad()
def enliven(model: Any, images: Tensor) -> None:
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


class _Entrants(NamedTuple):
    frozen: Any
    images: Tensor
    peers: dict[str, Any]
    """The first is exact."""
    beside: dict[str, Any]
    tolerances: dict[str, float]
    """Of those that compute in fewer bits than the model has."""


@functools.lru_cache(1)
def _entrants(setup: Setup, shape: tuple[int, ...], is_lifelike: bool) -> _Entrants:
    images = torch.rand(shape, device=setup.device)
    model = copy.deepcopy(skeleton(setup.model)).to(setup.device)
    model.head.export = True
    if is_lifelike:
        enliven(model, images[:1])
    dtype = _model_dtype(setup)
    model, images = model.eval().fuse().to(dtype), images.to(dtype)
    stock = copy.deepcopy(model).to(memory_format=torch.channels_last)
    eager = torch.no_grad()(lambda x: stock(x.contiguous(memory_format=torch.channels_last))[0])
    found = all_runtimes(model, images, int8=dtype != setup.dtype)
    peers, tolerances = found.defaults or setup.compiled({"channels-last eager": eager}), found.tolerances()
    if images.is_cuda:
        for name, peer in list(peers.items()):
            peers[f"{name}, CUDA graph"] = _graphed(peer)
    if dtype == setup.dtype:
        return _Entrants(freeze(model), images, peers, found.int8, tolerances)
    peers["channels-last autocast"] = torch.autocast("cpu", setup.dtype)(eager)
    tolerances |= dict.fromkeys(["", "channels-last autocast"], ROUNDING_TOLERANCE)
    return _Entrants(freeze(model, setup.dtype), images, peers, found.int8, tolerances)


def _model_dtype(setup: Setup) -> torch.dtype:
    return torch.float32 if setup.device.type == "cpu" else setup.dtype


def _parts(rows: Tensor) -> list[Tensor]:
    """Centres, sizes and scores. In one norm, the centres would hide the errors of the rest."""
    return list(rows.split([2, 2, rows.shape[2] - 4], 2))


def _forward_contest(setup: Setup, shape: tuple[int, ...]) -> Contest:
    # In half precision, two correct runs of a lifelike random model differ too much to be compared.
    frozen, images, peers, beside, tolerances = _entrants(setup, shape, _model_dtype(setup) == torch.float32)
    return Contest(
        ours={"": functools.partial(frozen, images)},
        peers={name: functools.partial(peer, images) for name, peer in peers.items()},
        beside={name: functools.partial(peer, images) for name, peer in beside.items()},
        tolerance=tolerance_for(images.dtype),
        approximate=tolerances,
        comparable=_parts if images.dtype == torch.float32 else lambda rows: rows,
        settling_seconds=SETTLING_SECONDS,
    )


def _detect_contest(setup: Setup, shape: tuple[int, ...]) -> Contest:
    frozen, images, peers, beside, tolerances = _entrants(setup, shape, True)
    nms_name, nms = stock_nms()

    def boxes(peer: Any) -> list[Tensor]:
        return nms(peer(images).to(images.dtype))

    def named(runs: dict[str, Any]) -> dict[str, Any]:
        return {f"{name}, {nms_name} NMS": functools.partial(boxes, run) for name, run in runs.items()}

    # In fewer bits, one of a random model's few boxes may cross the threshold. So the boxes' error is only
    # reported, and the predictions are what is judged.
    if "" in tolerances:
        rows, exact = frozen(images), next(iter(peers.values()))(images)
        torch.testing.assert_close(frozen.detect(images), non_max_suppression(rows), rtol=0, atol=0)
        if not all(
            (own - other).norm() <= tolerances[""] * other.norm()
            for own, other in zip(_parts(rows), _parts(exact), strict=True)
        ):
            raise RuntimeError("the 16-bit predictions differ from the float32 ones by more than rounding")
    approximate = {name and f"{name}, {nms_name} NMS": math.inf for name in tolerances}
    return Contest(
        ours={"": functools.partial(frozen.detect, images)},
        peers=named(peers),
        beside=named(beside),
        tolerance=0.1 if images.dtype == torch.float32 else None,
        approximate=approximate,
        comparable=weighted_sums,
        settling_seconds=SETTLING_SECONDS,
    )


def frozen(setup: Setup) -> Iterator[Case]:
    """One square image, and a batch of video frames. `all_shapes` adds the other two combinations.

    A float32 run on a CPU that has bfloat16 also times each shape in that, beside OpenVINO's int8.
    """
    model = skeleton(setup.model)
    stride, batch = int(model.stride.max()), setup.batch
    height = stride * -(-setup.size * 9 // (16 * stride))
    sizes = [
        (1, setup.size),
        (batch, height),
        *([(1, height), (batch, setup.size)] if setup.all_shapes else []),
    ]
    precisions = [(setup, "")]
    if setup.device.type == "cpu" and setup.dtype == torch.float32 and has_fast_bfloat16():
        precisions.append((replace(setup, dtype=torch.bfloat16), " in bfloat16"))
    for images, rows in dict.fromkeys(sizes):
        shape = images, model.yaml.get("ch", 3), rows, setup.size
        for own, suffix in precisions:
            for job, contest in (("forward", _forward_contest), ("to boxes", _detect_contest)):
                label = f"{setup.model} {shape_label(shape)}, {job}{suffix}"
                yield Case("frozen", label, functools.partial(contest, own, shape))
