"""A plan whose weights never change, so that all the work on them is done once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...conv.arenas import Workspace
from ...conv.cpu import PrepackedCpuConv
from ...kernels.loading import Backend
from ...runtime.dispatch import Op, is_traced
from ...runtime.normalization import NormActArgs
from ..bind import BoundPlan, Refusal, bind
from ..ir import Plan
from ..params import ConvParams, Params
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
def _frozen_params(plan: Plan, params: Params) -> Params:
    """A folded copy, in which the first entry of each step holds the step's whole weight, channels-last."""
    frozen = [_folded(entry) if isinstance(entry, ConvParams) else _snapshot(entry) for entry in params]
    for step in plan.steps:
        if isinstance(step, Convolve):
            own = {param: entry for param in step.entries if isinstance(entry := frozen[param], ConvParams)}
            weight = torch.cat([entry.weight for entry in own.values()])
            for param, entry in own.items():
                frozen[param] = entry.norm_act
            first = step.params[0]
            frozen[first] = own[first]._replace(weight=weight.contiguous(memory_format=torch.channels_last))
    return frozen


class FrozenPlan:
    """A plan with a copy of its weights. It is called without autocast, from any number of threads."""

    def __init__(self, plan: Plan, params: Params) -> None:
        self._set(plan, _frozen_params(plan, params))

    def _set(self, plan: Plan, params: Params) -> None:
        self.plan, self.params = plan, params
        self._convs: dict[Backend, PrepackedCpuConv] = {}
        self._on_cpu: dict[Any, BoundPlan | NativePlan] = {}

    def __getstate__(self) -> tuple[Plan, Params]:
        return self.plan, self.params

    def __setstate__(self, state: tuple[Plan, Params]) -> None:
        self._set(*state)

    def __call__(
        self, inputs: Sequence[Tensor], memory: Workspace | None = None, lends: bool = False
    ) -> list[Tensor]:
        """The outputs, from plain PyTorch if the kernels refuse. With `lends`, they may be part of `memory`.

        Raises:
            ValueError: The inputs do not fit the plan.
        """
        backend = Op.registry["batch_norm_act"].select(inputs[0])
        key = (
            backend,
            torch.is_autocast_enabled("cpu"),
            *[None if is_traced(x) else (x.shape, x.dtype, x.device) for x in inputs],
        )
        if (runner := self._on_cpu.get(key)) is None:
            bound = bind(self.plan, self.params, inputs)
            if isinstance(bound, Refusal) and bound.is_invalid:
                raise ValueError(bound.reason)
            if isinstance(bound, Refusal):
                return evaluate(self.plan, self.params, inputs)
            if backend.cpu_conv is None or bound.schedule.takes_statistics:
                with torch.no_grad():
                    return run(bound, inputs)
            if len(self._on_cpu) >= _MOST_SHAPES:
                self._on_cpu.clear()
            conv = self._convs.setdefault(backend, PrepackedCpuConv(backend.cpu_conv))
            schedule = replace(bound.schedule, convs=[conv, *bound.schedule.convs])
            runner = self._on_cpu[key] = NativePlan.build(bound, conv) or bound._replace(schedule=schedule)
        if isinstance(runner, NativePlan):
            memory = memory or Workspace()
            return runner(inputs, memory, memory if lends else Workspace())
        with torch.no_grad():
            return [*infer(runner, runner.tensors | admit(runner, inputs)).values()]
