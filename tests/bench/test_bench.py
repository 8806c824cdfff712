import json
import os
import subprocess
import sys

import pytest
import torch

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
    for case in selected[-2:] if op == "edited" else selected:  # tests/capture compares the other edits
        assert tuple(measuring.prepared(case).ours) == case.variants


def test_the_host_case_needs_neither_a_gpu_nor_tritons_interpreter():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "yolo_kernels", "bench", "--op", "host", *TINY]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "Triton, stubbed" in run.stdout, run.stderr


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
