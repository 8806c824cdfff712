"""Say which back end each op uses, and how to mend a missing one."""

import argparse

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from ..bench.record import versions
from ..conv.backends import conv_backends
from ..kernels.loading import Backend
from ..ops.batch_norm_act import OP as BATCH_NORM
from ..runtime.dispatch import Op


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if an op lacks its kernel on a device of this machine."


def run(arguments: argparse.Namespace) -> int:
    console = Console(markup=False, highlight=False)
    console.print(", ".join(f"{name} {version}" for name, version in versions().items() if version))
    devices = {"CPU": torch.device("cpu")}
    for index in range(torch.cuda.device_count()):
        devices[f"cuda:{index} ({torch.cuda.get_device_name(index)})"] = torch.device("cuda", index)
    columns: dict[str, dict[str, Backend]] = {
        title: {name: op.backend(device) for name, op in Op.registry.items()}
        for title, device in devices.items()
    }
    advice = dict.fromkeys(
        f"{title}: {backend.problem}."
        for title, column in columns.items()
        for backend in column.values()
        if backend.problem
    )
    if len(devices) == 1:  # what a GPU would get, for those who build on one machine and run on another
        columns["GPU (none found)"] = {name: op.load_gpu() for name, op in Op.registry.items()}

    table = Table("op", *columns, box=box.SIMPLE_HEAD)
    table.add_row("convolution", *(_convolutions(column[BATCH_NORM.name]) for column in columns.values()))
    for name in Op.registry:
        table.add_row(name, *(column[name].name for column in columns.values()))
    console.print(table)
    for line in advice:
        console.print(line)
    return 1 if advice else 0


def _convolutions(backend: Backend) -> str:
    """Convolutions are fused with BatchNorm, so they come from its back end."""
    return ", then ".join(conv_backends(backend)) if backend.kernels else backend.name
