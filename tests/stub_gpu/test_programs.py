"""Whole programs on the stub GPU: upstream's under `run`, and our own. Each must replay graphs."""

import re

import pytest

from tests.stub_gpu.build import HERE, is_available
from tests.support.offline import RUN, SCRIPT, can_go_offline, python_in
from tests.support.programs import PROGRAMS

pytestmark = pytest.mark.skipif(not is_available(), reason=is_available.__doc__)


@pytest.fixture
def on_stub(data, tmp_path, monkeypatch):
    """Runs Python on the stub. Returns the output, and the counts of the main process."""
    if not can_go_offline():
        pytest.skip("the programs cannot be cut off from the network here")
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1]))
    python = python_in(tmp_path, data)

    def run(program, options):
        output = python("-m", "tests.stub_gpu", "--counts", *map(str, program), *options.split())
        totals = re.findall(r"\[stub GPU\] Counts.*", output)[-1]
        counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", totals)}
        assert counts["replays"] > counts["captures"] > 0 and not counts["violations"], output[-3000:]
        return output, counts

    return run


def test_upstreams_train(on_stub, upstream, tmp_path):
    options = "train --data few.yaml --cfg yolov5s.yaml --weights yolov5n.pt --img 128 --batch-size 2"
    options += " --epochs 2 --workers 1 --noplots --noautoanchor --project runs"
    output, counts = on_stub([*RUN, SCRIPT], options)
    assert "checks passed" in output and "CUDA graphs: replaying" in output
    assert counts["replays"] >= 2 * 5, "of the eight steps, most are replayed"
    assert counts["compiled"] < 100
    assert (tmp_path / "runs/exp/weights/last.pt").exists()


def test_upstreams_val(on_stub, upstream):
    options = "val --data all.yaml --weights yolov5n.pt --img 64 --batch-size 2 --half --workers 0"
    output, _ = on_stub([*RUN, SCRIPT], f"{options} --project runs")
    assert re.search(r"all +128 ", output)


def test_upstreams_detect(on_stub, upstream):
    options = "detect --source all/images --weights yolov5n.pt --img 64 --nosave --project runs"
    output, counts = on_stub([*RUN, SCRIPT], options)
    assert "128/128" in output and counts["replays"] > 100


def test_our_train(on_stub, tmp_path):
    options = "--data few.yaml --weights yolov5n.pt --img 64 --workers 0 --batch-size 2 --epochs 3 --noval"
    on_stub([PROGRAMS / "train.py"], f"{options} --noplots --project runs")
    assert (tmp_path / "runs/exp/weights/last.pt").exists()


def test_our_val(on_stub):
    options = "--data all.yaml --weights yolov5n.pt --img 64 --workers 0 --batch-size 2"
    output, _ = on_stub([PROGRAMS / "val.py"], options)
    assert "128 pictures" in output


def test_our_detect(on_stub):
    options = "detect --weights yolov5n.pt --source all/images --size 64 --half --no-pictures"
    output, _ = on_stub(["-m", "yolo_kernels"], options)
    assert "Pictures: 128" in output


def test_the_frozen_benchmark(on_stub):
    options = "bench --op frozen --model yolov5n --size 64 --batch 1 --no-compile --seconds 0.05"
    output, _ = on_stub(["-m", "yolo_kernels"], options)
    assert "CUDA graph" in output
