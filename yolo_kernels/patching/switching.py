"""`patch` and `unpatch`."""

from typing import TypeVar

from torch import nn

from ..capture import entry
from ..capture.wrapping import modules_of, wrap
from ..families import registry
from ..families.ultralytics import engine
from .shortcuts import call_block, call_forward

Model = TypeVar("Model", bound=nn.Module)

# Wrappers that hand tensors to native code of their own. The model inside one records its own calls.
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.", "torch.jit.")


def _is_wrapper(module: nn.Module) -> bool:
    is_torchs = any(kind.__module__.startswith(_WRAPPERS) for kind in type(module).__mro__)
    return is_torchs or engine.is_driver(module)


def _is_users(module: nn.Module) -> bool:
    """PyTorch's own layers and containers are recorded as a part of the module that calls them."""
    return not (type(module).__module__.startswith("torch.") or _is_wrapper(module))


def _roots(model: nn.Module) -> list[nn.Module]:
    return [root for child in model.children() for root in _roots(child)] if _is_wrapper(model) else [model]


def patch(model: Model, recompute: bool | None = None) -> Model:
    """Make a model run on the fused kernels, and return it.

    It works in place, on any module. The model's own code still runs on every call; the convolutions,
    BatchNorms, activations, sums, concatenations and pools that it asks for are fused, and any other
    operator runs as written. Modules, parameters and state-dict keys stay as they are. See also `explain`.

    With `recompute`, only the convolutions' outputs are kept for the backward pass. By default that is done
    where it costs no time. Patching again without the argument leaves an earlier choice as it is.

    For an `ultralytics.YOLO` object, its `train`, `val` and `predict` use the fused network, loss and NMS.
    """
    engine.follow(model, patch)
    if engine.is_driver(model):
        for network in engine.switch_on(model, recompute):
            patch(network, recompute)
        return model
    modules, roots = [module for _, module in modules_of(model)], _roots(model)
    for module in modules:
        if module in roots or isinstance(module, nn.SyncBatchNorm) or _is_users(module):
            for family in registry.FAMILIES:
                family.prepare(module)
            if not registry.is_head(module):
                _switch_on(module, module in roots)
                if recompute is not None:
                    vars(module)[entry.RECOMPUTE] = bool(recompute)
    for root in roots:
        entry.session_of(root)  # now, so that DataParallel's replicas share it
    return model


def _switch_on(module: nn.Module, is_root: bool) -> None:
    entry.switch_on(module)
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if (is_root or registry.last_head(module)) and not owner.__module__.startswith("torch."):
        wrap(owner, "forward", call_forward)
    elif _is_users(module):
        wrap(type(module), "__call__", call_block)


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model."""
    for network in engine.switch_off(model) if engine.is_driver(model) else ():
        unpatch(network)
    for _, module in modules_of(model):
        for name in entry.ATTRIBUTES:
            vars(module).pop(name, None)
    return model
