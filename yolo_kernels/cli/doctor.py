"""Say which back end each op uses, and how to mend a missing one."""

import argparse

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from ..bench.record import versions
from ..kernels.loading import Backend
from ..runtime.dispatch import Op


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if an op lacks its kernel on a device of this machine."


def run(arguments: argparse.Namespace) -> int:
    console = Console(markup=False, highlight=False)
    console.print(", ".join(f"{name} {version}" for name, version in versions().items() if version))
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    columns: dict[str, list[Backend]] = {
        "CPU": [op.backend(torch.device("cpu")) for op in Op.registry.values()]
    }
    for gpu in gpus:
        columns[f"{gpu} ({torch.cuda.get_device_name(gpu)})"] = [
            op.backend(gpu) for op in Op.registry.values()
        ]
    is_healthy = not any(backend.problem for column in columns.values() for backend in column)
    if not gpus:
        columns["GPU (none found)"] = [op.load_gpu() for op in Op.registry.values()]

    table = Table("op", *columns, box=box.SIMPLE_HEAD)
    for name, *backends in zip(Op.registry, *columns.values(), strict=True):
        table.add_row(name, *(backend.name for backend in backends))
    console.print(table)
    for title, column in columns.items():
        for problem in dict.fromkeys(backend.problem for backend in column if backend.problem):
            console.print(f"{title}: {problem}.")
    return 0 if is_healthy else 1
