"""Exact non-maximum suppression of a whole batch, from decoded predictions or straight from logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import loading
from ..kernels.allocation import empty
from ..kernels.devices import launch
from ..kernels.interfaces import DetectionKernels
from ..reference import nms as reference
from ..reference.decode import Decoding
from ..reference.nms import NmsOptions
from ..runtime.checks import ArgumentError, check_floating
from ..runtime.dispatch import Op, is_compiled, is_recorded, sample_values
from ..runtime.nms_arguments import (
    Classes,
    box_limit,
    check_label_classes,
    class_mask,
    count_of,
    fraction,
    label_rows,
)
from ..runtime.target_checks import INDEX_LIMIT, readable
from .decode import check_levels, check_size, evenly_spaced, sample_levels

_ALREADY_DECODED = None, None, False  # what the kernel takes in place of a Decoding


class PaddedBoxes(NamedTuple):
    boxes: Tensor
    """(batch, max_det, 6 + nm) float32: corners, score, class and masks. Best first, then zeros."""
    counts: Tensor
    """(batch,) int32: how many of each image's rows are boxes."""

    def unpadded(self) -> list[Tensor]:
        """Each image's boxes. On a GPU, this waits for the counts."""
        room = self.boxes.shape[1]
        if is_recorded(self.counts) and not is_compiled():  # a trace would keep counts as constants
            is_box = torch.arange(room, device=self.counts.device) < self.counts[:, None]
            return [rows[chosen] for rows, chosen in zip(self.boxes.unbind(), is_box.unbind(), strict=True)]
        sizes = [size for count in self.counts.tolist() for size in (count, room - count)]
        return list(self.boxes.flatten(0, 1).split_with_sizes(sizes)[::2])


class _Source(NamedTuple):
    """Each level's logits and how to decode them, or one decoded tensor."""

    levels: list[Tensor]
    rows: int
    decoding: Decoding | None = None


def non_max_suppression(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Tensor] = (),
    max_det: int | None = 300,
    nm: int = 0,
) -> list[Tensor]:
    """Each image's (boxes, 6 + nm) float32 detections, best first: corners, score, class, mask coefficients.

    It takes upstream's arguments, has no time limit, and orders equal scores by row and class.

    Args:
        prediction: (batch, rows, 5 + classes + nm), or the tuple that a model returns in evaluation mode.
        conf_thres: Objectness, and its product with the class probability, must be above this.
        iou_thres: A box is dropped if its IoU with a better one that was kept is above this.
        classes: The classes to keep. By default, all. A number that is no class matches nothing.
        agnostic: Let boxes of different classes suppress each other.
        multi_label: Make a candidate of each class of a row that passes, and not only of its best.
        labels: For each image, (rows, 5) boxes to add with a score of 1: class, and xywh in pixels.
        max_det: The most boxes per image, or None for no limit.
        nm: How many of the last channels are mask coefficients.
    """
    source = _decoded(prediction)
    found = _suppress(source, conf_thres, iou_thres, classes, agnostic, multi_label, labels, max_det, nm)
    boxes = found.unpadded()
    if found.boxes.is_cuda and labels is not None:  # this check waits for the GPU, which is idle by now
        check_label_classes(labels, source.levels[0].shape[2] - 5 - nm)
    return boxes


def nms(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Tensor] = (),
    max_det: int | None = 300,
    nm: int = 0,
) -> PaddedBoxes:
    """`non_max_suppression` as padded boxes and counts, with no host synchronisation."""
    source = _decoded(prediction)
    return _suppress(source, conf_thres, iou_thres, classes, agnostic, multi_label, labels, max_det, nm)


def nms_from_logits(
    levels: Sequence[Tensor],
    anchors: Tensor,
    strides: Tensor,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Classes = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Tensor] = (),
    max_det: int | None = 300,
    nm: int = 0,
    classic: bool = False,
) -> PaddedBoxes:
    """What `nms` gives for the float32 `decode` of these logits, which is never built.

    A row whose objectness fails costs one load and a comparison. Mask coefficients get no sigmoid.
    """
    rows = check_levels(levels, Decoding(anchors, strides, classic))
    levels = [readable(logits) for logits in levels]
    source = _Source(levels, rows, Decoding(readable(anchors), readable(strides), bool(classic)))
    return _suppress(source, conf_thres, iou_thres, classes, agnostic, multi_label, labels, max_det, nm)


def _decoded(prediction: Any) -> _Source:
    if isinstance(prediction, (list, tuple)) and prediction:
        prediction = prediction[0]
    check_floating("prediction", prediction)
    if prediction.dim() != 3:
        advice = ". These look like logits: put the model in evaluation mode" if prediction.dim() == 5 else ""
        raise ArgumentError(
            f"prediction must be (batch, rows, 5 + classes), not {tuple(prediction.shape)}{advice}"
        )
    check_size(*prediction.shape[1:])
    return _Source([readable(prediction)], prediction.shape[1])


def _suppress(
    source: _Source,
    conf_thres: float,
    iou_thres: float,
    chosen: Classes,
    agnostic: bool,
    multi_label: bool,
    labels: Sequence[Tensor],
    max_det: int | None,
    masks: int,
) -> PaddedBoxes:
    if is_compiled():
        # A break in the graph costs less than the reference, unrolled `max_det` times.
        arguments = source, conf_thres, iou_thres, chosen, agnostic, multi_label, labels, max_det, masks
        return torch.compiler.disable(_suppress)(*arguments)
    first = source.levels[0]
    device, batch, channels = first.device, first.shape[0], first.shape[-1]
    thresholds = fraction("conf_thres", conf_thres), fraction("iou_thres", iou_thres)
    options = NmsOptions(*thresholds, bool(agnostic), bool(multi_label))
    room, masks = box_limit(max_det), count_of("nm", masks, INDEX_LIMIT)
    classes = channels - 5 - masks
    if classes < 1:
        raise ArgumentError(f"{channels} channels leave no class after a box, objectness and {masks} masks")
    wanted = class_mask(chosen, classes, device)
    known = label_rows(labels, batch, classes, masks, device) if labels is not None and len(labels) else None
    extra, rows = ([], source.rows) if known is None else ([known], source.rows + known.shape[1])
    if rows * classes > INDEX_LIMIT:
        raise ArgumentError(f"{rows} rows of {classes} classes are more than {INDEX_LIMIT} scores per image")
    if max_det is None:
        if is_recorded(first):
            raise ArgumentError("max_det must be a number under tracing, which records one step for each box")
        room = min(room, rows * classes if multi_label else rows)

    if 0 in (batch, rows, room):
        boxes = first.new_zeros((batch, room, 6 + masks), dtype=torch.float32)
        return PaddedBoxes(boxes, first.new_zeros(batch, dtype=torch.int32))
    kernels = OP.kernels(first)
    if kernels is None:
        if source.decoding is not None:
            first = reference.decode_with_masks(source.levels, source.decoding, masks)
        prediction = torch.cat([first.detach().float(), *extra], 1)
        return PaddedBoxes(*reference.nms(prediction, options, wanted, room, masks, is_recorded(prediction)))
    found = PaddedBoxes(
        empty(first, (batch, room, 6 + masks), torch.float32), empty(first, (batch,), torch.int32)
    )
    size = kernels.nms_workspace_bytes(batch, rows, classes, options.multi_label)
    workspace, decoding = empty(first, (size,), torch.uint8), source.decoding or _ALREADY_DECODED
    levels = [evenly_spaced(logits) for logits in source.levels] if source.decoding else source.levels
    launch(kernels.nms, device, levels + extra, *decoding, options, wanted, workspace, *found)
    return found


def _sample(device: torch.device) -> list[Tensor]:
    """Enough candidates to overflow the GPU's room for them, and then few."""
    crowd = sample_values(device, 1, 900, 85)
    return [
        *nms(crowd, 0.001, multi_label=True, max_det=20),
        *nms_from_logits(*sample_levels(device), max_det=20),
    ]


OP: Op[DetectionKernels] = Op("nms", loading.cuda, _sample)
