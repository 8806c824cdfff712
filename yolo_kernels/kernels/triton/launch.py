"""Launches that skip Triton's argument binding, which costs more host time than most of our kernels run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import devices

PLANS = 4096  # per cache; a model has about 30 shapes per image size
# Per thread, for the larger kernels. Left to itself, ptxas spills a few in order to fit one more block.
AMPLE_REGISTERS = 128


class Launch:
    """A kernel with its grid and all its scalar arguments fixed, for one device.

    The kernel takes its pointers first. `scalars` gives the rest by name, and may hold more than it takes.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int], scalars: dict[str, Any], **options: int) -> None:
        self.kernel, self.grid, self.options = kernel, (*grid, 1), options
        self.scalars = tuple(scalars[name] for name in kernel.arg_names if name in scalars)
        self.runners: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, first: Tensor, *rest: Tensor | None) -> None:
        devices.launch(self._run, first.device, (first, *rest))

    def _run(self, tensors: tuple[Tensor | None, ...], stream: int) -> None:
        # What Triton specialises a pointer on: its presence, its dtype, and whether 16 divides it.
        addresses: list[int | None] = []
        key: list[Any] = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                key.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                key += tensor.dtype, address & 15
        runner = self.runners.get(signature := tuple(key))
        if runner is not None:
            runner(*addresses, *self.scalars, stream=stream)
            return
        compiled = self.kernel[self.grid](*tensors, *self.scalars, **self.options)
        if compiled is not None:  # the interpreter compiles nothing
            self.runners[signature] = compiled[self.grid]
