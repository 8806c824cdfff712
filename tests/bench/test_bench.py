import json
import sys

import pytest
import torch

from benchmarks import gpu_check
from tests.support.emulation import ROOT
from yolo_kernels.bench import cases, measuring, memory, record, report
from yolo_kernels.bench.case import Case, Contest, Setup
from yolo_kernels.cli import main

CPU = torch.device("cpu")
TINY = [
    "--device",
    "cpu",
    "--model",
    "yolov5n",
    "--batch",
    "2",
    "--size",
    "64",
    "--no-compile",
    "--seconds",
    "0",
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", cases.FAMILIES)
def test_every_case_agrees_with_its_peers(op, dtype):
    selected = cases.select(Setup(CPU, dtype, "yolov5n", batch=4, size=128, compile=False), [op])
    assert selected
    for case in selected:
        assert tuple(measuring.prepared(case).ours) == case.variants


def test_the_training_step_is_timed_on_its_graphs(graphs):
    setup = Setup(graphs.device, torch.float32, "yolov5n", batch=8, size=64, compile=False)
    contest = measuring.prepared(cases.select(setup, ["training"])[-1])
    assert (list(contest.ours), contest.notes, graphs.replays) == (["graphed", "ungraphed"], {}, 6)


def test_a_wrong_result_is_never_timed():
    contest = Contest({"": lambda: torch.ones(3) * 1.001}, {"eager": lambda: torch.ones(3)})
    with pytest.raises(RuntimeError, match="fused differs"):
        measuring.measure(Case("op", "case", lambda: contest), Setup(CPU), 0)


def test_peak_memory_counts_what_is_alive_at_once():
    def run():
        kept = torch.empty(1000)
        for _ in range(3):
            torch.empty(500)
        return kept

    assert memory.peak_bytes(run, CPU) == 6000


def test_table_record_and_chart(tmp_path, capsys):
    path, chart = tmp_path / "new" / "run.json", tmp_path / "run.png"
    assert main(["bench", *TINY, "--op", "sppf", "step", "--json", str(path), "--chart", str(chart)]) == 0
    table, saved = capsys.readouterr().out, record.read(path)
    assert [row["op"] for row in saved["results"]] == ["sppf"] * 4 + ["step"]
    for row in saved["results"]:
        assert row["ratio"] == min(row["peer_seconds"].values()) / row["seconds"]
        assert f"{row['ratio']:.2f}x" in table
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--show", str(path)]) == 0
    assert capsys.readouterr().out == table
    assert main(["bench", "--show", str(path), "--op", "step"]) == 0
    assert "sppf" not in capsys.readouterr().out
    assert main(["bench", "--show", str(path), "--op", "loss"]) == 2


def test_version_1_records_open(tmp_path, capsys):
    row = {
        "op": "[red]op",
        "case": "$x_",
        "seconds": 0.002,
        "peer": "eager",
        "peer_seconds": {"eager": 0.005},
        "ratio": 2.5,
    }
    row |= {"peak_bytes": 1e6, "peer_peak_bytes": 3e6, "floor_seconds": 0.001, "notes": {}}
    setup = {"device": "cpu", "dtype": "float32", "model": "[/model].yaml", "size": 640}
    saved = {"version": 1, "device": "A CPU", "threads": 2, "allocator": {}, "versions": {"torch": "2.11"}}
    (path := tmp_path / "run.json").write_text(json.dumps(saved | {"setup": setup, "results": [row]}))
    assert main(["bench", "--show", str(path), "--chart", str(tmp_path / "run.svg")]) == 0
    assert "[red]op $x_ eager 5 2 2.50x 3.0 1.0 2.0" in " ".join(capsys.readouterr().out.split())


def test_the_committed_records_open():
    for path in ROOT.glob("benchmarks/results/*.json"):
        if not path.stem.endswith("-check"):
            assert report.table(record.read(path)).row_count > 0


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "is not a record"),
        ('{"version": 9, "setup": 0, "results": 0}', "version 9"),
    ],
)
def test_bad_records(tmp_path, capsys, contents, message):
    (path := tmp_path / "run.json").write_text(contents)
    assert main(["bench", "--show", str(path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "100"], "multiple of"),
        (["--model", "yolov9"], "neither a file nor"),
        (["--chart", "a.doc"], ".png"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["bench", *TINY, *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("program", "seconds", "verdict", "summary"),
    [
        ("print('== 3 passed ==')", 60, "passed", ["3 passed"]),
        ("print('=== ERROR SUMMARY: 2 errors'); exit(1)", 60, "failed", ["ERROR SUMMARY: 2 errors"]),
        ("import signal; signal.pause()", 0.2, "timed out", []),
    ],
)
def test_gpu_check_verdicts(program, seconds, verdict, summary):
    result = gpu_check.run([sys.executable, "-c", program], seconds)
    assert (result["verdict"], result["summary"]) == (verdict, summary)


def test_gpu_check_collects_its_parts_in_one_record(tmp_path, monkeypatch):
    ran = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some Card")
    monkeypatch.setattr(
        gpu_check, "run", lambda command, _: ran.append(command) or {"verdict": "passed", "seconds": 1}
    )
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "")
    for part in ("memcheck", "ops"):
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--results", str(tmp_path), part])
        assert gpu_check.main() == 0
    saved = json.loads((tmp_path / "some-card-check.json").read_text())
    assert (saved["version"], saved["device"], list(saved["parts"])) == (
        1,
        "Some Card",
        ["build", "memcheck", "ops"],
    )
    assert "compute-sanitizer" in ran[1]
    assert str(tmp_path / "some-card-ops.json") in ran[3]

    ratios = {"as shipped": 2.5, "tuned": 1.5, "tuned, compiled": 1.25}
    rows = [{"peer": peer, "case": ": graphed", "ratio": ratio} for peer, ratio in ratios.items()]
    rows.append({"peer": "tuned", "case": ": ungraphed", "ratio": 1})
    (tmp_path / "some-card-train-m-64-compiled.json").write_text(json.dumps({"results": rows}))
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--results", str(tmp_path), "*-m-64-*"])
    assert gpu_check.main() == 0
    assert ran[-1][-6:] == ["--op", "training", "--model", "yolov5m", "--batch", "64"]
    saved = json.loads((tmp_path / "some-card-check.json").read_text())
    assert saved["parts"]["train-m-64-compiled"]["summary"] == [
        "2.50x upstream as shipped, for a target of 2x",
        "1.25x upstream tuned, for a target of 1.3x",
    ]
