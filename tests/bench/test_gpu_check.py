"""`make gpu-check`, on the stub runtime and on made-up cases that fail in every way."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import running, worker
from benchmarks.gpu_check.parts import DEFAULT, PARTS, Cases, Command
from tests import stub_gpu
from tests.stub_gpu.build import is_available
from yolo_kernels.bench import record
from yolo_kernels.bench.case import Setup
from yolo_kernels.bench.cases import FAMILIES, training

NEVER = 600  # seconds


@pytest.mark.parametrize(
    ("program", "seconds", "expected"),
    [
        ("print('== 3 passed ==')", NEVER, {"verdict": "passed", "summary": ["3 passed"]}),
        (
            "print('=== ERROR SUMMARY: 2 errors'); exit('why')",
            NEVER,
            {
                "verdict": "failed",
                "summary": ["ERROR SUMMARY: 2 errors"],
                "output": "=== ERROR SUMMARY: 2 errors\nwhy",
            },
        ),
        ("import signal; signal.pause()", 0.2, {"verdict": "timed out", "summary": [], "output": ""}),
    ],
)
def test_a_programs_verdict(program, seconds, expected):
    command = Command((sys.executable, "-uc", program))
    assert running.run_command(command, time.monotonic() + seconds) == expected


def test_a_missing_tool_is_named():
    entry = running.run_command(Command(("no-such-sanitizer",)), time.monotonic() + NEVER)
    assert entry == {"verdict": "skipped", "summary": ["no-such-sanitizer is not on PATH"]}


def misbehaving_worker(part, first, driver):
    def illegal_access():
        raise RuntimeError("an illegal memory access")

    def process_id():
        return [os.getpid()]

    cases = {
        "before": process_id,
        "raises": lambda: 1 / 0,
        "same process": process_id,
        "poisons": lambda: setattr(torch.cuda, "synchronize", illegal_access),
        "new process": process_id,
        "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hangs": signal.pause,
    }
    torch.cuda.synchronize = lambda: None
    worker.work(part, first, driver, lambda _: (cases, {"results": []}))


def test_a_failure_is_recorded_and_the_rest_go_on():
    part = Cases((), case_seconds=3)
    entries, benchmarks = zip(
        *running.run_cases(part, time.monotonic() + NEVER, misbehaving_worker), strict=True
    )
    verdicts = ["passed", "failed", "passed", "failed", "passed", "failed", "timed out"]
    assert [entry["verdict"] for entry in entries] == verdicts
    assert "1 / 0" in entries[1]["traceback"] and "illegal memory access" in entries[3]["traceback"]
    assert entries[5]["traceback"] == "The process ended with status -9\n"
    first, same, new = benchmarks[-1]["results"]
    assert first == same != new


@pytest.fixture
def some_card(monkeypatch):
    """Gives the names of the parts that ran, with their deadlines. Each has two cases."""
    ran, start = {}, time.monotonic()

    def run(part, deadline):
        ran[next((name for name in PARTS if PARTS[name] == part), "build")] = deadline - start
        return {"verdict": "passed", "summary": []}

    def run_cases(part, deadline):
        run(part, deadline)
        yield {"name": "first", "verdict": "passed"}, None
        yield {"name": "second", "verdict": "passed"}, None

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some Card")
    monkeypatch.setattr(time, "monotonic", lambda: start)
    monkeypatch.setattr(gpu_check, "run_command", run)
    monkeypatch.setattr(gpu_check, "run_cases", run_cases)
    return ran


def test_the_default_parts_share_nine_minutes_and_are_written_case_by_case(some_card, tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(record, "write", lambda check, _: written.append(json.dumps(check)))
    assert gpu_check.main(["--results", str(tmp_path)]) == 0
    assert list(some_card) == ["build", "references", "train-s-16", "inference", "ops", "memcheck"]
    assert list(some_card.values()) == pytest.approx([170, 230, 350, 410, 470, 515])
    references = [json.loads(text)["parts"]["references"] for text in written[:4]]
    assert [(entry["verdict"], len(entry.get("cases", ()))) for entry in references] == [
        ("unfinished", 0),
        ("unfinished", 1),
        ("unfinished", 2),
        ("passed", 2),
    ]


def test_past_the_deadline_nothing_starts(some_card, tmp_path):
    assert gpu_check.main(["--results", str(tmp_path), "--no-build", "--seconds", "0"]) == 1
    parts = json.loads((tmp_path / "some-card-check.json").read_text())["parts"]
    assert not some_card and {name: entry["verdict"] for name, entry in parts.items()} == dict.fromkeys(
        DEFAULT, "not run"
    )


def test_parts_are_added_to_a_record_of_the_first_release(some_card, tmp_path):
    tests = {"verdict": "passed", "seconds": 212, "summary": ["1204 passed"]}
    earlier = record.environment(torch.device("cuda")) | {"version": 1, "parts": {"tests": tests}}
    (path := tmp_path / "some-card-check.json").write_text(json.dumps(earlier))
    assert gpu_check.main(["--results", str(tmp_path), "*-m-64-*"]) == 0
    parts = json.loads(path.read_text())["parts"]
    assert list(parts) == ["tests", "build", "train-m-64-compiled"] and parts["tests"] == tests


def test_the_fastest_tuned_peer_is_set_against_the_target():
    ratios = {"as shipped": 2.5, "tuned": 1.5, "tuned, compiled": 1.25}
    rows = [
        {"op": "training", "peer": peer, "case": ": graphed", "ratio": own} for peer, own in ratios.items()
    ]
    rows.append({"op": "training", "peer": "tuned", "case": ": ungraphed", "ratio": 1})
    assert gpu_check.against_targets(rows) == [
        "training: 2.50x as shipped, for a target of 2x",
        "training: 1.25x tuned, compiled, for a target of 1.3x",
    ]


def test_the_parts_name_families_and_folders_that_exist():
    for part in PARTS.values():
        if isinstance(part, Cases):
            assert set(part.families) <= FAMILIES.keys()
        else:
            assert all((running.ROOT / word).exists() for word in part.arguments if word.startswith("tests/"))


def test_the_training_benchmark_notices_one_wrong_gradient(monkeypatch):
    """The losses are right, so only the comparison of gradients can tell."""
    patch = training.patch

    def faulty(model):
        model.model[2].cv1.bn.weight.register_hook(lambda gradient: 1.1 * gradient)
        return patch(model)

    monkeypatch.setattr(training, "patch", faulty)
    case = next(
        training.training(Setup(torch.device("cpu"), model="yolov5n", batch=2, size=64, compile=False))
    )
    with pytest.raises(RuntimeError, match=r"1 gradients differ.*model\.2\.cv1\.bn\.weight is off by 0\.1"):
        case.prepare()


@pytest.mark.skipif(not is_available(), reason=is_available.__doc__)
def test_every_kind_of_part_runs_on_the_stub(tmp_path):
    """The parts left out are pytest runs, or these same cases with compiled peers or other sizes."""
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\nwhile [ "$1" != memcheck ]; do shift; done; shift; exec "$@"\n')
    sanitizer.chmod(0o755)
    parts = [*DEFAULT, "odd-shapes", "models"]
    small = ["--model", "yolov5n", "--batch", 2, "--size", 64, "--timing-seconds", 0, "--no-compile"]
    command = stub_gpu.command(
        "-m", gpu_check.__package__, "--no-build", "--results", tmp_path, *small, *parts
    )
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    run = subprocess.run(command, cwd=running.ROOT, env=environment, capture_output=True, text=True)
    assert "The record is" in run.stdout, run.stdout[-6000:] + run.stderr[-3000:]

    (path,) = tmp_path.glob("*-check.json")
    check = json.loads(path.read_text())
    assert list(check["parts"]) == parts and check["parts"]["memcheck"]["verdict"] == "passed", run.stdout
    excuses = {"targets": "fused differs", "aligned_loss": "in preprocess"}
    for name in set(parts) - {"memcheck"}:
        assert check["parts"][name]["cases"]
        for case in check["parts"][name]["cases"]:
            # How many anchors the targets match depends on values, so there the final comparison fails.
            # The ultralytics package's loss, a peer, sizes a tensor by counting the targets.
            op, traceback = case["name"].split()[0], case.get("traceback", "")
            needs_values = op in excuses and excuses[op] in traceback
            assert case["verdict"] == "passed" or needs_values, case
    assert len(check["parts"]["references"]["cases"]) > 100 and "loss and NMS" in check["peers"]
    rows = record.read(next(tmp_path.glob("*-train-s-16.json")))["results"]
    assert [row["case"].split()[-1] for row in rows] == ["graphed", "ungraphed"] * 2
    assert not any("eager" in note for row in rows for note in row["notes"])
