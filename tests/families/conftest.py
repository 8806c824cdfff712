import functools
import sys

import pytest

from tests.families.copies import both_ways
from tests.support.datasets import write_dataset
from yolo_kernels.families import verdicts


@pytest.fixture
def copies(upstream, tmp_path, monkeypatch):
    """`copies(name, source=None)` gives one of upstream's modules as written, and under `accelerate`."""
    monkeypatch.setattr(verdicts, "_told", {})
    yield functools.partial(both_ways, tmp_path)
    for name in [name for name in sys.modules if name.startswith("upstream_copy_")]:
        del sys.modules[name]


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """`pictures(name, has_polygons)` gives a labelled folder. Each name has its own caches."""
    return functools.cache(
        lambda name, has_polygons=False: write_dataset(tmp_path_factory.mktemp(name), has_polygons)
    )
