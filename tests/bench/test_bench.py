import contextlib
import json
import os
import re
import subprocess
import sys

import pytest
import torch

from benchmarks import sweep
from tests.support.backends import skip_unless_triton_is_checked
from tests.support.emulation import ROOT
from yolo_kernels.bench import cases, measuring, memory, record, report, suites, timing
from yolo_kernels.bench.case import Case, Contest, Setup
from yolo_kernels.cli import bench as command
from yolo_kernels.cli import main

CPU = torch.device("cpu")
TINY = "--device cpu --model yolov5n --batch 2 --size 64 --no-compile --seconds 0".split()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", cases.FAMILIES)
def test_every_case_agrees_with_its_peers(op, dtype):
    selected = cases.select(Setup(CPU, dtype, "yolov5n", batch=2, size=128, compile=False), [op])
    assert selected
    for case in selected[-2:] if op == "edited" else selected:  # tests/capture compares the other edits
        assert tuple(measuring.prepared(case).ours) == case.variants


def test_nms_is_judged_in_float32_where_its_peer_rounds():
    for case in cases.select(Setup(CPU, torch.bfloat16, batch=2, size=416, compile=False), ["nms"]):
        if "conf 0.25" in case.label:
            assert measuring.prepared(case).tolerance == 0


def test_the_host_case_needs_neither_a_gpu_nor_tritons_interpreter():
    skip_unless_triton_is_checked()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "yolo_kernels", "bench", "--op", "host", *TINY]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "Triton, stubbed" in run.stdout, run.stderr


def test_a_wrong_result_is_never_timed():
    contest = Contest({"": lambda: torch.ones(3) * 1.001}, {"eager": lambda: torch.ones(3)})
    with pytest.raises(RuntimeError, match="fused differs"):
        measuring.measure(Case("op", "case", lambda: contest), Setup(CPU), 0)


def test_a_lower_precision_has_its_own_tolerance_and_shows_its_error():
    entered = []
    contest = Contest(
        {"": lambda: torch.ones(3) * 1.001},
        {"coarse": lambda: torch.ones(3) * 1.01},
        exact=lambda: torch.ones(3),
        approximate={"": 0.002, "coarse": 0.02, "int8": 0.3},
        beside={"int8": lambda: torch.ones(3) * 1.2},
        during=lambda: contextlib.nullcontext(entered.append(True)),
    )
    [row] = measuring.measure(Case("op", "case", lambda: contest), Setup(CPU), 0)
    assert entered and row["peer"] == "coarse"
    _, errors, beside = report.Table(["op case"]).row(row)
    assert errors.strip() == "error 1.0e-03, the peer's 1.0e-02" and beside.endswith("error 2.0e-01")


@pytest.mark.parametrize(
    ("peer", "was_busy", "expected"),
    [
        ([2, 2.1, 1.9, 9, 2], False, "2.00x (2.00-2.10)"),
        ([11, 3, 10, 3, 12], False, "10.0x (3.0-11.0) ?"),
        ([2] * 5, True, "2.00x (2.00-2.00) ?"),
    ],
)
def test_a_ratio_shows_its_spread_and_whether_it_is_noisy(peer, was_busy, expected):
    assert str(timing.Timings({"peer": peer, "ours": [1] * 5}, was_busy).ratio("peer", "ours")) == expected


@pytest.mark.parametrize(("waited", "is_busy"), [(0, False), (1e6, True)])
def test_waiting_for_a_core_counts_as_busy(waited, is_busy, monkeypatch):
    assert timing._waits() or sys.platform != "linux"
    monkeypatch.setattr(timing, "_waits", iter([{"thread": 5}, {"thread": 5 + waited}]).__next__)
    assert timing.time_in_turns({"": lambda: None}, CPU, 0).was_busy == is_busy


@pytest.mark.parametrize("batch", [3, 8])
def test_a_batch_is_as_given_or_one_image(batch):
    for case in cases.select(Setup(CPU, model="yolov5n", batch=batch, size=64)):
        sizes = re.findall(r"(?:batch|step of|step on) (\d+)|\b(\d+)x\d+x\d+x\d+", case.label)
        assert {int("".join(size)) for size in sizes} <= {1, batch}, (case.op, case.label)


def test_the_short_suites_print_each_row_as_it_ends(monkeypatch, capsys, tmp_path):
    printed, compiles = [], set()

    def measure_nothing(case, setup, seconds):
        printed.append(capsys.readouterr().out)
        compiles.add(setup.compile)
        assert len(case.variants) == 1 or setup.size == 640  # a bar of the summary is one row
        contest = Contest(
            {"": lambda: torch.ones(1)}, {"NHWC eager": lambda: torch.ones(1)}, sample_seconds=0
        )
        return measuring.measure(case._replace(prepare=lambda: contest), setup, 0)

    monkeypatch.setattr(command, "measure", measure_nothing)
    assert main(["bench", "--device", "cpu", "--model", "yolov5n"]) == 0
    assert [text.split()[0] for text in printed[1:]] == [pick.op for pick in suites.QUICK[:-1]]
    assert compiles == {False}

    path, chart = tmp_path / "summary.json", tmp_path / "summary.svg"
    assert main(["bench", "--summary", *TINY, "--json", str(path)]) == 0
    assert main(["bench", "--show", str(path), "--chart", str(chart)]) == 0
    assert [row["title"] for row in record.read(path)["results"]] == summary_titles()
    assert "against PyTorch channels-last" in chart.read_text()


def summary_titles():
    return [title for _, title in suites.select(Setup(CPU, model="yolov5n"), suites.summary())]


@pytest.mark.parametrize(("precision", "bars", "named"), [(torch.bfloat16, 8, 2), (torch.float32, 7, 0)])
def test_inference_is_not_called_bfloat16_where_it_runs_in_float32(precision, bars, named, monkeypatch):
    monkeypatch.setattr("yolo_kernels.kernels.precision.cpu_precision", lambda *_: precision)
    titles = summary_titles()
    assert (len(titles), sum("bfloat16" in title for title in titles)) == (bars, named)
    rows = cases.select(Setup(CPU, model="yolov5n"), ["frozen", "busy"])
    assert any("bfloat16" in f"{case.label} {case.variants}" for case in rows) == bool(named)


@pytest.mark.parametrize(
    ("op", "peer", "remark"),
    [
        ("nms", "upstream", None),
        ("nms", "reference", "flatters us"),
        ("frozen", "OpenVINO", None),
        ("frozen", "ONNX Runtime", "OpenVINO did not run"),
    ],
)
def test_the_legend_names_a_missing_peer(op, peer, remark):
    rows = [{"op": op, "peer_seconds": {peer: 1}, "is_noisy": False}]
    *_, last = report.Table([]).legend({"setup": {"device": "cpu"}, "results": rows})
    assert (remark or "`floor`") in last


def test_the_sweep_ends_in_a_table_of_worst_cases():
    rows = [("nms", 9.0, False), ("nms", 3.0, True), ("step", 0.9, False)]
    results = [{"op": op, "ratio": ratio, "is_noisy": is_noisy} for op, ratio, is_noisy in rows]
    lines = sweep.table({"a": {"results": results}, "b": {"results": results[:1]}}).splitlines()
    assert lines == [
        "| Op | a | b |",
        "| --- | --- | --- |",
        "| nms | 3.00x ? | 9.00x |",
        "| step | 0.90x |  |",
    ]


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
        assert row["spread"][0] <= row["ratio"] <= row["spread"][1]
        assert str(timing.Ratio(row["ratio"], row["spread"], row["is_noisy"])) in table
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--show", str(path)]) == 0
    assert capsys.readouterr().out.split() == table.split()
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
    assert "[red]op $x_ 2 5 2.50x 1 / 3 2.0 eager" in " ".join(capsys.readouterr().out.split())


def test_the_committed_records_open():
    for path in ROOT.glob("benchmarks/results/*.json"):
        if not path.stem.endswith("-check"):
            assert main(["bench", "--show", str(path)]) == 0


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
