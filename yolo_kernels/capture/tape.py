"""The operators that have been recorded and not yet run. `append` is the hot path of every forward pass."""

import weakref
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..runtime import torch_compat as compat
from .deferred import Deferred, Owner, View, live_views, new_deferred
from .lowering import Schedule
from .operators import Call, Kind, Known, Norm, Slice, Slot
from .rules import OUT_OF_PLACE, RULES, Opaque, batch_norm
from .session import Session
from .spec import Spec
from .stages import Values
from .tree import Node

CONSTANTS = frozenset({int, float, bool, str, type(None), type(...), torch.dtype, Opaque})

_GETITEM = Tensor.__getitem__
_UNSEEN: Any = object()


class _Slots(dict[int, Slot]):
    def __missing__(self, index: int) -> Slot:
        return self.setdefault(index, Slot(index))


_slots = _Slots()


class _UnrecordableError(Exception):
    pass


def _forms(tensors: Iterable[Tensor]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors]


class Place(NamedTuple):
    """A tape's node, and a tensor that is about to be read there."""

    node: Node
    slots: int
    x: Hashable
    """Its slot, or else what would go into a node's key."""


class Bookmark(NamedTuple):
    """What a block added to a tape, apart from its input."""

    node: Node
    specs: list[Spec]
    weights: Values
    slot_by_id: dict[int, Slot]
    tensors: Collection[Tensor]
    """All that the block owns. Its code may have asked for the shape of any."""
    forms: list[Any]
    results: list[int]


class Tape:
    """It starts at a `node` of the session's tree, and follows the calls down from there."""

    def __init__(
        self, owner: Owner, session: Session, device: torch.device, node: Node, pass_id: object = None
    ) -> None:
        self._owner, self._session, self._device, self.node = owner, session, device, node
        self.pass_id = pass_id or object()
        """The same for all the tapes of one forward pass."""
        self.values: Values = {}
        """The ordinary tensors that the operators read, by slot."""
        self.is_exposed = False
        """Whether the operators use shared memory. They must then run before any more of the user's code."""
        self.is_in_known_code = False
        self._specs: list[Spec] = []
        self._slot_by_id: dict[int, Slot] = {}
        self._results: list[weakref.ref[Any]] = []
        self._storages: set[int] = set()
        self._values_in_storages = 0

    def _encode(self, items: Iterable[Any], new: list[Any], key: list[Any]) -> tuple[Hashable, ...]:
        """`items` with a slot for each tensor. Those that had none go to `new`, and their forms to `key`."""
        encoded: list[Any] = []
        for item in items:
            kind = type(item)
            if kind in CONSTANTS:
                pass
            elif kind is Deferred and (pending := item.pending).value is None:
                if pending.owner is not self._owner:
                    raise _UnrecordableError
                item = _slots[pending.slot]
            elif kind is nn.Parameter or kind is Tensor or kind is Deferred:
                tensor = item.pending.value if kind is Deferred else item
                if (slot := self._slot_by_id.get(id(tensor))) is None:
                    if kind is Deferred:
                        key.append(item.pending.spec)
                    else:
                        key += kind, item.shape, item.stride(), item.dtype, item.device, item.requires_grad
                    slot = self._slot_by_id[id(tensor)] = _slots[index := len(self._specs) + len(new)]
                    self.values[index] = tensor
                    new.append(item)
                item = slot
            elif kind is tuple and len(item) == 2 and type(item[0]) is type(item[1]) is int:
                pass
            elif kind is tuple or kind is list or kind is torch.Size:
                item = self._encode(item, new, key)
            elif kind is slice:
                item = Slice(*self._encode((item.start, item.stop, item.step), new, key))
            else:
                raise _UnrecordableError
            encoded.append(item)
        return tuple(encoded)

    def append(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a call and return its deferred result, or return None if it must run at once."""
        if function is _GETITEM and type(args[1]) is list:
            return None  # it would be taken for a tuple, which means something else here
        new: list[Any] = []
        key: list[Any] = [function, *kwargs]
        try:
            encoded = self._encode((*args, *kwargs.values()) if kwargs else args, new, key)
            node = self.node.next.get(whole := (encoded, *key), _UNSEEN)
        except (_UnrecordableError, RuntimeError, TypeError):  # a sparse tensor has no strides
            node = None
        if node is _UNSEEN:
            call = Call(function, encoded[: len(args)], tuple(zip(kwargs, encoded[len(args) :], strict=True)))
            node = self.node.next[whole] = self._new_node(call, new)
        if (
            node is None
            or (node.overwrites and not _may_overwrite(args[0]))
            or (node.offsets and type(args[0]) is not Deferred)
        ):
            for slot in range(len(self._specs), len(self._specs) + len(new)):
                del self._slot_by_id[id(self.values.pop(slot))]
            return None

        self.node, operator = node, node.operator
        assert operator is not None
        if new:
            self._guard(new, operator.kind)
        self._specs += node.new_specs
        if node.overwrites:
            pending = args[0].pending
            if pending.value is not None:
                self._results.append(weakref.ref(args[0]))
            pending.slot, pending.value = operator.results[0], None
            return args[0]
        results = []
        for slot in operator.results:
            results.append(result := new_deferred(self._owner, slot, self._specs[slot]))
            self._results.append(weakref.ref(result))
        if node.offsets:
            args[0].pending.views += tuple(map(weakref.ref, results))
            for view, offset in zip(results, node.offsets, strict=True):
                view.pending.view = View(args[0], offset)
        return result if node.container is None else node.container(results)

    def _is_shared(self, tensor: Tensor) -> bool:
        """Whether other code may read or write its memory without PyTorch, as through a NumPy array.

        PyTorch forbids resizing the memory that it lends to NumPy, and that which it borrows from anyone.
        """
        is_fixed = type(tensor) is not Deferred and not tensor.untyped_storage().resizable()
        return is_fixed and not self._session.owns(tensor)

    def _guard(self, new: Sequence[Any], kind: Kind) -> None:
        """Keep a later write through NumPy, say, from reaching an operator that has been called already."""
        for slot, tensor in enumerate(new, len(self._specs)):
            if not self._is_shared(tensor):
                continue
            if self.is_in_known_code or type(kind) is Known or (type(kind) is Norm and kind.training):
                self.is_exposed = True  # a copy would be slower, or would not be updated
            else:
                self.values[slot] = tensor.clone()
                del self._slot_by_id[id(tensor)]

    def _new_node(self, call: Call, new: Sequence[Any]) -> Node | None:
        specs = [item.pending.spec if type(item) is Deferred else Spec.of(item) for item in new]
        self._session.nodes += 1
        if any(spec.device != self._device for spec in specs):
            return None
        return self.node.extended(call, self._specs, specs)

    def place(self, x: Any) -> Place:
        pending = x.pending if type(x) is Deferred else None
        if pending is not None and pending.value is None:
            known: Hashable = pending.slot if pending.owner is self._owner else object()
        else:
            slot = self._slot_by_id.get(id(x if pending is None else pending.value))
            known = slot.index if slot else pending.spec if pending else _forms([x])[0]
        return Place(self.node, len(self._specs), known)

    def bookmark(
        self, start: Place, x: Any, results: Sequence[Any], owned: dict[int, Tensor]
    ) -> Bookmark | None:
        """None unless the operators since `start` made new `results` from `x` and new weights alone."""
        if not all(type(y) is Deferred and y.pending.value is None and not y.pending.view for y in results):
            return None
        slots = [y.pending.slot for y in results]
        weights = {slot: value for slot, value in self.values.items() if slot >= start.slots}
        x_slot = start.x if type(start.x) is int else start.slots
        if type(start.x) is not int:
            weights.pop(x_slot, None)
        read = {slot for operator in self.node.pending(start.node) for slot in operator.sources}
        if (
            self.place(x).x != x_slot
            or any(slot < start.slots and slot != x_slot for slot in (*read, *slots))
            or len({x_slot, *slots}) <= len(slots)
            or not all(id(weight) in owned for weight in weights.values())
        ):
            return None
        by_id = {id(weight): _slots[slot] for slot, weight in weights.items()}
        tensors = owned.values()
        return Bookmark(
            self.node, self._specs[start.slots :], weights, by_id, tensors, _forms(tensors), slots
        )

    def jump(self, bookmark: Bookmark, x: Any) -> list[Deferred] | None:
        """Add what the bookmark did, from the place where it was made. Returns its results, if that works."""
        epoch = self._session.epoch  # the code before and after must need no watch for native calls
        if self.node.watched != epoch or bookmark.node.watched != epoch or self.node.cut is not None:
            return None
        if not self._slot_by_id.keys().isdisjoint(bookmark.slot_by_id):
            return None
        if _forms(bookmark.tensors) != bookmark.forms:
            return None
        new: list[Any] = []
        self._encode((x,), new, [])
        if self._device.type == "cpu":
            new += bookmark.weights.values()
        self.is_exposed |= any(map(self._is_shared, new))
        self.node = bookmark.node
        self._specs += bookmark.specs
        self.values |= bookmark.weights
        self._slot_by_id |= bookmark.slot_by_id
        results = [new_deferred(self._owner, slot, self._specs[slot]) for slot in bookmark.results]
        self._results += map(weakref.ref, results)
        return results

    def disown(self) -> None:
        """Break the cycle with the owner, so that both are freed at once."""
        del self._owner

    def __bool__(self) -> bool:
        return self.node.operator is not None

    def must_run_before(self, function: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> bool:
        """Whether a call might change memory that the operators read, or read statistics that they update."""
        if not self._uses_memory_of(tensors):
            return False
        is_pure = function in RULES and function not in OUT_OF_PLACE and function is not batch_norm
        if not is_pure or kwargs.get("inplace") or "out" in kwargs:
            return True
        norms = (operator.kind for operator in self.node.pending() if type(operator.kind) is Norm)
        slots = (slot for norm in norms for slot in (norm.running_mean, norm.running_var, norm.counter))
        updated = {compat.storage_id(self.values[slot]) for slot in slots if slot in self.values}
        return any(compat.has_storage(x) and compat.storage_id(x) in updated for x in tensors)

    def _uses_memory_of(self, tensors: Sequence[Tensor]) -> bool:
        if self._values_in_storages < len(self.values):
            self._storages.update(map(compat.storage_id, [*self.values.values()][self._values_in_storages :]))
            self._values_in_storages = len(self.values)
        with compat.without_subclass_function():
            return any(compat.has_storage(x) and compat.storage_id(x) in self._storages for x in tensors)

    def held(self) -> dict[int, Deferred]:
        """The results that the user's code still refers to, by slot. Only these need to be written out."""
        return {x.pending.slot: x for reference in self._results if (x := reference()) is not None}

    def close(self, held: Iterable[int]) -> tuple[Schedule, "Tape"]:
        """How to compute these slots from `values`, and the empty tape that follows this one."""
        key = tuple(held)
        if (node := self.node.next.get(key)) is None:
            parameters = [slot for slot, value in self.values.items() if type(value) is nn.Parameter]
            node = self.node.next[key] = self.node.flushed(self._specs, set(key), parameters)
        assert node.schedule is not None
        return node.schedule, Tape(self._owner, self._session, self._device, node, self.pass_id)


def _may_overwrite(x: Any) -> bool:
    """An in-place operator can give a deferred tensor a new slot, unless another shares its memory."""
    return type(x) is Deferred and x.pending.view is None and not (x.pending.views and live_views(x))
