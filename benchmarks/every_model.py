"""Patched against stock for each model: a training step, and one image through the folded model."""

import argparse
import os

import torch

from yolo_kernels import models
from yolo_kernels.bench import cases, workload
from yolo_kernels.bench.case import Setup
from yolo_kernels.bench.measuring import median_seconds, prepared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=models.NAMES)
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--batch", type=int, default=2, help="of the training step")
    parser.add_argument("--op", nargs="+", default=["step", "inference"])
    arguments = parser.parse_args()
    os.environ["YOLO_KERNELS_STRICT"] = "1"
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    print("For each op: patched ms, and the ratio against stock as built and against stock in channels-last.")
    for name in arguments.names:
        cells = [name]
        for case in cases.select(
            Setup(device, dtype, name, arguments.batch, arguments.size, compile=False), arguments.op
        ):
            contest = prepared(case)
            ours, *peers = median_seconds(contest.ours | contest.peers, device, budget=3.0).values()
            cells += [f"{1e3 * ours:.0f}", *(f"{peer / ours:.2f}x" for peer in peers)]
        print(f"| {' | '.join(cells)} |", flush=True)
        workload.skeleton.cache_clear()


if __name__ == "__main__":
    main()
