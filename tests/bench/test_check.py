"""`check` passes whatever is only rounding, fails a planted fault, and leaves everything as it was."""

import copy
import random
import subprocess
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils._pytree import tree_leaves

import yolo_kernels as yk
from tests.models.support import small_config
from tests.support.backends import without_plan_replays
from tests.support.builds import ROOT
from tests.support.tensors import assert_same_bits
from yolo_kernels.bench import upstream
from yolo_kernels.bench.check import subject
from yolo_kernels.cli import main
from yolo_kernels.kernels import loading
from yolo_kernels.runtime import dispatch

CONFIG = small_config([-1, 1, "Conv", [16, 3, 2]], [-1, 1, "C3", [16]], [-1, 1, "SPPF", [16, 5]])
QUICKLY = ["--device", "cpu", "--img", "64", "--batch", "2", "--seconds", "0"]


def check(model, *inputs, **options):
    sizes = {} if inputs else {"batch": 2, "size": 64}
    return yk.check(model, *inputs, **sizes, seconds=0, verbose=False, **options)


def wrong_groups(report):
    return {difference.group for difference in report.differences if not difference.is_rounding}


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(CONFIG))
    return str(tmp_path / "model.yaml")


class Unruly(nn.Module):
    """It draws from every generator, counts its calls, writes to its input, and cannot take channels-last."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Dropout(0.3), nn.Conv2d(16, 8, 3), nn.Tanh()),
        )
        self.unused, self.calls = nn.Linear(2, 2), 0

    def forward(self, x):
        self.calls += 1
        y = self.body(x.sub_(0.5)) * (self.calls + random.random() + numpy.random.rand())
        return {"maps": F.dropout(y).view(len(y), -1), "best": y.argmax(1), "name": "text"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounding_and_randomness_are_no_alarm_and_nothing_changes(dtype):
    model, images = yk.patch(Unruly()), torch.rand(2, 3, 20, 20)
    model(images.clone())["maps"].sum().backward()
    model.body[1].eval()

    def state():
        tensors = [*model.state_dict().values(), *(own.grad for own in model.body.parameters()), images]
        settings = [own.training for own in model.modules()], model.calls, repr(numpy.random.get_state())
        return copy.deepcopy(([*tensors, torch.get_rng_state()], (*settings, random.getstate())))

    tensors, settings = state()
    with torch.inference_mode(), torch.autocast("cpu", dtype, dtype != torch.float32):
        report = check(model, images)
    assert report and report.dtype == dtype, str(report)
    assert [speed.job for speed in report.speeds] == [
        "training step",
        "inference, patched",
        "inference, frozen",
    ]
    assert_same_bits(state()[0], tensors)
    assert state()[1] == settings and yk.explain(model).share > 0


class Faulty:
    """The CPU's kernels, of which those with `name` in theirs make all that they write 1% too large."""

    def __init__(self, name):
        self.name, self.kernels = name, loading.cpu().kernels

    def __getattr__(self, name):
        kernel = getattr(self.kernels, name)

        def faulty(*arguments):
            tensors = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.is_floating_point()]
            before = [x.clone() for x in tensors]
            result = kernel(*arguments)
            for x, old in zip(tensors, before, strict=True):
                if not torch.equal(x.nan_to_num(), old.nan_to_num()):
                    x.data.mul_(1.01)
            return result

        return faulty if self.name in name else kernel


def planted(name):
    kernels = Faulty(name)
    return dispatch.use(loading.cpu()._replace(kernels=kernels, cpu_conv=kernels))


@pytest.mark.parametrize(
    ("kernel", "dtype", "groups"),
    [
        ("pool_backward", torch.float32, {"gradients"}),
        ("pool_backward", torch.bfloat16, {"gradients"}),
        ("loss_forward", torch.float32, {"loss"}),
        ("convolve_with_stats", torch.float32, {"training outputs", "buffers"}),
        ("convolution_gradients", torch.float32, {"gradients"}),
    ],
)
def test_a_kernel_that_is_one_percent_off_fails(kernel, dtype, groups):
    with planted(kernel), without_plan_replays():
        report = check(yk.models.build(CONFIG), dtype=dtype)
    assert not report.errors and not report
    assert groups == wrong_groups(report) if groups == {"gradients"} else groups <= wrong_groups(report)


def test_a_fault_of_the_frozen_model_alone_fails(monkeypatch):
    def freeze_another(model, _):
        twin = copy.deepcopy(model)
        twin.model[0].bn.running_var *= 1.01
        return yk.freeze(twin)

    monkeypatch.setattr("yolo_kernels.bench.check.tasks.freeze", freeze_another)
    model = yk.models.build("yolov5n")  # deep enough for its maps to fade to zero
    model(torch.zeros(2, 3, 64, 64))  # as upstream's constructor does
    assert wrong_groups(check(model)) == {"frozen outputs"}


def test_an_error_of_ours_fails(monkeypatch):
    monkeypatch.setattr("yolo_kernels.bench.check.tasks.freeze", lambda *_: 1 / 0)
    report = check(nn.Sequential(nn.Conv2d(3, 4, 1)))
    assert not report and "The fused inference raised ZeroDivisionError" in str(report)


def test_the_command_and_its_exit_status(config_file, capsys):
    assert main(["check", config_file, *QUICKLY]) == 0
    screen = capsys.readouterr().out
    assert len(screen.splitlines()) <= 24
    assert all(part in screen for part in ("2x3x64x64, on YOLOv5's loss", "100% of the work", "PASSED"))
    with planted("pool_backward"), without_plan_replays():
        assert main(["check", config_file, *QUICKLY]) == 1
    assert "WRONG" in capsys.readouterr().out


class Gate(nn.Module):
    def forward(self, x):
        return x * x.softmax(1)


def test_it_names_the_layers_that_cost_speed_and_takes_a_loss():
    model = nn.Sequential(yk.models.Conv(3, 16, 3), Gate(), yk.models.Conv(16, 16, 3), Gate())
    screen = " ".join(str(check(model, loss=lambda output: output.sin().mean())).split())
    assert "on your loss" in screen and "Gate (1 and 1 more) softmax has no fused form" in screen


def test_a_model_that_cannot_train_is_still_checked():
    model = nn.Sequential(yk.models.Conv(3, 16, 3))
    model.register_forward_hook(lambda _, __, output: output.detach())
    report = check(model)
    assert report and len(report.speeds) == 2 and "No training step was tried" in str(report)


def test_the_workload_grows_until_it_would_take_too_long(monkeypatch):
    monkeypatch.setattr(subject, "seconds_per_call", lambda run, _: run.args[0].numel() * 1e-6)
    model = nn.Sequential(nn.Conv2d(1, 1, 1))

    def shape(limit, batch=None, size=None):
        return subject.largest_batch(model, batch, size, torch.float32, limit)[0].shape

    assert [shape(0), shape(0.15), shape(9)] == [(2, 1, 128, 128), (2, 1, 256, 256), (4, 1, 640, 640)]
    assert shape(0, batch=3, size=96) == (3, 1, 96, 96)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2), {}, r"Pass one: check\(model, images\)"),
        (nn.Sequential(nn.Conv2d(3, 1, 1), nn.Linear(5, 1)), {}, "failed on made-up pictures"),
        (nn.Conv2d(3, 1, 1, device="meta"), {}, "is on meta"),
        (nn.Sequential(nn.Conv2d(3, 1, 1), nn.Threshold(9, torch.nan)), {}, "no finite tensor"),
        (nn.Conv2d(3, 1, 1), {"dtype": torch.int8}, "not for torch.int8"),
        (nn.Conv2d(3, 1, 1), {"loss": lambda output: output.nothing}, "this loss fails in stock PyTorch"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        check(model, **options)


FORK = """
import torch
from torch import nn

class Model(nn.Sequential):
    def __init__(self, _):
        super().__init__(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU())
"""


def test_a_forks_files_load_only_if_they_are_trusted(tmp_path, capsys, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/yolo.py").write_text(FORK)
    (tmp_path / "fork.yaml").write_text("blocks: custom")
    script = f"""
import sys, torch
sys.path[:0] = [{str(ROOT)!r}]
from models.yolo import Model
from yolo_kernels.cli import main
torch.save({{"ema": None, "model": Model(None).half().requires_grad_(False)}}, "fork.pt")
sys.exit(sum(main(["check", name, "--trust-code", *{QUICKLY}]) for name in ("fork.pt", "fork.yaml")))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0 and run.stdout.count("training step") == 2, run.stderr
    monkeypatch.chdir(tmp_path)
    for name in ("fork.pt", "fork.yaml"):
        assert main(["check", name, *QUICKLY]) == 2
        assert "add --trust-code" in capsys.readouterr().err
    assert main(["check", "absent.pt"]) == 2
    assert "neither a file nor" in capsys.readouterr().err


@pytest.mark.skipif(not upstream.is_installed("ultralytics"), reason="ultralytics is not installed")
def test_a_model_of_the_ultralytics_package(capsys):
    assert main(["check", "yolov8n.yaml", *QUICKLY]) == 0
    assert "on its own loss" in capsys.readouterr().out


@pytest.mark.stub_gpu
def test_on_a_gpu_it_uses_autocast_and_leaves_the_settings_alone():
    model, before = (
        yk.models.build(CONFIG).cuda(),
        (torch.cuda.get_rng_state(), torch.backends.cudnn.allow_tf32),
    )
    report = check(model)
    assert not report.errors and not report.remarks and len(report.speeds) == 3, str(report)
    assert {difference.precision for difference in report.differences} == {"float16", "float32"}
    assert torch.equal(torch.cuda.get_rng_state(), before[0]) and torch.backends.cudnn.allow_tf32 == before[1]
