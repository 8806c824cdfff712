"""Copies a saved module into a built one, after checking that the two compute the same thing."""

import re
import reprlib
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks import Conv
from ..folding import fold
from ..head import Detect
from .unpickling import children, class_path, method_name

# What upstream and PyTorch keep on a module that has no bearing on its results.
_BOOKKEEPING = frozenset({"training", "inplace", "type", "np", "recompute_scale_factor"})
_BOOKKEEPING_BY_CLASS = {
    "Detect": {"grid", "anchor_grid", "stride", "shape", "export", "dynamic", "onnx_dynamic"},
    "TransformerBlock": {"conv", "c2"},
}
# Buffers that the profiler leaves behind, and caches of the head.
_SPARE_BUFFERS = frozenset({"total_ops", "total_params", "anchor_grid", "stride"})
# The method that a folded Conv runs, in recent releases and in older ones.
_FOLDED_FORWARDS = ("forward_fuse", "fuseforward")


def is_yolo_class(saved: object, *names: str) -> bool:
    """Whether the class has one of these names in a `models` package, which is upstream's or this one."""
    return re.fullmatch(rf"(.+\.)?models\.\w+\.({'|'.join(names)})", class_path(saved)) is not None


def is_torch_class(saved: object, *names: str) -> bool:
    return class_path(saved).startswith("torch.nn.") and type(saved).__name__ in names


@torch.no_grad()
def restore(module: nn.Module, saved: Any, path: str) -> None:
    """Give `module` the state of `saved`, or raise a ValueError that says where the two differ."""
    _check_class(module, saved, path)
    attributes = _attributes(saved)
    if isinstance(module, Conv) and method_name(attributes.get("forward")) in _FOLDED_FORWARDS:
        fold(module)
        attributes["forward"] = module.forward
    elif "forward" in attributes:
        raise ValueError(f"{path} has a forward of its own, which cannot be restored")
    if isinstance(module, nn.BatchNorm2d):
        module.eps, module.momentum = saved.eps, saved.momentum
    if isinstance(module, Detect):
        module.stride.copy_(saved.stride if "stride" in vars(saved) else saved._buffers["stride"])
        attributes.setdefault("classic", False)
    if saved._forward_hooks or saved._forward_pre_hooks:
        raise ValueError(f"{path} has hooks, which cannot be restored")
    _check_attributes(module, attributes, path)

    tensors, saved_tensors = _tensors(module), _tensors(saved)
    _check_names(tensors, saved_tensors, "tensors", path)
    for name, tensor in tensors.items():
        _check_equal(tensor.shape, saved_tensors[name].shape, f"the shape of {path}.{name}")
        tensor.copy_(saved_tensors[name])

    _check_names(children(module), children(saved), "modules", path)
    if isinstance(module, nn.Sequential):
        _check_equal(list(children(module)), list(children(saved)), f"the order of {path}")
    for name, child in children(module).items():
        restore(child, children(saved)[name], f"{path}.{name}")


def _is_from_torch(module: nn.Module) -> bool:
    return is_torch_class(module, type(module).__name__)


def _check_class(module: nn.Module, saved: Any, path: str) -> None:
    name = type(module).__name__
    names = (name, "SyncBatchNorm") if isinstance(module, nn.BatchNorm2d) else (name,)
    if not (is_torch_class if _is_from_torch(module) else is_yolo_class)(saved, *names):
        raise ValueError(f"{path} is a {class_path(saved)}, where the checkpoint's own YAML has a {name}")


def _attributes(module: object) -> dict[str, Any]:
    ignored = _BOOKKEEPING.union(_BOOKKEEPING_BY_CLASS.get(type(module).__name__, ()))
    return {name: value for name, value in vars(module).items() if name[0] != "_" and name not in ignored}


def _check_attributes(module: nn.Module, saved: dict[str, Any], path: str) -> None:
    expected = _attributes(module)
    if not _is_from_torch(module):  # PyTorch's own attributes come and go between versions.
        _check_names(expected, saved, "attributes", path)
    for name in expected:
        if name in saved:
            _check_equal(expected[name], saved[name], f"{path}.{name}")


def _tensors(module: Any) -> dict[str, Tensor]:
    tensors = {**module._parameters, **module._buffers}
    return {
        name: value for name, value in tensors.items() if value is not None and name not in _SPARE_BUFFERS
    }


def _check_names(expected: dict[str, Any], saved: dict[str, Any], things: str, path: str) -> None:
    if unknown := [f"{name} ({class_path(saved[name])})" for name in saved if name not in expected]:
        raise ValueError(f"{path} has unknown {things}: {', '.join(unknown)}")
    if missing := [name for name in expected if name not in saved]:
        raise ValueError(f"{path} lacks the {things} {', '.join(missing)}")


def _check_equal(expected: Any, saved: Any, subject: str) -> None:
    expected, saved = (list(value) if isinstance(value, tuple) else value for value in (expected, saved))
    if expected != saved:
        raise ValueError(
            f"{subject} is {reprlib.repr(saved)}, where the checkpoint's own YAML gives {expected!r}"
        )
