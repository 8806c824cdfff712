"""Copies a model, for `freeze` and `explain`."""

import copy
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..runtime.torch_compat import hook_tables
from .wrapping import has_hooks

Model = TypeVar("Model", bound=nn.Module)


class _CopyComputedTensors(TorchFunctionMode):
    """`deepcopy` alone refuses a tensor with a history, such as a pruned weight or a kept feature map."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """`value`, or one like it that refers to the copies of modules and tensors.

    `deepcopy` shares functions. After `old = block.forward; block.forward = lambda x: old(x) * 2`, a copy of
    the block would therefore run the original's layers, and update their statistics.
    """
    if isinstance(value, MethodType):
        function, owner = _rebound(value.__func__, copies), _rebound(value.__self__, copies)
        return (
            value if function is value.__func__ and owner is value.__self__ else MethodType(function, owner)
        )
    if isinstance(value, FunctionType) and id(value) not in copies:
        copies[id(value)] = value  # it may refer to itself
        copies[id(value)] = _rebound_function(value, copies)
    return copies.get(id(value), value) if isinstance(value, nn.Module | Tensor | FunctionType) else value


def _rebound_function(old: FunctionType, copies: dict[int, Any]) -> FunctionType:
    def changed(values: dict[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, value in values.items() if (new := _rebound(value, copies)) is not value}

    cells, defaults = dict(enumerate(old.__closure__ or ())), dict(enumerate(old.__defaults__ or ()))
    named = {name: old.__globals__.get(name) for name in old.__code__.co_names}
    new_globals = changed({name: value for name, value in named.items() if type(value) is not FunctionType})
    new_cells = changed({i: cell.cell_contents for i, cell in cells.items() if cell != CellType()})
    new_defaults = changed(defaults)
    if not (new_globals or new_cells or new_defaults):
        return old
    new = FunctionType(
        old.__code__,
        old.__globals__ | new_globals if new_globals else old.__globals__,
        old.__name__,
        tuple((defaults | new_defaults).values()),
        tuple(CellType(new_cells[i]) if i in new_cells else cell for i, cell in cells.items()),
    )
    new.__kwdefaults__ = old.__kwdefaults__
    return new


def copy_of(model: Model) -> Model:
    """A deep copy whose hooks and replaced methods work on the copy, too."""
    groups = (module.process_group for module in model.modules() if isinstance(module, nn.SyncBatchNorm))
    copies: dict[int, Any] = {id(group): group for group in groups}  # a process group cannot be copied
    with _CopyComputedTensors():
        twin = copy.deepcopy(model, copies)
    for module in twin.modules():
        for table in (vars(module), *hook_tables(module)):
            table.update({name: _rebound(value, copies) for name, value in table.items() if callable(value)})
    return twin


def without_wrappers(model: nn.Module) -> nn.Module:
    """DistributedDataParallel, DataParallel and `torch.compile` compute nothing of their own."""
    children = list(model.children())
    is_wrapper = type(model).__module__.startswith(("torch.nn.parallel.", "torch._dynamo."))
    return (
        without_wrappers(children[0]) if is_wrapper and len(children) == 1 and not has_hooks(model) else model
    )
