"""What the recorder needs to know of a call that it does not record."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..runtime import torch_compat as compat
from .deferred import Deferred
from .rules import FIRST_OPERATORS
from .tape import CONSTANTS
from .work import Work, stock_work


def tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, tuple | list | dict):
        items = nested.values() if isinstance(nested, dict) else nested
        return [tensor for item in items if type(item) not in CONSTANTS for tensor in tensors_in(item)]
    return []


def returns_its_argument(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if not args or type(args[0]) is not Deferred:
        return False
    if function in (F.dropout, F.dropout2d):
        return kwargs.get("training") is False and 0 <= kwargs.get("p", 0) <= 1 and args[0].dim() == 4
    return function is Tensor.contiguous and len(args) == 1 and not kwargs and args[0].is_contiguous()


def work_as_written(
    function: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor], result: Any, reason: str | None
) -> list[Work]:
    """That of a call on `tensors`. There is none if it only returned one of them, or a view of one."""
    out = result[0] if isinstance(result, tuple) and result else result
    if type(out) is not Tensor or out.is_nested or not compat.has_storage(out):
        return []
    name, storage = getattr(function, "__name__", ""), compat.storage_id(out)
    is_in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace") or "out" in kwargs
    if not is_in_place and any(compat.has_storage(x) and compat.storage_id(x) == storage for x in tensors):
        return []
    return stock_work(function, tensors, out, reason, function in FIRST_OPERATORS)
