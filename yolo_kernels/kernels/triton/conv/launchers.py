"""The convolver of convolver.py in Triton, for the calls that `supports` accepts.

Each call may be given one of its strategies. Without one, it takes the first.
"""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from ... import devices
from ...arguments import Normalization
from ...convolver import (
    POINTWISE,
    Geometry,
    InputGradRequest,
    Operand,
    OutputGrad,
    OutputGroup,
    Result,
    new_map,
)
from ..batch_norm_act import Merge, batch_norm_backward
from ..launch import Pointers
from . import plans
from .call import Call
from .plans import Delivery
from .tiling import Strategy

_MOST_NUMBERED = 2**30  # pixels and weights are numbered in 32 bits, with room for a tile's overhang
_NO_NORM = (None,) * 4


def supports(operands: Sequence[Operand], weight: Tensor, geometry: Geometry) -> bool:
    """Before sm_80, Triton's products get no tensor cores."""
    images, _, height, width = operands[0].x.shape
    height, width = height * operands[0].scale, width * operands[0].scale
    padded = images * (height + 2 * geometry.padding[0]) * (width + 2 * geometry.padding[1])
    sizes = weight.numel(), *geometry.output_size(height, width), *(x.numel() for x, _, _ in operands)
    return (
        devices.capability(weight.device) >= 80
        and geometry[3:] == ((1, 1), 1)
        and (geometry[:3] == POINTWISE[:3] or all(operand.scale == 1 for operand in operands))
        and min(sizes) > 0
        and max(padded, weight.numel()) < _MOST_NUMBERED
    )


@functools.cache
def fingerprint() -> str:
    """Changes with Triton's release and with any of our kernels."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{triton.__version__} {hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:16]}"


def _precision(weight: Tensor) -> str:
    """TF32 where torch's convolutions would use it. Otherwise three of its products make a float32 one."""
    if weight.dtype != torch.float32:
        return "ieee"
    cudnn: Any = torch.backends.cudnn
    return "tf32" if cudnn.conv.fp32_precision == "tf32" and not weight.is_cpu else "tf32x3"


def _call(operands: Sequence[Operand], weight: Tensor, geometry: Geometry) -> Call:
    described = tuple([(x.shape, _layout(x), norm and norm[4:], scale) for x, norm, scale in operands])
    return Call(weight.device, weight.dtype, _precision(weight), geometry, weight.shape[0], described)


def _layout(x: Tensor | None) -> Any:
    return None if x is None else (x.stride(), x.data_ptr() & 15 == 0)


def _present(maps: Iterable[Tensor | None]) -> tuple[Tensor, ...] | None:
    return tuple([x for x in maps if x is not None]) or None


def _vectors(norms: Sequence[Normalization | None]) -> tuple[Tensor | None, ...] | None:
    return sum([norm[:4] if norm else _NO_NORM for norm in norms], ()) if any(norms) else None


def _pointers(operands: Sequence[Operand]) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...] | None]:
    maps, norms, _ = zip(*operands, strict=True)
    return maps, _vectors(norms)


def _channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _new_partials(like: Tensor, merges: dict[int, Merge]) -> tuple[Tensor, ...]:
    return tuple([like.new_empty(merge.size, dtype=torch.float32) for merge in merges.values()])


def _join(call: Call, operands: Sequence[Operand]) -> Tensor:
    shape, launch = plans.join(call)
    joined = new_map(operands[0].x, shape)
    launch(joined, *_pointers(operands))
    return joined


def forward_strategies(operands: Sequence[Operand], weight: Tensor, geometry: Geometry) -> list[Strategy]:
    return plans.forward_strategies(_call(operands, weight, geometry))


def backward_strategies(
    operands: Sequence[Operand],
    joined: Tensor | None,
    weight: Tensor,
    geometry: Geometry,
    requests: Sequence[InputGradRequest | None],
    needs_weight: bool,
) -> list[Strategy]:
    call = _call(operands, weight, geometry)
    return plans.backward_strategies(call, joined is not None, any(requests), needs_weight)


def _prepare(
    operands: Sequence[Operand], weight: Tensor, geometry: Geometry, strategy: Strategy | None
) -> tuple[Call, Sequence[Operand], Strategy]:
    call = _call(operands, weight, geometry)
    strategy = strategy or plans.forward_strategies(call)[0]
    if strategy.joins:
        operands = [Operand(_join(call, operands))]
        call = _call(operands, weight, geometry)
    return call, operands, strategy


def convolve(
    operands: Sequence[Operand],
    weight: Tensor,
    geometry: Geometry,
    results: Sequence[Result],
    strategy: Strategy | None = None,
) -> None:
    call, operands, strategy = _prepare(operands, weight, geometry, strategy)
    described = tuple(
        [(out.shape[1], _layout(out), norm[4:], _layout(added)) for out, norm, added in results]
    )
    outs, norms, residuals = zip(*results, strict=True)
    launch = plans.inference(call, strategy.small, described)
    launch(_channels_last(weight), *_pointers(operands), outs, _vectors(norms), _present(residuals), None)


def convolve_with_stats(
    operands: Sequence[Operand],
    weight: Tensor,
    geometry: Geometry,
    shares: Sequence[OutputGroup],
    strategy: Strategy | None = None,
) -> tuple[Tensor, Tensor | None]:
    call, operands, strategy = _prepare(operands, weight, geometry, strategy)
    described = tuple([(channels, running and running.momentum) for channels, _, running in shares])
    shape, launch, merges = plans.training(call, strategy.small, described)
    convolved, partials = new_map(weight, shape), _new_partials(weight, merges)
    launch(_channels_last(weight), *_pointers(operands), (convolved,), None, None, partials or None)
    for (part, merge), own in zip(merges.items(), partials, strict=True):
        _, norm, running = shares[part]
        assert running is not None
        merge.launch(own, norm.mean, norm.variance, *running[:3])
    return convolved, operands[0].x if strategy.joins else None


class _Gradients:
    """The operands' gradients, as the launches of one backward call deliver them."""

    def __init__(self, operands: Sequence[Operand], requests: Sequence[InputGradRequest | None]) -> None:
        self.operands = operands
        self.requests = {part: request for part, request in enumerate(requests) if request}
        self.described = tuple(
            [request and (_layout(request.addend), bool(request.sums)) for request in requests]
        )
        self.maps = [
            request and new_map(x, x.shape) for request, (x, _, _) in zip(requests, operands, strict=True)
        ]

    def pointers(self, delivery: Delivery) -> tuple[tuple[Tensor, ...] | None, ...]:
        """The gradients, the addends and new partial sums."""
        return (
            _present([self.maps[part] for part in delivery.parts]),
            _present([self.requests[part].addend for part in delivery.parts]),
            _new_partials(self.operands[0].x, delivery.merges) or None,
        )

    def merge(self, delivery: Delivery, partials: tuple[Tensor, ...] | None) -> None:
        for (part, merge), own in zip(delivery.merges.items(), partials or (), strict=True):
            norm, sums = self.operands[part].norm, self.requests[part].sums
            assert norm is not None and sums is not None
            merge.launch(own, norm.variance, *sums)


def _new_dy(shares: Sequence[OutputGrad], channels: int, fill: bool) -> Tensor:
    images, _, height, width = shares[0].x.shape
    dy = new_map(shares[0].x, (images, channels, height, width))
    if fill:
        slices = dy.split_with_sizes([share.x.shape[1] for share in shares], 1) if len(shares) > 1 else [dy]
        for own, (x, grad_out, norm, grad_weight, grad_bias, count) in zip(slices, shares, strict=True):
            batch_norm_backward(x, grad_out, own, True, norm, False, grad_weight, grad_bias, count)
    return dy


def _weight_gradient(
    call: Call,
    operands: Sequence[Operand],
    weight: Tensor,
    dy: Tensor | None,
    shares: Sequence[OutputGrad] | None,
    gradients: _Gradients | None,
) -> Tensor:
    described = None
    from_shares: tuple[Pointers, ...] = (None,) * 4
    if shares:
        described = tuple(
            [(x.shape[1], _layout(x), _layout(g), norm[4:], count) for x, g, norm, _, _, count in shares]
        )
        convolved, incoming, norms, *_ = zip(*shares, strict=True)
        sums = sum([share[3:5] if share.count else (None, None) for share in shares], ())
        from_shares = convolved, incoming, _vectors(norms), sums
    shape, launch, delivery = plans.weight_gradient(call, described, gradients and gradients.described)
    totals = weight.new_empty(shape, dtype=torch.float32)
    if gradients:
        maps, addends, partials = gradients.pointers(delivery)
        launch(totals, dy, *_pointers(operands), *from_shares, weight, maps, addends, partials)
        gradients.merge(delivery, partials)
    else:
        launch(totals, dy, *_pointers(operands), *from_shares, None, None, None, None)
    return (totals.sum(0) if shape[0] > 1 else totals[0]).permute(0, 3, 1, 2)


def _input_gradients(call: Call, weight: Tensor, dy: Tensor, gradients: _Gradients, small: bool) -> None:
    operands = gradients.operands
    for launch, delivery in plans.input_gradients(call, small, gradients.described):
        maps, addends, partials = gradients.pointers(delivery)
        summed = _present([operands[part].x for part in delivery.merges])
        launch(weight, dy, maps, addends, summed, summed and _pointers(operands)[1], partials)
        gradients.merge(delivery, partials)


def convolve_backward(
    operands: Sequence[Operand],
    joined: Tensor | None,
    weight: Tensor,
    geometry: Geometry,
    shares: Sequence[OutputGrad],
    requests: Sequence[InputGradRequest | None],
    needs_weight: bool,
    strategy: Strategy | None = None,
) -> tuple[list[Tensor | None], Tensor | None]:
    call, needs_input = _call(operands, weight, geometry), any(requests)
    strategy = strategy or plans.backward_strategies(call, joined is not None, needs_input, needs_weight)[0]
    gradients = _Gradients(operands, requests)
    if needs_input:
        weight = _channels_last(weight)
    if strategy.dy == "kept":
        return gradients.maps, _weight_gradient(call, operands, weight, None, shares, gradients)

    is_separate, grad_weight = strategy.dy == "separate", None
    dy = _new_dy(shares, call.outputs, is_separate) if is_separate or needs_input else None
    if needs_weight:
        if joined is None and strategy.joins:
            joined = _join(call, operands)
        sources = operands if joined is None else [Operand(joined)]
        own_call = call if joined is None else _call(sources, weight, geometry)
        grad_weight = _weight_gradient(own_call, sources, weight, dy, None if is_separate else shares, None)
    if needs_input:
        assert dy is not None
        _input_gradients(call, weight, dy, gradients, strategy.small)
    return gradients.maps, grad_weight
