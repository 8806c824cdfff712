"""Each op against its reference. As a program, it runs our half-precision side, for the sanitizer."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from tests.support.layers import Arguments, Layer, Part
from yolo_kernels import ops
from yolo_kernels.bench import cases, measuring
from yolo_kernels.bench.case import Case, Setup
from yolo_kernels.conv.autotune import calls, trials
from yolo_kernels.kernels import compiler, loading
from yolo_kernels.kernels.rehearsal import rehearsing
from yolo_kernels.runtime.dispatch import Op

from .parts import SINGLE_OPS

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
TRITON_FAMILIES = ("sppf", "spp", "bn_silu", "cbs")

# One layer of each sort in YOLOv5. The first two are also checked in bfloat16 and TF32.
LAYERS = {
    "1x1 with two outputs": Layer([Part(64, adds=True)], [Part(32), Part(32)]),
    "3x3 at stride 2": Layer([Part(32)], [Part(64)], 3, 2),
    "stem": Layer([Part(3, None, needs_gradient=False)], [Part(32)], 6, 2),
    "narrow 3x3 at stride 2": Layer([Part(16)], [Part(32)], 3, 2),
    "3x3 with a residual": Layer([Part(128)], [Part(128, adds=True)], 3),
    "1x1 of an upsampled concatenation": Layer([Part(128, scale=2), Part(128, gap=8)], [Part(128)]),
}


class KernelCase(NamedTuple):
    name: str
    run: Callable[[bool], None]
    """Given False, it only runs our kernels, and compares nothing."""
    uses_triton: bool


def _self_check(op: Op, device: torch.device) -> None:
    if problem := op.backend(device).problem:
        raise RuntimeError(problem)


def _convolution(layer: Layer, kind: str, setup: Setup, compares: bool) -> None:
    """Every strategy, whether or not the tuner would try it."""
    side = setup.size // 4
    given = Arguments(layer, (setup.batch, side, side), setup.dtype, setup.device)
    by_kind: dict[str, calls.Call] = {
        "inference": calls.Inference(*given.inference()),
        "training": calls.Training(*given.training()),
        "backward": calls.Backward(*given.backward()),
    }
    call, kernels = by_kind[kind], loading.triton().triton_conv
    assert kernels is not None, loading.triton().problem
    for strategy in call.strategies(kernels):
        if compares:
            with torch.no_grad():
                trials.check(kernels, call, strategy)
        else:
            call.run(kernels, strategy)


def _single_op(case: Case, compares: bool) -> None:
    """A Conv block runs on cuDNN here, since the Triton convolutions have cases of their own."""
    with ops.use_convolutions("cudnn"):
        if compares:
            measuring.prepared(case)
        else:
            for run in case.prepare().ours.values():
                run()


def _kernel_cases(families: Iterable[str], setup: Setup) -> Iterator[KernelCase]:
    dtype = str(setup.dtype).removeprefix("torch.")
    for case in cases.select(setup, families):
        run = partial(_single_op, case)
        yield KernelCase(f"{case.op} {case.label}, {dtype}", run, case.op in TRITON_FAMILIES)
    if torch.cuda.get_device_capability(setup.device) >= (8, 0):
        names = list(LAYERS)[: None if setup.dtype == torch.float16 else 2]
        for name, kind in itertools.product(names, ("inference", "training", "backward")):
            run = partial(_convolution, LAYERS[name], kind, setup)
            yield KernelCase(f"convolution {name}, {kind}, {dtype}", run, True)


def _compile(selected: Iterable[KernelCase]) -> None:
    """Compiles their Triton kernels on all cores. A case that fails here will fail again in its turn."""
    with rehearsing() as variants, torch.autograd.set_multithreading_enabled(False):
        for case in selected:
            if case.uses_triton:
                with contextlib.suppress(Exception):
                    case.run(False)
    compiler.pool().compile(variants)


def checks(
    families: Iterable[str], setup: Setup, dtypes: Iterable[torch.dtype] = DTYPES, compares: bool = True
) -> dict[str, Callable[[], None]]:
    """In the order to run them. Each raises if it fails."""
    selected = [case for dtype in dtypes for case in _kernel_cases(families, replace(setup, dtype=dtype))]
    return {
        **{
            f"self-check of {name}": partial(_self_check, op, setup.device)
            for name, op in Op.registry.items()
        },
        "compiling": partial(_compile, selected),
        **{case.name: partial(case.run, compares) for case in selected},
    }


def main() -> None:
    os.environ["YOLO_KERNELS_STRICT"] = "1"
    setup = Setup(torch.device("cuda", 0), batch=2, size=128, compile=False)
    for name, run in checks(SINGLE_OPS, setup, [torch.float16], compares=False).items():
        print(name, flush=True)
        run()
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
