"""The three calls of a convolution back end as values, which the tuner can compare and repeat.

The fields of each are the arguments of the `ConvBackend` method that its `run` calls.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...kernels import allocation
from ...kernels.convolver import Geometry, InputGradRequest, Operand, OutputGrad, OutputGroup, Result
from ...kernels.interfaces import TritonConvKernels
from ..aten import AtenConv


class Strategy(Protocol):
    """One way for the Triton kernels to run a call. Its `repr` names it in the cache of times."""

    @property
    def small(self) -> bool:
        """Whether it uses smaller tiles, to fill the GPU when there are few pixels."""


Candidate = Strategy | None
"""None stands for cuDNN between our BatchNorm kernels."""


class Inference(NamedTuple):
    operands: Sequence[Operand]
    weight: Tensor
    geometry: Geometry
    results: Sequence[Result]

    def run(self, kernels: TritonConvKernels, candidate: Candidate) -> Tensor | None:
        if candidate is None:
            return AtenConv(kernels).convolve(*self)
        kernels.convolve(*self, candidate)
        return None

    def strategies(self, kernels: TritonConvKernels) -> Sequence[Strategy]:
        return kernels.forward_strategies(self.operands, self.weight, self.geometry)

    def details(self) -> Hashable:
        """What distinguishes this call from others on the same operands, whatever the batch and image."""
        return tuple(
            [
                (result.out.shape[1], result.out.stride(3), result.norm.activation, result.residual is None)
                for result in self.results
            ]
        )

    def scratch(self) -> "Inference":
        """The same call, but writing to new memory."""
        return self._replace(results=[result._replace(out=alike(result.out)) for result in self.results])

    def outputs(self, returned: Tensor | None) -> list[Tensor | None]:
        """Everything that `run` computed."""
        return [result.out for result in self.results]


class Training(NamedTuple):
    operands: Sequence[Operand]
    weight: Tensor
    geometry: Geometry
    groups: Sequence[OutputGroup]

    def run(self, kernels: TritonConvKernels, candidate: Candidate) -> tuple[Tensor, Tensor | None]:
        if candidate is None:
            return AtenConv(kernels).convolve_with_stats(*self)
        return kernels.convolve_with_stats(*self, candidate)

    def strategies(self, kernels: TritonConvKernels) -> Sequence[Strategy]:
        return kernels.forward_strategies(self.operands, self.weight, self.geometry)

    def details(self) -> Hashable:
        return tuple([(group.channels, group.running is None) for group in self.groups])

    def scratch(self) -> "Training":
        return self._replace(groups=[_with_own_statistics(group) for group in self.groups])

    def outputs(self, returned: tuple[Tensor, Tensor | None]) -> list[Tensor | None]:
        convolved, _ = returned
        outputs: list[Tensor | None] = [convolved]
        for _, norm, running in self.groups:
            if running:
                outputs += norm.mean, norm.variance, running.mean, running.variance, running.batches
        return outputs


class Backward(NamedTuple):
    operands: Sequence[Operand]
    joined: Tensor | None
    weight: Tensor
    geometry: Geometry
    groups: Sequence[OutputGrad]
    requests: Sequence[InputGradRequest | None]
    needs_weight: bool

    def run(
        self, kernels: TritonConvKernels, candidate: Candidate
    ) -> tuple[list[Tensor | None], Tensor | None]:
        if candidate is None:
            return AtenConv(kernels).convolve_backward(*self)
        return kernels.convolve_backward(*self, candidate)

    def strategies(self, kernels: TritonConvKernels) -> Sequence[Strategy]:
        return kernels.backward_strategies(
            self.operands, self.joined, self.weight, self.geometry, self.requests, self.needs_weight
        )

    def details(self) -> Hashable:
        return (
            self.joined is None,
            self.needs_weight,
            *[
                (group.x.shape[1], group.grad_out.stride(3), group.norm.activation, group.count > 0)
                for group in self.groups
            ],
            *[request and (request.addend is None, request.sums is None) for request in self.requests],
        )

    def scratch(self) -> "Backward":
        requests = [
            request and request._replace(sums=request.sums and (*map(_copy, request.sums),))
            for request in self.requests
        ]
        return self._replace(requests=requests)

    def outputs(self, returned: tuple[list[Tensor | None], Tensor | None]) -> list[Tensor | None]:
        grad_inputs, grad_weight = returned
        sums = [torch.stack(request.sums) for request in self.requests if request and request.sums]
        return [*grad_inputs, grad_weight, *sums]


Call = Inference | Training | Backward


def output_pixels(call: Call) -> int:
    """Of one image."""
    x, _, scale = call.operands[0]
    rows, columns = call.geometry.output_size(scale * x.shape[2], scale * x.shape[3])
    return rows * columns


def alike(x: Tensor, images: int | None = None) -> Tensor:
    """A new map with the strides and alignment of `x`, so that the same compiled kernel serves both."""
    shape, offset = (images or len(x), *x.shape[1:]), x.data_ptr() % 16 // x.element_size()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, x.stride(), strict=True))
    return allocation.empty(x, (offset + extent,)).as_strided(shape, x.stride(), offset)


def _copy(vector: Tensor | None) -> Any:
    return None if vector is None else vector.clone()


def _with_own_statistics(group: OutputGroup) -> OutputGroup:
    channels, norm, running = group
    if running is None:
        return group
    return OutputGroup(
        channels,
        norm._replace(mean=_copy(norm.mean), variance=_copy(norm.variance)),
        running._replace(
            mean=_copy(running.mean), variance=_copy(running.variance), batches=_copy(running.batches)
        ),
    )
