"""Lets `torch.compile` trace upstream's SPP and SPPF, whose `warnings.simplefilter` breaks its graph."""

from typing import Any

from torch import nn

from ...capture.wrapping import Function, is_switched_on, original, wrap
from ...models import SPP, SPPF
from ...runtime.dispatch import is_compiled
from . import is_stateless


def _without_warnings(_: Function, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (SPP if isinstance(block.m, nn.ModuleList) else SPPF).forward(block, *args, **kwargs)


def _is_compiling(block: nn.Module) -> bool:
    return is_compiled() and is_switched_on(block)


def make_traceable(module: nn.Module) -> None:
    """Among the known blocks, only those two filter warnings. Ours compute the same."""
    code = getattr(original(type(module).forward), "__code__", None)
    if code is not None and "simplefilter" in code.co_names and is_stateless(module):
        wrap(type(module), "forward", _without_warnings, is_on=_is_compiling)
