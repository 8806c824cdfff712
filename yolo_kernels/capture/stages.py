"""Runs groups of recorded operators: a row of them as one plan, or one of them by itself."""

import math
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import ops
from ..conv.cpu import takes_dtype
from ..kernels import loading
from ..plan.bind import Refusal, bind
from ..plan.builder import Builder
from ..plan.ir import Plan
from ..plan.run import run
from ..runtime.layout import prefers_channels_last
from .fusion import Group, Layer, Pyramid
from .operators import Channels, Concat, Known, Stock, Sum, Upsample
from .spec import Spec
from .work import Work

Values = dict[int, Tensor]

PLANNED_KINDS = (Layer, Pyramid, Sum, Concat, Channels, Upsample)

# In the half precisions that are left to it, oneDNN transposes the weights of each channels-last convolution.
# That is repaid from this many output values per weight, for models from YOLOv5s to YOLOv5x6.
_LEAST_VALUES_PER_WEIGHT = 0.75


# What is derived from a plan is cached by its identity, so all input sizes share one.
_shared_plans: weakref.WeakValueDictionary[Any, Plan] = weakref.WeakValueDictionary()


class Executor(Protocol):
    """Decides how plans run for one model."""

    recompute: bool | None

    def run_constant(self, stage: "PlanStage", values: Values) -> list[Tensor] | None:
        """The plan's outputs, if it can run on a frozen copy of its weights."""


class _ToChannelsLast(torch.autograd.Function):
    """Unlike `contiguous`, it gives the gradient back in the first layout, as stock's own operator would."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()


def _run_layer(layer: Layer, values: Values) -> Tensor:
    x, conv, args = values[layer.x], layer.conv, layer.norm_act(values)._asdict()
    if conv is None:
        return ops.batch_norm_act(x, **args)
    settings = {name: getattr(conv.geometry, name) for name in ("stride", "padding", "dilation", "groups")}
    if layer.norm is None:
        return ops.conv_bn_act(x, values[conv.weight], **args | {"bias": values.get(conv.bias)}, **settings)  # type: ignore[arg-type]
    if conv.bias is None:
        return ops.conv_bn_act(x, values[conv.weight], **args, **settings)
    return ops.batch_norm_act(torch.conv2d(x, values[conv.weight], values[conv.bias], **settings), **args)


class LoneStage:
    """One group outside any plan: on our op for it if there is one, otherwise on PyTorch's operators."""

    def __init__(self, group: Group, specs: Sequence[Spec]) -> None:
        self.group, self.sources, self.results = group, group.sources, list(group.results)
        kind = group.kind
        is_product = group.operators[0].call.function.__name__.strip("_") in ("matmul", "linear")
        is_pointwise = isinstance(kind, Stock | Sum) and not is_product
        self._maps = [slot for slot in self.sources if is_pointwise and specs[slot].is_map]
        self._is_layer = isinstance(kind, Layer) and bool(kind.norm or (kind.conv and kind.activation))
        self.reason: str | None = None
        if isinstance(kind, Stock):
            self.reason = kind.reason
        elif not (self._is_layer or isinstance(kind, Pyramid | Known | Channels)):
            name = group.operators[0].call.function.__name__
            self.reason = f"{name} has nothing beside it to be fused with"

    def run(self, values: Values, _: Executor) -> None:
        kind: Any = self.group.kind
        if self._is_layer:
            values[self.results[0]] = _run_layer(kind, values)
        elif isinstance(kind, Pyramid):
            x, sizes = values[kind.x], kind.sizes
            is_sppf = kind.is_chained and len(set(sizes)) == 1
            if is_sppf or not kind.is_chained:
                values[self.results[0]] = (
                    ops.sppf_pool(x, sizes[0], len(sizes)) if is_sppf else ops.spp_pool(x, sizes)
                )
            else:
                self.run_as_written(values)
        else:
            self.run_as_written(values, self._in_one_layout(values) if len(self._maps) > 1 else {})

    def run_as_written(self, values: Values, replacements: Values | None = None) -> None:
        if not replacements and len(operators := self.group.operators) == 1:
            return operators[0].run(values)
        own = {slot: values[slot] for slot in self.sources} | (replacements or {})
        for recorded in self.group.operators:
            recorded.run(own)
        values.update((slot, own[slot]) for slot in self.results)

    def _in_one_layout(self, values: Values) -> Values:
        """PyTorch's pointwise operators are many times slower on maps of mixed layouts."""
        planar = [slot for slot in self._maps if not prefers_channels_last(values[slot])]
        is_mixed = len(planar) < len(self._maps)
        return {slot: _ToChannelsLast.apply(values[slot]) for slot in planar if is_mixed}

    def work(self) -> Iterator[tuple[int, Work]]:
        return ((recorded.position, Work(recorded.work, self.reason)) for recorded in self.group.operators)


class PlanStage:
    """A row of groups as one plan. `wanted` holds the slots that are read after it."""

    def __init__(self, groups: Sequence[Group], specs: Sequence[Spec], wanted: Collection[int]) -> None:
        self.layers = [group.kind for group in groups if isinstance(group.kind, Layer)]
        self._alone = [LoneStage(group, specs) for group in groups]
        made = {slot: group for group in groups for slot in group.results}
        read = dict.fromkeys(slot for group in groups for slot in group.sources)
        self.sources = [slot for slot in read if slot not in made]
        # If no result is used, the layers must still update their running statistics.
        self.results = [slot for slot in made if slot in wanted] or [groups[-1].results[0]]
        self.inputs: list[int] = []
        built = self._build(groups, specs)
        widths = tuple(specs[slot].shape[1] for slot in (*self.inputs, *made))
        self.structure = (
            tuple((type(group.kind), group.kind, group.results) for group in groups),
            tuple(self.results),
            widths,
        )
        """Equal for stages that differ only in their batch and image sizes."""
        self.plan = _shared_plans.setdefault(self.structure, built)
        self.params = [slot for layer in self.layers for slot in layer.param_slots()]
        self._dtypes = [specs[slot].dtype for slot in self.results]
        self._refusal: str | None = None

        layer_specs = [specs[group.results[0]] for group in groups if isinstance(group.kind, Layer)]
        is_cpu = specs[self.inputs[0]].device.type == "cpu"
        kernels = loading.cpu().cpu_conv
        self._has_cpu_kernels = is_cpu and all(
            spec.dtype == torch.float32 or takes_dtype(kernels, spec.dtype) for spec in layer_specs
        )
        weights = sum(math.prod(specs[layer.conv.weight].shape) for layer in self.layers if layer.conv)
        outputs = sum(math.prod(spec.shape) for spec in layer_specs)
        is_small = is_cpu and not self._has_cpu_kernels and outputs < _LEAST_VALUES_PER_WEIGHT * weights
        self._gains = len(groups) > 1 and not is_small  # `conv_bn_act` judges a single layer by itself
        self._ran_alone = False

    def _build(self, groups: Sequence[Group], specs: Sequence[Spec]) -> Plan:
        builder, made = Builder(), {}
        updates = Counter(layer.norm.running_mean for layer in self.layers if layer.norm)
        del updates[None]

        def read(slot: int) -> Any:
            if slot not in made:
                self.inputs.append(slot)
                made[slot] = builder.input(specs[slot].shape[1])
            return made[slot]

        for group in groups:
            result = group.results[0]
            match group.kind:
                case Layer(x, None):
                    made[result] = builder.normalize(read(x))
                case Layer(x, conv, norm) if conv is not None:
                    # Merging reorders layers. A BatchNorm that runs twice must update in order, and all ranks
                    # must all-reduce in one order, even one whose batch is empty and which runs no plan.
                    may_merge = norm is None or (
                        norm.process_group is None and updates[norm.running_mean] < 2
                    )
                    made[result] = builder.convolve(read(x), conv.geometry, specs[result].shape[1], may_merge)
                case Pyramid(x, sizes, is_chained):
                    made[result] = builder.pool(read(x), sizes, is_chained)
                case Sum(first, second):
                    made[result] = builder.add(read(first), read(second))
                case Concat(parts):
                    made[result] = builder.concatenate([read(part) for part in parts])
                case Upsample(x, scale):
                    made[result] = builder.upsample(read(x), scale)
                case Channels(x, ranges):
                    for slot, (start, stop) in zip(group.results, ranges, strict=True):
                        made[slot] = builder.channels(read(x), start, stop)
        return builder.finish([made[slot] for slot in self.results])

    def run(self, values: Values, executor: Executor) -> None:
        outputs = executor.run_constant(self, values)
        if outputs is None and (self._gains or executor.recompute):
            inputs = [values[slot] for slot in self.inputs]
            bound = bind(self.plan, [layer.params(values) for layer in self.layers], inputs)
            if isinstance(bound, Refusal):
                self._refusal = bound.reason
            else:
                # With our convolutions on a CPU, recomputing costs no time.
                outputs = run(
                    bound, inputs, self._has_cpu_kernels if executor.recompute is None else executor.recompute
                )
        self._ran_alone = outputs is None
        if outputs is None:
            self._run_alone(values, executor)
            return
        for slot, out, dtype in zip(self.results, outputs, self._dtypes, strict=True):
            values[slot] = out if out.dtype == dtype else out.to(dtype)

    def _run_alone(self, values: Values, executor: Executor) -> None:
        own = {slot: values[slot] for slot in self.sources}
        for stage, finished in zip(self._alone, last_reads(self._alone, self.results), strict=True):
            stage.run(own, executor)
            for slot in finished:
                del own[slot]
        values.update((slot, own[slot]) for slot in self.results)

    def work(self) -> Iterator[tuple[int, Work]]:
        for stage in self._alone:
            for position, (amount, reason) in stage.work():
                yield position, Work(amount, self._refusal or reason if self._ran_alone else None)


def last_reads(steps: Sequence[Any], kept: Collection[int]) -> list[list[int]]:
    """For each step, the slots that are of no more use after it."""
    last = {slot: index for index, step in enumerate(steps) for slot in (*step.results, *step.sources)}
    finished: list[list[int]] = [[] for _ in steps]
    for slot, index in last.items():
        if slot not in kept:
            finished[index].append(slot)
    return finished
