"""Records the operators of one forward pass, and runs them when something needs their results.

For `act(bn(conv(x)))`, nothing is computed: each call adds a node to the recording and returns a `Deferred`
tensor. An operator with no rule first makes the pending ones run, as plans, and then gets real tensors.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..runtime import torch_compat as compat
from ..runtime.dispatch import TransparentMode, is_traced
from . import rules
from .deferred import METADATA, Deferred, View, become_real, live_views, new_deferred
from .escapes import Interceptor, NativeCallWatch, enters_compiled_code
from .lowering import Schedule
from .operators import Call, Channels, Slice, Slot
from .session import Session
from .settings import Settings, current_settings, restored
from .spec import Spec
from .stages import Values
from .tree import Node
from .work import Summary, Work, summarize, work_of

_CONSTANTS = frozenset({int, float, bool, str, type(None), type(...), torch.dtype})
_READS_AUTOGRAD = Tensor.grad_fn.__get__  # type: ignore[attr-defined]
_ORDINARY = torch.empty(0, device="meta")
_slots: list[Slot] = []


class _Thread(threading.local):
    recorder: "Recorder | None" = None


_thread = _Thread()


def current() -> "Recorder | None":
    return _thread.recorder


def is_plain(tensor: Any) -> bool:
    """Like `not is_traced(tensor)`, but true of a deferred tensor too."""
    return not is_traced(_ORDINARY if type(tensor) is Deferred else tensor)


def _before_escape() -> None:
    if (recorder := _thread.recorder) is not None and not recorder.is_busy:
        recorder.realize_all()


_interceptor = Interceptor(_before_escape)


class _UnrecordableError(Exception):
    pass


def _slot(index: int) -> Slot:
    while len(_slots) <= index:
        _slots.extend(map(Slot, range(len(_slots), len(_slots) + 1024)))
    return _slots[index]


class Recorder(TorchFunctionMode, TransparentMode):
    """A context for one call of a model. No deferred tensor outlives it."""

    def __init__(self, session: Session, device: torch.device, uses_graphs: bool = False) -> None:
        self.uses_graphs = uses_graphs
        self.session, self.device, self.device_type = session, device, device.type
        self.settings = Settings(*current_settings(self.device_type))
        self.node = session.root(self.settings)
        self.is_busy = False
        """Whether calls pass through unrecorded, as those of our own code do."""
        self.stop_reason: str | None = None
        """Why the rest of this call runs as written."""
        self.schedules: list[Schedule] = []
        self.unrecorded: list[Work] = []
        self._computed: list[weakref.ref[Any]] = []
        self._counter: Tensor | None = None
        self._watch, self._saw_native_call = NativeCallWatch(self._before_native_call), False
        self._forget_pending()

    def _forget_pending(self) -> None:
        self.values: Values = {}
        """The ordinary tensors that pending operators read, by slot."""
        self.specs: list[Spec] = []
        self._slot_by_id: dict[int, Slot] = {}
        self._pending: list[weakref.ref[Any]] = []
        self._storages: set[int] = set()
        self._values_in_storages = 0

    def __enter__(self) -> "Recorder":
        self._outer, _thread.recorder = _thread.recorder, self
        _interceptor.__enter__()
        super().__enter__()
        if self.node.watched != self.session.epoch:
            self._watch.start()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._watch.is_on:
            self._watch.stop()
            self._saw_native_call |= error[0] is not None
            self._leave_node()
        super().__exit__(*error)
        _interceptor.__exit__()
        try:
            self.realize_all()
        finally:
            _thread.recorder = self._outer
            self.session.note_end()

    def has_same_settings(self) -> bool:
        return current_settings(self.device_type) == self.settings

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or self.is_busy:
            return function(*args, **(kwargs or {}))
        if function in METADATA:
            with compat.without_subclass_function():
                return function(*args, **(kwargs or {}))
        if self._watch.is_on:
            self._watch.stop()
        self.is_busy = True
        try:
            return self._handle(function, types, args, kwargs or {})
        finally:
            self.is_busy = False
            if self.node.watched != self.session.epoch:
                self._watch.start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context in which another recorder may take over, with nothing left deferred."""
        was_busy, was_watching = self.is_busy, self._watch.is_on
        if was_watching:
            self._watch.stop()
        self.realize_all()
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = was_busy
            if was_watching:
                self._watch.start()

    def _handle(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # BatchNorm counts the batch just before it normalises. Our kernels do both at once.
        counter, self._counter = self._counter, None
        if function is F.batch_norm:
            function, kwargs = rules.batch_norm, {**kwargs, "counter": counter}
        elif counter is not None:
            self._run_now(Tensor.add_, (counter, 1), {})
        if self.stop_reason is None and function in rules.RULES and self.has_same_settings():
            if Deferred in types or function in rules.FIRST_OPERATORS:
                if (result := self._record(function, args, kwargs)) is not None:
                    return result
            elif function is Tensor.add_ and _is_count(args, kwargs):
                self._counter = args[0]
                return args[0]
        return self._run_now(function, args, kwargs)

    def _encode(self, items: Any, new: list[Any], keys: list[Any]) -> tuple[Hashable, ...]:
        """`items` with a slot for each tensor. Those that had none go to `new`, and their forms to `keys`."""
        encoded: list[Any] = []
        for item in items:
            kind = type(item)
            if kind in _CONSTANTS:
                encoded.append(item)
            elif kind is Deferred and item.pending.value is None and item.pending.owner is self:
                encoded.append(_slots[item.pending.slot])
            elif kind is nn.Parameter or kind is Tensor or kind is Deferred:
                tensor = item.pending.value if kind is Deferred else item
                if (slot := self._slot_by_id.get(id(tensor))) is None:
                    if tensor is None:
                        raise _UnrecordableError
                    slot = self._slot_by_id[id(tensor)] = _slot(len(self.specs) + len(new))
                    new.append(item)
                    if kind is Deferred:
                        keys.append(item.pending.spec)
                    else:
                        keys += kind, item.shape, item.stride(), item.dtype, item.device, item.requires_grad
                encoded.append(slot)
            elif kind is tuple or kind is list or kind is torch.Size:
                encoded.append(self._encode(item, new, keys))
            elif kind is slice:
                encoded.append(Slice(*self._encode((item.start, item.stop, item.step), new, keys)))
            elif kind is rules.Opaque:
                encoded.append(item)
            else:
                raise _UnrecordableError
        return tuple(encoded)

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The deferred result, or None if the call must run at once."""
        new: list[Any] = []
        keys: list[Any] = []
        try:
            encoded = self._encode(args, new, keys), self._encode(kwargs.values(), new, keys)
            key = function, *encoded, *kwargs, *keys
            node = self.node.next.get(key, self)
            if node is self:
                call = Call(function, encoded[0], tuple(zip(kwargs, encoded[1], strict=True)))
                node = self.node.next[key] = self._new_node(call, new)
        except (_UnrecordableError, RuntimeError):  # a sparse tensor has no strides
            node = None
        if not isinstance(node, Node) or (node.overwrites and not _may_overwrite(args[0])):
            for item in new:
                del self._slot_by_id[id(item.pending.value if type(item) is Deferred else item)]
            return None

        for slot, item in enumerate(new, len(self.specs)):
            self.values[slot] = item.pending.value if type(item) is Deferred else item
        self.specs += node.new_specs
        self._leave_node()
        self.node, operator = node, node.operator
        assert operator is not None
        if node.overwrites:
            pending = args[0].pending
            if pending.value is not None:
                self._pending.append(weakref.ref(args[0]))
            pending.slot, pending.value = operator.results[0], None
            return args[0]
        results = list(map(new_deferred, [self] * len(operator.specs), operator.results, operator.specs))
        self._pending += map(weakref.ref, results)
        if type(operator.kind) is Channels:
            args[0].pending.views += tuple(map(weakref.ref, results))
            for view, (start, _) in zip(results, operator.kind.ranges, strict=True):
                view.pending.view = View(args[0], start)
        return results[0] if node.container is None else node.container(results)

    def _new_node(self, call: Call, new: Sequence[Any]) -> Node | None:
        specs = [item.pending.spec if type(item) is Deferred else Spec.of(item) for item in new]
        self.session.nodes += 1
        if any(spec.device != self.device for spec in specs):
            return None
        if (node := self.node.extended(call, self.specs, specs)) is not None:
            _slot(len(self.specs) + len(node.new_specs))
        return node

    def _leave_node(self) -> None:
        self.node.watched = None if self._saw_native_call else self.session.epoch
        self._saw_native_call = False

    def _run_now(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.expand_as and len(args) == 2:  # it needs only the other's shape
            function, args = Tensor.expand, (args[0], args[1].shape)
        elif _returns_its_argument(function, args, kwargs):
            return args[0]
        tensors = _tensors_in((args, kwargs))
        deferred = [tensor for tensor in tensors if type(tensor) is Deferred]
        if deferred and function == _READS_AUTOGRAD:
            self.stop("something reads autograd's graph, which must then be PyTorch's own")
        elif deferred:
            for tensor in deferred:
                if type(tensor) is Deferred:
                    tensor.pending.owner.realize([tensor])
        if self.node.operator is not None and self._is_pending_on(tensors):
            self.flush()
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            self._note_work(function, tensors, result)
        return result

    def _is_pending_on(self, tensors: Sequence[Tensor]) -> bool:
        """Whether pending operators use the memory of any of these, which the next call may change."""
        if self._values_in_storages < len(self.values):
            self._storages.update(
                map(compat.storage_id, list(self.values.values())[self._values_in_storages :])
            )
            self._values_in_storages = len(self.values)
        with compat.without_subclass_function():
            return any(compat.has_storage(x) and compat.storage_id(x) in self._storages for x in tensors)

    def work(self) -> dict[int, Work]:
        """That of each recorded operator which has run, by its position."""
        segments = (segment for schedule in self.schedules for segment in schedule.segments)
        return dict(item for segment in segments for stage in segment.stages for item in stage.work())

    def graph_obstacle(self) -> str | None:
        """Why this pass was not replayed from CUDA graphs, or None if it was."""
        if not any(segment.may_be_graphed for schedule in self.schedules for segment in schedule.segments):
            return self.stop_reason or "the model has SyncBatchNorm, or too few fused layers in a row"
        return self.session.graphs.obstacle

    def summary(self) -> Summary:
        return summarize([*self.work().values(), *self.unrecorded])

    def _note_work(self, function: Any, tensors: Sequence[Tensor], result: Tensor) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        if (
            type(result) is Tensor
            and not result.is_nested
            and not compat.is_view(result)
            and name != "__get__"
        ):
            has_weight = name.startswith(("conv", "linear")) and len(tensors) > 1
            reason = self.stop_reason or f"{name.strip('_')} has no fused form"
            if function in rules.FIRST_OPERATORS and not self.stop_reason:
                reason = f"{name} is called with a dtype, shape or setting that has no fused form"
            self.unrecorded.append(
                Work(work_of([result.shape], tensors[1].shape if has_weight else ()), reason)
            )

    def held(self) -> dict[int, Deferred]:
        """The pending results that the user's code still refers to, by slot."""
        return {
            tensor.pending.slot: tensor for reference in self._pending if (tensor := reference()) is not None
        }

    def take_pending(self, held: Sequence[int]) -> tuple[Node, Values]:
        """Move on to the node whose schedule computes `held`, and give the values that it starts from."""
        key = tuple(held)
        if (node := self.node.next.get(key)) is None:
            parameters = [slot for slot, value in self.values.items() if type(value) is nn.Parameter]
            with self._working():
                node = self.node.next[key] = self.node.flushed(self.specs, set(held), parameters)
        self._leave_node()
        values, self.node = self.values, node
        self._forget_pending()
        return node, values

    def flush(self, as_written: bool = False) -> None:
        """Run the pending operators. Their results stay deferred, in the kernels' layout."""
        if self.node.operator is None:
            return
        held, operators = self.held(), self.node.pending() if as_written else []
        node, values = self.take_pending(list(held))
        assert node.schedule is not None
        with self._working():
            if as_written:
                for operator in operators:
                    operator.run(values)
                    self.unrecorded.append(Work(operator.work, self.stop_reason))
            else:
                position = sum(len(schedule.segments) for schedule in self.schedules)
                self.schedules.append(node.schedule)
                node.schedule.run(
                    values, self.session, self.session.graphs if self.uses_graphs else None, position
                )
        for slot, tensor in held.items():
            tensor.pending.value = values[slot]
        self._computed += map(weakref.ref, held.values())

    def computed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The values of these, in the kernels' layout, for code of ours that takes any."""
        self.flush()
        return [x.pending.value if type(x) is Deferred else x for x in tensors]  # type: ignore[misc]

    def realize(self, tensors: Sequence[Any]) -> None:
        """Make these real. Pending operators may read them, so those run first."""
        with self._working():
            self.flush()
            for tensor in tensors:
                if type(tensor) is Deferred:
                    become_real(tensor)

    def realize_all(self) -> None:
        counter, self._counter = self._counter, None
        if counter is None and self.node.operator is None and not self._computed:
            return
        with self._working():
            self.flush()
            if counter is not None:
                counter.add_(1)
            computed, self._computed = self._computed, []
            self.realize([reference() for reference in computed])

    def stop(self, reason: str) -> None:
        """Run the pending operators, and the rest of this call, as stock PyTorch would."""
        self.stop_reason = reason
        self.flush(as_written=True)
        self.realize_all()

    def _before_native_call(self, caller: FrameType) -> None:
        if not self.is_busy:
            self._saw_native_call = True
            if enters_compiled_code(caller):
                self.stop_reason = "a part of the model is compiled"
            self.realize_all()
            self._saw_native_call = True  # of the node that the flush moved on to

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Our own operators are not recorded, and run under the settings in which the user's were."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            with compat.without_torch_function():
                if self.has_same_settings():
                    yield
                else:
                    with restored(self.settings, self.device_type):
                        yield
        finally:
            self.is_busy = was_busy


def _is_count(args: Any, kwargs: dict[str, Any]) -> bool:
    tensor = args[0]
    is_one = not kwargs and type(args[1]) is int and args[1] == 1
    return is_one and type(tensor) is Tensor and tensor.dtype == torch.int64 and tensor.dim() == 0


def _may_overwrite(tensor: Any) -> bool:
    """An in-place operator can give a deferred tensor a new slot, unless another tensor shares its memory."""
    return (
        type(tensor) is Deferred
        and tensor.pending.view is None
        and not (tensor.pending.views and live_views(tensor))
    )


def _returns_its_argument(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if not args or type(args[0]) is not Deferred:
        return False
    if function in (F.dropout, F.dropout2d):
        return kwargs.get("training") is False and 0 <= kwargs.get("p", 0) <= 1 and args[0].dim() == 4
    return function is Tensor.contiguous and len(args) == 1 and not kwargs and args[0].is_contiguous()


def _tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, tuple | list | dict):
        items = nested.values() if isinstance(nested, dict) else nested
        return [tensor for item in items if type(item) not in _CONSTANTS for tensor in _tensors_in(item)]
    return []


def call_recorded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call one of our own functions that has a rule, as PyTorch's functions are: through the active modes."""
    if _thread.recorder is None or _thread.recorder.is_busy:
        return function(*args, **kwargs)
    return torch.overrides.handle_torch_function(function, _tensors_in(args[:2]), *args, **kwargs)


def deferred_call(
    function: Callable[..., list[Tensor]],
    inputs: Sequence[Tensor],
    state: Sequence[Tensor | None],
    constants: tuple[Hashable, ...],
    results: Sequence[tuple[Sequence[int], torch.dtype]],
) -> list[Tensor]:
    """`function(inputs, state, *constants)`, as a part of the recording if there is one.

    Args:
        function: It returns new contiguous tensors, and may be replayed from a CUDA graph.
        inputs: This call's tensors. Feature maps may reach `function` channels-last.
        state: Lasting tensors that it reads or updates in place, such as weights.
        constants: Its other arguments.
        results: The shape and dtype of each result.
    """
    return call_recorded(rules.known, rules.Opaque((function, constants)), inputs, state, results)
