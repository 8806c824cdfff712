"""What `freeze` makes of `torch.hub`'s AutoShape."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.copying import copy_of
from ..families import registry
from ..families.yolov5 import hub

_CONVERSIONS = frozenset("to cpu cuda float half bfloat16 double".split())


class FrozenAutoShape:
    """Stands in for an AutoShape: the same inputs, the same `Detections`, and the same settings.

    Its attributes, such as `conf` and `names`, are those of its own copy of the AutoShape. That copy's
    modules are out of reach, since their weights are taken to be constant. `detect` is a frozen model's.
    """

    def __init__(self, autoshape: nn.Module, freeze: Callable[[nn.Module], Any]) -> None:
        """Takes an AutoShape that nothing else holds, and what makes a `Frozen` of such a module."""
        whole, network = freeze(autoshape), hub.network_in(autoshape)
        is_detector = network is not autoshape and registry.last_head(network) is not None
        vars(self).update(
            _autoshape=autoshape,
            _freeze=freeze,
            _whole=whole,
            _network=network,
            _detector=freeze(network) if is_detector else None,
        )

    def __reduce__(self) -> Any:
        return self._whole.__reduce__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        autoshape = self._autoshape
        has_tensor = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        with torch.autocast(self._whole.device.type, enabled=False), torch.no_grad():
            if has_tensor or (forward := hub.known_forward(autoshape)) is None:
                return autoshape(*args, **kwargs)
            frozen = self.for_tensors()
            candidates = frozen.candidates if frozen is self._detector else None
            return hub.run_known(autoshape, forward, candidates, *args, **kwargs)

    forward = __call__

    def for_tensors(self) -> Any:
        """The `Frozen` that takes batches of images. It skips the wrappers while their code is known."""
        is_bare = self._detector is not None and hub.network_in(self._autoshape) is self._network
        return self._detector if is_bare else self._whole

    def detect(self, x: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        return self.for_tensors().detect(x, *args, **kwargs)

    def eval(self) -> "FrozenAutoShape":
        return self

    def parameters(self) -> Iterator[Tensor]:
        """Copies, for code that asks for the first one's device or dtype."""
        return (parameter.clone() for parameter in self._autoshape.parameters())

    def _convert(self, method: str, *args: Any, **kwargs: Any) -> "FrozenAutoShape":
        """A module's `to` and the like work in place, and so does this."""
        with torch.inference_mode(False), torch.no_grad():
            converted = getattr(copy_of(self._autoshape), method)(*args, **kwargs)
            vars(self).update(vars(FrozenAutoShape(converted, self._freeze)))
        return self

    def __getattr__(self, name: str) -> Any:
        if name in _CONVERSIONS:
            return functools.partial(self._convert, name)
        if name.startswith("_") or (hasattr(nn.Module, name) and callable(getattr(nn.Module, name))):
            raise AttributeError(f"a frozen AutoShape has no {name!r}. Use it on the model before `freeze`")
        value = getattr(self._autoshape if hasattr(self._autoshape, name) else self._whole, name)
        if isinstance(value, nn.Module):
            raise AttributeError(f"a frozen AutoShape's {name!r} is private. Use it before `freeze`")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) or isinstance(getattr(self._autoshape, name, None), nn.Module):
            raise AttributeError(f"a frozen AutoShape's {name!r} cannot be set. Set it before `freeze`")
        setattr(self._autoshape, name, value)
