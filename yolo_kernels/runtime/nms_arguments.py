"""Checks upstream's arguments to NMS, and turns them into what the kernels and the reference take."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.devices import constant
from ..models.limits import whole_number
from ..reference.nms import MOST_CANDIDATES
from .checks import ArgumentError, ArgumentTypeError

Classes = int | Iterable[int] | Tensor | None


def fraction(name: str, value: Any) -> float:
    try:
        is_in_range = 0 <= value <= 1
    except TypeError:
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}") from None
    if not is_in_range:
        raise ArgumentError(f"{name} must be from 0 to 1, not {value}")
    return float(value)


def count_of(name: str, value: Any, highest: int) -> int:
    try:
        return whole_number(value.item() if isinstance(value, Tensor) else value, name, 0, highest)
    except ValueError as error:
        kind = ArgumentError if isinstance(value, numbers.Integral) else ArgumentTypeError
        raise kind(*error.args) from None


def box_limit(max_det: Any) -> int:
    """`max_det` as a number. No image has more than MOST_CANDIDATES boxes, so that also stands for None."""
    if max_det is None or (isinstance(max_det, (numbers.Real, Tensor)) and float(max_det) > MOST_CANDIDATES):
        return MOST_CANDIDATES
    return count_of("max_det", max_det, MOST_CANDIDATES)


def _listed(classes: Any) -> list[Any]:
    values = classes.tolist() if isinstance(classes, (Tensor, np.ndarray)) else classes
    return list(values) if isinstance(values, Iterable) else [values]


def chosen_classes(classes: Classes, count: int) -> frozenset[int] | None:
    """The classes as a set, for callers that refuse a class which the model lacks."""
    if classes is None:
        return None
    labels = _listed(classes)
    for label in labels:
        if label not in range(count):
            raise ArgumentError(f"classes has {label!r}, but the model's classes are 0 to {count - 1}")
    return frozenset(map(int, labels))


def class_mask(classes: Classes, count: int, device: torch.device) -> Tensor | None:
    """One for each wanted class and zero for the others. A number that is no class matches nothing."""
    if classes is None:
        return None
    labels = _listed(classes)
    for label in labels:
        if not isinstance(label, (numbers.Real, Tensor)):
            raise ArgumentTypeError(f"classes has {label!r}, which is not a number")
    chosen = set(map(float, labels))
    return constant(tuple(float(label in chosen) for label in range(count)), device)


def check_label_classes(labels: Sequence[Tensor], classes: int) -> None:
    for image, rows in enumerate(labels):
        for row, label in enumerate(rows[:, 0].tolist() if len(rows) else ()):
            if label not in range(classes):
                raise ArgumentError(
                    f"row {row} of labels[{image}] has class {label:g}, but classes are 0 to {classes - 1}"
                )


def label_rows(
    labels: Sequence[Tensor], batch: int, classes: int, masks: int, device: torch.device
) -> Tensor | None:
    """A priori labels as decoded rows that are certain of their class. The padding has no objectness."""
    if len(labels) != batch:
        raise ArgumentError(f"labels must have an entry for each of the {batch} images, not {len(labels)}")
    for image, rows in enumerate(labels):
        if len(rows) and not (isinstance(rows, Tensor) and rows.shape[1:] == (5,)):
            found = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
            raise ArgumentError(
                f"labels[{image}] must be a (rows, 5) tensor of class, x, y, w, h; not {found}"
            )
    if not any(map(len, labels)):
        return None
    if device.type != "cuda":
        check_label_classes(labels, classes)
    empty = torch.empty(0, 5, dtype=torch.float32, device=device)
    tables = [rows.detach().to(empty) if len(rows) else empty for rows in labels]
    label, box = torch.nn.utils.rnn.pad_sequence(tables, batch_first=True, padding_value=-1).split([1, 4], 2)
    is_class = label == torch.arange(classes, device=device)
    return torch.cat([box, is_class.any(2, True), is_class, box.new_zeros(*box.shape[:2], masks)], 2)
