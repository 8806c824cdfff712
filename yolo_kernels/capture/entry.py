"""Where the call of a patched module begins a recording."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..cuda_graphs.cache import is_graphable
from ..ops.batch_norm_act import OP as BATCH_NORM
from ..runtime.dispatch import is_compiled, is_traced
from ..runtime.torch_compat import COMPILES_FUNCTION_MODES
from . import recorder, rules
from .recorder import Recorder, call_recorded
from .session import Session
from .torch_patches import patched_function
from .wrapping import SWITCH, Function, forward_of, has_hooks, wrap

SESSION = "_yolo_kernels_session"
RECOMPUTE = "_yolo_kernels_recomputes"
ATTRIBUTES = SWITCH, SESSION, RECOMPUTE  # all that `patch` leaves on a module

Listener = Callable[[nn.Module, Recorder], None]


class Options(threading.local):
    """How this thread's recordings run. `accelerate` changes the defaults, on the class."""

    graphs_training = False
    """Whether passes that need gradients may be replayed from CUDA graphs. Inference always may."""
    listeners: tuple[Listener, ...] = ()
    """Each hears of every recording that is completed."""


_options = Options()


@contextlib.contextmanager
def using(**options: Any) -> Iterator[None]:
    """A context with other `Options`."""
    previous = vars(_options).copy()
    vars(_options).update(options)
    try:
        yield
    finally:
        vars(_options).clear()
        vars(_options).update(previous)


def session_of(module: nn.Module) -> Session:
    if not isinstance(session := module.__dict__.get(SESSION), Session):
        session = module.__dict__[SESSION] = Session()
    return session


def first_tensor(args: tuple[Any, ...]) -> Any:
    """What a layer is called on: its first argument, or the first of a list of them."""
    first = args[0] if args else None
    return first[0] if type(first) in (list, tuple) and first else first


def can_record(x: Any) -> bool:
    """Whether a call on `x` could reach the kernels."""
    is_plain = isinstance(x, Tensor) and not is_traced(x) and patched_function() is None
    return is_plain and BATCH_NORM.chosen_kernels(x.device) is not None


def call_module(method: Function, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`method(module, *args, **kwargs)`, recorded. The outermost patched module records for all within it."""
    if is_dynamo_compiling():
        if not (is_compiled() and COMPILES_FUNCTION_MODES):
            return method(module, *args, **kwargs)  # an export holds standard operators only
        from .compiled import call_keeping_kernels  # it imports the compiler, which takes a second

        return call_keeping_kernels(method, module, *args, **kwargs)
    if (outer := recorder.current()) is None:
        return _record(method, module, args, kwargs)
    if not outer.is_busy and outer.has_same_settings():
        return method(module, *args, **kwargs)
    with outer.paused():  # as inside `checkpoint` or `no_grad`
        return _record(method, module, args, kwargs)


def apart() -> contextlib.AbstractContextManager[None]:
    """A context outside any recording that is under way, as when a patched model calls a frozen one."""
    outer = recorder.current()
    return contextlib.nullcontext() if outer is None else outer.paused()


def _record(method: Function, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not can_record(x := first_tensor(args or tuple(kwargs.values()))):
        return method(module, *args, **kwargs)
    session = session_of(module)
    session.recompute = module.__dict__.get(RECOMPUTE)
    session.note_start(module)
    # DataParallel makes new replicas, with their weights at new addresses, for every step.
    may_graph = (
        _options.graphs_training or not torch.is_grad_enabled()
    ) and "_is_replica" not in module.__dict__
    with Recorder(session, x.device, may_graph and is_graphable(x)) as recording:
        result = method(module, *args, **kwargs)
    for listener in _options.listeners:
        listener(module, recording)
    return result


def _call_sync_batch_norm(method: Function, norm: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """SyncBatchNorm hides its work in an autograd Function, so it is recorded as a whole."""
    is_stock = getattr(getattr(forward_of(norm), "__code__", None), "co_filename", None) == _NORM_SOURCE
    is_synchronized = norm.training and dist.is_available() and dist.is_initialized()
    if not (is_stock and is_synchronized and norm.momentum is not None) or has_hooks(norm) or kwargs:
        return method(norm, *args, **kwargs)
    (x,), group = args, norm.process_group or dist.group.WORLD
    if x.dim() != 4 or not recorder.is_plain(x):
        return method(norm, x)
    statistics = (norm.running_mean, norm.running_var) if norm.track_running_stats else (None, None)
    return call_recorded(
        rules.batch_norm,
        *(x, *statistics, norm.weight, norm.bias, True, norm.momentum, norm.eps),
        counter=norm.num_batches_tracked if norm.track_running_stats else None,
        group=rules.Opaque(group) if dist.get_world_size(group) > 1 else None,
    )


_NORM_SOURCE = nn.modules.batchnorm.__file__


def switch_on(module: nn.Module) -> None:
    """Record the calls of `module`."""
    kind = type(module)
    wrap(nn.SyncBatchNorm, "__call__", _call_sync_batch_norm, is_on=_is_in_patched_model)
    if kind is not nn.SyncBatchNorm:
        wrap(kind, "__call__", call_module)
    module.__dict__[SWITCH] = True


def _is_in_patched_model(norm: nn.Module) -> bool:
    """A model that is converted to SyncBatchNorm after it was patched has layers without the switch."""
    return not is_dynamo_compiling() and (SWITCH in norm.__dict__ or recorder.current() is not None)
