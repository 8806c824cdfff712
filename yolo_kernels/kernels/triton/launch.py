"""Launches that skip Triton's argument binding, which costs more host time than most of our kernels run."""

from typing import Any

from torch import Tensor
from triton.runtime.jit import JITFunction

from .. import devices, rehearsal
from ..compiler.release import is_checked
from ..recording import recording

if is_checked():  # these import Triton's internals
    from ..compiler.launcher import Runner, bind
    from ..compiler.variant import Variant

PLANS = 4096  # per cache; a model has about 30 shapes per image size
# Per thread, for the larger kernels. Left to itself, ptxas spills a few in order to fit one more block.
AMPLE_REGISTERS = 128

Pointers = Tensor | tuple[Tensor | None, ...] | None


def _addresses(pointers: tuple[Pointers, ...], key: list[Any]) -> list[Any]:
    """Adds to `key` what Triton specialises a pointer on: its presence, dtype, and whether 16 divides it."""
    addresses: list[Any] = []
    for pointer in pointers:
        if pointer is None:
            addresses.append(None)
            key.append(None)
        elif isinstance(pointer, tuple):
            addresses.append(tuple(_addresses(pointer, key)))
        else:
            addresses.append(address := pointer.data_ptr())
            key.append((pointer.dtype, "unaligned") if address & 15 else pointer.dtype)
    return addresses


class Launch:
    """A kernel with its grid and all its scalar arguments fixed, for one device.

    The kernel takes its pointers first, alone or in tuples whose lengths the scalars imply. `scalars` gives
    the rest by name, and may hold more than it takes.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], scalars: dict[str, Any], **options: int) -> None:
        self.kernel, self.grid, self.options = kernel, (*grid, 1)[:3], options
        self.scalars = tuple(scalars[name] for name in kernel.arg_names if name in scalars)
        self._runners: dict[tuple[Any, ...], Runner] = {}

    def __call__(self, *pointers: Any) -> None:
        """The first pointer must be a tensor. Its device's current stream gets the kernel."""
        if listener := recording.get():
            listener.launch(self, pointers)
        else:
            devices.launch(self._run, pointers[0].device, pointers)

    @property
    def is_interpreted(self) -> bool:
        """Whether Triton's Python handles each launch, as in its interpreter or in an unchecked release."""
        return not (isinstance(self.kernel, JITFunction) and is_checked())

    def runner(self, *pointers: Any) -> "Runner":
        """Compiles and loads the kernel for pointers like these: see `_addresses`. It launches nothing."""
        return devices.launch(lambda _: self._load(pointers), pointers[0].device)

    def _run(self, pointers: tuple[Pointers, ...], stream: int) -> None:
        key: list[Any] = []
        addresses = _addresses(pointers, key)
        runner = self._runners.get(tuple(key))
        if rehearsal.state.variants is not None:
            if runner is None and not self.is_interpreted:
                variant = Variant.unless_loaded(self.kernel, (*pointers, *self.scalars), self.options)
                rehearsal.state.variants.update(filter(None, [variant]))
        elif runner is not None:
            runner(stream, *addresses)
        elif not self.is_interpreted:
            runner = self._runners[tuple(key)] = self._load(pointers)
            runner(stream, *addresses)
        else:
            self.kernel[self.grid](*pointers, *self.scalars, **self.options)

    def _load(self, pointers: tuple[Pointers, ...]) -> "Runner":
        compiled = self.kernel.warmup(*pointers, *self.scalars, grid=self.grid, **self.options)
        return bind(compiled, self.grid, self.scalars)
