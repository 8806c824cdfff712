"""Tells whether someone has replaced one of PyTorch's own functions.

A wrapper around `F.silu` cannot be recorded: the original announces its calls under the name `F.silu`, which
now means the wrapper, and the wrapper would run twice. A wrapper around `torch.batch_norm` would be missed by
our kernels, and one around `torch.cat` would be applied to our own calls. So the model then runs as written.
Patches of layers, such as `nn.Conv2d.forward`, are no such problem.
"""

import os
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.contents import Contents
from ..runtime.torch_compat import native_layers, operator_names

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_NAMESPACES = {
    "torch.nn.functional": vars(F),
    "torch.Tensor": vars(Tensor),
    "torch": vars(torch),
    native_layers.__name__: vars(native_layers),
}
_PRINTING = ("__repr__", "__str__", "__format__")


def is_torchs(function: Any) -> bool:
    if isinstance(function, FunctionType):
        return function.__code__.co_filename.startswith(_TORCH_FOLDER) or function.__module__ == "typing"
    is_callable_object = callable(function) and not isinstance(function, type)
    return not is_callable_object or type(function).__module__ in ("builtins", "typing", "collections.abc")


def _is_operator(owner: str, name: str) -> bool:
    """Wrappers of the others, such as `torch.load` or a tensor's `__repr__`, do no harm."""
    return name in operator_names if owner == "torch" else name not in _PRINTING


class _Verdict:
    contents: Contents | None = None
    name: str | None = None


def patched_function() -> str | None:
    """The name of a function that has been replaced, if any has."""
    if _Verdict.contents is None or not _Verdict.contents.is_current():
        contents = Contents(
            table if type(table) is dict else table.values() for table in _NAMESPACES.values()
        )
        names = (
            f"{owner}.{name}"
            for owner, namespace in _NAMESPACES.items()
            for name, value in list(namespace.items())
            if _is_operator(owner, name) and not is_torchs(value)
        )
        _Verdict.name, _Verdict.contents = next(names, None), contents
    return _Verdict.name
