"""`patch(YOLO(...))`, `accelerate` and `run`, through the package's own trainer, validator and predictor."""

import re

import pytest
import yaml

from tests.support.anchor_free import config
from tests.support.offline import RUN, can_go_offline, python_in

SETTINGS = {
    "data": "few.yaml",
    "imgsz": 64,
    "epochs": 1,
    "batch": 8,
    "workers": 0,
    "amp": False,
    "plots": False,
}


@pytest.fixture
def python(data, tmp_path):
    if not can_go_offline():
        pytest.skip("the package cannot be cut off from the network here")
    run = python_in(tmp_path, data)
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics/Arial.ttf").symlink_to(tmp_path / "Arial.ttf")
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(config()))
    return run


def swapped(output):
    return sorted(set(re.findall(r"yolo_kernels: (\w+): (?:swapped|\d\d+% of the work is fused)", output)))


def test_the_yolo_command(python):
    output = python(
        *RUN, "yolo", "predict", "model=small.yaml", "source=few/images", "imgsz=64", "save=False"
    )
    assert swapped(output) == ["NMS", "head", "model"] and "left as written" not in output


def test_a_patched_object_and_its_workers(python, tmp_path):
    (tmp_path / "mine.py").write_text(f"""
from unittest import mock
import copy, os, pathlib, pickle, shutil, sys, torch, yolo_kernels as yk
from ultralytics import YOLO
from ultralytics.utils import checks, dist
from yolo_kernels.kernels import loading

def count(name):
    kernel = getattr(loading.cpu().kernels, name)
    setattr(loading.cpu().kernels, name, lambda *args: calls.add(name) or kernel(*args))

def kernels_of(work):
    calls.clear()
    work()
    return set(calls)

calls, images, both = set(), torch.rand(1, 3, 64, 64), {{"decode_distances", "nms"}}
for name in both:
    count(name)
model, other = YOLO("small.yaml"), YOLO("small.yaml")
assert not kernels_of(lambda: model(images))
assert yk.patch(model) is model and yk.explain(model).share > 0.8
assert kernels_of(lambda: model(images)) == both
assert kernels_of(lambda: list(model(images, stream=True))) == both
assert not kernels_of(lambda: other(images))

def while_training(trainer):
    assert not kernels_of(lambda: other(images))
    trainer.callbacks["on_pretrain_routine_end"].remove(while_training)
    trainer = copy.copy(trainer)
    trainer.model, trainer.callbacks = "small.yaml", None
    with mock.patch.dict(sys.modules, cloudpickle=pickle), mock.patch.object(checks, "check_requirements"):
        shutil.copy(dist.generate_ddp_file(trainer), "worker.py")  # what each GPU's process would run

model.add_callback("on_pretrain_routine_end", while_training)
model.train(project=os.getcwd(), **{SETTINGS})
assert yk.explain(model.trainer.model).share > 0.8
assert kernels_of(lambda: model.val(data="few.yaml", imgsz=64, plots=False, project=os.getcwd())) == both
assert not kernels_of(lambda: model.export(format="torchscript", imgsz=64))
model.save("saved.pt")
for path in ("saved.pt", model.trainer.last):
    assert b"_yolo_kernels_" not in pathlib.Path(path).read_bytes()
assert kernels_of(lambda: model(images)) == both
assert yk.freeze(model)(images).shape == (1, 84, 320)
yk.unpatch(model)
assert not kernels_of(lambda: model(images))
yk.patch(other.model)
assert kernels_of(lambda: other.val(data="few.yaml", imgsz=64, plots=False, project=os.getcwd())) == both
""")
    assert swapped(python("mine.py")) == ["NMS", "head", "loss"]
    output = python("worker.py")
    assert swapped(output) == ["NMS", "head", "loss", "model"] and "left as written" not in output
