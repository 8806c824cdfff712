"""The two jobs that `check` tries: a training step and inference."""

import contextlib
import functools
import io
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import freeze, patch
from ...capture.copying import copy_of
from ...families.registry import last_head
from ...ops import reference_only
from ...runtime.torch_compat import tree_leaves, tree_map_only
from ..case import Run, shape_label
from ..memory import peak_bytes
from . import losses
from .comparison import BUFFERS, GRADIENTS, Difference, Results, compare
from .losses import Forward, named_tensors
from .subject import cast, evaluating, in_layout, keeping_generators, placement

Inputs = tuple[Any, ...]

_FLOAT16_LOSS_SCALE = 256.0


class CannotTrain(Exception):
    """A training step fails in stock PyTorch too."""


class Peer(NamedTuple):
    """Stock PyTorch in one layout, already warmed up."""

    run: Run
    peak: int


class Task(NamedTuple):
    workload: str
    ours: Callable[[], dict[str, Run]]
    peers: Callable[[], dict[str, Peer]]
    compare: Callable[[], list[Difference]]


def _describe(inputs: Inputs) -> str:
    return ", ".join(shape_label(x.shape) for x in tree_leaves(inputs) if isinstance(x, Tensor))


def _peer(bind: Callable[[nn.Module, Inputs], Run], model: nn.Module, inputs: Inputs) -> Peer:
    """A model's first call allocates what later ones do, so it serves as both warm-up and measurement."""
    run = reference_only()(bind(model, inputs))
    return Peer(run, peak_bytes(run, placement(model, inputs)[0]))


def _channels_last(
    bind: Callable[[nn.Module, Inputs], Run], model: nn.Module, inputs: Inputs
) -> dict[str, Peer]:
    """Nothing if the model's code cannot take that layout, as when it calls `view`."""
    layout = torch.channels_last
    inputs = tree_map_only(
        Tensor, lambda x: x.contiguous(memory_format=layout) if x.dim() == 4 else x, inputs
    )
    try:
        return {"in channels-last": _peer(bind, in_layout(copy_of(model), layout), inputs)}
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return {}


def _grouped(group: str, tensors: dict[str, Tensor]) -> Results:
    return {(group, name): tensor.detach() for name, tensor in tensors.items()}


def training(source: nn.Module, inputs: Inputs, given_loss: Any, dtype: torch.dtype) -> Task:
    """Forward, loss and backward. A model that is in training mode keeps any layers that are not."""
    stock, inputs = copy_of(source), cast(inputs, torch.float32)
    if not stock.training:
        stock.train()
    fused, kind = patch(copy_of(stock)), placement(source, inputs)[0].type

    chosen: losses.Loss

    def step(model: nn.Module, forward: Forward, given: Inputs) -> tuple[Tensor, Any]:
        model.zero_grad()
        with torch.autocast(kind, dtype, dtype != torch.float32, cache_enabled=False):
            loss, outputs = forward(given)
        (loss.sum() * (_FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1)).backward()
        return loss, outputs

    def bind(model: nn.Module, given: Inputs) -> Run:
        forward = chosen.bind(model)

        def run() -> None:
            step(model, forward, given)
            model.zero_grad()

        return run

    def results(model: nn.Module, given: Inputs) -> Results:
        loss, outputs = step(model, chosen.bind(model), given)
        gradients = {name: own.grad for name, own in model.named_parameters() if own.grad is not None}
        return (
            _grouped("training outputs", named_tensors(outputs))
            | _grouped("loss", {"loss": loss})
            | _grouped(GRADIENTS, gradients)
            | _grouped(BUFFERS, dict(model.named_buffers()))
        )

    for candidate in losses.candidates(stock, inputs, given_loss):
        chosen = candidate
        try:
            as_built = _peer(bind, stock, inputs)
            break
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = error
    else:
        if given_loss is not None:
            raise ValueError(f"a training step with this loss fails in stock PyTorch: {failure}") from failure
        raise CannotTrain(f"it fails in stock PyTorch: {failure}")

    return Task(
        f"{_describe(inputs)}, on {chosen.name}",
        lambda: {"training step": bind(fused, inputs)},
        lambda: {"in NCHW": as_built} | _channels_last(bind, stock, inputs),
        functools.partial(compare, fused, functools.partial(results, fused), results, inputs, dtype),
    )


def _folded(model: Any) -> nn.Module:
    """A copy after its own `fuse`, if it has one, as a user would deploy it. Upstream's logs as it goes."""
    twin, disabled = copy_of(model), logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            twin.fuse()
        return twin
    except Exception:
        return copy_of(model)
    finally:
        logging.disable(disabled)


def inference(source: nn.Module, inputs: Inputs, dtype: torch.dtype) -> Task:
    """The model as it is, patched and frozen, against stock with its BatchNorm layers folded."""
    stock, inputs = evaluating(source), cast(inputs, dtype)
    folded = _folded(stock).to(dtype)

    def bind(model: Any, given: Inputs) -> Run:
        return torch.no_grad()(lambda: model(*given))

    def outputs(model: Any, given: Inputs) -> dict[str, Tensor]:
        return named_tensors(bind(model, given)())

    try:
        as_built = _peer(bind, folded, inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ValueError(f"the model fails on these inputs in stock PyTorch: {error}") from error
    if all((~x.isfinite()).sum() == x.numel() for x in named_tensors(as_built.run()).values()):
        raise ValueError("the stock model returns no finite tensor, so there is nothing to compare")
    fused = patch(copy_of(stock).to(dtype))
    frozen = functools.cache(lambda: freeze(stock, None if dtype == torch.float32 else dtype))

    def our_results(given: Inputs) -> Results:
        with keeping_generators(placement(fused, given)[0]):
            own = outputs(frozen(), cast(given, dtype))
        return _grouped("patched outputs", outputs(fused, given)) | _grouped("frozen outputs", own)

    def stock_results(model: nn.Module, given: Inputs) -> Results:
        output = bind(model, given)()
        predictions = output[0] if last_head(model) else output  # all that a frozen detector returns
        expected = _grouped("patched outputs", named_tensors(output))
        return expected | _grouped("frozen outputs", named_tensors(predictions))

    return Task(
        _describe(inputs),
        lambda: {"inference, patched": bind(fused, inputs), "inference, frozen": bind(frozen(), inputs)},
        lambda: {"in NCHW": as_built} | _channels_last(bind, folded, inputs),
        functools.partial(compare, fused, our_results, stock_results, inputs, dtype),
    )
