"""Builds for this machine's GPU, then runs the GPU tests, compute-sanitizer and the benchmarks, offline.

Each part ends within eight minutes, the build included, and can be run alone. Their verdicts collect in
`<card>-check.json`, beside the benchmarks' own records.
"""

import argparse
import fnmatch
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
PART_SECONDS = 460
# A part that compiles its peers comes after the same one without them, which leaves our kernels tuned.
TRAINING_PARTS = {
    f"train-{size}-{batch}{suffix}": ["--model", f"yolov5{size}", "--batch", str(batch), *flags]
    for size in "snmx"
    for batch in (16, 64)
    for suffix, flags in (("", ["--no-compile"]), ("-compiled", []))
}
FROZEN_PARTS = {
    f"frozen-{size}": ["--model", f"yolov5{size}", "--batch", "32", "--all-shapes"] for size in "snmx"
}
PARTS = ("tests", "memcheck", "racecheck", "ops", "models", *FROZEN_PARTS, *TRAINING_PARTS)
TRAINING_TARGETS = {"as shipped": 2.0, "tuned": 1.3}


def commands(records: Path) -> dict[str, list[str]]:
    """Each part's command. Benchmark records go to `records` plus a suffix."""
    from yolo_kernels.bench.cases import FAMILIES

    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    if not all(map(importlib.util.find_spec, ("av", "faster_coco_eval", "lxml", "onnx"))):
        # One failed import would stop every test.
        pytest += [f"--ignore=tests/{name}" for name in ("detection", "python", "test_docs.py")]
    # Without its cache, PyTorch's allocator lets the sanitizer see each tensor's bounds, but cannot capture.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "YOLO_KERNELS_GRAPHS=0", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
    small = "not (int32 or billion or graph or upstream or patched)"
    bench = [sys.executable, "-m", "yolo_kernels", "bench", "--device", "cuda", "--seconds", "0.5"]
    whole_models = ["step", "inference"]
    single_ops = [op for op in FAMILIES if op not in (*whole_models, "frozen", "training")]
    return {
        "tests": [*pytest, "-n", "4"],
        "memcheck": [*sanitizer, "memcheck", *pytest, "tests/ops", "-k", small],
        "racecheck": [
            *sanitizer,
            "racecheck",
            *pytest,
            "tests/ops",
            "-k",
            "first_use or crowded or same_bits",
        ],
        "ops": [*bench, "--json", f"{records}-ops.json", "--op", *single_ops],
        "models": [*bench, "--json", f"{records}-models.json", "--op", *whole_models],
    } | {
        part: [*bench, "--json", f"{records}-{part}.json", "--op", op, *flags]
        for op, parts in (("frozen", FROZEN_PARTS), ("training", TRAINING_PARTS))
        for part, flags in parts.items()
    }


def training_summary(path: Path) -> list[str]:
    """The graphed step's speed-ups beside their targets. Of the tuned peers, the fastest counts."""
    rows = json.loads(path.read_bytes())["results"]
    lines = []
    for peer, target in TRAINING_TARGETS.items():
        ratios = [
            row["ratio"] for row in rows if row["peer"].startswith(peer) and row["case"].endswith(" graphed")
        ]
        if ratios:
            lines.append(f"{min(ratios):.2f}x upstream {peer}, for a target of {target:g}x")
    return lines


def run(command: list[str], seconds: float) -> dict[str, Any]:
    """Runs a command with its output shown. `timeout` ends its children too."""
    start, summary = time.monotonic(), []
    limited = ["timeout", "--kill-after=5", f"{seconds:.1f}", *command]
    with subprocess.Popen(limited, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if re.search(r"\d+ (passed|failed)|(ERROR|RACECHECK) SUMMARY", line):
                summary.append(line.strip("= \n"))
    verdict = {0: "passed", 124: "timed out"}.get(process.returncode, "failed")
    return {"verdict": verdict, "seconds": round(time.monotonic() - start), "summary": summary}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"names or patterns; default: {' '.join(PARTS)}")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results")
    arguments = parser.parse_args()
    matches = {pattern: fnmatch.filter(PARTS, pattern) for pattern in arguments.parts or ["*"]}
    if unknown := [pattern for pattern, parts in matches.items() if not parts]:
        parser.error(f"the parts are {', '.join(PARTS)}, not {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    build = run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], PART_SECONDS / 2)
    if build["verdict"] != "passed":
        return 1
    from yolo_kernels.bench import record  # only now is there an extension to load

    check = record.environment(torch.device("cuda"))
    records = arguments.results.resolve() / re.sub(r"\W+", "-", check["device"]).lower()
    path = Path(f"{records}-check.json")
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    is_same_run = all(earlier.get(name) == check[name] for name in ("version", "commit", "versions"))
    check["parts"] = (earlier["parts"] if is_same_run else {}) | {"build": build}
    for part in dict.fromkeys(part for parts in matches.values() for part in parts):
        check["parts"][part] = result = run(commands(records)[part], PART_SECONDS - build["seconds"])
        print(f"{part}: {result['verdict']} in {result['seconds']} s")
        if part in TRAINING_PARTS and result["verdict"] == "passed":
            result["summary"] = training_summary(Path(f"{records}-{part}.json"))
            print(*result["summary"], sep="\n")
        record.write(check, path)
    return int(any(result["verdict"] != "passed" for result in check["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
