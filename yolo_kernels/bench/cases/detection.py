"""Decode, NMS, and logits straight to boxes."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops, unpatch
from ...models import Detect
from ...ops.decode import decode_and_copy
from ...ops.nms import non_max_suppression
from ...reference.head_loss import by_anchor
from .. import scenes, upstream
from ..case import Case, Contest, Run, Setup, tolerance_for
from ..workload import skeleton

SETTINGS: dict[str, dict[str, Any]] = {
    "conf 0.001 multi-label": {"conf_thres": 0.001, "iou_thres": 0.6, "multi_label": True},
    "conf 0.25": {"conf_thres": 0.25, "iou_thres": 0.45},
}
_LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


def stock_nms() -> tuple[str, Callable[..., list[Tensor]]]:
    if upstream.is_installed():
        return "upstream", upstream.load("utils.general").non_max_suppression
    return "reference", ops.reference_only()(non_max_suppression)


def _bare_heads(head: Detect, like: Tensor) -> dict[str, Any]:
    """Our stock head, and upstream's if it applies, without their convolutions."""
    heads: dict[str, Any] = {"stock": unpatch(copy.deepcopy(head))}
    if upstream.is_installed() and not head.classic:
        anchors = head.anchors.flatten(1).tolist()
        heads["upstream"] = upstream.load("models.yolo").Detect(head.nc, anchors, [1] * head.nl)
        heads["upstream"].stride = head.stride.to(like)
    for bare in heads.values():
        bare.m = nn.ModuleList(nn.Identity() for _ in range(head.nl))
        bare.to(like).eval()
    return heads


def _convolution_outputs(levels: list[Tensor]) -> dict[str, list[Tensor]]:
    maps = [logits.permute(0, 1, 4, 2, 3).flatten(1, 2) for logits in levels]
    return {name: [x.contiguous(memory_format=layout) for x in maps] for name, layout in _LAYOUTS.items()}


def weighted_sums(boxes: list[Tensor]) -> Tensor:
    """Upstream leaves ties in any order, and its rounding can put an IoU on the threshold's other side."""
    return torch.stack([(found * found[:, 4:5]).sum(0) for found in boxes])


def _boxes_contest(
    ours: dict[str, Run], peers: dict[str, Run], decoded: Tensor, dtype: torch.dtype, settings: dict[str, Any]
) -> Contest:
    """Our boxes must be the reference's, bit for bit. A peer's need only show the same work.

    In 16 bits a peer rounds corners and scores, and so keeps other boxes. Its error is then only reported.
    """
    with ops.reference_only():
        expected = non_max_suppression(decoded, **settings)
    for run in ours.values():
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    for run in peers.values():
        run()  # a first call on a GPU can outlast upstream's time limit
    approximate = {} if dtype == torch.float32 else dict.fromkeys(peers, math.inf)
    return Contest(
        ours, peers, tolerance=0, exact=lambda: expected, approximate=approximate, comparable=weighted_sums
    )


def nms_contest(prediction: Tensor, settings: dict[str, Any]) -> Contest:
    name, stock = stock_nms()
    ours, peer = (functools.partial(run, prediction, **settings) for run in (non_max_suppression, stock))
    return _boxes_contest({"": ours}, {name: peer}, prediction, prediction.dtype, settings)


def logits_contest(head: Detect, levels: list[Tensor], settings: dict[str, Any]) -> Contest:
    """From the outputs of the head's convolutions, in either layout, to each image's boxes."""
    heads, maps, (name, stock) = _bare_heads(head, levels[0]), _convolution_outputs(levels), stock_nms()
    own = heads["stock"]

    def ours(layout: str) -> list[Tensor]:
        views = [by_anchor(x, own.na) for x in maps[layout]]
        return ops.nms_from_logits(views, own.anchors, own.stride, classic=own.classic, **settings).unpadded()

    def peer(layout: str) -> list[Tensor]:
        return stock(heads.get("upstream", own)(list(maps[layout])), **settings)

    return _boxes_contest(
        {layout: functools.partial(ours, layout) for layout in maps},
        {f"{name}, {layout}": functools.partial(peer, layout) for layout in maps},
        ops.decode(levels, own.anchors.float(), own.stride, own.classic),
        levels[0].dtype,
        settings,
    )


def decode_contest(setup: Setup, head: Detect, levels: list[Tensor]) -> Contest:
    """All that Detect does after its convolutions: it returns the decoded rows and the permuted logits."""
    heads, maps = _bare_heads(head, levels[0]), _convolution_outputs(levels)

    def runs(modules: dict[str, Any]) -> dict[str, Any]:
        return {
            f"{name}, {layout}".strip(", "): lambda module=module, layout=layout: module(list(maps[layout]))
            for name, module in modules.items()
            for layout in maps
        }

    own = heads["stock"]

    def fused(outputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        views = [by_anchor(x, own.na) for x in outputs]
        return decode_and_copy(views, own.anchors, own.stride, own.classic, copy=True)

    return Contest(
        ours=runs({"": fused}),
        peers=runs(heads | setup.compiled({"stock": heads["stock"]})),
        bytes=3 * sum(logits.nbytes for logits in levels),
        tolerance=tolerance_for(setup.dtype),
    )


def _typical(setup: Setup) -> tuple[Detect, list[Tensor]]:
    head = skeleton(setup.model).head
    levels = scenes.typical_logits(head, setup.batch, setup.size)
    return head, [logits.to(setup.device, setup.dtype) for logits in levels]


def _typical_nms(setup: Setup, settings: dict[str, Any]) -> Contest:
    head, levels = _typical(setup)
    decoded = ops.decode(levels, head.anchors.to(levels[0]), head.stride.to(levels[0]), head.classic)
    return nms_contest(decoded, settings)


def _by_batch(
    setup: Setup, op: str, label: str, contest: Callable[..., Contest], *more: Any
) -> Iterator[Case]:
    for batch in dict.fromkeys([setup.batch, 1]):
        prepare = functools.partial(contest, replace(setup, batch=batch), *more)
        yield Case(
            op, f"batch {batch}, {label}".strip(", "), prepare, ("",) if op == "nms" else tuple(_LAYOUTS)
        )


def decode(setup: Setup) -> Iterator[Case]:
    return _by_batch(setup, "decode", "", lambda sized: decode_contest(sized, *_typical(sized)))


def nms(setup: Setup) -> Iterator[Case]:
    for label, settings in SETTINGS.items():
        yield from _by_batch(setup, "nms", label, _typical_nms, settings)
    classes = skeleton(setup.model).nc
    yield Case("nms", "crowd of 30,000", lambda: nms_contest(scenes.crowd(classes).to(setup.device), {}))


def boxes(setup: Setup) -> Iterator[Case]:
    for label, settings in SETTINGS.items():
        yield from _by_batch(
            setup, "boxes", label, lambda sized, chosen: logits_contest(*_typical(sized), chosen), settings
        )
