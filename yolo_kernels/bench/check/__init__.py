"""`check`: what the fused kernels do for one model."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import explain, patch
from ...runtime.torch_compat import without_tf32
from ..measuring import warm_up
from ..memory import peak_bytes
from ..timing import time_in_turns
from . import subject, tasks
from .report import Report, Speed
from .tasks import Task

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_LEAST_ROUNDS = 3
# Shares of the check's seconds. All its passes together cost about 80 forward passes of the stock model.
_FORWARD_SHARE = 1 / 150
_TIMING_SHARE = 1 / 15


def check(
    model: nn.Module,
    *inputs: Any,
    loss: Callable[[Any], Tensor] | None = None,
    batch: int | None = None,
    size: int | None = None,
    dtype: torch.dtype | None = None,
    seconds: float = 60,
    verbose: bool = True,
) -> Report:
    """Compares a model in stock PyTorch and on the fused kernels: time, peak memory and results.

    It works on copies, on the model's device. The model and the random generators stay as they are.

    Args:
        model: Any module, patched or not.
        inputs: What to call it on. The default is a made-up batch of pictures.
        loss: A function from the model's output to a loss. The default is a detector's own loss on made-up
            targets, and for any other model the mean squared distance from made-up values.
        batch: The images in a training step. The default is the most, up to 4 or 16 on a GPU, that fit in
            `seconds`. Inference takes one image.
        size: The images' side. The default is the largest, up to 640, that fits in `seconds`.
        dtype: That of autocast in training, and of the weights in inference. The default is float16 on a
            GPU, and on a CPU that of the caller's autocast or else of the model.
        seconds: The time to stay within, by choosing `batch` and `size`.
        verbose: Whether to print the report.

    Returns:
        A report, whose `passed` says whether the results differ by no more than rounding.

    Raises:
        ValueError: The model does not run on these inputs even in stock PyTorch.
    """
    start = time.perf_counter()
    device, own_dtype = subject.placement(model, inputs)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the model is on {device}, but there are kernels only for the CPU and for CUDA")
    dtype = dtype or _default_dtype(device, own_dtype)
    _check_arguments(dtype, inputs, batch, size)
    with subject.isolated(device):
        source = subject.stock_copy(model)
        given = inputs or subject.largest_batch(source, batch, size, dtype, _FORWARD_SHARE * seconds)
        while True:
            try:
                report = _report(source, given, bool(inputs), loss, dtype, _TIMING_SHARE * seconds)
                break
            except torch.OutOfMemoryError:
                if inputs or batch or len(given[0]) <= 2:
                    raise
                given = (given[0][: len(given[0]) // 2],)
    report.seconds = time.perf_counter() - start
    if verbose:
        print(report)
    return report


def _default_dtype(device: torch.device, own: torch.dtype) -> torch.dtype:
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return torch.float16 if device.type == "cuda" and own == torch.float32 else own


def _check_arguments(dtype: torch.dtype, inputs: Any, batch: Any, size: Any) -> None:
    if dtype not in _DTYPES:
        raise ValueError(f"there are kernels for float32, float16 and bfloat16, but not for {dtype}")
    for name, value in (("batch", batch), ("size", size)):
        if value is not None and inputs:
            raise ValueError(f"`{name}` is for the made-up batch, so it cannot be given with inputs")
        if value is not None and not (isinstance(value, int) and value > 0):
            raise ValueError(f"`{name}` must be a positive integer, not {value!r}")


def _report(
    source: nn.Module, inputs: tuple[Any, ...], is_given: bool, loss: Any, dtype: torch.dtype, budget: float
) -> Report:
    device, _ = subject.placement(source, inputs)
    subject.enliven(source, inputs)
    report = Report(type(source).__name__, device, dtype)
    makers = {
        "training step": functools.partial(tasks.training, source, inputs, loss),
        "inference": functools.partial(tasks.inference, source, inputs if is_given else (inputs[0][:1],)),
    }
    for title, make in makers.items():
        try:
            task = make(dtype)
        except tasks.CannotTrain as error:
            report.remarks.append(f"No training step was tried, because {error}.")
            continue
        try:
            _run(task, report, device, budget)
            del task
            # Coarse rounding could hide a small fault, so the results are compared in full precision too.
            if dtype != torch.float32 or device.type == "cuda":
                with without_tf32():
                    report.differences += make(torch.float32).compare()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            report.errors.append(f"The fused {title} raised {type(error).__name__}: {error}")
    if not report.errors:
        with torch.no_grad():
            report.explanation = explain(
                patch(subject.evaluating(source).to(dtype)), *subject.cast(inputs, dtype)
            )
    return report


def _run(task: Task, report: Report, device: torch.device, budget: float) -> None:
    """Our memory is measured from the first call on, so that it includes what is kept between calls."""
    ours = task.ours()
    peaks = {name: peak_bytes(functools.partial(warm_up, run), device) for name, run in ours.items()}
    report.differences += task.compare()
    peers = task.peers()
    runs = ours | {name: peer.run for name, peer in peers.items()}
    times = time_in_turns(runs, device, budget, least_rounds=_LEAST_ROUNDS)
    fastest = min(peers, key=times.median)
    for name, peak in peaks.items():
        medians = times.median(fastest), times.median(name)
        ratio = times.ratio(fastest, name)
        report.speeds.append(Speed(name, task.workload, fastest, *medians, ratio, peers[fastest].peak, peak))
