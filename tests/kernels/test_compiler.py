"""Kernels are compiled by other processes. The scenarios run on the stub runtime, as scripts."""

import contextlib
import gc
import io
import os
import select
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import stub_gpu
from tests.stub_gpu.build import is_available
from tests.support.builds import ROOT
from yolo_kernels.kernels import compiler
from yolo_kernels.kernels.compiler import client, progress

OLDEST_TRITON = Path(sys.prefix, "triton-3.6")  # the Makefile installs it

needs_stub = pytest.mark.skipif(not is_available(), reason=is_available.__doc__)


def run_scenario(name, folder, compiles=False, path=None):
    """Calls a function of this file in a new process, with an empty Triton cache. Gives its output."""
    variables = {"YOLO_KERNELS_COMPILE_PROCESSES": "2", "TRITON_CACHE_DIR": str(folder)}
    variables["YOLO_KERNELS_CACHE"] = str(folder)
    environment = stub_gpu.environment(compiles=compiles) | variables
    if path:
        environment["PYTHONPATH"] += f"{os.pathsep}{path}"
    command = [sys.executable, "-c", f"from tests.kernels.test_compiler import {name}; {name}()"]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    return run


def compiled_here():
    """A list that gathers the names of the kernels that this process has to compile itself."""
    import triton

    names = []
    triton.knobs.compilation.listener = lambda src, cache_hit, **_: cache_hit or names.append(src.name)
    return names


def check_the_direct_launch():
    """Triton's C launcher must get from us what it gets from Triton's own Python, hooks aside."""
    import triton

    from yolo_kernels.kernels.compiler.launcher import bind

    (compiled, *_), calls = loaded_kernels("merge_statistics_kernel"), []
    triton.knobs.runtime.launch_enter_hook = triton.knobs.runtime.launch_exit_hook = None
    with mock.patch.object(compiled.run, "launch", lambda *arguments: calls.append(arguments)):
        compiled[2, 3, 4](16, (32, None), 7, 0.5, stream=5)
        with mock.patch.object(type(compiled.run), "__call__", None):
            bind(compiled, (2, 3, 4), (7, 0.5))(5, 16, (32, None))
    assert calls[0] == calls[1]


def loaded_kernels(name):
    from triton.compiler import CompiledKernel

    return [own for own in gc.get_objects() if type(own) is CompiledKernel and own.name == name]


def training_and_inference():
    import yolo_kernels as yk
    from yolo_kernels.conv.autotune.backend import settle
    from yolo_kernels.runtime.dispatch import Op

    model = yk.patch(yk.models.build("yolov5n").cuda())
    images = torch.empty(2, 3, 64, 64, device="cuda")
    for op in Op.registry.values():
        op.backend(images.device)
    own, hooked = compiled_here(), []
    model.model[0].conv.weight.register_hook(lambda gradient: hooked.append(1))

    def step():
        with torch.autocast("cuda"):
            outputs = model(images)
        torch.autograd.backward(outputs, [x.detach() for x in outputs])

    with torch.backends.cudnn.flags(enabled=True, deterministic=True), stub_gpu.counting() as counts:
        step()
    assert counts.compiled_kernels["convolve_kernel"] > 10 and not own and hooked == [1], (counts, own)
    check_the_direct_launch()

    model.eval().half()
    infer = torch.no_grad()(lambda: model(images.half()))
    with stub_gpu.counting() as counts:
        infer()
        infer()
    assert "convolve_kernel" not in counts.compiled_kernels
    with stub_gpu.counting() as counts:
        settle(infer)
    assert counts.compiled_kernels["convolve_kernel"] > 10 and not own, (counts, own)


@needs_stub
def test_a_models_kernels_are_compiled_elsewhere_and_announced(tmp_path):
    lines = run_scenario("training_and_inference", tmp_path).stderr.splitlines()
    assert "GPU kernels, 2 at a time" in lines[0]
    assert sum("in the background" in line for line in lines) == 1


def real_kernels_a_fork_and_an_exit():
    import triton
    from triton.runtime import build

    from yolo_kernels import ops
    from yolo_kernels.kernels import loading
    from yolo_kernels.kernels.rehearsal import rehearsing
    from yolo_kernels.runtime import dispatch

    def normalize(dtype):
        with dispatch.use(loading.triton()):
            ops.batch_norm_act(torch.empty(2, 8, 4, 4, dtype=dtype, device="cuda"), *[None] * 4, True)

    with rehearsing() as variants, stub_gpu.counting() as counts:
        normalize(torch.float16)
    assert len(variants) == 3 and not counts.compiled and not any("kernel" in own for own in counts.kernels)
    pool, own = compiler.pool(), compiled_here()
    pool.compile_in_background(variants)
    assert not pool.has_finished(variants)
    if (child := os.fork()) == 0:  # as a data loader does
        os._exit(compiler.pool() is pool or pool._server is not None)
    assert os.waitpid(child, 0)[1] == 0
    pool.wait()
    build._build = None  # Triton 3.6 would build a launcher for each kernel with it
    with stub_gpu.counting() as counts:
        normalize(torch.float16)
    assert counts.compiled == 3 and not own
    check_the_direct_launch()

    with rehearsing() as variants:
        normalize(torch.bfloat16)
    pool.compile_in_background(variants)
    print(triton.__version__, pool._server[0].pid)


@needs_stub
@pytest.mark.skipif(not OLDEST_TRITON.exists(), reason="Triton 3.6 is not installed")
def test_the_server_fills_the_real_cache_and_ends_with_its_client(tmp_path):
    version, server = run_scenario(
        "real_kernels_a_fork_and_an_exit", tmp_path, True, OLDEST_TRITON
    ).stdout.split()
    assert version.startswith("3.6")
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(int(server))) as process:
        assert select.select([process], [], [], 60)[0], "the server outlived its client"


class Uncached:
    digest = "0"

    def is_cached(self):
        return False


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_without_a_server_kernels_are_left_to_their_launches(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    pool = compiler.CompilerPool(2)
    with pytest.warns(UserWarning, match="one at a time"):
        pool.compile([Uncached()] * 4)
    assert pool.has_finished([Uncached()]) and not pool.processes


def test_a_bad_process_count_is_named(monkeypatch):
    monkeypatch.setenv("YOLO_KERNELS_COMPILE_PROCESSES", "all")
    with pytest.raises(ValueError, match="YOLO_KERNELS_COMPILE_PROCESSES must be a whole number, not 'all'"):
        client.pool.__wrapped__()


@pytest.mark.parametrize(
    ("rank", "is_terminal", "expected"),
    [
        ("0", True, "\ryolo_kernels: work: 0 done in 0 s\ryolo_kernels: work: 2 done in 0 s\n"),
        ("0", False, "yolo_kernels: work\n"),
        ("1", True, ""),
    ],
)
def test_progress_is_one_line_from_the_first_rank(rank, is_terminal, expected, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress.time, "monotonic", lambda: 0)
    with progress.progress_line("work") as show:
        for done in (0, 0, 2):
            show(done)
    assert stream.getvalue() == expected
