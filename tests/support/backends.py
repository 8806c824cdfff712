"""The back ends that every op test runs on. A test fails unless it reaches a kernel."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch

from yolo_kernels.kernels import loading
from yolo_kernels.kernels.compiler.release import is_checked
from yolo_kernels.plan.replay import Replayer
from yolo_kernels.runtime import dispatch

HAS_GPU = torch.cuda.is_available()
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
LAYER_BACKENDS = [*loading.INSTRUCTION_SETS, "interpreted", GPU]
DETECTION_BACKENDS = [*loading.INSTRUCTION_SETS, "emulated", GPU]


class Spy:
    """Passes calls on to some back ends' kernels, and lists their names."""

    def __init__(self, *kernels):
        self.kernels, self.calls = kernels, []

    def __getattr__(self, name):
        function = getattr(next((module for module in self.kernels if hasattr(module, name)), None), name)
        return lambda *args: self.calls.append(name) or function(*args)


def skip_unless_triton_is_checked():
    """For a test or a whole module of the Triton convolutions, or one that reaches into Triton."""
    if not is_checked():
        pytest.skip("it needs one of the checked releases of Triton", allow_module_level=True)


def interpreted():
    if HAS_GPU:
        pytest.skip("with a GPU, Triton compiles rather than interprets")
    skip_unless_triton_is_checked()
    importlib.import_module("tests.support.strict_interpreter")
    return loading.triton().kernels


def _backends(name):
    if name == "interpreted":
        interpreted()
        return [loading.triton()]
    if name == "emulated":
        return [loading.Backend(name, importlib.import_module("tests.support.emulation").kernels())]
    if name == "gpu":
        backends = [loading.triton(), loading.cuda()]
        assert not any(backend.problem for backend in backends), backends
        return backends
    assert not loading.cpu().problem
    return [loading.cpu(name) if loading.cpu(name).kernels else pytest.skip(f"this processor has no {name}")]


def spying_on(first, *others):
    """One back end with the kernels of all these, behind a Spy."""
    spy = Spy(*(backend.kernels for backend in (first, *others)))
    return first._replace(kernels=spy, cpu_conv=first.cpu_conv and spy, triton_conv=first.triton_conv and spy)


@contextlib.contextmanager
def running_on(name):
    """Gives the device for the test's tensors."""
    backend = spying_on(*_backends(name))._replace(name=name)
    with dispatch.use(backend):
        yield torch.device("cuda", 0) if name == "gpu" else torch.device("cpu")
    assert backend.kernels.calls, "no kernel ran"


@contextlib.contextmanager
def cpu_calls():
    """Gives the list of the CPU kernels called."""
    backend = spying_on(loading.cpu())
    with dispatch.use(backend):
        yield backend.kernels.calls


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def without_plan_replays():
    """Models of one structure share their plans, so this also passes over the replays that exist already."""
    return mock.patch.object(Replayer, "__call__", lambda _, __, function, given: function(given))
