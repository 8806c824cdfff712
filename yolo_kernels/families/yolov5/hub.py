"""Upstream's AutoShape and DetectMultiBackend, the wrappers that `torch.hub.load` returns a model in.

A known `AutoShape.forward` is not replaced. Its own code still reads and letterboxes the pictures and builds
the `Detections`, so all of that is exactly the user's release. Knowing the code tells us that three of its
steps can be made cheaper without anything noticing:

- it hands the batch straight to the model, so the batch can stay channels-last;
- it hands the predictions straight to NMS, so rows that fail `conf` need not be decoded;
- it calls NMS by a global name, so the fused op can stand in.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.checks import ArgumentError
from ..fingerprints import NoTraits, Role
from ..swapping import Declined, Swap, is_called_plainly, running
from . import versions
from .swaps.nms import suppress

KNOWN = Path(__file__).with_name("known_hub.json")

# The code still calls all of these itself, so they may be edited. NMS is matched by itself.
AUTOSHAPE = Role(
    KNOWN,
    "autoshape",
    NoTraits,
    ignored="Detections Image Path PosixPath Profile _request_ssrf_url amp autocast cv2 exif_transpose "
    "letterbox make_divisible non_max_suppression np requests scale_boxes scale_coords "
    "smart_amp_autocast time_sync time_synchronized",
    has_free_defaults=True,
)
# These serve only the exported formats.
MULTI_BACKEND = Role(KNOWN, "multi-backend", NoTraits, ignored="Image LOGGER np xywh2xyxy")

Candidates = Callable[[Tensor, float | None], Tensor]
"""Decoded rows for some images. Those whose objectness is not above the threshold may be left out."""


def _is_a(module: Any, *names: str) -> bool:
    return isinstance(module, nn.Module) and any(kind.__name__ in names for kind in type(module).__mro__)


def is_autoshape(module: Any) -> bool:
    """Any version or subclass, edited or not."""
    return _is_a(module, "AutoShape", "autoShape") and isinstance(getattr(module, "model", None), nn.Module)


def check_backend(model: nn.Module) -> None:
    """Raises a ValueError if a DetectMultiBackend within runs an exported file."""
    for module in model.modules():
        if _is_a(module, "DetectMultiBackend") and not getattr(module, "pt", True):
            raise ValueError(
                f"this model runs the exported file {getattr(module, 'w', '')}. Load the .pt file instead"
            )


def _is_known_backend(module: Any) -> bool:
    functions = [running(module, name) for name in ("forward", "from_numpy") if hasattr(type(module), name)]
    is_torchs = getattr(module, "pt", False) and not any(vars(module).get(name) for name in ("jit", "nhwc"))
    return bool(is_torchs and is_called_plainly(module) and MULTI_BACKEND.match(*functions))


def known_forward(autoshape: nn.Module) -> Any:
    """The function that calling it runs, if that is a known version. Otherwise None."""
    forward = running(autoshape, "forward")
    return forward if is_called_plainly(autoshape) and AUTOSHAPE.match(forward) else None


def network_in(model: Any) -> nn.Module:
    """What is inside the wrappers that are known to pass a batch on unchanged. The model, if it is none."""
    if is_autoshape(model) and known_forward(model):
        model = model.model
    return model.model if _is_a(model, "DetectMultiBackend") and _is_known_backend(model) else model


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, base: Any, **replacements: Any) -> None:
        vars(self).update(replacements, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


@functools.lru_cache(8)
def _signature(function: FunctionType, _defaults: Any) -> inspect.Signature:
    return inspect.signature(function)


def _fused_nms(traits: versions.NmsTraits, stock: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    try:
        arguments = _signature(stock, stock.__defaults__).bind(*args, **kwargs)
        arguments.apply_defaults()
        return suppress(traits, stock, *arguments.args)
    except (Declined, ArgumentError, TypeError):  # if they are wrong, it raises what the program expects
        return stock(*args, **kwargs)


class _Network(_Overlay):
    """What `self.model` is while a known forward runs."""

    def __init__(self, autoshape: Any, candidates: Candidates, threshold: float | None) -> None:
        super().__init__(autoshape.model)
        self._candidates, self._threshold = candidates, threshold
        self._returns_rows = getattr(autoshape, "dmb", False)

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The other arguments are switches, such as `augment`."""
        if any(args) or any(kwargs.values()) or torch.is_autocast_enabled(x.device.type):
            return self._base(x.contiguous(), *args, **kwargs)
        rows = self._candidates(x, self._threshold)
        return rows if self._returns_rows else (rows,)


def run_known(
    autoshape: Any, forward: Any, candidates: Candidates | None, /, *args: Any, **kwargs: Any
) -> Any:
    """A known `forward` on some pictures. With `candidates`, that takes the place of the network."""
    forward = forward.__wrapped__  # every version is decorated with `no_grad` or `inference_mode`
    scope, conf = forward.__globals__.copy(), autoshape.conf
    nms = scope["non_max_suppression"]
    nms = nms.__wrapped__ if type(nms) is Swap else nms
    if traits := versions.NMS.match(nms):
        scope["non_max_suppression"] = functools.partial(_fused_nms, traits, nms)
    if candidates is not None:
        numpy = scope["np"]
        scope["np"] = _Overlay(
            numpy, ascontiguousarray=lambda x: x if x.ndim == 4 else numpy.ascontiguousarray(x)
        )
        threshold = conf if traits and isinstance(conf, int | float) and 0 <= conf <= 1 else None
        autoshape = _Overlay(autoshape, model=_Network(autoshape, candidates, threshold))
    function = FunctionType(forward.__code__, scope, forward.__name__, forward.__defaults__)
    return function(autoshape, *args, **kwargs)
