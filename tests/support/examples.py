"""Runs a page's Python examples in order, with the files and the variables that they take for granted."""

import os
import re
import textwrap
from unittest import mock

import torch

import yolo_kernels as yk
from tests.support.programs import write_data_set
from tests.support.tensors import random_targets
from yolo_kernels.bench import upstream

_EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_ABOUT_INFERENCE = {"deploy.md"}


def examples_of(page):
    """Each example, padded so that a traceback gives the page's own line."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, found.start(1)) + textwrap.dedent(found[1])
        for found in _EXAMPLE.finditer(text)
    ]


def _variables(page):
    model = yk.patch(yk.models.load("yolov5n.pt")).train(page.name not in _ABOUT_INFERENCE)
    block = {name: torch.rand(8) for name in ("running_mean", "running_var", "weight", "bias", "conv_bias")}
    block |= {"x": torch.rand(2, 8, 9, 9), "conv_weight": torch.rand(8, 8, 3, 3)}
    block |= {"training": True, "momentum": 0.1, "eps": 1e-5}
    head = {"anchors": model.head.anchors, "strides": model.stride}
    head["levels"] = [torch.randn(2, 3, side, side, 85) for side in (8, 4, 2)]
    batch = {"images": torch.rand(2, 3, 64, 64), "targets": random_targets(5, 2, 80)}
    return (
        {"torch": torch, "yk": yk, "model": model, "a": torch.rand(4), "b": torch.rand(4)}
        | block
        | head
        | batch
    )


def _from_the_installed_upstream(_, name):
    yolo = upstream.load("models.yolo")
    return yolo.DetectionModel(os.path.join(os.path.dirname(yolo.__file__), f"{name}.yaml"))


def run_page(page, data, folder):
    """It needs a process of its own, since an example may change the one that it runs in."""
    os.chdir(folder)
    (folder / "photos").mkdir()
    photo = data / "coco128/images/train2017/000000000036.jpg"
    for name, target in {
        "yolov5n.pt": data / "yolov5n.pt",
        "street.jpg": photo,
        "photos/a.jpg": photo,
    }.items():
        (folder / name).symlink_to(target)
    write_data_set(folder)
    variables, examples = _variables(page), examples_of(page)
    with mock.patch("torch.hub.load", _from_the_installed_upstream):  # the real one downloads
        for example in examples:
            exec(compile(example, page, "exec"), variables)
    return len(examples)
