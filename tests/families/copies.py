"""Copies of the `yolov5` package's definitions, perhaps edited, imported with and without `accelerate`."""

import ast
import contextlib
import functools
import importlib
import inspect
import itertools
import sys
from unittest import mock

import yolo_kernels as yk
from yolo_kernels import import_hook
from yolo_kernels.bench import upstream

# The definitions in the copy of each module, by the module that they come from.
CONTENTS = {
    "utils.loss": {"utils.metrics": "bbox_iou", "utils.loss": "FocalLoss ComputeLoss"},
    "utils.segment.loss": {"utils.segment.loss": "ComputeLoss"},
    "utils.general": {"utils.general": "xywh2xyxy non_max_suppression"},
    "utils.torch_utils": {"utils.torch_utils": "is_parallel de_parallel ModelEMA"},
    "utils.dataloaders": {
        "utils.general": "xywhn2xyxy xyxy2xywhn xyn2xy clip_boxes",
        "utils.augmentations": (
            "Albumentations augment_hsv letterbox random_perspective copy_paste mixup box_candidates"
        ),
        "utils.dataloaders": "LoadImagesAndLabels",
    },
    "models.yolo": {
        "models.common": "Conv Bottleneck C3 SPPF Concat",
        "models.yolo": "Detect Segment BaseModel DetectionModel parse_model",
    },
}

_numbers = itertools.count()


@functools.cache
def source_of(name):
    """Without comments, in the formatting of `ast.unparse`."""
    parts = []
    for origin, names in CONTENTS[name].items():
        tree = ast.parse(inspect.getsource(upstream.load(origin)))
        parts += [ast.unparse(node) for node in tree.body if getattr(node, "name", None) in names.split()]
    return "\n".join(parts) + ("\nModel = DetectionModel\n" if name == "models.yolo" else "\n")


def edited(name, old, new):
    assert old in source_of(name)
    return source_of(name).replace(old, new)


@contextlib.contextmanager
def accelerating():
    """`accelerate`, for the imports in this block alone. The package itself must stay an oracle."""
    with mock.patch.object(sys, "meta_path", list(sys.meta_path)):
        with mock.patch.object(import_hook, "sys", mock.Mock(meta_path=sys.meta_path, modules={})):
            yk.accelerate()
        yield


def load(folder, name, source):
    """Write `source` as a new package's module `name`, and import it."""
    package = f"upstream_copy_{next(_numbers)}"
    path = folder.joinpath(package, *name.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True)
    header = "import math, sys\n"
    for origin in CONTENTS[name]:
        header += (
            f"globals().update(x for x in vars(sys.modules['yolov5.{origin}']).items() if x[0][0] != '_')\n"
        )
    path.write_text(header + source, encoding="utf-8")
    importlib.invalidate_caches()
    with mock.patch.object(sys, "path", [str(folder)]):
        return importlib.import_module(f"{package}.{name}")


def both_ways(folder, name, source=None):
    """The module as written, and under `accelerate`."""
    source = source or source_of(name)
    stock = load(folder, name, source)
    with accelerating():
        return stock, load(folder, name, source)
