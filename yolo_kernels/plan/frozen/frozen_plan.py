"""A plan whose weights never change, so that all the work on them is done once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...conv.arenas import Workspace
from ...conv.cpu import PrepackedCpuConv
from ...kernels.loading import Backend
from ...kernels.precision import cpu_precision, uses_amx
from ...runtime.dispatch import Op, is_traced
from ...runtime.normalization import NormActArgs
from ..bind import BoundPlan, Refusal, bind
from ..ir import Plan
from ..params import ConvParams, Params, norm_act_of
from ..passes.reference import evaluate
from ..run import infer, run
from ..steps import Convolve, admit
from .native_plan import NativePlan

_MOST_SHAPES = 64


def _snapshot(args: NormActArgs) -> NormActArgs:
    return NormActArgs._make(own.detach().clone() if isinstance(own, Tensor) else own for own in args)


def _folded(entry: ConvParams) -> ConvParams:
    """The same convolution with constant statistics multiplied into its weight, and all biases as one."""
    weight, bias, args = entry
    if args.training:  # batch statistics cannot be folded, and they cancel a bias
        return ConvParams(weight, None, _snapshot(args))
    precise, shift = torch.promote_types(weight.dtype, torch.float32), args.bias
    scale = weight.new_ones(len(weight), dtype=precise) if args.weight is None else args.weight.to(precise)
    if args.running_mean is not None and args.running_var is not None:
        scale = scale / (args.running_var.to(precise) + args.eps).sqrt()
        bias = -args.running_mean if bias is None else bias.to(precise) - args.running_mean
    if bias is not None:
        shift = bias * scale if shift is None else shift + bias * scale
    shift = None if shift is None else shift.to(weight.dtype, copy=True)
    folded = NormActArgs(bias=shift, act=args.act, negative_slope=args.negative_slope)
    return ConvParams((weight * scale[:, None, None, None]).to(weight.dtype), None, folded)


@torch.inference_mode(False)
@torch.no_grad()
def _frozen_params(plan: Plan, params: Params, dtype: torch.dtype | None) -> Params:
    """A folded copy, in which the first entry of each step holds the step's whole weight, channels-last.

    With a `dtype`, the weights are rounded to it after the folding, and the biases are not.
    """
    frozen = [_folded(entry) if isinstance(entry, ConvParams) else _snapshot(entry) for entry in params]
    for step in plan.steps:
        if isinstance(step, Convolve):
            own = {param: entry for param in step.entries if isinstance(entry := frozen[param], ConvParams)}
            weight = torch.cat([entry.weight for entry in own.values()]).to(dtype=dtype)
            for param, entry in own.items():
                frozen[param] = entry.norm_act
            first = step.params[0]
            frozen[first] = own[first]._replace(weight=weight.contiguous(memory_format=torch.channels_last))
    return frozen


def _runs_wholly_in(precision: torch.dtype, params: Params) -> bool:
    """Whether the plan's weights, inputs and outputs take that dtype too, as cuDNN and oneDNN need."""
    weight = next((entry.weight for entry in params if isinstance(entry, ConvParams)), None)
    if weight is None or weight.dtype != torch.float32 or any(norm_act_of(own).training for own in params):
        return False
    backend = Op.registry["batch_norm_act"].select(weight)
    if backend.cpu_conv is not None:
        return uses_amx(backend.cpu_conv, cpu_precision(backend.cpu_conv, precision))
    return backend.triton_conv is not None or not weight.is_cpu


class FrozenPlan:
    """A plan with a copy of its weights. It is called without autocast, from any number of threads.

    With a 16-bit `precision`, a float32 plan's products and inner maps have that dtype wherever it is faster.
    Its inputs and outputs may then have either dtype.
    """

    def __init__(self, plan: Plan, params: Params, precision: torch.dtype = torch.float32) -> None:
        cast = precision if precision != torch.float32 and _runs_wholly_in(precision, params) else None
        self._set(plan, _frozen_params(plan, params, cast), precision, cast)

    def _set(
        self,
        plan: Plan,
        params: Params,
        precision: torch.dtype = torch.float32,
        cast: torch.dtype | None = None,
    ) -> None:
        self.plan, self.params, self._precision, self._cast = plan, params, precision, cast
        self._convs: dict[Backend, PrepackedCpuConv] = {}
        self._on_cpu: dict[Any, BoundPlan | NativePlan] = {}

    def __getstate__(self) -> tuple[Any, ...]:
        return self.plan, self.params, self._precision, self._cast

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._set(*state)

    def __call__(
        self,
        inputs: Sequence[Tensor],
        memory: Workspace | None = None,
        lends: bool = False,
        may_round: bool = False,
    ) -> list[Tensor]:
        """The outputs, from plain PyTorch if the kernels refuse. With `lends`, they may be part of `memory`.

        `may_round` says that the caller would rather have outputs in the 16-bit precision.

        Raises:
            ValueError: The inputs do not fit the plan.
        """
        if self._cast is not None:
            inputs = [x.to(self._cast, memory_format=torch.channels_last) for x in inputs]
        backend = Op.registry["batch_norm_act"].select(inputs[0])
        key = (
            backend,
            is_autocast := torch.is_autocast_enabled("cpu"),
            may_round,
            *[None if is_traced(x) else (x.shape, x.dtype, x.device) for x in inputs],
        )
        if (runner := self._on_cpu.get(key)) is None:
            bound = bind(self.plan, self.params, inputs)
            if isinstance(bound, Refusal) and bound.is_invalid:
                raise ValueError(bound.reason)
            if isinstance(bound, Refusal):
                return evaluate(self.plan, self.params, inputs)
            if backend.cpu_conv is None or bound.schedule.takes_statistics or is_autocast:
                with torch.no_grad():
                    return run(bound, inputs)
            if len(self._on_cpu) >= _MOST_SHAPES:
                self._on_cpu.clear()
            dtype = bound.schedule.dtype
            inner = cpu_precision(backend.cpu_conv, self._precision) if dtype == torch.float32 else dtype
            precision = torch.float32 if inner == torch.float16 else inner
            conv = self._convs.setdefault(backend, PrepackedCpuConv(backend.cpu_conv, precision))
            schedule = replace(bound.schedule, convs=[conv, *bound.schedule.convs])
            native = NativePlan.build(bound, conv, inner, inner if may_round else dtype)
            runner = self._on_cpu[key] = native or bound._replace(schedule=schedule)
        if isinstance(runner, NativePlan):
            memory = memory or Workspace()
            return runner(inputs, memory, memory if lends else Workspace())
        with torch.no_grad():
            return [*infer(runner, runner.tensors | admit(runner, inputs)).values()]
