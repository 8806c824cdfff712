"""Tells a wrong result from rounding.

No fixed tolerance can. One network turns a rounding error of 1e-7 into 1e-6 in its gradients, and another
into 1e-2. So stock PyTorch runs a second time, with errors the size of rounding added after each layer, and
each of our tensors may be a few times as far from stock's as that run's is.

Rounding can also tip a near-tie: in a pool, at a ReLU, or in the choice of a target's anchors. That happens
by chance, whereas a fault repeats. So a tensor that is far off gets up to three trials, on slightly different
inputs, and is wrong only if even its smallest distance exceeds the smallest allowance.
"""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import unpatch
from ...capture.copying import copy_of
from ...ops import reference_only
from ...runtime.torch_compat import cudnn_uses_tf32, tree_map_only
from .subject import placement, seed

_TRIALS = 3
_MARGIN = 4  # over the noisy run's distance
_FLOAT32_NOISE = 4e-6  # relative; Winograd's transforms lose a few bits more than a direct convolution does
_LARGE = 500  # times the noise
_TRIAL_CHANGE = 0.02  # of the inputs, relative
_NEGLIGIBLE = 1e-3  # of a group's typical value

GRADIENTS, BUFFERS = "gradients", "buffers"

Key = tuple[str, str]
"""A group such as "gradients", and a tensor's name."""
Results = dict[Key, Tensor]


class Difference(NamedTuple):
    """A group's largest difference from stock's, as a share of the norm of stock's tensor."""

    group: str
    precision: str
    name: str
    value: float
    allowed: float
    """What rounding explains in that tensor."""

    @property
    def is_rounding(self) -> bool:
        return self.value <= self.allowed


def _blurred(x: Tensor, noise: float, number: int) -> Tensor:
    """`x` with relative errors of up to `noise`. A recomputation under `checkpoint` gets the same ones."""
    if not x.is_floating_point():
        return x
    factors = torch.empty(x.shape[1:], dtype=torch.float32, device=x.device)
    factors.uniform_(1 - noise, 1 + noise, generator=torch.Generator(x.device).manual_seed(number))
    return (x * factors).to(x.dtype)


def _blur_output(noise: float, number: int, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    return _blurred(output, noise, number) if type(output) is Tensor else None


def _with_noise(model: nn.Module, noise: float, trial: int) -> nn.Module:
    """Adds it after each convolution, linear layer and the like."""
    for index, module in enumerate(model.modules()):
        has_weights = any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
        if has_weights and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(functools.partial(_blur_output, noise, _TRIALS * index + trial))
    return model


def _norm(x: Tensor) -> float:
    return x.double().nan_to_num(0, 0, 0).norm().item()


def _distance(result: Tensor | None, expected: Tensor | None) -> float:
    """The norm of the difference, where stock's values are finite."""
    if result is None or expected is None or result.shape != expected.shape:
        return math.inf
    errors = torch.where(expected.isfinite(), result.double() - expected.double(), 0)
    return errors.norm().nan_to_num(math.inf, math.inf).item()


def _typical_values(stock: Results) -> dict[str, float]:
    """The median root mean square of the gradients, and of the buffers.

    Some of them are zero but for rounding, such as the gradient of a bias before BatchNorm, or the running
    mean of a layer that follows one. They can be judged only against the others.
    """
    sizes: dict[str, list[float]] = {}
    for (group, _), x in stock.items():
        if group in (GRADIENTS, BUFFERS) and x.is_floating_point() and x.numel():
            sizes.setdefault(group, []).append(_norm(x) / math.sqrt(x.numel()))
    return {group: statistics.median(values) for group, values in sizes.items()}


def _differences(
    ours: Results, stock: Results, noisy: Results, noise: float, precision: str
) -> dict[Key, Difference]:
    found, typical = {}, _typical_values(stock)
    for key in stock | ours:
        expected = stock.get(key)
        if expected is None:
            found[key] = Difference(key[0], precision, key[1], math.inf, 0)
            continue
        norm = _norm(expected)
        value, yardstick = (_distance(results.get(key), expected) for results in (ours, noisy))
        allowed = _MARGIN * (yardstick + noise * norm)
        if norm < (negligible := _NEGLIGIBLE * typical.get(key[0], 0) * math.sqrt(expected.numel())):
            allowed += negligible
        found[key] = Difference(key[0], precision, key[1], value / (norm or 1), allowed / (norm or 1))
    return found


def _largest(differences: list[Difference]) -> Difference:
    """One that is wrong comes first, and a tensor that is nothing but rounding comes last."""
    return max(differences, key=lambda own: (not own.is_rounding, own.allowed < 1, own.value))


def _is_suspect(difference: Difference, noise: float) -> bool:
    """A large difference may pass only because the noisy run happened to tip a near-tie."""
    return not difference.is_rounding or (difference.value > _LARGE * noise and difference.allowed < 1)


def _least(first: Difference, second: Difference) -> Difference:
    return first._replace(value=min(first.value, second.value), allowed=min(first.allowed, second.allowed))


def compare(
    fused: nn.Module,
    run_ours: Callable[[tuple[Any, ...]], Results],
    run_stock: Callable[[nn.Module, tuple[Any, ...]], Results],
    inputs: tuple[Any, ...],
    dtype: torch.dtype,
) -> list[Difference]:
    """The largest difference in each group of results.

    Each trial's stock models are copied from `fused`, so they start from its buffers and its Python state.
    """
    device, _ = placement(fused, inputs)
    is_tf32 = device.type == "cuda" and dtype == torch.float32 and cudnn_uses_tf32()
    noise = torch.finfo(torch.float16).eps if is_tf32 else max(torch.finfo(dtype).eps, _FLOAT32_NOISE)
    precision = "TF32" if is_tf32 else str(dtype).removeprefix("torch.")

    def trial(number: int) -> dict[Key, Difference]:
        def changed(given: tuple[Any, ...], amount: float) -> tuple[Any, ...]:
            """Always a copy, since the model may write to its input."""
            return tree_map_only(Tensor, lambda x: _blurred(x, amount, number).clone(), given)

        def stock(model: nn.Module, amount: float) -> Results:
            seed(number, device)
            with reference_only():
                return run_stock(model, changed(given, amount))

        given = changed(inputs, _TRIAL_CHANGE if number else 0)
        expected = stock(unpatch(copy_of(fused)), 0)
        noisy = stock(_with_noise(unpatch(copy_of(fused)), noise, number), noise)
        seed(number, device)
        return _differences(run_ours(changed(given, 0)), expected, noisy, noise, precision)

    found = trial(0)
    for number in range(1, _TRIALS):
        if suspects := [key for key, difference in found.items() if _is_suspect(difference, noise)]:
            again = trial(number)
            found |= {key: _least(found[key], again[key]) for key in suspects if key in again}
    groups = dict.fromkeys(group for group, _ in found)
    return [_largest([own for own in found.values() if own.group == group]) for group in groups]
