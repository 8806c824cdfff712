"""Runs a function once, and notes each allocation, kernel and PyTorch call with the tensors that it uses."""

import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...kernels import devices
from ...kernels.recording import recording
from ...runtime.dispatch import TransparentMode
from ...runtime.torch_compat import (
    enable_torch_functions,
    raw_allocators,
    without_torch_function,
)
from ..ir import Key

Leaf = TypeVar("Leaf")

# The calls that may return something other than tensors. Any other, such as `item`, might read values.
_METADATA = frozenset(
    {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "is_floating_point", "numel"}
    | {"size", "stride", "untyped_storage"}
)
_CONVERSIONS = frozenset({"contiguous", "to"})  # they did nothing if they returned their argument


@dataclass(eq=False)
class Variable:
    """Stands for a tensor."""

    address: int
    """While it was recorded."""
    owner: "Variable | None" = None
    """The tensor that it is a view of."""

    @property
    def root(self) -> "Variable":
        return self.owner or self


class Kind(enum.Enum):
    CALL = enum.auto()
    VIEW = enum.auto()
    """A call that has no effect, and is needed only if its result is."""
    LAUNCH = enum.auto()
    """A call that takes a stream, and addresses in place of tensors."""


@dataclass
class Operation:
    kind: Kind
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    results: Variable | list[Variable | None] | None = None

    def reads(self) -> list[Variable]:
        return leaves([self.arguments, [*self.keywords.values()]], Variable)


def is_record(value: Any) -> bool:
    """Whether it is a NamedTuple, whose fields the C++ extension reads by name."""
    return hasattr(value, "_fields")


def leaves(tree: Any, kind: type[Leaf]) -> list[Leaf]:
    """Those of one type in nested lists and tuples. PyTorch's pytree would double the time of a recording."""
    if isinstance(tree, (list, tuple)):
        return [leaf for item in tree for leaf in leaves(item, kind)]
    return [tree] if isinstance(tree, kind) else []


class Recorder(TorchFunctionMode, TransparentMode):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Variable, Key] = {}
        self.operations: list[Operation] = []
        self.allocations: dict[Variable, int] = {}
        """Their sizes in bytes."""
        self.outputs: dict[Key, Variable] = {}
        self.obstacle: str | None = None
        """Why the recording cannot be replayed."""
        # References are weak, so that recording takes no more memory than running does.
        self._variables: dict[int, tuple[weakref.ref[Tensor], Variable]] = {}

    def record(
        self, function: Callable[[dict[Key, Tensor]], dict[Key, Tensor]], given: dict[Key, Tensor]
    ) -> dict[Key, Tensor]:
        """`function(given)`. It gets aliases, since two names may be one tensor now but not later."""
        aliases = {key: x.detach() for key, x in given.items()}
        self.inputs = {self._define(x): key for key, x in aliases.items()}
        token = recording.set(self)
        try:
            with enable_torch_functions(), self:
                made = function(aliases)
        finally:
            recording.reset(token)
        self.outputs = self._symbolic_values(made)
        return made

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        with without_torch_function():
            result = function(*args, **kwargs)
            if name in _METADATA and not isinstance(result, Tensor):
                return result
            results = result if isinstance(result, list | tuple) else [result]
            if not all(own is None or isinstance(own, Tensor) for own in results):
                self.obstacle = f"it calls {name}"
            elif not (name in _CONVERSIONS and result is args[0]):
                self._note(function, args, kwargs, result)
        return result

    def allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        with self._suspended():
            x = devices.allocate(shape, strides, dtype, device)
            self._note(raw_allocators[device.type], (shape, strides, dtype), {}, x)
            self.allocations[self._variable(x)] = x.untyped_storage().nbytes()
        return x

    def launch(self, launch: Any, pointers: tuple[Any, ...]) -> None:
        with self._suspended():
            launch(*pointers)
            kind, function = (
                (Kind.CALL, launch) if launch.is_interpreted else (Kind.LAUNCH, launch.runner(*pointers))
            )
            self.operations.append(Operation(kind, function, self._symbolic(pointers)))

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with self._suspended():
            result = function(*arguments)
            if not isinstance(result, int):  # a query, such as the size of a packed weight
                self._note(function, arguments, {}, result)
        return result

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        token = recording.set(None)
        try:
            with without_torch_function():
                yield
        finally:
            recording.reset(token)

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        operation = Operation(Kind.CALL, function, self._symbolic(args), self._symbolic_values(kwargs))
        self.operations.append(operation)
        read = leaves([args, [*kwargs.values()]], Tensor)
        owners = {x.untyped_storage().data_ptr(): self._variable(x) for x in read}

        def define(x: Tensor | None) -> Variable | None:
            if x is None or any(x is own for own in read):  # an in-place call returns its argument
                return None
            owner = owners.get(x.untyped_storage().data_ptr())
            return self._define(x, owner and owner.root)

        is_list = isinstance(result, list | tuple)
        defined = [*map(define, result if is_list else [result])]
        operation.results = defined if is_list else defined[0]
        if defined and all(own and own.owner for own in defined):
            operation.kind = Kind.VIEW

    def _define(self, x: Tensor, owner: Variable | None = None) -> Variable:
        variable = Variable(x.data_ptr(), owner)
        self._variables[id(x)] = weakref.ref(x), variable
        return variable

    def _variable(self, x: Tensor) -> Variable:
        if id(x) in self._variables and self._variables[id(x)][0]() is x:
            return self._variables[id(x)][1]
        self.obstacle = "it uses a tensor that it was not given and did not make"
        return Variable(0)

    def _symbolic(self, tree: Any) -> Any:
        """The same nested lists and tuples, with a variable for each tensor."""
        if not isinstance(tree, (list, tuple)):
            return self._variable(tree) if isinstance(tree, Tensor) else tree
        items = map(self._symbolic, tree)
        kind: Any = type(tree) if is_record(tree) else tuple
        return tuple.__new__(kind, items)

    def _symbolic_values(self, named: dict[Any, Any]) -> dict[Any, Any]:
        return {name: self._symbolic(value) for name, value in named.items()}
