"""Where each role's function is in a clone, and the verdict on each version of it."""

import contextlib
import importlib.util
import io
import itertools
import operator
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

from yolo_kernels.families import verdicts
from yolo_kernels.families.fingerprints import Role
from yolo_kernels.families.yolov5 import hub, versions

from . import datasets, history, parity, wrappers


class Place(NamedTuple):
    role: Role
    check: Callable
    path: str
    owner: str | None
    """A class, "*" for each class of the file, or None for a function."""
    names: tuple[str, ...]


_BLOCK_FILES = "models/common.py", "models/experimental.py", "utils/activations.py"
_WRAPPERS = {"autoShape", "AutoShape", "DetectMultiBackend", "NMS"}  # among the blocks, but not layers
PLACES = [
    Place(versions.LOSS, parity.check_loss, "utils/loss.py", "ComputeLoss", ("__call__",)),
    Place(versions.FOCAL_LOSS, parity.check_focal_loss, "utils/loss.py", "FocalLoss", ("forward",)),
    *(
        Place(versions.TARGETS, parity.check_targets, path, "ComputeLoss", ("build_targets",))
        for path in ("utils/loss.py", "utils/segment/loss.py")
    ),
    Place(versions.NMS, parity.check_nms, "utils/general.py", None, ("non_max_suppression",)),
    Place(versions.EMA, parity.check_ema, "utils/torch_utils.py", "ModelEMA", ("update",)),
    Place(versions.HEAD, parity.check_head, "models/yolo.py", "Detect", ("forward", "_make_grid")),
    *(
        Place(versions.MODEL_LOOP, parity.check_model_loop, "models/yolo.py", "*", ("forward", loop))
        for loop in ("_forward_once", "forward_once")
    ),
    Place(versions.READER, datasets.check_reader, "utils/general.py", None, ("imread",)),
    Place(
        versions.ALBUMENTATIONS,
        datasets.check_albumentations,
        "utils/augmentations.py",
        "Albumentations",
        ("__call__",),
    ),
    Place(versions.BLOCK, parity.check_block, "models/yolo.py", "Segment", ("forward",)),
    *(
        Place(versions.BLOCK, parity.check_block, path, "*", (name,))
        for path, name in itertools.product(_BLOCK_FILES, ("forward", "forward_fuse", "fuseforward"))
    ),
    *(
        Place(hub.AUTOSHAPE, wrappers.check_autoshape, "models/common.py", owner, ("forward",))
        for owner in ("AutoShape", "autoShape")
    ),
    *(
        Place(
            hub.MULTI_BACKEND, wrappers.check_multi_backend, "models/common.py", "DetectMultiBackend", names
        )
        for names in (("forward",), ("forward", "from_numpy"))
    ),
]
# A data set is checked whole, and vouches for each function that it calls. Its first methods were functions.
_DATASETS = [
    Place(versions.SAMPLE, datasets.check, f"utils/{module}.py", "LoadImagesAndLabels", names)
    for module in ("dataloaders", "datasets")
    for names in (("__getitem__", "collate_fn", "load_image", "load_mosaic"), ("__getitem__", "collate_fn"))
]

# The values to try for each trait. Where two would pass, the first swaps more calls.
_GUESSES = {
    "sorts": (None, True, False),
    "inplace": (None, True, False),
    "class_offset": (7680, 4096),
    "anchors": ("cached", "pixels"),
}


class Version(NamedTuple):
    place: Place
    seen: str
    source: str
    digest: str | None
    traits: NamedTuple
    """None if no guess passed."""
    failure: str


def excerpts(snapshots):
    """Each distinct excerpt in some (label, read) pairs, with its place and the first label that has it."""
    found = {}
    for label, read in snapshots:
        for place in PLACES:
            for owner in history.classes(read, place.path) if place.owner == "*" else [place.owner]:
                if owner in _WRAPPERS and place.owner == "*":
                    continue
                ignored = place.role.ignored | {"check_version"}
                source = history.excerpt(read, place.path, owner, place.names, ignored)
                if source and (place.role, source) not in found:
                    found[place.role, source] = place, f"{label} {owner or place.names[0]}"
        sources = ((place, history.excerpt(read, *place[2:], {"check_version"})) for place in _DATASETS)
        for place, source in itertools.islice(filter(operator.itemgetter(1), sources), 1):
            found.setdefault((place.role, source), (place, f"{label} {place.owner}"))
    return [(place, seen, source) for (_, source), (place, seen) in found.items()]


@contextlib.contextmanager
def _loaded(place, source):
    """The class or the function, with stand-ins for what its role ignores."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "excerpt.py")
        path.write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("excerpt", path)
        module = sys.modules["excerpt"] = importlib.util.module_from_spec(spec)
        plain = versions.LOSS, versions.TARGETS, versions.EMA, versions.MODEL_LOOP
        is_module = place.role not in (*plain, versions.SAMPLE, versions.ALBUMENTATIONS)
        vars(module).update(
            Base=nn.Module if is_module else object,
            Segment=type("Segment", (), {}),
            LOGGER=mock.Mock(),
            check_version=lambda *_: True,
        )
        try:
            spec.loader.exec_module(module)
            yield module.Subject if place.owner else vars(module)[place.names[0]]
        finally:
            del sys.modules["excerpt"]


def _guesses(kind):
    values = [
        _GUESSES.get(field, (True, False)) for field in kind._fields if field not in kind._field_defaults
    ]
    return itertools.starmap(kind, itertools.product(*values))


def judge(place, seen, source):
    digest, failures = None, []
    for traits in _guesses(place.role.traits):
        torch.manual_seed(0)
        try:
            with (
                _loaded(place, source) as subject,
                contextlib.redirect_stderr(io.StringIO()),
                mock.patch.object(verdicts, "_told", {}),
                mock.patch("time.time", lambda: 0.0),  # or a busy machine would trip NMS's time limit
            ):
                functions = [getattr(subject, name) for name in place.names] if place.owner else [subject]
                digest = digest or place.role.fingerprint(*functions).digest
                place.check(subject, traits)
        except Exception as error:
            failures.append(_one_line(error))
        else:
            return Version(place, seen, source, digest, traits, "")
    return Version(place, seen, source, digest, None, " | ".join(dict.fromkeys(failures)))


def judge_all(place, seen, source):
    """The verdict on each function that an excerpt vouches for."""
    if place not in _DATASETS:
        return [judge(place, seen, source)]
    try:
        with _loaded(place, source) as subject:
            found = place.check(subject)
    except Exception as error:
        return [Version(place, seen, source, None, None, _one_line(error))]
    return [
        Version(place._replace(role=role), seen, code, digest, traits, "")
        for role, code, digest, traits in found
    ]


def _one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:110]
