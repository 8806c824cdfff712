"""Turns a live or unpickled module into plain data, or says which part of it a checkpoint cannot hold."""

import re
from typing import Any

from torch import Tensor

from ..limits import MAX_NESTING, check_total
from .schema import MAX_MODULES, SCHEMAS, Node
from .unpickling import children, class_path, method_name, plain_number

# Upstream's own activation classes, by the torch layer that computes the same.
_UPSTREAM_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "Swish", "MemoryEfficientSwish"), "nn.SiLU"),
    **dict.fromkeys(("Hardswish", "HardSwish"), "nn.Hardswish"),
    **dict.fromkeys(("Mish", "MemoryEfficientMish"), "nn.Mish"),
}
_ALIASES = {"nn.SyncBatchNorm": "nn.BatchNorm2d", "DWConvTranspose2d": "nn.ConvTranspose2d"}
# Attributes of upstream's blocks that have no bearing on their results. The model records `i` and `f`.
_BOOKKEEPING = {"training", "inplace", "type", "np", "i", "f", "forward"}
_BOOKKEEPING_BY_KIND = {
    "Detect": {"grid", "anchor_grid", "shape", "export", "dynamic", "onnx_dynamic"},
    "TransformerBlock": {"conv", "c2"},
}
# Buffers that the thop profiler leaves behind, and those of the head that are not weights.
_SPARE_BUFFERS = {"total_ops", "total_params", "anchor_grid", "stride"}
# The method that a folded Conv runs, in recent releases and in older ones.
_FOLDED_FORWARDS = ("forward_fuse", "fuseforward")


class CustomCodeError(ValueError):
    """The model needs code of its own, which a checkpoint does not hold."""


def kind_of(module: object) -> str | None:
    """The class's name as a YAML spells it, if it is in torch.nn or a `models` package such as upstream's."""
    path, name = class_path(module), type(module).__name__
    if path.startswith("torch.nn."):
        name = f"nn.{name}"
    elif re.fullmatch(r"(.+\.)?utils\.activations\.\w+", path):
        return _UPSTREAM_ACTIVATIONS.get(name)
    elif not re.fullmatch(r"(.+\.)?models\.\w+\.\w+", path):
        return None
    elif path.endswith("experimental.C3"):  # until release 4.0, a BottleneckCSP around CrossConvs
        return "BottleneckCSP"
    return _ALIASES.get(name, name)


def has_hooks(module: Any) -> bool:
    """Whether a forward hook may change the module's results. A pruning mask is understood, and is none."""
    return bool(module._forward_hooks) or len(module._forward_pre_hooks) > len(_masked_tensors(module))


def own_tensors(module: Any) -> dict[str, Tensor]:
    """A module's parameters and buffers, with the masks of `torch.nn.utils.prune` applied."""
    tensors = {**module._parameters, **module._buffers}
    for name in _masked_tensors(module):
        tensors[name] = tensors.pop(f"{name}_orig").detach() * tensors.pop(f"{name}_mask")
    if kind_of(module) == "Detect" and "anchor_grid" in tensors:
        # Until release 5.0 the decode read these anchors, which are in pixels, and not `anchors`.
        pixels = tensors["anchor_grid"].float().reshape(tensors["anchors"].shape)
        tensors["anchors"] = pixels / _strides(module).to(pixels)[:, None, None]
    return {
        name: value for name, value in tensors.items() if value is not None and name not in _SPARE_BUFFERS
    }


def _strides(head: Any) -> Tensor:
    """A plain attribute of upstream's head, and a buffer of ours."""
    return head.stride if "stride" in vars(head) else head._buffers["stride"]


def _masked_tensors(module: Any) -> list[str]:
    hooks = module._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if class_path(hook).startswith("torch.nn.utils.prune.")]


def describe(layers: Any) -> tuple[Node, dict[str, Tensor]]:
    """The structure of a model's `model` attribute, and its weights by their state-dict keys."""
    weights: dict[str, Tensor] = {}
    count = 0

    def visit(module: Any, path: str, depth: int) -> Node:
        nonlocal count
        count += 1
        check_total(count, "modules", MAX_MODULES)
        check_total(depth, "levels of nesting", MAX_NESTING)
        kind = kind_of(module)
        if kind is None or kind not in SCHEMAS:
            raise CustomCodeError(f"{path} is a {class_path(module)}, which is not a standard block")
        if has_hooks(module):
            raise CustomCodeError(f"{path} has hooks")
        forward = method_name(vars(module).get("forward"))
        is_folded = kind in ("Conv", "DWConv") and forward in _FOLDED_FORWARDS
        if "forward" in vars(module) and not is_folded:
            raise CustomCodeError(f"{path} has a forward of its own")

        tensors, parts = own_tensors(module), children(module)
        if kind == "nn.MultiheadAttention":  # its constructor makes this child, which it never calls
            tensors |= {f"out_proj.{key}": value for key, value in own_tensors(parts.pop("out_proj")).items()}
        if is_folded:
            parts.pop("bn", None)
        weights.update({f"{path}.{name}": tensor for name, tensor in tensors.items()})
        if kind.startswith("nn."):
            settings = _layer_settings(module, kind, tensors)
        else:
            settings = _block_settings(module, kind, path, is_folded)
        nodes = {name: visit(child, f"{path}.{name}", depth + 1) for name, child in parts.items()}
        if kind == "MixConv2d" and kind_of(parts.get("act")) == "nn.LeakyReLU":
            raise CustomCodeError(f"{path} is the MixConv2d of release 6.0 or earlier, which adds its input")
        return {"kind": kind, "settings": settings, "children": nodes}

    return visit(layers, "model", 0), weights


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    return list(map(plain_number, value)) if isinstance(value, list | tuple) else plain_number(value)


def _layer_settings(layer: object, kind: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Widths come from the tensors, because pruning scripts often leave the attributes as they were."""
    names = SCHEMAS[kind].settings
    settings = {name: _plain(vars(layer)[name]) for name in names if name in vars(layer)}
    if "bias" in names:
        settings["bias"] = "bias" in tensors
    if kind in ("nn.Conv2d", "nn.ConvTranspose2d"):
        rows, columns, *settings["kernel_size"] = tensors["weight"].shape
        widths = rows, columns * int(settings["groups"])
        settings["out_channels"], settings["in_channels"] = widths if kind == "nn.Conv2d" else widths[::-1]
    vector = tensors.get("running_mean", tensors.get("weight"))
    if kind == "nn.BatchNorm2d" and vector is not None:
        settings["num_features"] = len(vector)
    return settings


def _block_settings(block: Any, kind: str, path: str, is_folded: bool) -> dict[str, Any]:
    """An attribute that the standard block lacks is a sign of other code under the same name."""
    values = {name: value for name, value in vars(block).items() if not name.startswith("_")}
    names = SCHEMAS[kind].settings
    ignored = _BOOKKEEPING.union(names, _BOOKKEEPING_BY_KIND.get(kind, ()))
    if unknown := [name for name in values if name not in ignored]:
        raise CustomCodeError(f"{path} has attributes that a standard {kind} lacks: {', '.join(unknown)}")
    values["folded"] = is_folded
    if kind == "Detect":
        values["stride"] = _strides(block)
        values["classic"] = class_path(block).startswith("yolo_kernels.") and block.classic
    if missing := [name for name in names if name not in values]:
        raise CustomCodeError(f"{path} lacks attributes that a standard {kind} has: {', '.join(missing)}")
    return {name: _plain(values[name]) for name in names}
