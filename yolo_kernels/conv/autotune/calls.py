"""A convolver's three calls as values, which can be told apart, and repeated without harm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.arguments import RunningStatistics
from ...kernels.convolver import Geometry, InputGradRequest, Operand, OutputGrad, OutputGroup, Result


class Inference(NamedTuple):
    operands: Sequence[Operand]
    weight: Tensor
    geometry: Geometry
    results: Sequence[Result]

    method = "convolve"  # type: ignore[misc]

    def details(self) -> tuple[Any, ...]:
        """What tells it from other calls on the same operands, at any size."""
        return tuple(
            [
                (out.shape[1], out.stride(3), norm.activation, added is None)
                for out, norm, added in self.results
            ]
        )

    def strategies(self, kernels: Any) -> Sequence[Any]:
        return kernels.forward_strategies(*self[:3])

    def scratch(self) -> "Inference":
        """The same call, writing to new memory."""
        return self._replace(results=[own._replace(out=alike(own.out)) for own in self.results])

    def outcome(self, _: None) -> list[Tensor | None]:
        """All that it wrote, given what it returned."""
        return [result.out for result in self.results]


class Training(NamedTuple):
    operands: Sequence[Operand]
    weight: Tensor
    geometry: Geometry
    shares: Sequence[OutputGroup]

    method = "convolve_with_stats"  # type: ignore[misc]

    def details(self) -> tuple[Any, ...]:
        return tuple([(channels, running is None) for channels, _, running in self.shares])

    def strategies(self, kernels: Any) -> Sequence[Any]:
        return kernels.forward_strategies(*self[:3])

    def scratch(self) -> "Training":
        shares = []
        for channels, norm, running in self.shares:
            if running:
                mean, variance, *copies = _copies(norm.mean, norm.variance, *running[:3])
                norm, running = (
                    norm._replace(mean=mean, variance=variance),
                    RunningStatistics._make((*copies, running.momentum)),
                )
            shares.append(OutputGroup(channels, norm, running))
        return self._replace(shares=shares)

    def outcome(self, returned: tuple[Tensor, Tensor | None]) -> list[Tensor | None]:
        measured = ((norm.mean, norm.variance, *running[:3]) for _, norm, running in self.shares if running)
        return [returned[0], *(vector for vectors in measured for vector in vectors)]


class Backward(NamedTuple):
    operands: Sequence[Operand]
    joined: Tensor | None
    weight: Tensor
    geometry: Geometry
    shares: Sequence[OutputGrad]
    requests: Sequence[InputGradRequest | None]
    needs_weight: bool

    method = "convolve_backward"  # type: ignore[misc]

    def details(self) -> tuple[Any, ...]:
        return (
            self.joined is None,
            self.needs_weight,
            *[
                (x.shape[1], gradient.stride(3), norm.activation, count > 0)
                for x, gradient, norm, _, _, count in self.shares
            ],
            *[request and (request.addend is None, request.sums is None) for request in self.requests],
        )

    def strategies(self, kernels: Any) -> Sequence[Any]:
        return kernels.backward_strategies(*self[:4], self.requests, self.needs_weight)

    def scratch(self) -> "Backward":
        requests = [
            own and InputGradRequest(own.addend, own.sums and _copies(*own.sums)) for own in self.requests
        ]
        return self._replace(requests=requests)

    def outcome(self, returned: tuple[list[Tensor | None], Tensor | None]) -> list[Tensor | None]:
        sums = (torch.stack(request.sums) for request in self.requests if request and request.sums)
        return [*returned[0], returned[1], *sums]


Call = Inference | Training | Backward


def alike(x: Tensor, images: int | None = None) -> Tensor:
    """A new map with the same strides, which the same compiled kernel serves."""
    return x.new_empty_strided((images or len(x), *x.shape[1:]), x.stride())


def _copies(*vectors: Tensor | None) -> Any:
    return tuple(None if vector is None else vector.clone() for vector in vectors)
