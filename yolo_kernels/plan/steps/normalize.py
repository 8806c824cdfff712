"""A BatchNorm, an activation or both, with no convolution before them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ...kernels.convolver import convolved_gradient
from ..bind import BoundPlan
from ..ir import Key, Plan, Size
from ..native import NativeBuilder
from ..params import Params, norm_act_of
from ..passes.backward import Backward
from ..passes.base import Pass
from ..passes.forward import Forward
from ..passes.inference import Inference
from ..passes.reference import Reference
from .norm_act import NormActStep


@dataclass(frozen=True, eq=False)
class Normalize(NormActStep):
    """In training its result is simply its input, on which the BatchNorm and activation are pending."""

    def size(self, size: Size, plan: Plan, params: Params, inputs: Sequence[Tensor]) -> Size:
        self.check_entries(size, plan, params, inputs[0].device)
        return size

    def compute(self, run: Pass) -> Tensor:
        return run.joined(self)

    def forward(self, run: Forward) -> None:
        x = run.tensors[self.result] = self.compute(run)
        self.prepare_statistics(run, x, for_backward=True)
        for piece, (_, norm, running) in zip(run.pieces(self, x), self.output_groups(run), strict=True):
            if running:
                run.kernels.batch_norm_forward(piece, None, None, True, norm, running)
        self.finish_statistics(run)

    def saves(self, bound: BoundPlan, recompute: bool) -> tuple[Iterable[Key], Iterable[int]]:
        return self.norm_keys(), self.outputs

    def stock_saves_input(self, bound: BoundPlan, needs: Collection[int]) -> bool:
        args = norm_act_of(bound.params[self.params[0]])
        return args.normalizes or args.act not in ("none", "relu")

    def backward(self, run: Backward) -> None:
        propagates = any(tensor_id in run.needs for tensor_id in self.reads)
        groups = self.output_grads(run, propagates)
        if propagates:
            run.distribute(self, convolved_gradient(run.kernels.batch_norm_backward, groups))

    def infer(self, run: Inference) -> None:
        x = self.compute(run)
        for output, piece, out in zip(
            self.outputs, run.pieces(self, x), run.destinations(self, x), strict=True
        ):
            run.kernels.batch_norm_forward(piece, None, out, True, self.norm(run, output), None)

    def reference(self, run: Reference) -> Tensor:
        return self.reference_norm_act(run, self.params[0], run.joined(self))

    def emit(self, native: NativeBuilder) -> bool:
        pieces = native.concatenated(self).split(native.plan.widths(self.outputs))
        for output, piece in zip(self.outputs, pieces, strict=True):
            native.elementwise(piece, native.destination([output]), norm=self.norm(native, output))
        return True
