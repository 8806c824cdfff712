"""Every family of cases, by the name that `--op` takes."""

from collections.abc import Callable, Iterable

from ..case import Case, Setup
from . import (
    aligned_loss,
    busy,
    detection,
    edited,
    frozen,
    head,
    host,
    layers,
    loader,
    loss,
    model,
    serving,
    training,
    ultralytics,
)

FAMILIES: dict[str, Callable[[Setup], Iterable[Case]]] = {
    "sppf": layers.sppf,
    "spp": layers.spp,
    "bn_silu": layers.bn_silu,
    "cbs": layers.cbs,
    "odd": layers.odd,
    "iou": loss.iou,
    "targets": loss.targets,
    "loss": loss.loss,
    "head_loss": head.head_loss,
    "aligned_loss": aligned_loss.aligned_loss,
    "decode": detection.decode,
    "nms": detection.nms,
    "boxes": detection.boxes,
    "host": host.block,
    "inference": model.inference,
    "frozen": frozen.frozen,
    "busy": busy.busy,
    "evaluation": serving.evaluation,
    "autoshape": serving.autoshape,
    "step": model.step,
    "autocast": model.autocast_step,
    "loader": loader.loader,
    "edited": edited.edited_models,
    "training": training.training,
    "ultralytics": ultralytics.models,
}


def select(setup: Setup, ops: Iterable[str] = FAMILIES) -> list[Case]:
    return [case for op in ops for case in FAMILIES[op](setup)]
