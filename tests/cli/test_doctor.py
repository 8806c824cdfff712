import os
import subprocess
import sys

import pytest

from tests.support.backends import HAS_GPU
from yolo_kernels.cli import main
from yolo_kernels.kernels import loading
from yolo_kernels.runtime.dispatch import Op


def test_names_each_ops_back_end(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    assert main(["doctor"]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for name, op in Op.registry.items():
        assert any(row.startswith(f"{name} {loading.cpu().name} {op.load_gpu().name}") for row in rows), name
    assert any(row.startswith("convolution C++") and "Triton" in row for row in rows)


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_gives_no_advice_about_a_gpu_that_is_not_there(capsys, monkeypatch):
    monkeypatch.setattr(Op.registry["nms"], "load_gpu", lambda: loading.missing("install nvcc"))
    assert main(["doctor"]) == 0
    assert "nvcc" not in capsys.readouterr().out


def test_says_how_to_mend_a_missing_one():
    command = [sys.executable, "-m", "yolo_kernels", "doctor"]
    environment = os.environ | {"YOLO_KERNELS_ISA": "[mmx]", "COLUMNS": "300"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "CPU: YOLO_KERNELS_ISA is '[mmx]'" in result.stdout
    assert "Unset it" in result.stdout
