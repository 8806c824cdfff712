"""Runs the swapped data set beside one version of upstream's, and lists the functions that it relied on."""

import contextlib
import functools
import inspect
import io
import itertools
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from tests.support import datasets as support
from yolo_kernels.families import verdicts
from yolo_kernels.families.fingerprints import NoTraits, Role
from yolo_kernels.families.yolov5 import versions
from yolo_kernels.families.yolov5.swaps.dataset import install

_ROLES = versions.LETTERBOX, versions.COPY_PASTE, versions.MIXUP, versions.HSV
_ROLES += versions.BOX_FORMATS, versions.COLLATE
# Boxes of these shapes fall on both sides of each version's limit on the aspect ratio, at 320 px.
_SLIVERS = np.float32([[0, 0.5, 0.5, 0.9, 0.9 / aspect] for aspect in (18, 22, 70, 95, 105)])
_CASES = [
    {"hyp": support.MILD | {"scale": 0.1, "mosaic": 0.5}, "img_size": 320, "has_slivers": True},
    {"hyp": support.STRONG},
    {"hyp": support.STRONG, "has_polygons": True},
    {"hyp": support.STRONG, "rect": True, "mosaic": False},
    {"augment": False, "mosaic": False, "rect": True},
]


@functools.cache
def _pictures():
    folder = tempfile.TemporaryDirectory()
    return folder, sorted(map(str, support.write_dataset(Path(folder.name)).iterdir()))


def _dataset(kind, img_size=support.SIZE, has_polygons=False, has_slivers=False, **settings):
    """With the attributes of every version, since their constructors do not all work on current NumPy."""
    dataset, (_, files) = kind(), _pictures()
    shapes = [support.shapes_of(number) for number in range(len(files))]
    labels = [np.float32([[kind, *support.box_of(x)] for kind, x in own]).reshape(-1, 5) for own in shapes]
    vars(dataset).update(
        dict.fromkeys(("im_files", "img_files"), files),
        **dict.fromkeys(("ims", "imgs", "img_npy"), [None] * len(files)),
        npy_files=[Path(file).with_suffix(".npy") for file in files],
        labels=[_SLIVERS] * len(files) if has_slivers else labels,
        segments=[[np.float32(points) for _, points in own if has_polygons] for own in shapes],
        shapes=np.array(support.SHAPES),
        indices=np.array([7, 1, 2, 4, 3, 6]),  # as one rank has them under DDP
        n=6,
        img_size=img_size,
        mosaic_border=[-img_size // 2] * 2,
        batch=np.zeros(len(files), int),
        batch_shapes=np.array([[56, 72]]),
        albumentations=lambda *sample: sample,
    )
    vars(dataset).update({"augment": True, "mosaic": True, "rect": False, "hyp": None} | settings)
    return dataset


def _guesses(kind):
    """Each possible choice of traits. Names are read from the code, and behaviour is tried."""
    calls_methods = "load_image" in vars(kind)
    is_short = "im_files" in kind.__getitem__.__code__.co_names
    for is_own, rounds_up, aspect in itertools.product((False, True), (False, True), (100, 20)):
        yield dict.fromkeys(_ROLES, NoTraits()) | {
            versions.SAMPLE: versions.SampleTraits(
                is_own, "im_files" if is_short else "img_files", calls_methods
            ),
            versions.MOSAIC: versions.MosaicTraits(calls_methods),
            versions.LOAD: versions.LoadTraits(rounds_up, is_short),
            versions.WARP: versions.WarpTraits(aspect),
        }


def check(kind):
    """The role, source, digest and traits of each function. It raises if no traits reproduce the version."""
    kind.__len__ = lambda self: self.n
    module, guesses = sys.modules[kind.__module__], list(_guesses(kind))
    expected = [support.epoch(_dataset(kind, **case)) for case in _CASES]
    module.LoadImagesAndLabels = kind
    install(module)
    errors = []
    for traits in guesses:
        try:
            with _trusting(traits) as met:
                for case, result in zip(_CASES, expected, strict=True):
                    support.assert_same_data(support.epoch(_dataset(kind, **case)), result)
                told = {verdict for own in verdicts._told.values() for verdict in own}
                assert all(verdict.startswith("swapped") for verdict in told), told
        except AssertionError as error:
            errors.append(error)
        else:
            return [
                (role, "".join(map(inspect.getsource, code)), role.fingerprint(*code).digest, traits[role])
                for role, code in met
            ]
    raise errors[0]


@contextlib.contextmanager
def _trusting(traits):
    met = {}

    def trust(role, *functions):
        if role in traits:
            met[role, functions] = None
        return traits.get(role)

    with (
        mock.patch.object(Role, "match", trust),
        mock.patch.object(verdicts, "_told", {}),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield met


def check_reader(read, _):
    import cv2

    for file in _pictures()[1]:
        assert np.array_equal(read(file), cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR))


def check_albumentations(kind, _):
    """Without a transform it must do nothing, and draw no random number."""
    extra, state, sample = kind(), random.getstate(), (object(), object())
    extra.transform = None
    assert extra(*sample) == sample and random.getstate() == state
