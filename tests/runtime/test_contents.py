"""The native comparison and its stand-in both notice every kind of change."""

from collections import OrderedDict

import pytest

from yolo_kernels.kernels import loading
from yolo_kernels.runtime import contents

CHANGES = {
    "an equal value": lambda plain, *_: plain.update(a=[]),
    "a new key": lambda plain, *_: plain.update(c=None),
    "a removal": lambda *tables: tables[-1].pop(),
    "an addition at the end": lambda *tables: tables[-1].append(1),
    "another order": lambda _, ordered, *__: ordered.move_to_end("a"),
    "a first entry": lambda *tables: tables[2].update(a=1),
}


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change(name, is_native, monkeypatch):
    assert contents._compare is loading.cpu().kernels.holds_the_same
    if not is_native:
        monkeypatch.setattr(contents, "_compare", contents._holds_the_same)
    tables = {"a": [], "b": []}, OrderedDict(a=[], b=[]), OrderedDict(), [[], []]
    held = contents.Contents(tables)
    assert held.is_current()
    CHANGES[name](*tables)
    assert not held.is_current()
