"""Whole processes, start-up included, against stock: `python -m benchmarks.programs DATA`."""

import argparse
import functools
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.offline import RUN, SCRIPT, python_in

_LOAD = "import torch, yolo_kernels as yk; m = yk.models.load('yolov5n.pt'); x = torch.rand(1, 3, 640, 640); "
_STEP = "sum(level.sum() for level in m.train()(x)).backward()"
_INFER = "torch.set_grad_enabled(False); m.fuse().eval()(x)"
_WEIGHTS = ["--weights", "yolov5n.pt"]
_DATA = [*_WEIGHTS, "--project", "runs", "--data", "all.yaml"]
_VAL = [SCRIPT, "val", *_DATA]
_TRAIN = [SCRIPT, "train", *_DATA, "--img", "320", "--epochs", "3", "--noplots", "--seed", "0"]
_DETECT = [*_WEIGHTS, "--source", "all/images"]
# Runs a script, and prints the time at the end of each epoch, after its validation.
_TIMED = """import runpy, sys, time
from yolov5.utils.callbacks import Callbacks
def run(self, hook, *args, run=Callbacks.run, **kwargs):
    run(self, hook, *args, **kwargs)
    if hook == "on_fit_epoch_end":
        print("epoch ended at", time.perf_counter())
Callbacks.run = run
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# Stock's arguments to Python, and ours.
PROGRAMS = {
    "import": (["-c", "import torch"], ["-c", "import yolo_kernels as yk; yk.patch"]),
    "patch": (["-c", _LOAD + _STEP], ["-c", f"{_LOAD}yk.patch(m); {_STEP}"]),
    "freeze": (["-c", _LOAD + _INFER], ["-c", f"{_LOAD}yk.freeze(m)(x)"]),
    "detect": ([SCRIPT, "detect", *_DETECT, "--project", "runs"], ["-m", "yolo_kernels", "detect", *_DETECT]),
    "val": (_VAL, [*RUN, *_VAL]),
    "train": (_TRAIN, [*RUN, *_TRAIN]),
    "epoch": (["timed.py", *_TRAIN], [*RUN, "timed.py", *_TRAIN]),
}


def _seconds(run: Callable[[], str]) -> float:
    """The whole process, or if it has printed their ends, the mean of its second and third epochs."""
    start = time.perf_counter()
    ends = [float(end) for end in re.findall(r"epoch ended at (\S+)", run())]
    return (ends[2] - ends[0]) / 2 if ends else time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with yolov5n.pt and coco128/")
    parser.add_argument("--program", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Program | Stock, s | Ours, s | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        python = python_in(Path(folder), arguments.data)
        Path(folder, "timed.py").write_text(_TIMED, encoding="utf-8")
        for name in arguments.program:
            runs = [functools.partial(python, *command) for command in PROGRAMS[name]]
            rounds = [[_seconds(run) for run in runs] for _ in range(arguments.rounds)]
            stock, ours = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {stock:.2f} | {ours:.2f} | {stock / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
