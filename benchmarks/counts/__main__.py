"""Prints the tables."""

import argparse
import os
import sys

from tests import stub_gpu

if not stub_gpu.is_active():
    os.execve(sys.executable, [sys.executable, "-m", __package__, *sys.argv[1:]], stub_gpu.environment())

import torch
from rich.console import Console
from rich.table import Table

from yolo_kernels.bench.case import Setup

from . import host, traffic


def host_table(title: str, entrants: dict[str, host.Entrant]) -> Table:
    table = Table(title, "host ms", "of stock's", "launches", "fills", "waits", "replays", "kernels compiled")
    stock = None
    for label, entrant in entrants.items():
        counts, seconds = entrant.count(), entrant.seconds()
        stock = stock or seconds
        numbers = counts.launches, counts.fills, counts.waits, counts.replays, counts.compiled
        table.add_row(label, f"{1000 * seconds:.2f}", f"{seconds / stock:.2f}", *map(str, numbers))
    return table


def traffic_table(setup: Setup) -> Table:
    stock = traffic.of_stock(setup)
    rows = {"stock": stock}
    for name in ("cuDNN", "Triton"):
        rows[f"from_images, {name} convolutions"] = traffic.of_fused(setup, name.lower())
        rows[f"from_images, {name} convolutions, recompute"] = traffic.of_fused(setup, name.lower(), True)
    table = Table("training step", "M elements per image", "launches", "waits", "activations kept")
    for label, row in rows.items():
        moved, kept = row.elements_per_image / 1e6, row.kept_bytes / stock.kept_bytes
        table.add_row(label, f"{moved:.0f}", str(row.counts.launches), str(row.counts.waits), f"{kept:.2f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.counts", description=sys.modules[__package__].__doc__
    )
    parser.add_argument("--model", default=Setup.model)
    parser.add_argument("--batch", type=int, default=Setup.batch)
    parser.add_argument("--size", type=int, default=Setup.size)
    setup, console = Setup(torch.device("cuda", 0), **vars(parser.parse_args())), Console(width=130)
    console.print(f"{setup.model}, {setup.batch} images of {setup.size} px. Rows share compiled kernels.")
    with host.deterministic():
        console.print(host_table("training step, deterministic", host.training(setup)))
    console.print(host_table("network alone, autotuned", host.network(setup)))
    console.print(host_table("one image", host.inference(setup)))
    console.print(traffic_table(setup))


main()
