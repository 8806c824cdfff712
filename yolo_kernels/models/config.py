"""Gives a configuration in upstream's YAML format its types, and checks all of it but the rows."""

import ast
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from .activations import parse_activation
from .limits import (
    MAX_CHANNELS,
    MAX_CLASSES,
    MAX_NESTING,
    MAX_VALUES,
    check_total,
    is_finite_number,
    whole_number,
)

Config = dict[str, Any]

_REQUIRED_KEYS = ("nc", "depth_multiple", "width_multiple", "anchors", "backbone", "head")
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null", "~", ""), None),
}


@contextlib.contextmanager
def blame(place: object) -> Iterator[None]:
    """Put `place` in front of the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error.__cause__


def clean(source: Any, nc: int | None = None, in_channels: int | None = None) -> Config:
    """Return a checked copy of a configuration, with `nc` and `in_channels` in place of its own."""
    if not isinstance(source, Mapping):
        raise ValueError(f"a model configuration is a mapping with the keys {', '.join(_REQUIRED_KEYS)}")
    config = _typed(source, 0, itertools.count(1))
    if nc is not None:
        config["nc"] = nc
    if in_channels is not None:
        config["ch"] = in_channels
    if missing := [key for key in _REQUIRED_KEYS if config.get(key) is None]:
        raise ValueError(f"the model configuration has no {', '.join(missing)}")

    config["nc"] = whole_number(config["nc"], "nc", 1, MAX_CLASSES)
    config["ch"] = whole_number(config.get("ch", 3), "ch", 1, MAX_CHANNELS)
    if config.get("channel_multiple") is not None:
        whole_number(config["channel_multiple"], "channel_multiple", 1, MAX_CHANNELS)
    for key in ("depth_multiple", "width_multiple"):
        if not is_finite_number(config[key]) or config[key] <= 0:
            raise ValueError(f"{key} must be a positive number, not {config[key]!r}")
    for key in ("backbone", "head"):
        if not isinstance(config[key], list):
            raise ValueError(f"{key} must be a list of [from, number, module, args] rows")
    if not isinstance(config.get("classic", False), bool):
        raise ValueError(f"classic must be true or false, not {config['classic']!r}")
    if config.get("activation") is not None:
        parse_activation(config["activation"])
    return config


def _typed(value: Any, depth: int, counter: Iterator[int]) -> Any:
    """Copy `value`, with what each string spells in its place."""
    check_total(depth, "levels of nesting", MAX_NESTING)
    check_total(next(counter), "values", MAX_VALUES)
    if isinstance(value, str):
        value = spelled_by(value)
    if isinstance(value, Mapping):
        return {key: _typed(item, depth + 1, counter) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item, depth + 1, counter) for item in value]
    return value


def spelled_by(text: str) -> Any:
    """The number, truth value, None or list that `text` spells, or else the text."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    if text.startswith(("(", "[")):
        with contextlib.suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            return ast.literal_eval(text)
    return text
