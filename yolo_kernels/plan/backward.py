"""One backward pass of a plan, a step at a time from the last."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from ..conv import operands as maps
from ..kernels.arguments import Normalization
from ..kernels.convolver import InputGradRequest, Operand, OutputGrad, new_map
from ..reference.batch_norm_act import ACTIVATIONS
from ..runtime.layout import conform
from ..runtime.normalization import NormActArgs, empty_sums, values_per_channel
from ..runtime.sync_batch_norm import all_reduce_sums
from .bind import BoundPlan
from .forward import Kept
from .ir import Add, Convolve, Input, Pool
from .params import merged


class Backward:
    """`needs` holds the maps whose gradients are wanted, and `kept(index)` gives what a step kept."""

    def __init__(
        self, job: BoundPlan, needs: Collection[int], totals: dict[int, Tensor], kept: Callable[[int], Kept]
    ) -> None:
        self.job, self.needs, self.totals, self.kept = job, needs, totals, kept
        self.gradients: dict[int, Tensor] = {}
        self.sums: dict[int, tuple[Tensor, Tensor]] = {}
        self.operands: dict[int, Operand] = {}

    def contribute(self, map: int, gradient: Tensor) -> None:
        """Gradients may share memory, so none is changed in place."""
        if map in self.needs:
            gradient = conform(gradient, True)
            self.gradients[map] = self.gradients[map] + gradient if map in self.gradients else gradient

    def run(self, index: int) -> Sequence[Tensor | None] | None:
        """The gradients of the step's input or of its units' parameters, unless no gradient reached it."""
        step, result = self.job.plan.steps[index], None
        if any(map in self.gradients for map in step.outputs):
            if isinstance(step, Convolve):
                result = self._convolve(index, step)
            elif isinstance(step, Input):
                result = [self.gradients.pop(step.outputs[0])]
            else:
                self._derived(index, self.gradients.pop(step.outputs[0]))
        for map in step.outputs:
            self.operands.pop(map, None)
        return result

    def _derived(self, index: int, gradient: Tensor) -> None:
        job, step = self.job, self.job.plan.steps[index]
        if isinstance(step, Add):
            parts: Sequence[Tensor] = gradient, gradient
        elif isinstance(step, Pool):
            parts = [new_map(gradient, job.shapes[step.sources[0].map])]
            job.kernels.pool_backward(
                gradient, parts[0], *self.kept(index).rest, True, step.sizes, step.chained
            )
        else:
            parts = maps.split(gradient, [job.shapes[source.map][1] for source in step.sources])
        for (map, scale), part in zip(step.sources, parts, strict=True):
            self.contribute(map, maps.shrunk(part, scale))

    def _convolve(self, index: int, step: Convolve) -> list[Tensor | None]:
        job, kept = self.job, self.kept(index)
        reached = [map in self.gradients for map in step.outputs]
        shares, affine = zip(*(self._share(map) for map in step.outputs), strict=True)
        requests = [self._request(index, source.map) for source in step.sources]
        needs_weight = any(job.units[unit].weight.requires_grad for unit in step.units)
        grad_weights: Sequence[Tensor | None] = [None] * len(shares)
        if needs_weight or any(requests):
            operands = [self._operand(map)._replace(scale=scale) for map, scale in step.sources]
            weights: Any = kept.rest[4 * len(shares) :]
            gradients, grad_weight = job.convolver.convolve_backward(
                operands,
                kept.joined,
                merged(weights, job.dtype),
                step.geometry,
                shares,
                requests,
                needs_weight,
            )
            for source, gradient in zip(step.sources, gradients, strict=True):
                if gradient is not None:
                    self.gradients[source.map] = gradient
            if grad_weight is not None:
                widths = [share.x.shape[1] for share in shares]
                grad_weights = grad_weight.split_with_sizes(widths) if len(widths) > 1 else [grad_weight]
        units = zip(reached, grad_weights, affine, strict=True)
        return [
            gradient if is_reached else None
            for is_reached, first, rest in units
            for gradient in (first, *rest)
        ]

    def _share(self, map: int) -> tuple[OutputGrad, tuple[Tensor | None, Tensor | None]]:
        """A convolution's output with its gradient, and the gradients of its weight and bias."""
        (x, norm, _), block = self._operand(map), self._block(map)
        assert norm is not None and block is not None
        gradient = self.gradients.pop(map) if map in self.gradients else new_map(x, x.shape).zero_()
        if not _needs_sums(block):
            return OutputGrad(x, gradient, norm, None, None, 0), (None, None)
        if (sums := self.sums.pop(map, None)) is None:
            sums = empty_sums(x)
            self.job.kernels.batch_norm_backward(x, gradient, None, True, norm, True, *sums, 0)
        if map in self.totals:
            return OutputGrad(
                x, gradient, norm, *all_reduce_sums(*sums, self.totals[map], block.process_group), 1
            ), sums
        return OutputGrad(x, gradient, norm, *sums, values_per_channel(x) if block.training else 0), sums

    def _request(self, index: int, map: int) -> InputGradRequest | None:
        """A map's first reader is the last to add to its gradient, and so can take the sums as well."""
        if map not in self.needs:
            return None
        block = self._block(map)
        if block and _needs_sums(block) and self.job.plan.readers[map][0] == index:
            self.sums[map] = empty_sums(self._operand(map).x)
        return InputGradRequest(self.gradients.pop(map, None), self.sums.get(map))

    def _block(self, map: int) -> NormActArgs | None:
        step = self.job.plan.steps[self.job.plan.producers[map]]
        if not isinstance(step, Convolve):
            return None
        return self.job.units[step.units[step.outputs.index(map)]].block

    def _operand(self, map: int) -> Operand:
        """A map as the forward pass read it."""
        if map not in self.operands:
            job, index = self.job, self.job.plan.producers[map]
            step, (out, _, rest) = job.plan.steps[index], self.kept(index)
            if out is None:
                out = job.derive(
                    step, [self._operand(map)._replace(scale=scale) for map, scale in step.sources]
                )
            parts = maps.split(out, [job.shapes[output][1] for output in step.outputs])
            for share, (output, part) in enumerate(zip(step.outputs, parts, strict=True)):
                norm = None
                if block := self._block(output):
                    scalars = block.eps, ACTIVATIONS.index(block.act), block.negative_slope
                    norm = Normalization._make((*rest[4 * share : 4 * share + 4], *scalars))
                self.operands[output] = Operand(part, norm)
        return self.operands[map]


def _needs_sums(block: NormActArgs) -> bool:
    return block.training or any(tensor is not None and tensor.requires_grad for tensor in block[2:4])
