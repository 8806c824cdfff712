"""Skips the Python code of known blocks, which record the same operators on every call.

Recording YOLOv5s takes over a millisecond, which is longer than a GPU takes to run it. So the tape is
bookmarked after a known block, and a later call jumps from the same place straight to the bookmark. In most
detectors, all the layers before the head are one such block.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..capture import entry, recorder
from ..capture.deferred import Deferred
from ..capture.recorder import Recorder
from ..capture.session import Session
from ..capture.wrapping import Function
from ..families.registry import last_head
from ..runtime.dispatch import has_user_modes
from ..runtime.torch_compat import without_torch_function
from .known_code import KnownBlock, KnownCode

_MOST_BOOKMARKS = 128  # for each block


def known_code_of(session: Session) -> KnownCode:
    if session.known_code is None:
        session.known_code = KnownCode()
    return session.known_code


def _known_block(
    recording: Recorder | None, layers: Sequence[nn.Module], args: Sequence[Any]
) -> KnownBlock | None:
    """The layers as a known block, if a call of them on `args` may be skipped."""
    if recording is None or len(args) != 1 or type(args[0]) not in (Tensor, Deferred):
        return None
    if recording.tape.is_in_known_code:  # an outer block stands for these layers
        return None
    if not (recording.is_listening() and recording.has_same_settings()) or has_user_modes():
        return None
    known = known_code_of(recording.session)
    if recording.tape.pass_id is not known.checked_in:
        known.check_classes()
        known.checked_in = recording.tape.pass_id
    return known.block(layers)


def _results(
    recording: Recorder, block: KnownBlock, x: Tensor, wiring: Hashable, compute: Callable[[], list[Any]]
) -> list[Any]:
    """`compute()`, from a bookmark if there is one. `wiring` stands for whatever else it depends on."""
    tape = recording.tape
    with recording.known_code():
        with without_torch_function():
            place = tape.place(x)
            if (bookmark := block.bookmarks.get((place, wiring))) and (results := tape.jump(bookmark, x)):
                return results
        calls, results = recording.calls_as_written, compute()
        if block.may_be_skipped(recording, calls) and recording.tape is tape:
            if len(block.bookmarks) >= _MOST_BOOKMARKS:
                block.bookmarks.clear()
            with without_torch_function():
                block.bookmarks[place, wiring] = tape.bookmark(place, x, results, block.tensors)
        return results


def call_block(method: Function, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the `__call__` of a known block's class is wrapped in."""
    recording = None if is_dynamo_compiling() or kwargs else recorder.current()
    if recording is None or (block := _known_block(recording, (module,), args)) is None:
        return method(module, *args, **kwargs)
    return _results(recording, block, args[0], None, lambda: [method(module, *args)])[0]


def call_forward(forward: Function, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a patched model's `forward` is wrapped in, since people call that directly too."""
    method = forward if is_dynamo_compiling() else functools.partial(_forward, forward)
    return entry.call_module(method, model, args, kwargs)


def _forward(forward: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    recording = recorder.current()
    is_plain = recording is not None and all(value is False or value is None for value in kwargs.values())
    found = last_head(model) if is_plain else None
    if (
        recording is None
        or found is None
        or not (block := _known_block(recording, [*model.model][:-1], args))
    ):
        return forward(model, *args, **kwargs)

    family, head = found
    sources: Any = head.f

    def features() -> list[Any]:
        with family.redirected(head, list):
            return forward(model, *args, **kwargs)

    wiring = *model.save, None, *(sources if type(sources) is list else [sources]), None, *kwargs
    return head(_results(recording, block, args[0], wiring, features))
