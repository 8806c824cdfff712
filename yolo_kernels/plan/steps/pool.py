"""A feature map and its max-pools of stride 1, concatenated, as in SPP and SPPF."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ...kernels.arguments import POOL_LARGEST_KERNEL
from ...kernels.convolver import new_map
from ...reference import pool as reference
from ...runtime.dispatch import Op
from ...runtime.pooling import empty_positions
from ..bind import BoundPlan, NoKernelError
from ..ir import Key, Plan, Size, Step
from ..native import NativeBuilder, PoolStep
from ..params import Params
from ..passes.backward import Backward
from ..passes.base import Pass
from ..passes.forward import Forward
from ..passes.reference import Reference


@dataclass(frozen=True, eq=False)
class Pool(Step):
    sizes: tuple[int, ...]
    chained: bool

    def size(self, size: Size, plan: Plan, params: Params, inputs: Sequence[Tensor]) -> Size:
        has_kernel = all(own % 2 and 0 < own <= POOL_LARGEST_KERNEL for own in self.sizes)
        if not (self.sizes and has_kernel and Op.registry["pool"].kernels(inputs[0])):
            raise NoKernelError(f"there is no kernel for max-pools of the sizes {self.sizes}")
        return size

    def _pooled(self, run: Pass, x: Tensor, positions: Tensor | None) -> Tensor:
        images, channels, height, width = x.shape
        out = new_map(x, (images, channels * (1 + len(self.sizes)), height, width))
        run.kernels.pool_forward(x, out, positions, True, self.sizes, self.chained)
        return out

    def compute(self, run: Pass) -> Tensor:
        return self._pooled(run, run.joined(self), None)

    def forward(self, run: Forward) -> None:
        x = run.joined(self)
        positions = run.tensors["positions", self.outputs[0]] = empty_positions(x, len(self.sizes))
        run.tensors[self.result] = self._pooled(run, x, positions)

    def saves(self, bound: BoundPlan, recompute: bool) -> tuple[Iterable[Key], Iterable[int]]:
        return [("positions", self.outputs[0])], ()

    def stock_saves_input(self, bound: BoundPlan, needs: Collection[int]) -> bool:
        return True

    def backward(self, run: Backward) -> None:
        gradient, positions = run.result_gradient(self), run.tensors["positions", self.outputs[0]]
        images, channels, height, width = gradient.shape
        grad_x = new_map(gradient, (images, channels // (1 + len(self.sizes)), height, width))
        run.kernels.pool_backward(gradient, grad_x, positions, True, self.sizes, self.chained)
        run.distribute(self, grad_x)

    def reference(self, run: Reference) -> Tensor:
        return reference.pool(run.joined(self), self.sizes, self.chained)

    def emit(self, native: NativeBuilder) -> bool:
        x, out = native.concatenated(self), native.destination(self.outputs)
        native.steps.append(PoolStep(native.use(x), native.use(out), self.sizes, self.chained))
        return True
