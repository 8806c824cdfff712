"""Tells which blocks run only known code, and whether anything that their code reads has been replaced.

Code is known if it is PyTorch's, if it is a known version of one of upstream's blocks, or if it is pure.
"""

import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..capture.recorder import Recorder
from ..capture.tape import Bookmark
from ..capture.torch_patches import is_torchs
from ..capture.wrapping import forward_of, hook_tables, original
from ..families.registry import is_stateless
from ..runtime.contents import Contents
from ..runtime.torch_compat import own_buffers, own_modules, own_parameters
from .purity import Proof

_CALL_METHODS = "__call__", "_call_impl", "__getattr__", "__getattribute__"
_MOST_BLOCKS = 2048  # a model that makes new modules as it runs would otherwise keep them all
_CALLS_BETWEEN_LOOKS = 256  # at a block that is not known, whose hook may since have been removed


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


class _Premises:
    """The present values of all that some proofs rest on, apart from the modules and their classes."""

    def __init__(self, proofs: Sequence[Proof]) -> None:
        reads = (read for proof in proofs for read in proof.reads)
        self._reads = [*{(id(read.namespace), read.name): read for read in reads}.values()]
        self._functions = [*dict.fromkeys(function for proof in proofs for function in proof.functions)]

    def __iter__(self) -> Iterator[Any]:
        values = [namespace.get(name) for namespace, name in self._reads]
        for function in self._functions:
            values += function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values()
        return iter(values)


class KnownBlock:
    """Some modules that are all known, with their attributes, children, weights and hooks as they are now."""

    def __init__(self, modules: Sequence[nn.Module], proofs: Sequence[Proof], is_private: bool) -> None:
        self._modules, self._is_private = modules, is_private
        self._kinds = [*map(type, self._modules)]
        hooks = {id(table): table for module in modules for table in hook_tables(module)}
        self._code = Contents([*hooks.values(), _Premises(proofs)])
        tables: list[Iterable[Any]] = []
        for module in self._modules:
            tables += vars(module), own_modules(module), own_parameters(module), own_buffers(module)
            tables += [value for value in vars(module).values() if type(value) is list]
        self._contents = Contents(tables)
        owned_tensors = (x for m in modules for x in (*own_parameters(m).values(), *own_buffers(m).values()))
        self.tensors = {id(x): x for x in owned_tensors if x is not None}
        self.is_useless = False
        """Whether its code turned out to call something that cannot be recorded, or to change the block."""
        self.bookmarks: dict[Hashable, Bookmark | None] = {}

    def is_current(self) -> bool:
        return self._code.is_current() and (self._is_private or self._is_unchanged())

    def _is_unchanged(self) -> bool:
        return self._contents.is_current() and [*map(type, self._modules)] == self._kinds

    def may_be_skipped(self, recording: Recorder, calls_as_written: int) -> bool:
        """After a run of the block, before which the recording had made so many calls as written."""
        is_recorded = recording.calls_as_written == calls_as_written and recording.is_listening()
        self.is_useless = not (is_recorded and self._is_unchanged())
        return not self.is_useless


class KnownCode:
    """The known blocks of one model."""

    def __init__(self) -> None:
        self.checked_in: object = None
        """The latest forward pass in which `check_classes` was called."""
        self.forget()

    def forget(self) -> None:
        self._blocks: dict[Hashable, KnownBlock | int] = {}
        """By the identities of the layers: the block, or the number of calls until the next look at it."""
        self._samples: dict[Any, weakref.ref[nn.Module]] = {}
        self._kinds: dict[type, bool] = {}
        self._classes, self._cat = Contents([vars(F)]), torch.cat

    def check_classes(self) -> None:
        """Forget every block if one of their classes, or a function that they call, has been replaced."""
        samples = [reference() for reference in self._samples.values()]
        is_same = self._classes.is_current() and torch.cat is self._cat
        if not (is_same and all(sample is not None and _has_known_forward(sample) for sample in samples)):
            self.forget()

    def block(self, layers: Sequence[nn.Module], is_private: bool = False) -> KnownBlock | None:
        """These layers, if they are known. With `is_private`, no other code can reach them."""
        key = is_private, *map(id, layers)
        block = self._blocks.get(key, 0)
        if isinstance(block, KnownBlock) and block.is_useless:
            block = _CALLS_BETWEEN_LOOKS
        if isinstance(block, KnownBlock) and block.is_current():
            return block
        if isinstance(block, int) and block:
            self._blocks[key] = block - 1
            return None
        modules = [module for layer in layers for module in layer.modules()]
        proofs = self._proofs(modules)
        new = None if proofs is None else KnownBlock(modules, proofs, is_private)
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks.clear()
        self._blocks[key] = new or _CALLS_BETWEEN_LOOKS
        return new

    def _proofs(self, modules: Sequence[nn.Module]) -> list[Proof] | None:
        """One for each module that needs it, or None unless all are known."""
        if kinds := {kind for module in modules for kind in type(module).__mro__[:-1]} - self._kinds.keys():
            self._kinds |= {kind: _is_plain_class(kind) for kind in kinds}
            self._classes = Contents([vars(F), *(vars(kind).values() for kind in self._kinds)])
        proofs = []
        for module in modules:
            is_plain = all(self._kinds[kind] for kind in type(module).__mro__[:-1])
            if not is_plain or any(hook_tables(module)) or _has_own_methods(module):
                return None
            if (key := (type(module), forward_of(module))) in self._samples:
                continue
            if _has_known_forward(module):
                self._samples[key] = weakref.ref(module)
            elif (proof := Proof(module)).holds:
                proofs.append(proof)
            else:
                return None
        return proofs
