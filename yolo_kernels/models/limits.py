"""The sizes past which a model or a file is refused, and the checks that enforce them."""

import math
import numbers
from typing import Any

MAX_YAML_BYTES = 2**20
MAX_VALUES = 100_000  # Scalars and collections in a YAML file, with its aliases expanded.
MAX_NESTING = 16
MAX_BLOCKS = 2_000  # Rows, each counted as often as it repeats.
MAX_CHANNELS = 32_768
MAX_CLASSES = 32_768
MAX_ANCHORS = 64  # On one level.
MAX_PARAMETERS = 1_000_000_000
MAX_LIST = 32  # Items in one argument of a row, such as SPP's kernel sizes, each of which is a module.
MAX_PICKLE_BYTES = 32 * 2**20  # All of a checkpoint but the values of its tensors.
MAX_EXPANSION = 100  # Of a checkpoint whose archive was compressed.


def is_finite_number(value: Any) -> bool:
    if isinstance(value, numbers.Integral):
        return not isinstance(value, bool)
    return isinstance(value, numbers.Real) and math.isfinite(value)


def whole_number(value: Any, name: str, lowest: int, highest: int) -> int:
    """Return `value` as an int, or raise a ValueError that calls it `name`."""
    if not is_finite_number(value) or not lowest <= value <= highest or value != int(value):
        raise ValueError(f"{name} must be a whole number from {lowest:,} to {highest:,}, not {value!r}")
    return int(value)


def check_total(total: int, things: str, limit: int) -> None:
    if total > limit:
        raise ValueError(f"it has more than the limit of {limit:,} {things}")
