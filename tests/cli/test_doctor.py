import os
import re
import subprocess
import sys

import pytest

from tests.support.backends import HAS_GPU
from yolo_kernels.cli import doctor, main
from yolo_kernels.kernels import loading
from yolo_kernels.kernels.compiler import release
from yolo_kernels.runtime.dispatch import Op


def test_names_each_ops_back_end(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    assert main(["doctor"]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for name, op in Op.registry.items():
        assert any(row.startswith(f"{name} {loading.cpu().name} {op.load_gpu().name}") for row in rows), name
    assert any(
        row.startswith("convolution C++") and ("Triton" in row) == release.is_checked() for row in rows
    )
    assert any(row.startswith(f"warp_pictures {loading.cpu().name}") for row in rows)


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_gives_no_advice_about_a_gpu_that_is_not_there(capsys, monkeypatch):
    monkeypatch.setattr(Op.registry["nms"], "load_gpu", lambda: loading.missing("install nvcc"))
    monkeypatch.setattr(release, "CHECKED_RELEASES", ("0.1",))
    monkeypatch.setattr(doctor, "SUPPORTS_GRAPHS", False)
    assert main(["doctor"]) == 0
    assert not re.search("nvcc|checked|graphs", capsys.readouterr().out)
    assert len([line for line in doctor._remarks(has_gpu=True) if re.search("checked|graphs", line)]) == 2


def test_says_how_to_mend_a_missing_one():
    command = [sys.executable, "-m", "yolo_kernels", "doctor"]
    environment = os.environ | {"YOLO_KERNELS_ISA": "[mmx]", "COLUMNS": "300"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "CPU: YOLO_KERNELS_ISA is '[mmx]'" in result.stdout
    assert "Unset it" in result.stdout
