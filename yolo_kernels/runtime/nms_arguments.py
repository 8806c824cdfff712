"""Checks upstream's arguments to NMS, and turns them into what the kernels and the reference take."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.devices import constant

Classes = int | Iterable[int] | Tensor | None


def fraction(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return float(value)


def whole_number(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return operator.index(value)


def chosen_classes(classes: Classes, count: int) -> frozenset[int] | None:
    if classes is None:
        return None
    chosen = classes.tolist() if hasattr(classes, "tolist") else classes
    labels = list(chosen) if isinstance(chosen, Iterable) else [chosen]
    for label in labels:
        if label not in range(count):
            raise ValueError(f"classes has {label!r}, but the model's classes are 0 to {count - 1}")
    return frozenset(map(int, labels))


def class_mask(classes: Classes, count: int, device: torch.device) -> Tensor | None:
    """One for each class that is wanted, and zero for the others."""
    if (chosen := chosen_classes(classes, count)) is None:
        return None
    return constant(tuple(float(label in chosen) for label in range(count)), device)


def check_label_classes(labels: Sequence[Tensor], classes: int) -> None:
    for image, rows in enumerate(labels):
        for row, label in enumerate(rows[:, 0].tolist() if len(rows) else ()):
            if label not in range(classes):
                raise ValueError(
                    f"row {row} of labels[{image}] has class {label:g}, but classes are 0 to {classes - 1}"
                )


def label_rows(
    labels: Sequence[Tensor], batch: int, classes: int, masks: int, device: torch.device
) -> Tensor | None:
    """A priori labels as decoded rows that are certain of their class. The padding has no objectness."""
    if len(labels) != batch:
        raise ValueError(f"labels must have an entry for each of the {batch} images, not {len(labels)}")
    for image, rows in enumerate(labels):
        if len(rows) and not (isinstance(rows, Tensor) and rows.shape[1:] == (5,)):
            found = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
            raise ValueError(f"labels[{image}] must be a (rows, 5) tensor of class, x, y, w, h; not {found}")
    if not any(map(len, labels)):
        return None
    if device.type != "cuda":
        check_label_classes(labels, classes)
    empty = torch.empty(0, 5, dtype=torch.float32, device=device)
    tables = [rows.detach().to(empty) if len(rows) else empty for rows in labels]
    label, box = torch.nn.utils.rnn.pad_sequence(tables, batch_first=True, padding_value=-1).split([1, 4], 2)
    is_class = label == torch.arange(classes, device=device)
    return torch.cat([box, is_class.any(2, True), is_class, box.new_zeros(*box.shape[:2], masks)], 2)
