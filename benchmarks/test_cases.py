"""The cases of `yolo-kernels bench` under pytest-benchmark: `pytest benchmarks -k sppf`."""

import functools

import pytest
import torch

from yolo_kernels.bench import cases
from yolo_kernels.bench.case import Setup
from yolo_kernels.bench.measuring import median_seconds, prepared

SETUP = (
    Setup(torch.device("cuda"), torch.float16)
    if torch.cuda.is_available()
    else Setup(torch.device("cpu"), batch=4)
)
PEER = "fastest peer"
ENTRANTS = [
    pytest.param(case, name, id=f"{case.op} {case.label} {name or 'fused'}")
    for case in cases.select(SETUP)
    for name in (*case.variants, PEER)
]

latest_contest = functools.lru_cache(1)(prepared)


@pytest.mark.parametrize(("case", "name"), ENTRANTS)
def test_case(benchmark, monkeypatch, case, name):
    monkeypatch.setenv("YOLO_KERNELS_STRICT", "1")
    contest = latest_contest(case)  # raises if the entrants' results differ
    if name == PEER:
        times = median_seconds(contest.peers, SETUP.device, budget=0.5)
        benchmark.extra_info["peer"] = name = min(times, key=times.get)
    run = (contest.peers | contest.ours)[name]
    synchronize = torch.get_device_module(SETUP.device).synchronize
    benchmark.group = f"{case.op} {case.label}"
    benchmark(lambda: (run(), synchronize()))
