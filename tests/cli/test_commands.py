"""The `yolo-kernels` command itself, and `train`, `val` and `export` through it."""

import re
import sys

import pytest

import yolo_kernels as yk
from tests.support.builds import ROOT
from tests.support.program_fixtures import *  # noqa: F403
from tests.support.programs import words
from yolo_kernels.cli import main, requirements


def output_at_exit(capsys, status, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(words(*arguments))
    assert caught.value.code == status
    return "".join(capsys.readouterr())


def test_the_version(capsys):
    assert output_at_exit(capsys, 0, "--version") == f"yolo-kernels {yk.__version__}\n"


@pytest.mark.parametrize("name", ["bench", "check", "detect", "doctor", "export", "run", "train", "val"])
def test_help(name, capsys):
    assert f"\n    {name} " in output_at_exit(capsys, 0, "--help")
    assert f"usage: yolo-kernels {name}" in output_at_exit(capsys, 0, name, "--help")


def test_train_resume_and_val_in_upstreams_spellings(flags, data_file, tmp_path, capsys):
    assert main(["train", *flags("--batch", 8, "--img-size", 32, "--epochs", 1)]) == 0
    weights = tmp_path / "exp/weights/last.pt"
    assert main(words("train", "--resume", weights)) == 2
    assert "yolo-kernels train: " in capsys.readouterr().err
    settings = "--img", 64, "--batch", 4, "--conf", 0.01, "--iou", 0.5, "--workers", 0, "--device", "cpu"
    assert main(words("val", "--data", data_file, "--weights", weights, *settings)) == 0
    assert "mAP50-95" in capsys.readouterr().out


def test_a_missing_package_is_named_before_any_work(flags, tmp_path, capsys, monkeypatch):
    for module in ("scipy", "faster_coco_eval", "onnxscript"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "pip install 'faster-coco-eval>=" in (message := output_at_exit(capsys, 2, "train", *flags()))
    assert message.endswith(" scipy\n") and not (tmp_path / "exp").exists()
    assert output_at_exit(capsys, 2, "export", "--weights", "a.pt").endswith("pip install onnxscript\n")


def test_a_package_that_is_too_old_counts_as_missing():
    assert requirements.Requirement("numpy", "numpy", "1.9").is_met()
    assert not requirements.Requirement("numpy", "numpy", "10.0").is_met()


def test_the_programs_extra_has_every_requirement():
    extra = re.search(r"^programs = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert all(f'"{needed}"' in extra for group in requirements.REQUIREMENTS.values() for needed in group)
