"""The operators of a recording. Each names its tensors by their slots, which are numbers from 0."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..kernels.convolver import Geometry
from .spec import Spec


class Slot:
    """Stands for a tensor among an operator's arguments. There is one instance for each index."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Conv(NamedTuple):
    x: int
    weight: int
    bias: int | None
    geometry: Geometry


class Norm(NamedTuple):
    x: int
    running_mean: int | None
    running_var: int | None
    weight: int | None
    bias: int | None
    counter: int | None
    training: bool
    momentum: float
    eps: float
    process_group: Any


class Activation(NamedTuple):
    x: int
    name: str
    negative_slope: float = 0.0


class Sum(NamedTuple):
    first: int
    second: int


class Concat(NamedTuple):
    parts: tuple[int, ...]


class Channels(NamedTuple):
    """One view of `x` for each range of its channels."""

    x: int
    ranges: tuple[tuple[int, int], ...]


class Upsample(NamedTuple):
    x: int
    scale: int


class MaxPool(NamedTuple):
    """A square pool that keeps the map's size."""

    x: int
    size: int


class Known(NamedTuple):
    """A function of ours that replaces a whole block, such as a head. See `deferred_call`."""

    state: tuple[int, ...]


class Stock(NamedTuple):
    """One of PyTorch's operators that has no fused form, but takes any layout and can wait its turn."""

    reason: str


Kind = Conv | Norm | Activation | Sum | Concat | Channels | Upsample | MaxPool | Known | Stock


class Call(NamedTuple):
    """A function and its arguments, in which a `Slot` stands for each tensor and a tuple for each list."""

    function: Callable[..., Any]
    args: tuple[Hashable, ...]
    kwargs: tuple[tuple[str, Hashable], ...]

    def apply(self, function: Callable[..., Any], values: Any) -> Any:
        """Call `function` with `values[index]` in place of each slot."""
        args = [values[item.index] if type(item) is Slot else _filled(item, values) for item in self.args]
        return function(*args, **{name: _filled(item, values) for name, item in self.kwargs})

    def slots(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(_slots_in((self.args, self.kwargs))))


class Slice(NamedTuple):
    """A `slice`, which cannot be hashed before Python 3.12."""

    start: Any
    stop: Any
    step: Any


def _filled(template: Any, values: Any) -> Any:
    kind = type(template)
    if kind is Slot:
        return values[template.index]
    if kind is tuple:
        return tuple([_filled(item, values) for item in template])
    return slice(*template) if kind is Slice else template


def _slots_in(template: Any) -> list[int]:
    if type(template) is tuple:
        return [index for item in template for index in _slots_in(item)]
    return [template.index] if type(template) is Slot else []


class Operator(NamedTuple):
    kind: Kind
    call: Call
    """It overwrites no map, even where the user's call did."""
    sources: tuple[int, ...]
    results: range
    specs: Sequence[Spec]
    work: float
    """See `work_of`."""
    position: int
    """How many operators of this forward pass were recorded before it."""

    def run(self, values: Any) -> None:
        """As PyTorch would."""
        result = self.call.apply(self.call.function, values)
        for slot, tensor in zip(
            self.results, result if isinstance(result, tuple | list) else [result], strict=True
        ):
            values[slot] = tensor
