"""The `ConvBackend` of convolver.py in Triton, for the calls that `supports` accepts.

Each function describes its call, looks up the plan for it, allocates and launches. A call may be given one of
its strategies. Without one, it takes the first.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import devices
from ...allocation import empty
from ...arguments import Normalization
from ...convolver import (
    POINTWISE,
    Geometry,
    InputGradRequest,
    Operand,
    OutputGrad,
    OutputGroup,
    Result,
    convolved_gradient,
    new_map,
)
from ..batch_norm.launchers import batch_norm_backward, batch_norm_forward
from ..feature_map import pixel_step
from ..normalization import is_folded, settings_of, vectors_of
from . import plans
from .call import Call, Layout, PartSpec
from .plans import GroupSpec, OutputGradSpec, Reducing, RequestSpec, ResultSpec
from .tiling import Strategy

_MOST_NUMBERED = 2**30  # pixels and weights are numbered in 32 bits, with room for a tile's overhang
_NO_NORM = (None,) * 4


def _input_size(operands: Sequence[Operand]) -> tuple[int, int, int]:
    (images, _, height, width), scale = operands[0].x.shape, operands[0].scale
    return images, scale * height, scale * width


def supports(operands: Sequence[Operand], weight: Tensor, geometry: Geometry) -> bool:
    images, height, width = _input_size(operands)
    padded = images * (height + 2 * geometry.padding[0]) * (width + 2 * geometry.padding[1])
    sizes = weight.numel(), *geometry.output_size(height, width), *(own.x.numel() for own in operands)
    return (
        devices.capability(weight.device) >= 80  # on older GPUs, Triton uses no tensor cores
        and geometry.dilation == (1, 1)
        and geometry.groups == 1
        and (geometry == POINTWISE or all(operand.scale == 1 for operand in operands))
        and min(sizes) > 0
        and max(padded, weight.numel()) < _MOST_NUMBERED
    )


def _precision(weight: Tensor) -> str:
    """TF32 where torch's convolutions would use it. Otherwise three TF32 products make a float32 one."""
    if weight.dtype != torch.float32:
        return "ieee"
    cudnn: Any = torch.backends.cudnn
    return "tf32" if cudnn.conv.fp32_precision == "tf32" and not weight.is_cpu else "tf32x3"


def _layout(x: Tensor) -> Layout:
    return Layout(pixel_step(x.shape, x.stride()), x.data_ptr() & 15 == 0)


def _layout_if_any(x: Tensor | None) -> Layout | None:
    return None if x is None else _layout(x)


def _part(x: Tensor, norm: Normalization | None, scale: int = 1) -> PartSpec:
    return PartSpec(x.shape[1], settings_of(norm) if norm else None, scale)


def _call(operands: Sequence[Operand], weight: Tensor, geometry: Geometry) -> Call:
    parts = tuple([_part(operand.x, operand.norm, operand.scale) for operand in operands])
    layouts, size = tuple([_layout(operand.x) for operand in operands]), _input_size(operands)
    return Call(weight.device, weight.dtype, _precision(weight), geometry, len(weight), size, parts, layouts)


def _present(maps: Iterable[Tensor | None]) -> tuple[Tensor, ...] | None:
    return tuple([x for x in maps if x is not None]) or None


def _vectors(norms: Sequence[Normalization | None], folded: bool = False) -> tuple[Tensor | None, ...] | None:
    return sum([vectors_of(norm, folded) if norm else _NO_NORM for norm in norms], ()) if any(norms) else None


def _pointers(operands: Sequence[Operand]) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...] | None]:
    """The kernels' `operands` and `norms`."""
    return tuple([operand.x for operand in operands]), _vectors([operand.norm for operand in operands])


def _channels_last(weight: Tensor) -> Tensor:
    if weight.is_contiguous(memory_format=torch.channels_last):
        return weight
    return new_map(weight, weight.shape).copy_(weight)


def _new_partials(like: Tensor, plan: Reducing) -> Tensor | None:
    return plan.partials.allocate(like) if plan.merges else None


def _join(call: Call, operands: Sequence[Operand]) -> Tensor:
    shape, launch = plans.join(call)
    joined = new_map(operands[0].x, shape)
    first, *others = operands
    if first.norm and first.scale == 1 and not others:  # BatchNorm's own kernel is compiled already
        batch_norm_forward(first.x, None, joined, True, first.norm, None)
    else:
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
    """Settles the strategy of a forward call, and joins the operands if it says so."""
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
) -> Tensor | None:
    call, operands, strategy = _prepare(operands, weight, geometry, strategy)
    specs = [
        ResultSpec(_part(own.out, own.norm), _layout(own.out), _layout_if_any(own.residual))
        for own in results
    ]
    outs, norms = tuple([own.out for own in results]), [own.norm for own in results]
    folded, residuals = all(map(is_folded, norms)), _present([own.residual for own in results])
    launch = plans.inference(call, strategy.small, tuple(specs), folded)
    launch(_channels_last(weight), *_pointers(operands), outs, _vectors(norms, folded), residuals, None)
    return operands[0].x if strategy.joins else None


def convolve_with_stats(
    operands: Sequence[Operand],
    weight: Tensor,
    geometry: Geometry,
    groups: Sequence[OutputGroup],
    strategy: Strategy | None = None,
) -> tuple[Tensor, Tensor | None]:
    call, operands, strategy = _prepare(operands, weight, geometry, strategy)
    specs = [GroupSpec(own.channels, own.running.momentum if own.running else None) for own in groups]
    shape, plan = plans.training(call, strategy.small, tuple(specs))
    convolved, partials = new_map(weight, shape), _new_partials(weight, plan)
    plan.launch(_channels_last(weight), *_pointers(operands), (convolved,), None, None, partials)
    for index, merge in plan.merges.items():
        norm, running = groups[index].norm, groups[index].running
        assert partials is not None and running is not None
        merge(partials, norm.mean, norm.variance, running.mean, running.variance, running.batches)
    return convolved, operands[0].x if strategy.joins else None


class _InputGradients:
    """The operands' gradients, which one or more launches of a backward call fill."""

    def __init__(self, operands: Sequence[Operand], requests: Sequence[InputGradRequest | None]) -> None:
        self.operands = operands
        self.requests = {index: request for index, request in enumerate(requests) if request}
        self.specs = tuple(
            [own and RequestSpec(_layout_if_any(own.addend), bool(own.sums)) for own in requests]
        )
        self.maps = [
            request and new_map(operand.x, operand.x.shape)
            for request, operand in zip(requests, operands, strict=True)
        ]

    def pointers(self, served: Sequence[int]) -> tuple[tuple[Tensor, ...] | None, ...]:
        """The kernels' `gradients` and `addends`, for the operands with these indices."""
        addends = [self.requests[index].addend for index in served]
        return _present([self.maps[index] for index in served]), _present(addends)

    def merge_sums(self, plan: Reducing, partials: Tensor | None) -> None:
        for index, merge in plan.merges.items():
            norm, sums = self.operands[index].norm, self.requests[index].sums
            assert partials is not None and norm is not None and sums is not None
            merge(partials, norm.variance, *sums)


def _weight_gradient(
    call: Call,
    operands: Sequence[Operand],
    weight: Tensor,
    dy: Tensor | None,
    groups: Sequence[OutputGrad],
    gradients: _InputGradients | None,
) -> Tensor:
    """With no `groups`, the kernel reads `dy`. With `gradients`, it fills those as well."""
    specs = [
        OutputGradSpec(_part(own.x, own.norm), _layout(own.x), _layout(own.grad_out), own.count)
        for own in groups
    ]
    shape, plan = plans.weight_gradient(call, tuple(specs), gradients.specs if gradients else None)
    batch_norm = (
        _present([own.x for own in groups]),
        _present([own.grad_out for own in groups]),
        _vectors([own.norm for own in groups]),
        sum([(own.grad_weight, own.grad_bias) if own.count else (None, None) for own in groups], ()) or None,
    )
    dgrad = (weight, *gradients.pointers(list(gradients.requests))) if gradients else (None, None, None)
    by_program, partials = empty(weight, shape, torch.float32), _new_partials(weight, plan)
    plan.launch(by_program, dy, *_pointers(operands), *batch_norm, *dgrad, partials)
    if gradients:
        gradients.merge_sums(plan, partials)
    programs, *size = shape
    total = torch.sum(by_program, 0, out=empty(by_program, size)) if programs > 1 else by_program[0]
    return total.permute(0, 3, 1, 2)


def _input_gradients(call: Call, weight: Tensor, dy: Tensor, gradients: _InputGradients, small: bool) -> None:
    operands = gradients.operands
    for served, plan in plans.input_gradients(call, small, gradients.specs):
        summed, partials = _present([operands[index].x for index in plan.merges]), _new_partials(dy, plan)
        norms = summed and _vectors([operand.norm for operand in operands])
        plan.launch(weight, dy, *gradients.pointers(served), summed, norms, partials)
        gradients.merge_sums(plan, partials)


def convolve_backward(
    operands: Sequence[Operand],
    joined: Tensor | None,
    weight: Tensor,
    geometry: Geometry,
    groups: Sequence[OutputGrad],
    requests: Sequence[InputGradRequest | None],
    needs_weight: bool,
    strategy: Strategy | None = None,
) -> tuple[list[Tensor | None], Tensor | None]:
    call, needs_input = _call(operands, weight, geometry), any(requests)
    strategy = strategy or plans.backward_strategies(call, joined is not None, needs_input, needs_weight)[0]
    gradients = _InputGradients(operands, requests)
    if needs_input:
        weight = _channels_last(weight)
    if strategy.dy == "kept":
        return gradients.maps, _weight_gradient(call, operands, weight, None, groups, gradients)

    dy = grad_weight = None
    if strategy.dy == "separate":
        dy, groups = convolved_gradient(batch_norm_backward, groups), ()
    elif needs_input:
        dy = new_map(weight, call.output_shape())
    if needs_weight:
        if joined is None and strategy.joins:
            joined = _join(call, operands)
        sources = operands if joined is None else [Operand(joined)]
        own_call = call if joined is None else _call(sources, weight, geometry)
        grad_weight = _weight_gradient(own_call, sources, weight, dy, groups, None)
    if needs_input:
        assert dy is not None
        _input_gradients(call, weight, dy, gradients, strategy.small)
    return gradients.maps, grad_weight
