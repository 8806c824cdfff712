"""Train fused and in plain PyTorch from the same seeds, and compare. Other options go to train.py."""

import argparse
import statistics
from collections.abc import Sequence

from rich import box
from rich.table import Table

from yolo_kernels import cli
from yolo_kernels.terminal import console, run_program, say
from yolo_kernels.training import results
from yolo_kernels.training.options import count

train = cli.load("train")

_SIDES = {"fused": [], "stock": ["--no-fused"]}


def show(seeds: Sequence[int], histories: dict[str, list[results.History]]) -> None:
    columns = {
        f"{results.TITLES[key]} {side}": [history[-1][key] for history in histories[side]]
        for key in (results.MAP50, results.MAP50_95)
        for side in histories
    }
    table = Table("Seed", *columns, box=box.SIMPLE_HEAD)
    for seed, *scores in zip(seeds, *columns.values(), strict=True):
        table.add_row(str(seed), *(f"{score:.4f}" for score in scores))
    if len(seeds) > 1:
        for title, summary in (("Mean", statistics.mean), ("Deviation", statistics.stdev)):
            table.add_row(title, *(f"{summary(scores):.4f}" for scores in columns.values()))
    console.print(table)


def main(arguments: Sequence[str] | None = None) -> dict[str, list[results.History]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=count, nargs="+", default=[0, 1, 2], help="one pair of runs for each")
    parser.add_argument("--project", default="runs/compare", help="the folder that holds the comparisons")
    parser.add_argument("--name", default="exp", help="this comparison's folder")
    options, training = parser.parse_known_args(arguments)
    if train.parse_options(training)[0].no_fused or "--resume" in training:
        parser.error("a comparison starts both sides afresh, so it takes neither --no-fused nor --resume")

    folder = results.new_folder(options.project, options.name)
    histories: dict[str, list[results.History]] = {side: [] for side in _SIDES}
    for seed in options.seeds:
        for side, flags in _SIDES.items():
            run = ["--seed", str(seed), "--project", str(folder), "--name", f"{side}-{seed}"]
            histories[side].append(train.main([*training, *flags, *run]))
    results.plot_curves(histories, folder / "curves.png")
    show(options.seeds, histories)
    say(f"The curves are in {folder / 'curves.png'}")
    return histories


if __name__ == "__main__":
    run_program(main)
