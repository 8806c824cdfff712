"""Builds for this machine's GPU, then checks and times the kernels on it, offline.

With no parts named, it ends within nine minutes. A named part gets eight minutes. Verdicts collect in
`<card>-check.json`, beside a record of `yolo-kernels bench` for each timed part.
"""

import argparse
import collections
import fnmatch
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .parts import DEFAULT, PARTS, Cases, Command, Workload
from .running import ROOT, Entry, run_cases, run_command

VERSION = 1  # of the check's record
DEFAULT_SECONDS = 515  # nine minutes, less the time to import torch before and to end a process after
PART_SECONDS = 480
TRAINING_TARGETS = {"as shipped": 2.0, "tuned": 1.3}
INFERENCE_TARGET = 1.5
BUILD = Command((sys.executable, "setup.py", "-q", "build_ext", "--inplace"))


def against_targets(rows: list[dict[str, Any]]) -> list[str]:
    """The speed-ups that have targets on an H100. Of the tuned peers that ran, the fastest counts."""
    lines = []
    graphed = [row for row in rows if row["op"] == "training" and row["case"].endswith(" graphed")]
    for kind, target in TRAINING_TARGETS.items():
        if own := [row for row in graphed if row["peer"].startswith(kind)]:
            row = min(own, key=lambda row: row["ratio"])
            lines.append(f"training: {row['ratio']:.2f}x {row['peer']}, for a target of {target:g}x")
    return lines + [
        f"{row['case']}: {row['ratio']:.2f}x {row['peer']}, for a target of {INFERENCE_TARGET:g}x"
        for row in rows
        if row["op"] == "frozen" and row["case"].endswith("forward")
    ]


def peers(versions: dict[str, str | None]) -> dict[str, str]:
    """What stands for upstream in the timings."""
    package = versions["yolov5"]
    return {
        "network": "yolo_kernels.models, unpatched: upstream's layers in plain PyTorch",
        "loss and NMS": f"the yolov5 package, {package}"
        if package
        else "yolo_kernels' plain PyTorch references",
    }


def earlier_parts(path: Path, check: dict[str, Any]) -> dict[str, Entry]:
    """The parts that an earlier run of the same code and libraries recorded."""
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    is_same = all(earlier.get(name) == check[name] for name in ("version", "commit", "versions"))
    return earlier["parts"] if is_same else {}


def run_part(part: Cases | Command, deadline: float, benchmark_path: Path) -> Iterator[Entry]:
    """Yields the part's entry whenever it has changed."""
    from yolo_kernels.bench import record

    start = time.monotonic()
    if start >= deadline:
        yield {"verdict": "not run", "seconds": 0, "summary": []}
        return
    entry: Entry = {"verdict": "unfinished", "seconds": 0, "summary": []}
    yield entry
    if isinstance(part, Command):
        entry |= run_command(part, deadline)
    else:
        entry["cases"] = []
        for case, benchmark in run_cases(part, deadline):
            entry["cases"].append(case)
            verdicts = collections.Counter(own["verdict"] for own in entry["cases"])
            entry["summary"] = [", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())]
            if benchmark and benchmark["results"]:
                record.write(benchmark, benchmark_path)
                entry["summary"] += against_targets(benchmark["results"])
            print(f"  {case['name']}: {case['verdict']}", flush=True)
            print(case.get("traceback", ""), end="", flush=True)
            yield entry
        seen = {case["verdict"] for case in entry["cases"]}
        entry["verdict"] = "passed" if seen == {"passed"} else "failed" if "failed" in seen else "timed out"
    yield entry | {"seconds": round(time.monotonic() - start)}


def show(name: str, entry: Entry) -> None:
    print(entry.get("output", ""), end="\n" * ("output" in entry))
    print(f"{name}: {entry['verdict']} in {entry['seconds']} s", *entry["summary"], sep="\n  ", flush=True)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"names or patterns, of: {' '.join(PARTS)}; default: {' '.join(DEFAULT)}")
    add("--results", type=Path, default=ROOT / "benchmarks/results", help="the folder for the records")
    add("--seconds", type=float, help="a deadline for the whole run")
    add("--no-build", action="store_true", help="use the extension that is already built")
    add = parser.add_argument_group("in place of each part's own workload").add_argument
    for option, kind in (("--model", str), ("--batch", int), ("--size", int), ("--timing-seconds", float)):
        add(option, type=kind)
    add("--no-compile", dest="compiles_peers", action="store_const", const=False, help="no compiled peers")
    arguments = parser.parse_args(argv)
    matches = {pattern: fnmatch.filter(PARTS, pattern) for pattern in arguments.parts}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"the parts are {', '.join(PARTS)}, not {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if not matches and arguments.seconds is None:
        arguments.seconds = DEFAULT_SECONDS
    arguments.parts = list(dict.fromkeys(name for names in matches.values() for name in names) or DEFAULT)
    return arguments


def main(argv: list[str] | None = None) -> int:
    start, arguments = time.monotonic(), parse(argv)

    def deadline(later_parts: list[str]) -> float:
        if arguments.seconds is None:
            return time.monotonic() + PART_SECONDS
        reserved = sum(DEFAULT.get(name, 0) for name in later_parts) / DEFAULT_SECONDS
        return start + arguments.seconds * (1 - reserved)

    entries = {}
    if not arguments.no_build:
        print("building", flush=True)
        architecture = "{}.{}".format(*torch.cuda.get_device_capability())
        build = BUILD._replace(environment=(("TORCH_CUDA_ARCH_LIST", architecture),))
        entries["build"] = run_command(build, deadline(arguments.parts))
        entries["build"]["seconds"] = round(time.monotonic() - start)
        show("build", entries["build"])
    from yolo_kernels.bench import record  # only now is there an extension to load

    check: dict[str, Any] = {"version": VERSION} | record.environment(torch.device("cuda"))
    stem = arguments.results.resolve() / re.sub(r"\W+", "-", check["device"]).lower()
    path = Path(f"{stem}-check.json")
    check |= {"peers": peers(check["versions"]), "parts": earlier_parts(path, check) | entries}
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    workload = {name: given[name] for name in Workload._fields if name in given}
    for position, name in enumerate(arguments.parts, 1):
        print(name, flush=True)
        if isinstance(part := PARTS[name], Cases):
            part = part._replace(workload=part.workload._replace(**workload))
        for entry in run_part(part, deadline(arguments.parts[position:]), Path(f"{stem}-{name}.json")):
            entries[name] = check["parts"][name] = entry
            record.write(check, path)
        show(name, entries[name])
    print(f"The record is {path}")
    return int(any(entry["verdict"] not in ("passed", "skipped") for entry in entries.values()))


if __name__ == "__main__":
    sys.exit(main())
