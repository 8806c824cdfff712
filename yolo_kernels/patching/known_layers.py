"""Skips the Python code of a detector's layers while all of them are known, and none has changed.

Recording YOLOv5s takes over a millisecond, which is longer than a GPU takes to run it. Known blocks keep no
state, so they record the same operators on every call. The tape is therefore saved where the head begins,
and later calls start from there.
"""

import functools
import itertools
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..capture import entry, recorder
from ..capture.tape import Bookmark
from ..capture.torch_patches import is_torchs
from ..capture.wrapping import Function, forward_of, hook_tables, original
from ..families.yolov5 import head, is_stateless
from ..runtime.dispatch import has_user_modes
from ..runtime.torch_compat import own_buffers, own_modules, own_parameters

_MOST_BOOKMARKS = 64
_CALL_METHODS = "__call__", "_call_impl", "__getattr__", "__getattribute__"


def _is_torchs_class(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.modules.")


def _is_plain_class(kind: type) -> bool:
    """Whether calling an instance runs no code but PyTorch's own and its `forward`."""
    members = {name: original(value) if callable(value) else value for name, value in vars(kind).items()}
    if _is_torchs_class(kind):
        return kind is not nn.SyncBatchNorm and all(map(is_torchs, members.values()))
    is_overridden = any(name in members and not is_torchs(members[name]) for name in _CALL_METHODS)
    return not is_overridden and not any(isinstance(value, property) for value in members.values())


def _has_known_forward(module: nn.Module) -> bool:
    if _is_torchs_class(type(module)):
        return "forward" not in vars(module)
    return forward_of(module) is not None and is_stateless(module)


def _has_own_methods(module: nn.Module) -> bool:
    return any(callable(value) for name, value in vars(module).items() if name != "forward")


class KnownLayers:
    """Tells whether some layers are all known, and whether anything that their code reads has been replaced.

    With `is_private`, nobody else holds the layers, so only their classes and PyTorch itself can change.
    """

    def __init__(self, layers: Sequence[nn.Module], is_private: bool = False) -> None:
        self.layers, modules = layers, [module for layer in layers for module in layer.modules()]
        self._samples = list({(type(module), forward_of(module)): module for module in modules}.values())
        self._hooks = list({id(table): table for module in modules for table in hook_tables(module)}.values())
        kinds = {kind for module in self._samples for kind in type(module).__mro__[:-1]}
        self._tables: list[Collection[Any]] = [vars(owner).values() for owner in (F, *kinds)]
        self._modules = [] if is_private else modules
        for module in self._modules:
            tables = vars(module), own_modules(module), own_parameters(module), own_buffers(module)
            self._tables += [table.values() for table in tables]
            self._tables += [value for value in vars(module).values() if type(value) is list]
        self._contents = self._current_contents()
        self.are_known = (
            not any(self._hooks)
            and not any(map(_has_own_methods, modules))
            and all(map(_is_plain_class, kinds))
            and all(map(_has_known_forward, modules))
        )
        self.tensor_ids = {id(x) for layer in layers for x in (*layer.parameters(), *layer.buffers())}
        self.bookmarks: dict[Hashable, Bookmark | None] = {}

    def _current_contents(self) -> list[Any]:
        return [torch.cat, any(self._hooks), *map(type, self._modules), *itertools.chain(*self._tables)]

    def is_current(self) -> bool:
        contents = self._current_contents()
        is_same = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        return is_same and (not self.are_known or all(map(_has_known_forward, self._samples)))


def call_forward(forward: Function, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a patched model's `forward` is wrapped in, since people call that directly too."""
    method = forward if is_dynamo_compiling() else functools.partial(_from_bookmark, forward)
    return entry.call_module(method, model, args, kwargs)


def _from_bookmark(forward: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    recording = recorder.current()
    is_plain_call = (
        len(args) == 1 and type(args[0]) is Tensor and all(value is False for value in kwargs.values())
    )
    if recording is None or not (is_plain_call and recording.is_idle()) or has_user_modes():
        return forward(model, *args, **kwargs)
    # DataParallel makes new replicas for every step.
    if "_is_replica" in vars(model) or (last := head.last_head(model)) is None:
        return forward(model, *args, **kwargs)

    (x,), session, (*layers, _) = args, entry.session_of(model), model.model
    known = session.known_layers
    if known is None or known.layers != layers or not known.is_current():
        known = session.known_layers = KnownLayers(layers)
    if not known.are_known:
        return forward(model, x, **kwargs)

    with recording.working():
        wiring = *model.save, None, *(last.f if type(last.f) is list else [last.f]), None, *kwargs
        key = recording.tape.node, x.shape, x.stride(), x.dtype, x.device, x.requires_grad, wiring
        bookmark = known.bookmarks.get(key)
        features = bookmark and recording.tape.resume(bookmark, x)
    if features is None:
        before = len(recording.schedules), len(recording.unrecorded)
        with head.redirected(last, list):
            features = forward(model, x, **kwargs)
        if len(known.bookmarks) >= _MOST_BOOKMARKS:
            known.bookmarks.clear()
        if before == (len(recording.schedules), len(recording.unrecorded)):
            with recording.working():
                known.bookmarks[key] = recording.tape.bookmark(x, features, known.tensor_ids)
    return last(features)
