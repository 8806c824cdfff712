"""A whole training step, with the optimiser and the weights' moving average, against upstream's.

Each way to run upstream is a case of its own, since their memory would not fit on a GPU together. Before
anything is timed, each entrant's losses are compared with the peer's, and its gradients with float32's.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ... import ComputeLoss, graphed, patch
from ...cuda_graphs.pool import can_capture
from ...runtime.torch_compat import foreach_lerp_
from ..case import Case, Contest, Run, Setup, tolerance_for
from ..measuring import warmed_up
from ..workload import random_targets, skeleton, stock_loss

_DECAY = 0.9999
_LEARNING_RATE = 1e-6  # so that the entrants' losses are still comparable after their warm-up
_LOSS_SCALE = 256.0  # an overflow would spare a peer its optimiser
# A gradient may be this many times as far from float32's as the peer's is, which rounding alone explains.
_GRADIENT_ERROR_RATIO = 4
_LEAST_GRADIENT_TOLERANCE = 0.02  # in float32, PyTorch's own two layouts differ by 0.003


class Peer(NamedTuple):
    name: str
    is_tuned: bool
    compile_mode: str | None = None


SHIPPED = Peer("as shipped", False)
TUNED = (
    Peer("tuned", True),
    Peer("tuned, compiled", True, "default"),
    Peer("tuned, compiled, CUDA graphs", True, "reduce-overhead"),
)


@contextlib.contextmanager
def _algorithms(is_tuned: bool) -> Iterator[None]:
    """Upstream ships with deterministic algorithms. Both sides of a case run under the same ones."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(not is_tuned, warn_only=True)
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=is_tuned, deterministic=not is_tuned):
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)


def _averaging(model: nn.Module, is_tuned: bool) -> Run:
    average = copy.deepcopy(model)
    if is_tuned:
        means, values = (
            [tensor for tensor in owner.state_dict().values() if tensor.is_floating_point()]
            for owner in (average, model)
        )
        return lambda: foreach_lerp_(means, values, 1 - _DECAY)

    def one_by_one() -> None:
        for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.mul_(_DECAY).add_((1 - _DECAY) * value)

    return one_by_one


def _stepping(
    setup: Setup, model: nn.Module, forward: Callable[[], Any], is_tuned: bool, peer: Peer
) -> tuple[Run, list[Tensor]]:
    """A warmed-up step, and the gradients that it then gives for the model's initial weights."""
    initial = copy.deepcopy(model.state_dict())
    kind, parameters = setup.device.type, list(model.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [tensor for tensor in parameters if tensor.dim() > 1], "weight_decay": 5e-4},
        {"params": [tensor for tensor in parameters if tensor.dim() == 1]},
    ]
    optimizer = torch.optim.SGD(groups, _LEARNING_RATE, 0.937, nesterov=True, fused=is_tuned or None)
    for parameter in parameters:  # the fused optimiser leaves them uninitialised if it skips its first step
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    scaler = torch.amp.GradScaler(kind, _LOSS_SCALE, enabled=setup.dtype is torch.float16)
    update_average = _averaging(model, is_tuned)

    @_algorithms(peer.is_tuned)
    def step(gradients: list[Tensor] | None = None) -> Tensor:
        with torch.autocast(kind, setup.dtype, setup.dtype != torch.float32):
            loss, parts = forward()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if gradients is not None:
            gradients += _gradients(model)
        nn.utils.clip_grad_norm_(parameters, 10.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        update_average()
        return parts

    warmed_up(step)
    model.load_state_dict(initial)
    gradients: list[Tensor] = []
    step(gradients)
    return step, gradients


def _gradients(model: nn.Module) -> list[Tensor]:
    return [torch.zeros_like(own) if own.grad is None else own.grad.clone() for own in model.parameters()]


def _float32_gradients(stock: Any, images: Tensor, targets: Tensor) -> list[Tensor]:
    """Its layers are recomputed in the backward pass, so it needs less memory than a half-precision step."""
    model = copy.deepcopy(stock)
    for layer in model.model[:-1]:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    _, criterion = stock_loss(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        criterion(model(images), targets)[0].backward()
    return _gradients(model)


def _errors(gradients: list[Tensor], exact: list[Tensor]) -> Tensor:
    """Each parameter's, relative to the norm of its exact gradient."""
    pairs = zip(gradients, exact, strict=True)
    return torch.stack([(own - other).norm() / other.norm().clamp(min=1e-12) for own, other in pairs])


def check_gradients(names: list[str], errors: Tensor, peer_errors: Tensor) -> None:
    """In half precision, two correct steps differ widely, so the peer's own error is the yardstick."""
    allowed = _GRADIENT_ERROR_RATIO * peer_errors.maximum(peer_errors.median())
    is_close = errors <= allowed.clamp(min=_LEAST_GRADIENT_TOLERANCE)
    if not is_close.all():
        wrong = [index for index, own in enumerate(is_close.tolist()) if not own]
        last = wrong[-1]  # the nearest to the loss, and so to the cause
        raise RuntimeError(
            f"{len(wrong)} gradients differ from float32's. That of {names[last]} is off by "
            f"{errors[last]:.3g} of its norm, and the peer's by {peer_errors[last]:.3g}"
        )


def _variants(setup: Setup) -> tuple[str, ...]:
    return ("graphed", "ungraphed") if can_capture(setup.device) else ("ungraphed",)


def _contest(setup: Setup, peer: Peer) -> Contest:
    stock = copy.deepcopy(skeleton(setup.model)).to(setup.device).train()
    images = torch.rand(setup.batch, stock.yaml.get("ch", 3), setup.size, setup.size).to(setup.device)
    targets, ours, notes = random_targets(setup, stock.nc), {}, {}
    exact, errors = _float32_gradients(stock, images, targets), {}
    for variant in _variants(setup):
        model = patch(copy.deepcopy(stock))
        loss = ComputeLoss(model)
        step: Any = (
            graphed(model, loss) if variant == "graphed" else functools.partial(loss.from_images, model)
        )
        forward = functools.partial(step, images, targets)
        ours[variant], gradients = _stepping(setup, model, forward, True, peer)
        errors[variant] = _errors(gradients, exact)
        if obstacle := getattr(step, "obstacle", None):
            notes[f"share of the graphed steps that were eager, since {obstacle}"] = 1.0

    layout = torch.channels_last if peer.is_tuned else torch.contiguous_format
    batch = images.contiguous(memory_format=layout)
    network: Any = stock.to(memory_format=layout)  # type: ignore[call-overload]
    if peer.compile_mode:
        network = torch.compile(network, mode=peer.compile_mode)
    source, criterion = stock_loss(stock)
    theirs, gradients = _stepping(
        setup, stock, lambda: criterion(network(batch), targets), peer.is_tuned, peer
    )
    peer_errors = _errors(gradients, exact)
    notes["the peer's median gradient error"] = peer_errors.median().item()
    for variant, own in errors.items():
        check_gradients([name for name, _ in stock.named_parameters()], own, peer_errors)
        notes[f"our median gradient error, {variant}"] = own.median().item()
    return Contest(
        ours,
        {f"{peer.name}, {source} loss": theirs},
        tolerance=max(1e-3, tolerance_for(setup.dtype)),
        notes=notes,
    )


def training(setup: Setup) -> Iterator[Case]:
    tuned = TUNED[: 1 if not setup.compile else 3 if setup.device.type == "cuda" else 2]
    for peer in (SHIPPED, *tuned):
        label = f"{setup.model}, batch {setup.batch}, against {peer.name}:"
        yield Case("training", label, functools.partial(_contest, setup, peer), _variants(setup))
