"""Say which back end each op uses, and how to mend a missing one."""

import argparse
from collections.abc import Iterator

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from ..bench.record import versions
from ..conv.backends import conv_backends
from ..kernels import loading
from ..kernels.compiler import release
from ..kernels.loading import Backend
from ..kernels.precision import has_fast_bfloat16
from ..ops.batch_norm_act import OP as BATCH_NORM
from ..runtime.dispatch import Op
from ..runtime.torch_compat import SUPPORTS_GRAPHS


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
    table.add_row("warp_pictures", loading.cpu().name, *["runs on the CPU"] * (len(columns) - 1))
    console.print(table)
    for line in [*advice, *_remarks(has_gpu=len(devices) > 1)]:
        console.print(line)
    return 1 if advice else 0


def _remarks(has_gpu: bool) -> Iterator[str]:
    """What this machine could do faster, though nothing is broken."""
    if has_fast_bfloat16():
        yield "This CPU multiplies bfloat16 fast: try `yk.freeze(model, dtype=torch.bfloat16)`, or autocast."
    if has_gpu and release.installed_release() and not release.is_checked():
        checked = " and ".join(release.CHECKED_RELEASES)
        yield f"Convolutions run on cuDNN, since ours are checked only with Triton {checked}."
    if has_gpu and not SUPPORTS_GRAPHS:
        yield "CUDA graphs are not used, since they need torch 2.11 or later."


def _convolutions(backend: Backend) -> str:
    """Convolutions are fused with BatchNorm, so they come from its back end."""
    return ", then ".join(conv_backends(backend)) if backend.kernels else backend.name
