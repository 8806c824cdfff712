"""Captures a call, and compares the first replay with an eager run. Neither leaves a trace in the state."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..conv.autotune.backend import provisional_calls
from ..kernels import allocation
from ..runtime import torch_compat as compat
from .graphs import Call, Graphs
from .pool import MemoryLost, Pool
from .tensors import borrowed, copied, copy_all

# Errors in the mean square. Both sides run the same kernels, but some of those add in no fixed order.
_TOLERANCES = {"outputs": 0.01, "gradients": 0.02, "buffers": 0.001}
_INCOMING_NORM = 256.0  # about the middle of half precision's range


class Postponed(Exception):
    """There can be no graph for now. The message says why."""


class Untrusted(Exception):
    """The capture failed, or its replay was wrong. The message says how."""


class _Outcome(NamedTuple):
    outputs: dict[int, Tensor]
    gradients: dict[int, Tensor]
    buffers: dict[int, Tensor]


@contextlib.contextmanager
def _casts_uncached(device_type: str) -> Iterator[None]:
    """Autocast's cache would keep a capture's tensors alive. Changing the setting makes Dynamo recompile."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(was_caching and not torch.is_autocast_enabled(device_type))
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _made_up_gradient(output: Tensor) -> Tensor:
    """The real one is not known yet, and under loss scaling it may overflow."""
    generator, scale = (
        torch.Generator(output.device).manual_seed(0),
        _INCOMING_NORM / max(output.numel(), 1) ** 0.5,
    )
    return allocation.empty_like(output).normal_(std=scale, generator=generator)


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(
        [torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in tensors]
    )


def _agree(actual: dict[int, Tensor], expected: dict[int, Tensor], tolerance: float) -> bool:
    if actual.keys() != expected.keys():
        return False
    pairs = [(actual[index], tensor) for index, tensor in expected.items()]
    verdicts = [(ours == theirs).all() for ours, theirs in pairs if not theirs.is_floating_point()]
    if floats := [(ours, theirs) for ours, theirs in pairs if theirs.is_floating_point()]:
        sizes = _norms([theirs for _, theirs in floats])
        if not sizes.isfinite().all():
            raise Postponed("the results are not finite, so a graph could not be checked")
        # A gradient that should be zero, such as that of a bias before BatchNorm, is all rounding error.
        floor = 0.1 * sizes.sort().values[len(sizes) // 2]
        errors = torch.cat([_norms([ours - theirs]) for ours, theirs in floats])
        verdicts.append((errors <= tolerance * (sizes + floor)).all())
    return not verdicts or bool(torch.stack(verdicts).all())


def _run_eagerly(call: Call) -> tuple[_Outcome, list[Tensor], list[int]]:
    """The outcome on copies of the buffers, the incoming gradients, and which buffers' versions moved."""
    buffers = dict(zip(call.buffers, copied(list(call.buffers.values())), strict=True))
    versions = {index: compat.version_of(buffer) for index, buffer in buffers.items()}
    run = call.run(copied(call.inputs), buffers)
    incoming = [_made_up_gradient(run.outputs[index]) for index in call.roots]
    gradients = run.backward(incoming) if call.roots else {}
    outputs = {index: output.detach() for index, output in enumerate(run.outputs)}
    updated = [index for index, buffer in buffers.items() if compat.version_of(buffer) != versions[index]]
    return _Outcome(outputs, gradients, buffers), incoming, updated


def _capture_and_compare(pool: Pool, call: Call) -> Graphs:
    provisional = provisional_calls()
    expected, incoming, updated = _run_eagerly(call)
    if provisional_calls() != provisional:
        raise Postponed("kernels are still being compiled")
    buffers = {index: borrowed(buffer) for index, buffer in call.buffers.items()}
    earlier = copied(list(buffers.values()))
    try:
        graphs = Graphs(pool, call, updated)
        outputs, _ = graphs.forward(call.inputs)
        of_inputs, of_state = graphs.backward(incoming) if call.roots else ({}, {})
        actual = _Outcome(dict(enumerate(outputs)), of_inputs | of_state, buffers)
        for name, tolerance in _TOLERANCES.items():
            if not _agree(getattr(actual, name), getattr(expected, name), tolerance):
                raise Untrusted(f"the {name} of a graph's first replay differed from those of an eager run")
    except (torch.OutOfMemoryError, MemoryLost, Postponed, Untrusted):
        raise
    except Exception as error:
        raise Untrusted(f"a capture failed ({str(error).partition(chr(10))[0]})") from error
    finally:
        copy_all(list(buffers.values()), earlier)
    return graphs


def verified_graphs(pool: Pool, call: Call) -> Graphs:
    """Raises `Postponed` or `Untrusted`, or whatever an eager call of the function would."""
    try:
        # Tensors that are made in inference mode would be read-only outside it.
        with torch.inference_mode(False), torch.no_grad(), _casts_uncached(pool.device.type):
            return _capture_and_compare(pool, call)
    except (torch.OutOfMemoryError, MemoryLost):
        raise Postponed("the allocator could not set memory aside for graphs") from None
