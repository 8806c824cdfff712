"""Launches that skip Triton's argument binding, which costs more host time than most of our kernels run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import devices

PLANS = 4096  # per cache; a model has about 30 shapes per image size
# Per thread, for the larger kernels. Left to itself, ptxas spills a few in order to fit one more block.
AMPLE_REGISTERS = 128


Pointers = Tensor | tuple[Tensor | None, ...] | None


def _addresses(arguments: tuple[Pointers, ...], key: list[Any]) -> tuple[Any, ...]:
    """Adds to `key` what Triton specialises a pointer on: its presence, dtype, and whether 16 divides it."""
    addresses: list[Any] = []
    for argument in arguments:
        if argument is None:
            addresses.append(None)
            key.append(None)
        elif isinstance(argument, tuple):
            addresses.append(_addresses(argument, key))
        else:
            addresses.append(address := argument.data_ptr())
            key += argument.dtype, address & 15
    return tuple(addresses)


class Launch:
    """A kernel with its grid and all its scalar arguments fixed, for one device.

    The kernel takes its pointers first, alone or in tuples whose lengths the scalars imply. `scalars` gives
    the rest by name, and may hold more than it takes.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], scalars: dict[str, Any], **options: int) -> None:
        self.kernel, self.grid, self.options = kernel, (*grid, 1)[:3], options
        self.scalars = tuple(scalars[name] for name in kernel.arg_names if name in scalars)
        self.runners: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, first: Tensor, *rest: Pointers) -> None:
        devices.launch(self._run, first.device, (first, *rest))

    def _run(self, tensors: tuple[Pointers, ...], stream: int) -> None:
        key: list[Any] = []
        addresses = _addresses(tensors, key)
        runner = self.runners.get(signature := tuple(key))
        if runner is not None:
            runner(*addresses, *self.scalars, stream=stream)
            return
        compiled = self.kernel[self.grid](*tensors, *self.scalars, **self.options)
        if compiled is not None:  # the interpreter compiles nothing
            self.runners[signature] = compiled[self.grid]
