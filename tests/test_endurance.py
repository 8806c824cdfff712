"""Large jobs, long runs, forks and threads. These count launches and bytes, and time nothing."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import yolo_kernels as yk
from tests.support.backends import cpu_calls, threads
from tests.support.builds import ROOT
from tests.support.tensors import TINY_MODEL, random_targets
from yolo_kernels.bench.memory import peak_bytes

CPU = torch.device("cpu")


def training(pixels=1, targets=1, classes=1):
    model = yk.patch(yk.models.build(TINY_MODEL, nc=80 * classes))
    criterion, images = yk.ComputeLoss(model), torch.rand(2, 3, 64, 64 * pixels)
    rows = random_targets(500 * targets, 2, 80 * classes)
    return lambda: criterion.from_images(model, images, rows)[0].backward()


def detection(pixels=1, classes=1):
    frozen, images = (
        yk.freeze(yk.models.build(TINY_MODEL, nc=80 * classes)),
        torch.rand(1, 3, 64, 64 * pixels),
    )
    return lambda: frozen.detect(images, conf_thres=0.0, multi_label=True)


def suppression(candidates=1):
    prediction = torch.rand(1, 25200 * candidates, 9)
    return lambda: yk.non_max_suppression(prediction, 0.001, multi_label=True)


@pytest.mark.parametrize(
    ("job", "size"),
    [
        *((training, size) for size in ("pixels", "targets", "classes")),
        *((detection, size) for size in ("pixels", "classes")),
        (suppression, "candidates"),
    ],
)
def test_ten_times_the_job_takes_no_more_calls_and_at_most_ten_times_the_memory(job, size):
    costs = []
    for factor in (1, 10):
        run = job(**{size: factor})
        with cpu_calls() as calls:
            run()
            calls.clear()
            costs.append((peak_bytes(run, CPU), len(calls)))
    (usual_bytes, usual_calls), (large_bytes, large_calls) = costs
    assert 0 < large_calls <= usual_calls
    assert large_bytes <= 10 * usual_bytes


def run_alone(name):
    """In a new process, where a hang ends in a failure."""
    return subprocess.check_output(
        [sys.executable, "-m", f"tests.support.{name}"], cwd=ROOT, text=True, timeout=900
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc")
def test_memory_stays_flat_over_2000_steps_of_changing_shapes():
    halfway, end = map(int, run_alone("long_run").split())
    assert end - halfway < 100 * 1000, "a hundred bytes a step"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork")
def test_loader_workers_forked_after_the_parent_has_used_its_threads():
    assert run_alone("forked_loader").split() == ["4", "agree"]


def test_concurrent_callers_get_their_own_results_and_errors():
    stock = yk.models.build(TINY_MODEL)
    shared, frozen = yk.patch(copy.deepcopy(stock)).eval(), yk.freeze(stock)
    problems = [(torch.rand(2, 3, 64, 32 * (1 + n % 3)), random_targets(5 + n, 2, 2)) for n in range(12)]

    def work(number):
        (images, targets), own = problems[number], yk.patch(copy.deepcopy(stock))
        criterion = yk.ComputeLoss(own)
        criterion.from_images(own, images, targets)[0].backward()
        with torch.no_grad():
            decoded, logits = shared(images)
        with pytest.raises(ValueError, match=f"row {number + 4} "):
            criterion(logits, torch.cat([targets[:-1], -targets[-1:]]))
        return [parameter.grad for parameter in own.parameters()], decoded, frozen.detect(images, 0.001)

    with threads(2), ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(12), timeout=600))
        torch.testing.assert_close(together, list(map(work, range(12))), rtol=1e-4, atol=1e-5)
