"""Detect on the fused ops: its convolutions, its copy of the logits and their decode, as one deferred call.

The switch sits on the class's `_call_impl`, one step outside `forward`. Upstream's Segment keeps a reference
to `Detect.forward`, and could no longer be pickled if that were replaced.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.deferred import Deferred
from ...capture.recorder import deferred_call
from ...capture.wrapping import SWITCH, has_hooks, is_switched_on, original
from ...conv.output_pool import OutputPool
from ...conv.weight_cache import cached
from ...cuda_graphs.pool import can_capture
from ...kernels.allocation import empty
from ...kernels.arguments import MAX_LEVELS
from ...kernels.devices import constant
from ...ops.decode import decode_and_copy
from ...ops.nms import OP as NMS
from ...plan.bind import autocast_dtype
from ...reference.head_loss import by_anchor
from ...runtime.dispatch import is_traced, needs_gradient
from ...runtime.torch_compat import call_module, without_torch_function
from .. import redirection
from ..fingerprints import Unpatched
from ..swapping import Declined, is_called_plainly, require
from .frozen.cpu import CpuHead
from .grids import cached_anchors
from .logits import contiguous_logits, convolve
from .params import HeadParams
from .recognition import has_known_loop, head_traits
from .versions import HeadTraits

_IS_TORCH_UNPATCHED = Unpatched(
    *(f"torch.nn.Conv2d.{name}" for name in ("__call__", "_call_impl", "forward", "_conv_forward")),
    "torch.nn.functional.conv2d",
)
_OVERRIDES = ("forward", "_conv_forward", "_call_impl", "_compiled_call_impl")
_MOST_POOLED_VALUES = 8 << 20  # a training run should not keep the memory of its validation batches


def is_head(module: nn.Module) -> bool:
    is_callable = type(module)._call_impl in (call_module, _call)
    return "anchors" in module._buffers and is_callable and head_traits(module) is not None


def _intercept(head: nn.Module) -> None:
    kind: Any = type(head)
    if kind._call_impl is call_module:
        kind._call_impl = _call


def switch_on(head: nn.Module) -> None:
    _intercept(head)
    vars(head)[SWITCH] = True


def obstacle(head: nn.Module) -> str | None:
    """Why a head would run as written."""
    try:
        _inspect(head)
    except Declined as reason:
        return str(reason)
    return None


def describe(head: nn.Module) -> HeadParams | None:
    """None if the head is unknown, hooked or not plain. `obstacle` says which."""
    try:
        traits, params = _inspect(head)
    except Declined:
        return None
    if traits.anchors == "pixels":
        pixels: Any = head.anchor_grid
        return params._replace(anchors=pixels.view_as(params.anchors) / params.strides.view(-1, 1, 1))
    return params


def last_head(model: nn.Module) -> nn.Module | None:
    """The known head whose output `model(images)` returns untouched, if there is one."""
    if not (is_called_plainly(model) and has_known_loop(model)):
        return None
    layers = model.model
    if type(layers) is not nn.Sequential or not len(layers):
        return None
    *body, last = layers
    is_plain = is_head(last) and original(type(last).__call__) is nn.Module.__call__
    return last if is_plain and not any(layer is last for layer in body) else None


def redirected(head: nn.Module, function: redirection.Target) -> contextlib.AbstractContextManager[None]:
    """Here, on this thread, calling the head returns `function(features)`."""
    _intercept(head)
    return redirection.redirected(head, function)


def _is_pointwise(conv: Any, outputs: int) -> bool:
    if type(conv) is not nn.Conv2d or has_hooks(conv) or any(map(vars(conv).get, _OVERRIDES)):
        return False
    weight, bias = conv.weight, conv.bias
    return (
        (conv.stride, conv.padding, conv.groups) == ((1, 1), (0, 0), 1)
        and bias is not None
        and {type(weight), type(bias)} <= {Tensor, nn.Parameter}
        and weight.shape[2:] == (1, 1)
        and bias.shape == weight.shape[:1] == (outputs,)
    )


def _setting(head: nn.Module, name: str) -> Any:
    """An attribute that some versions lack. A failed lookup on a module itself is slow."""
    return vars(head).get(name, getattr(type(head), name, False))


def _inspect(head: Any) -> tuple[HeadTraits, HeadParams]:
    """The head's version and tensors as they are at this moment. It raises `Declined` if they will not do."""
    traits = head_traits(head)
    if traits is None:
        raise Declined("its forward is not a known version")
    require(not has_hooks(head), "it has hooks")
    require(_IS_TORCH_UNPATCHED(), "torch's convolution has been patched")
    require(head.no == 5 + head.nc > 5, "its channels are not a box, an objectness and classes")
    is_dynamic = _setting(head, "dynamic") or _setting(head, "onnx_dynamic")
    require(not is_dynamic and (traits.has_export or not _setting(head, "export")), "it is set up for export")

    convs, anchors, strides = list(head.m), head.anchors, head.stride
    require(
        type(strides) is Tensor and strides.is_floating_point() and not strides.requires_grad,
        "its strides are not a constant floating-point tensor",
    )
    require(
        0 < head.nl == len(convs) <= MAX_LEVELS and strides.shape == (head.nl,),
        f"it lacks one convolution and stride per level, or has over {MAX_LEVELS} levels",
    )
    require(
        anchors.shape == (head.nl, head.na, 2), f"its anchors are not {head.na} widths and heights per level"
    )
    if traits.anchors == "pixels":
        require(
            head.anchor_grid.shape == (head.nl, 1, head.na, 1, 1, 2), "its `anchor_grid` has another shape"
        )
    outputs = head.na * head.no
    require(
        all(_is_pointwise(conv, outputs) for conv in convs),
        f"one of its convolutions has hooks, or is not a plain 1 x 1 one with a bias and {outputs} outputs",
    )
    if strides.device != anchors.device:  # v5.0 leaves them on the CPU
        require(strides.is_cpu, "its strides and anchors are on different devices")
        strides = constant(tuple(strides.tolist()), anchors.device)
    weights, biases = [conv.weight for conv in convs], [conv.bias for conv in convs]
    return traits, HeadParams(
        weights, biases, anchors, strides, traits.anchors == "own" and bool(head.classic)
    )


def logits_dtype(features: Any, weights: Sequence[Tensor]) -> torch.dtype | None:
    """What the head's convolutions would give, or None if they would not take these features as they are."""
    if type(features) not in (list, tuple) or len(features) != len(weights) or is_traced(weights[0]):
        return None
    device, dtypes = weights[0].device, set()
    for x, weight in zip(features, weights, strict=True):
        if type(x) not in (Tensor, Deferred):  # any other subclass expects to see each operator
            return None
        shape = x.shape
        if len(shape) != 4 or 0 in shape or x.device != device:
            return None
        if shape[:2] != (features[0].shape[0], weight.shape[1]):
            return None
        dtypes |= {x.dtype, weight.dtype}
    is_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    if is_autocast and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device.type)
    return dtypes.pop() if len(dtypes) == 1 else None


def _call(head: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and not torch.compiler.is_dynamo_compiling():
        if (target := redirection.target_of(head)) is not None:
            return target(args[0])
        if is_switched_on(head):
            with contextlib.suppress(Declined):
                return _fused(head, args[0])
    return nn.Module._call_impl(head, *args, **kwargs)


def _fused(head: Any, features: Any) -> Any:
    traits, params = _inspect(head)
    is_upstreams, dtype = traits.anchors != "own", logits_dtype(features, params.weights)
    if dtype is None or (is_upstreams and type(features) is not list):
        raise Declined("its inputs are not a list of plain feature maps")
    shapes = [(x.shape[0], head.na, *x.shape[2:], head.no) for x in features]
    results = [(shape, dtype) for shape in shapes]
    state = [*params.weights, *params.biases]
    if head.training:
        decoded, logits = None, deferred_call(_logits, features, state, (head.na,), results)
    else:
        anchors = params.anchors
        if is_upstreams:
            with without_torch_function():  # this is our bookkeeping, and no part of the recording
                anchors = cached_anchors(head, traits, [shape[2:4] for shape in shapes])
        if not (_setting(head, "inplace") if traits.inplace is None else traits.inplace):
            dtype = torch.promote_types(dtype, anchors.dtype)
        rows = sum(shape[1] * shape[2] * shape[3] for shape in shapes)
        results.insert(0, ((shapes[0][0], rows, head.no), dtype))
        # Anchors that were worked out for this call are an input. Our head's buffer lasts, and so is state.
        inputs, state = ([*features, anchors], state) if is_upstreams else (features, [*state, anchors])
        decoded, *logits = deferred_call(
            _decoded, inputs, [*state, params.strides], (params.classic, dtype), results
        )
    if is_upstreams:  # it leaves the logits in the list that it was given, and returns that
        features[:] = logits
        logits = features
    if decoded is None:
        return logits
    return (decoded,) if traits.has_export and head.export else (decoded, logits)


def _levels(features: Sequence[Tensor], state: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each level's features, weight and bias."""
    return zip(features, state, state[len(features) :], strict=False)


def _logits(features: Sequence[Tensor], state: Sequence[Tensor], anchors: int) -> list[Tensor]:
    return [contiguous_logits(*level, anchors) for level in _levels(features, state)]


def _decoded(
    inputs: Sequence[Tensor], state: Sequence[Tensor], classic: bool, dtype: torch.dtype
) -> list[Tensor]:
    """The decoded rows, and then each level's logits."""
    features, anchors, strides = inputs, state[-2], state[-1]
    if inputs[-1].dim() == 3:  # upstream's anchors, in pixels
        features, anchors = inputs[:-1], inputs[-1] / strides.view(-1, 1, 1)
    levels = len(features)
    params = HeadParams([*state[:levels]], [*state[levels : 2 * levels]], anchors, strides, classic)
    if dtype == torch.float32 and (results := _decoded_on_cpu(features, params)) is not None:
        return results
    views = [by_anchor(convolve(*level), anchors.shape[1]) for level in _levels(features, state)]
    decoded, logits = decode_and_copy(views, anchors, strides, classic, copy=True)
    return [decoded.to(dtype), *logits]


def _decoded_on_cpu(features: Sequence[Tensor], params: HeadParams) -> list[Tensor] | None:
    """The same from a frozen head's one kernel, which decodes the logits while they are in the cache."""
    weights, biases, anchors, strides, classic = params
    x, tensors = features[0], [*weights, *biases, anchors, strides]
    if (
        not (x.is_cpu and x.dtype == torch.float32)
        or autocast_dtype(x)
        or needs_gradient(*features, *tensors)
    ):
        return None
    if can_capture(x.device):  # as in capture/snapshots.py
        return None
    if (kernels := NMS.select(x).cpu_conv) is None or any(own.dtype != torch.float32 for own in tensors):
        return None

    def snapshot() -> tuple[CpuHead, list[OutputPool]]:
        copies = [[own.detach().clone() for own in group] for group in (weights, biases, (anchors, strides))]
        head = CpuHead(HeadParams(copies[0], copies[1], copies[2][0], copies[2][1], classic))
        return head, [OutputPool() for _ in range(1 + len(weights))]

    if (prepared := cached(kernels, tensors, (CpuHead, classic), snapshot)) is None:
        return None
    (frozen, pools), images, per_cell = prepared, x.shape[0], anchors.shape[1]
    channels = biases[0].shape[0] // per_cell
    sizes = [own.shape[2:] for own in features]
    shapes: list[tuple[int, ...]] = [(images, per_cell * sum(map(math.prod, sizes)), channels)]
    shapes += [(images, per_cell, *size, channels) for size in sizes]
    is_small = math.prod(shapes[0]) <= _MOST_POOLED_VALUES
    results = [
        pool.take(shape) if is_small else empty(x, shape) for pool, shape in zip(pools, shapes, strict=True)
    ]
    return None if frozen(features, decoded=results[0], logits=results[1:]) is None else results
