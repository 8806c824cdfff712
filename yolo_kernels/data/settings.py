"""Reads YAML files of settings, and hyperparameter files among them."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..models.config import blame
from ..models.yaml_files import read_yaml

_PROBABILITIES = ("flipud", "fliplr", "mosaic", "mixup", "copy_paste", "label_smoothing")
_BELOW_ONE = ("scale", "momentum", "warmup_momentum")


def read_settings(path: Path) -> dict[str, Any]:
    """A YAML mapping whose scalars all stay text."""
    with blame(path):
        settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise ValueError(f"{path}: expected lines of the form `key: value`")
    return settings


def read_hyperparameters(path: Path, known: Collection[str]) -> dict[str, float]:
    return checked_hyperparameters(read_settings(path), known, path)


def checked_hyperparameters(
    settings: Mapping[str, Any], known: Collection[str], source: object
) -> dict[str, float]:
    """The settings as numbers. Each error starts with `source`."""
    values = {}
    for key, text in settings.items():
        if key not in known:
            raise ValueError(
                f"{source}: unknown hyperparameter {key!r}; the known ones are {', '.join(known)}"
            )
        try:
            value = values[key] = float(text)
        except (TypeError, ValueError):
            raise ValueError(f"{source}: {key} must be a number, not {text!r}") from None
        if not 0 <= value < math.inf:
            raise ValueError(f"{source}: {key} must be finite and not negative, but is {text}")
        if (key in _PROBABILITIES and value > 1) or (key in _BELOW_ONE and value >= 1):
            raise ValueError(f"{source}: {key} must lie between 0 and 1, but is {text}")
    return values
