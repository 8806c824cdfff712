"""Records the operators of one forward pass, and runs them when something needs their results.

For `act(bn(conv(x)))`, nothing is computed: each call adds a node to the recording and returns a `Deferred`
tensor. An operator with no rule first makes the pending ones run, as plans, and then gets real tensors.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..runtime import torch_compat as compat
from ..runtime.dispatch import TransparentMode, is_traced
from . import rules
from .as_written import returns_its_argument, tensors_in, work_as_written
from .deferred import METADATA, SIZE_QUERIES, Deferred, become_real
from .escapes import Interceptor, NativeCallWatch
from .lowering import Schedule
from .rules import FIRST_OPERATORS, RULES
from .session import Session
from .settings import Settings, current_settings, restored
from .stages import Values
from .tape import Tape
from .tree import Node
from .work import Summary, Work, summarize

_BATCH_NORM, _INTERPOLATE = F.batch_norm, F.interpolate
_READS_AUTOGRAD = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_GETS_DATA, _SETS_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_ORDINARY = torch.empty(0, device="meta")

frozen_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
"""These learn from a weight's version that it has changed, so a write through `.data` must advance it too."""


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


class Recorder(TorchFunctionMode, TransparentMode):
    """A context for one call of a model. No deferred tensor outlives it.

    With `is_known`, all of the call is `known_code`.
    """

    def __init__(
        self, session: Session, device: torch.device, uses_graphs: bool, is_known: bool = False
    ) -> None:
        self.session, self.device, self.uses_graphs = session, device, uses_graphs
        self._device_type = device.type
        self.settings = Settings(*current_settings(device.type))
        self.tape = Tape(self, session, device, session.root(self.settings))
        self.tape.is_in_known_code = is_known
        self.is_busy = False
        """Whether calls pass through unrecorded, as those of our own code do."""
        self._stop_reason: str | None = None
        """Why the rest of this call runs as written."""
        self.schedules: list[Schedule] = []
        self.unrecorded: list[Work] = []
        self.calls_as_written = 0
        self._computed: list[weakref.ref[Any]] = []
        self._counter: Tensor | None = None
        self._thread_id, self._lock = threading.get_ident(), threading.RLock()
        """Another thread that is handed a deferred tensor runs the pending operators itself."""
        self._watch = NativeCallWatch(self._before_native_call)
        self._watched: Node | None = None
        """The node after which the user's code has been watched, and has made no native call so far."""

    def __enter__(self) -> "Recorder":
        self._outer, _thread.recorder = _thread.recorder, self
        _interceptor.__enter__()
        super().__enter__()
        self._resume_watch(None)
        return self

    def __exit__(self, *error: Any) -> None:
        self._watch.stop()
        if self._watched is not None and error[0] is None:
            self._watched.watched = self.session.epoch
        super().__exit__(*error)
        _interceptor.__exit__()
        try:
            self.realize_all()
        finally:
            _thread.recorder, self._outer = self._outer, None
            self.tape.disown()
            self.session.note_end()

    def has_same_settings(self) -> bool:
        return current_settings(self._device_type) == self.settings

    @property
    def stop_reason(self) -> str | None:
        """Why operators run as written just now."""
        tester = self._watch.type_tester
        return self._stop_reason or (tester and f"`{tester.f_code.co_name}` may test a tensor's exact type")

    def is_listening(self) -> bool:
        return not (self.is_busy or self.stop_reason) and self._counter is None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or self.is_busy:
            return function(*args, **kwargs)
        if function in SIZE_QUERIES or (function is _INTERPOLATE and kwargs.get("size") is not None):
            self.session.reads_sizes = True
        if function in METADATA:
            with compat.without_subclass_function():
                return function(*args, **kwargs)
        if self._watch.is_on:
            self._watch.stop()
        self._lock.acquire()
        self.is_busy, before = True, self.tape.node
        try:
            if before.cut is not None:
                self.realize_all()
            # BatchNorm counts the batch just before it normalises. Our kernels do both at once.
            if function is _BATCH_NORM:
                function, kwargs["counter"], self._counter = rules.batch_norm, self._counter, None
            elif self._counter is not None:
                counter, self._counter = self._counter, None
                self._run_now(Tensor.add_, (counter, 1), {})
            if function is Tensor.expand_as and len(args) == 2 and type(args[1]) is Deferred:
                function, args = Tensor.expand, (args[0], args[1].pending.spec.shape)  # it needs no more
            if (
                function in RULES
                and current_settings(self._device_type) == self.settings
                and not (self._stop_reason or self._watch.type_tester)
            ):
                if function is Tensor.add_ and _is_count(args, kwargs):
                    self._counter = args[0]
                    return args[0]
                may_wait = (
                    args and (Deferred in types or self.tape.is_in_known_code)
                ) or function in FIRST_OPERATORS
                if may_wait and (result := self.tape.append(function, args, kwargs)) is not None:
                    if self.tape.is_exposed and not self.tape.is_in_known_code:
                        self.flush()
                    return result
            return self._run_now(function, args, kwargs)
        finally:
            self.is_busy = False
            self._lock.release()
            if self._watched is not None or self.tape.node.watched != self.session.epoch:
                self._resume_watch(before)

    def _resume_watch(self, before: Node | None) -> None:
        """The code between two operators is watched for native calls until it has once made none."""
        node = self.tape.node
        if self._watched is not None and self._watched is not node:
            self._watched.watched, self._watched = self.session.epoch, None
        is_new = node.watched != self.session.epoch and not (self._stop_reason or self.tape.is_in_known_code)
        if is_new and self._watch.start() and node is not before:
            self._watched = node

    @contextlib.contextmanager
    def known_code(self) -> Iterator[None]:
        """A context for code that calls only PyTorch's operators. It needs no watch, and touches no array."""
        tape, start = self.tape, self.tape.node
        tape.is_in_known_code = True
        try:
            yield
        finally:
            tape.is_in_known_code = False
        if self.tape.is_exposed:
            self.flush()
        self._resume_watch(start)

    def _before_native_call(self, stop_reason: str | None) -> None:
        # The dispatcher itself may run Python, as when it imports. A flush there would bypass autograd.
        if not (self.is_busy or compat.is_below_autograd()):
            self._watched, self._stop_reason = None, self._stop_reason or stop_reason
            if self.tape and self.tape.node.cut is None and compat.is_checkpointing():
                with self.working():
                    self.tape.node.cut = tuple(self.tape.held())
            self.realize_all()
            if self._stop_reason:  # nothing more is deferred, and Dynamo would compile the watch itself
                self._watch.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context in which another recorder may take over, with nothing left deferred."""
        was_busy, was_watching = self.is_busy, self._watch.is_on
        self._watch.stop()
        self.realize_all()
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = was_busy
            if was_watching:
                self._watch.start()

    def _run_now(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if returns_its_argument(function, args, kwargs):
            return args[0]
        self.calls_as_written += 1
        tensors = tensors_in((args, kwargs))
        if function == _READS_AUTOGRAD and type(args[0]) is Deferred:
            self.stop("something reads autograd's graph, which must then be PyTorch's own")
        elif function is compat.make_dual:
            self.stop("forward-mode autograd has no fused form")
        for tensor in tensors:
            if type(tensor) is Deferred:
                tensor.pending.owner.realize([tensor])
        if self.tape and self.tape.must_run_before(function, kwargs, tensors):
            self.flush()
        if function in (_GETS_DATA, _SETS_DATA) and self.session in frozen_sessions:
            if function == _GETS_DATA:
                return args[0].detach()  # unlike `.data`, it shares the version
            compat.increment_versions(args[:1])
        result = function(*args, **kwargs)
        self.unrecorded += work_as_written(function, kwargs, tensors, result, self.stop_reason)
        return result

    def take_schedule(self, held: Iterable[int]) -> tuple[Schedule, Values]:
        """Start a new tape. Returns how to compute these slots of the old one, and from which values."""
        with self.working():
            values = self.tape.values
            schedule, self.tape = self.tape.close(held)
        return schedule, values

    def flush(self, as_written: bool = False) -> None:
        """Run the pending operators. Their results stay deferred, in the kernels' layout."""
        with self._lock:
            if self.tape:
                self._run_tape(as_written)

    def _run_tape(self, as_written: bool) -> None:
        with self.working():
            held, values, last = self.tape.held(), self.tape.values, self.tape.node
            is_cut = last.cut is not None and held.keys() <= set(last.cut)
            schedule, self.tape = self.tape.close(last.cut or () if is_cut else held)
            if as_written:
                for operator in last.pending():
                    operator.run(values)
                    self.unrecorded.append(Work(operator.work, self.stop_reason))
            else:
                position = sum(len(earlier.segments) for earlier in self.schedules)
                self.schedules.append(schedule)
                schedule.run(
                    values, self.session, self.session.graphs if self.uses_graphs else None, position
                )
            for slot, tensor in held.items():
                tensor.pending.value = values[slot]
            self._computed += map(weakref.ref, held.values())

    def computed(self, tensors: Sequence[Any]) -> list[Tensor]:
        """The values of these, in the kernels' layout, for code of ours that takes any."""
        self.flush()
        return [x.pending.value if type(x) is Deferred else x for x in tensors]  # type: ignore[misc]

    def realize(self, tensors: Sequence[Any]) -> None:
        """Make these real. Pending operators may read them, so those run first."""
        with self.working():
            self.flush()
            for tensor in tensors:
                if type(tensor) is Deferred:
                    become_real(tensor)

    def realize_all(self) -> None:
        self.flush()
        if self._counter is not None:
            with self.working():
                self._counter.add_(1)
            self._counter = None
        if self._computed:
            computed, self._computed = self._computed, []
            self.realize([reference() for reference in computed])

    def stop(self, reason: str) -> None:
        """Run the pending operators, and the rest of this call, as stock PyTorch would."""
        self._stop_reason = reason
        self.flush(as_written=True)
        self.realize_all()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Our own operators are not recorded, and run under the settings in which the user's were."""
        is_own_thread, is_same = threading.get_ident() == self._thread_id, self.has_same_settings()
        was_busy = self.is_busy
        if is_own_thread:
            self.is_busy = True
        try:
            with (
                self._lock,
                compat.without_torch_function(),
                contextlib.nullcontext() if is_same else restored(self.settings, self._device_type),
            ):
                yield
        finally:
            if is_own_thread:
                self.is_busy = was_busy

    def work(self) -> dict[int, Work]:
        """That of each recorded operator which has run, by its position."""
        segments = (segment for schedule in self.schedules for segment in schedule.segments)
        return dict(item for segment in segments for stage in segment.stages for item in stage.work())

    def summary(self) -> Summary:
        return summarize([*self.work().values(), *self.unrecorded])

    def graph_obstacle(self) -> str | None:
        """Why this pass was not replayed from CUDA graphs, or None if it was."""
        if not any(segment.may_be_graphed for schedule in self.schedules for segment in schedule.segments):
            return self.stop_reason or "the model has SyncBatchNorm, or too few fused layers in a row"
        return self.session.graphs.obstacle


def _is_count(args: Any, kwargs: dict[str, Any]) -> bool:
    tensor = args[0]
    is_one = not kwargs and type(args[1]) is int and args[1] == 1
    return is_one and type(tensor) is Tensor and tensor.dtype == torch.int64 and tensor.dim() == 0


def call_recorded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of our own functions that has a rule, as PyTorch's functions are: through the active modes."""
    if _thread.recorder is None or _thread.recorder.is_busy:
        return function(*args, **kwargs)
    return torch.overrides.handle_torch_function(function, tensors_in(args[:2]), *args, **kwargs)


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
