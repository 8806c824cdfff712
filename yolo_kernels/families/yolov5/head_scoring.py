"""Lets a head return the loss in place of its logits, for one call of its model.

The loss is then the model's output, so DistributedDataParallel finds every parameter from it, and copies
nothing larger than a number.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...capture.wrapping import Function, forward_of, has_hooks
from ...patching.detector import METHOD, is_detector
from ...patching.recognition import HARMLESS_NAMES, judged_once, names_in

Scorer = Callable[[Sequence[Tensor], list[Tensor], list[Tensor]], tuple[Tensor, Tensor]]

_FORWARD_NAMES = HARMLESS_NAMES | {METHOD, "_forward_augment", "predict_augmented", "head"}


class Scored(NamedTuple):
    loss: Tensor
    parts: Tensor


class _Request(threading.local):
    head: Any = None
    scorer: Scorer | None = None


_request = _Request()


@judged_once
def only_runs_the_layers(forward: Function) -> bool:
    forward = inspect.unwrap(forward)
    if not hasattr(forward, "__code__") or not names_in(forward.__code__) <= _FORWARD_NAMES:
        return False
    output = object()
    try:
        return forward(SimpleNamespace(**{METHOD: lambda *_, **__: output}), object()) is output
    except (TypeError, AttributeError):
        return False


def _unobserved_head(model: Any) -> nn.Module | None:
    """The model's last layer, if nothing sees its output before the model's caller does."""
    if type(model) is nn.parallel.DistributedDataParallel and not has_hooks(model):
        model = model.module
    forward = forward_of(model) if isinstance(model, nn.Module) and is_detector(model) else None
    if forward is None or has_hooks(model) or METHOD in vars(model):
        return None
    return model.model[-1] if only_runs_the_layers(forward) else None


@contextlib.contextmanager
def requested(model: Callable[..., Any], scorer: Scorer) -> Iterator[None]:
    """Here, on this thread, the model returns `Scored(*scorer(features, weights, biases))` if it can."""
    previous = _request.head, _request.scorer
    _request.head, _request.scorer = _unobserved_head(model), scorer
    try:
        yield
    finally:
        _request.head, _request.scorer = previous


def is_requested() -> bool:
    return _request.scorer is not None


def is_pointwise(conv: Any) -> bool:
    if type(conv) is not nn.Conv2d or "forward" in vars(conv) or has_hooks(conv) or conv.bias is None:
        return False
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def score(head: Any, features: Sequence[Tensor]) -> Scored | None:
    """The loss, if it was requested of this head and its convolutions can be fused away."""
    if _request.head is not head or _request.scorer is None or not all(map(is_pointwise, head.m)):
        return None
    return Scored(
        *_request.scorer(features, [conv.weight for conv in head.m], [conv.bias for conv in head.m])
    )
