"""The `yolov5` package's own scripts under `run`, on real weights and images, with no network."""

import csv
import re

import pytest
import torch

import yolo_kernels as yk
from tests.support.offline import RUN, SCRIPT, can_go_offline, python_in


@pytest.fixture
def python(upstream, data, tmp_path):
    if not can_go_offline():
        pytest.skip("upstream's scripts cannot be cut off from the network here")
    return python_in(tmp_path, data)


def swapped(output):
    return sorted(re.findall(r"yolo_kernels: (\w+): (?:swapped|100% of the work is fused)", output))


def test_val_scores_as_published(python):
    output = python(
        *RUN,
        SCRIPT,
        "val",
        "--data",
        "all.yaml",
        "--weights",
        "yolov5n.pt",
        "--project",
        "runs",
        "--workers",
        "0",
    )
    assert swapped(output) == ["NMS", "model"]
    assert output.count("yolo_kernels: validation data: swapped") == 1
    scores = re.search(r"all +128 +929 +\S+ +\S+ +(\S+) +(\S+)", output).groups()
    assert list(map(float, scores)) == pytest.approx([0.545, 0.350], abs=0.00101)


def test_train_follows_the_stock_curve_and_saves_a_plain_checkpoint(python, tmp_path):
    options = "--data few.yaml --weights yolov5n.pt --img 128 --batch-size 4"
    options += " --epochs 2 --workers 1 --noplots --project runs"
    curves = []
    for name, launcher in (("stock", []), ("fused", RUN)):
        output = python(*launcher, SCRIPT, "train", *options.split(), "--name", name)
        with open(tmp_path / "runs" / name / "results.csv") as file:
            curves.append(
                [float(value) for row in csv.DictReader(file) for key, value in row.items() if "loss" in key]
            )
    assert swapped(output) == ["EMA", "NMS", "loss", "model"]
    assert re.findall(r"yolo_kernels: (\w+) data: (.*)", output) == [
        ("training", "swapped"),
        ("validation", "swapped"),
    ]
    assert len(curves[0]) == 12
    assert curves[1] == pytest.approx(curves[0], rel=2e-3)

    program = """
import sys, torch
sys.modules["yolo_kernels"] = None
print(torch.load("runs/fused/weights/last.pt")["model"].float().eval()(torch.zeros(1, 3, 64, 64))[0].shape)
"""
    assert "torch.Size([1, 252, 85])" in python("-c", program)


def test_one_call_after_the_imports_then_detect_and_export(python, tmp_path):
    (tmp_path / "mine.py").write_text(f"""
import runpy, sys
from yolov5.utils.general import non_max_suppression
import yolo_kernels
yolo_kernels.accelerate()
assert non_max_suppression.__wrapped__
detect = "detect --source few/images --img 320 --save-txt --nosave --project runs"
for arguments in (detect, "export --img 64 --include torchscript"):
    sys.argv = ["", *arguments.split(), "--weights", "yolov5n.pt"]
    runpy.run_path({SCRIPT!r}, run_name="__main__")
""")
    assert swapped(python("mine.py")) == ["NMS", "model"]
    assert len(list(tmp_path.glob("runs/exp/labels/*.txt"))) >= 6

    images = torch.rand(1, 3, 64, 64)
    exported, expected = (
        torch.jit.load(tmp_path / "yolov5n.torchscript"),
        yk.models.load(tmp_path / "yolov5n.pt"),
    )
    torch.testing.assert_close(exported(images)[0], expected(images)[0], rtol=1e-3, atol=1e-3)
