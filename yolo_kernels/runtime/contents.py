"""Notices that anything in some dictionaries or lists has been replaced, added or removed."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from ..kernels import loading


def _items_of(tables: list[Any]) -> list[Any]:
    return [*itertools.chain(*[table.values() if isinstance(table, dict) else table for table in tables])]


def _holds_the_same(tables: list[Any], held: list[Any]) -> bool:
    now = _items_of(tables)
    return len(now) == len(held) and all(map(operator.is_, now, held))


_compare = getattr(loading.cpu().kernels, "holds_the_same", _holds_the_same)


class Contents:
    """What some live tables held at one time. Each is an iterable, or a dictionary of values."""

    def __init__(self, tables: Iterable[Iterable[Any]]) -> None:
        self._tables = list(tables)
        self._held = _items_of(self._tables)

    def is_current(self) -> bool:
        return _compare(self._tables, self._held)
