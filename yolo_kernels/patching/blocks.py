"""The blocks that have a fused form.

Each `*_arguments` function reads a block's children afresh, and gives either an op's arguments or the reason
why the block must run as written. Nothing is cached: children, hooks and weights all change after patching.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import ops
from ..capture.wrapping import Function, forward_of, has_hooks, is_switched_on, original
from ..kernels.arguments import POOL_LARGEST_KERNEL
from ..ops.conv_bn_act import Settings, run_unit
from ..plan.params import ConvParams
from ..runtime.normalization import NormActArgs
from .recognition import ABSENT, computes, judged_once

_ACTIVATIONS = {
    nn.SiLU: "silu",
    nn.LeakyReLU: "leaky_relu",
    nn.ReLU: "relu",
    nn.Hardswish: "hardswish",
    nn.Identity: "none",
}


def _obstacle(name: str, child: Any, types: Any) -> str | None:
    """Why a child cannot be fused away."""
    if type(child) not in types:
        return f"{name} is a {type(child).__name__}"
    if "forward" in child.__dict__:
        return f"{name} has a forward of its own"
    return f"{name} has hooks" if has_hooks(child) else None


def _tensor(module: Any, store: dict[str, Any], name: str) -> Any:
    """Skips the slow `Module.__getattr__`, except on DataParallel's replicas, which hold plain attributes."""
    return store[name] if name in store else getattr(module, name)


def _conv_arguments(block: Any, folded: bool) -> tuple[ConvParams, Settings] | str:
    children = block._modules
    conv = children.get("conv")
    if reason := _obstacle("conv", conv, (nn.Conv2d,)) or _obstacle("act", children.get("act"), _ACTIVATIONS):
        return reason
    if conv.padding_mode != "zeros":
        return f"conv pads with {conv.padding_mode!r}"
    if not folded and (reason := _obstacle("bn", children.get("bn"), (nn.BatchNorm2d, nn.SyncBatchNorm))):
        return reason
    unit = _unit_of(block, folded)
    return unit if isinstance(unit, str) else (unit, (conv.stride, conv.padding, conv.dilation, conv.groups))


def _unit_of(block: Any, folded: bool) -> ConvParams | str:
    children = block._modules
    conv, act = children["conv"], children["act"]
    conv_weight = _tensor(conv, conv._parameters, "weight")
    conv_bias = _tensor(conv, conv._parameters, "bias")
    activation = _ACTIVATIONS[type(act)], act.__dict__.get("negative_slope", 0.0)
    if folded:
        return ConvParams(conv_weight, NormActArgs(None, None, None, conv_bias, False, 0.0, 0.0, *activation))

    bn = children["bn"]
    if conv_bias is not None:
        return "conv has a bias"
    if bn.momentum is None:
        return "bn keeps a cumulative average"
    buffers, parameters = bn._buffers, bn._parameters
    mean, variance = _tensor(bn, buffers, "running_mean"), _tensor(bn, buffers, "running_var")
    counter = group = None
    if bn.training and bn.track_running_stats:
        counter = _tensor(bn, buffers, "num_batches_tracked")
    elif bn.training:
        mean = variance = None
    if type(bn) is nn.SyncBatchNorm and bn.training and dist.is_available() and dist.is_initialized():
        group = bn.process_group or dist.group.WORLD
        group = group if dist.get_world_size(group) > 1 else None
    tensors = mean, variance, _tensor(bn, parameters, "weight"), _tensor(bn, parameters, "bias")
    scalars = bool(bn.training) or mean is None, bn.momentum, bn.eps
    return ConvParams(conv_weight, NormActArgs(*tensors, *scalars, *activation, None, counter, group))


def _run_conv(_: nn.Module, x: Tensor, arguments: tuple[ConvParams, Settings]) -> Tensor:
    return run_unit(x, *arguments)


def conv_arguments_of(block: nn.Module) -> Any:
    """What `_conv_arguments` gives for a patched Conv, and None for any other module."""
    fusion = fusion_of(forward_of(block)) if is_switched_on(block) else None
    return fusion.arguments(block) if fusion is not None and fusion.run is _run_conv else None


def unit_reader(block: nn.Module) -> Callable[[], ConvParams | str]:
    """Reads a fusable Conv's current tensors, for as long as a `Snapshot` of it holds."""
    return functools.partial(_unit_of, block, fusion_of(forward_of(block)) is _FOLDED_CONV)


def is_foldable(block: nn.Module) -> bool:
    """Whether it is a patched Conv with constant statistics, and a `forward_fuse` to run without them."""
    arguments, folded = conv_arguments_of(block), fusion_of(getattr(type(block), "forward_fuse", None))
    if type(arguments) is not tuple or folded is not _FOLDED_CONV:
        return False
    return all(tensor is not None for tensor in arguments[0].block[:4])


def _bottleneck_arguments(block: Any) -> Any:
    if not block.add:
        return "it has no shortcut to fuse"
    last = block._modules.get("cv2")
    if last is None or (arguments := conv_arguments_of(last)) is None:
        return "cv2 is not a patched Conv"
    return "cv2 has hooks" if has_hooks(last) else arguments


def _run_bottleneck(block: Any, x: Tensor, arguments: Any) -> Tensor:
    (weight, last), settings = arguments
    return run_unit(block._modules["cv1"](x), ConvParams(weight, last._replace(residual=x)), settings)


def pool_size(name: str, pool: Any) -> int | str:
    if reason := _obstacle(name, pool, (nn.MaxPool2d,)):
        return reason
    size = pool.kernel_size
    settings = pool.stride, pool.padding, pool.dilation, pool.return_indices
    if type(size) is not int or size % 2 == 0 or settings != (1, size // 2, 1, False):
        return f"{name} is not a square pool that keeps the map's size"
    return size if size <= POOL_LARGEST_KERNEL else f"{name} is wider than {POOL_LARGEST_KERNEL}"


def _sppf_arguments(block: Any) -> Any:
    return pool_size("m", block.m)


def _spp_arguments(block: Any) -> Any:
    sizes = [pool_size(f"m.{index}", pool) for index, pool in enumerate(block.m)]
    return next((size for size in sizes if isinstance(size, str)), sizes or "it has no pools")


def _sppf_pattern(self: Any, x: Any) -> Any:
    maps = [self.cv1(x)]
    for _ in range(3):
        maps.append(self.m(maps[-1]))
    return self.cv2(torch.cat(maps, 1))


def _ultralytics_sppf_pattern(self: Any, x: Any) -> Any:
    maps = [self.cv1(x)]
    for _ in range(getattr(self, "n", 3)):
        maps.append(self.m(maps[-1]))
    y = self.cv2(torch.cat(maps, 1))
    return y + x if getattr(self, "add", False) else y


def _run_ultralytics_sppf(block: Any, x: Tensor, size: int) -> Tensor:
    y = block.cv2(ops.sppf_pool(block.cv1(x), size, getattr(block, "n", 3)))
    return y + x if getattr(block, "add", False) else y


def _spp_pattern(self: Any, x: Any) -> Any:
    x = self.cv1(x)
    return self.cv2(torch.cat([x] + [pool(x) for pool in self.m], 1))


class Fusion(NamedTuple):
    title: str
    op: str
    pattern: Function
    """What a method must compute, as `recognition.computes` judges it over `cases`."""
    cases: tuple[dict[str, Any], ...]
    arguments: Callable[[Any], Any]
    run: Callable[..., Tensor]

    def attempt(self, _: Function, block: nn.Module, x: Tensor) -> Tensor | str:
        arguments = self.arguments(block) if x.dim() == 4 else "the input is not a batch of maps"
        return arguments if type(arguments) is str else self.run(block, x, arguments)


_FOLDED_CONV = Fusion(
    "conv_bn_act, folded",
    "batch_norm_act",
    lambda self, x: self.act(self.conv(x)),
    ({},),
    lambda block: _conv_arguments(block, folded=True),
    _run_conv,
)
_FUSIONS = (
    Fusion(
        "conv_bn_act",
        "batch_norm_act",
        lambda self, x: self.act(self.bn(self.conv(x))),
        ({},),
        lambda block: _conv_arguments(block, folded=False),
        _run_conv,
    ),
    _FOLDED_CONV,
    Fusion(
        "shortcut in conv_bn_act",
        "batch_norm_act",
        lambda self, x: self.cv2(self.cv1(x)) + x if self.add else self.cv2(self.cv1(x)),
        ({"add": True}, {"add": False}),
        _bottleneck_arguments,
        _run_bottleneck,
    ),
    Fusion(
        "sppf_pool",
        "pool",
        _sppf_pattern,
        ({},),
        _sppf_arguments,
        lambda block, x, size: block.cv2(ops.sppf_pool(block.cv1(x), size)),
    ),
    Fusion(
        "sppf_pool",
        "pool",
        _ultralytics_sppf_pattern,
        ({"n": ABSENT, "add": ABSENT}, {"n": 1, "add": True}, {"n": 4, "add": False}),
        lambda block: _sppf_arguments(block) if getattr(block, "n", 3) > 0 else "it has no pools",
        _run_ultralytics_sppf,
    ),
    Fusion(
        "spp_pool",
        "pool",
        _spp_pattern,
        tuple({"m": range(pools)} for pools in (1, 3, 8)),
        _spp_arguments,
        lambda block, x, sizes: block.cv2(ops.spp_pool(block.cv1(x), sizes)),
    ),
)


@judged_once
def _position_of(method: Function) -> int | None:
    return next((i for i, f in enumerate(_FUSIONS) if computes(original(method), f.pattern, f.cases)), None)


def fusion_of(method: Function | None) -> Fusion | None:
    position = None if method is None else _position_of(method)
    return None if position is None else _FUSIONS[position]
