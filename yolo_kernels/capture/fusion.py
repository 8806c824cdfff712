"""The fusion passes. Each finds a pattern among the recorded operators, and makes it one group."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plan.params import ConvParams
from ..runtime.normalization import NormActArgs
from .operators import Activation, Concat, Conv, Kind, MaxPool, Norm, Operator, Stock
from .reductions import faster_reduction
from .spec import Spec


class Layer(NamedTuple):
    """A convolution, a BatchNorm and an activation, or any of them, in that order."""

    x: int
    conv: Conv | None = None
    norm: Norm | None = None
    activation: Activation | None = None

    def norm_act(self, values: Any) -> NormActArgs:
        _, name, slope = self.activation or (None, "none", 0.0)
        if (norm := self.norm) is None:
            return NormActArgs(act=name, negative_slope=slope)
        return NormActArgs(
            values.get(norm.running_mean),
            values.get(norm.running_var),
            values.get(norm.weight),
            values.get(norm.bias),
            norm.training,
            norm.momentum,
            norm.eps,
            name,
            slope,
            num_batches_tracked=values.get(norm.counter),
            process_group=norm.process_group,
        )

    def param_slots(self) -> list[int]:
        conv, norm = self.conv, self.norm
        slots = [conv.weight, conv.bias] if conv else []
        slots += [norm.running_mean, norm.running_var, norm.weight, norm.bias] if norm else []
        return [slot for slot in slots if slot is not None]

    def params(self, values: Any) -> ConvParams | NormActArgs:
        if (conv := self.conv) is None:
            return self.norm_act(values)
        return ConvParams(values[conv.weight], values.get(conv.bias), self.norm_act(values))


class Pyramid(NamedTuple):
    """A map and its max-pools, concatenated. SPPF pools the previous pool, and SPP the map."""

    x: int
    sizes: tuple[int, ...]
    is_chained: bool


class Group(NamedTuple):
    """Operators that run as one. Only the last one's results are seen outside."""

    kind: Kind | Layer | Pyramid
    operators: tuple[Operator, ...]

    @property
    def results(self) -> range:
        return self.operators[-1].results

    @property
    def sources(self) -> list[int]:
        inner = {slot for operator in self.operators for slot in operator.results}
        return list(
            dict.fromkeys(s for operator in self.operators for s in operator.sources if s not in inner)
        )


class _Graph:
    """The groups so far, by their first results, in the order in which they can run."""

    def __init__(self, operators: Sequence[Operator], specs: Sequence[Spec], wanted: Collection[int]) -> None:
        self.specs = specs
        self.groups: dict[int, Group] = {}
        self.readers = Counter(slot for operator in operators for slot in operator.sources)
        self.readers.update(wanted)

    def private(self, slot: int, readers: int = 1) -> Group | None:
        """The group that makes `slot`, if nothing reads it but the pattern that asks."""
        return self.groups.get(slot) if self.readers[slot] == readers else None

    def merge(self, kind: Any, parts: Sequence[Group], last: Group) -> Group:
        for part in parts:
            del self.groups[part.results[0]]
        return Group(kind, tuple(operator for part in (*parts, last) for operator in part.operators))


def _calls(group: Group | None, name: str) -> int | None:
    """The slot on which a group calls the function of this name, with default settings."""
    if group is None or len(group.operators) > 1:
        return None
    (operator,) = group.operators
    functions = [getattr(owner, name, None) for owner in (torch, Tensor, F)]
    is_match = (
        operator.call.function in functions and len(operator.call.args) == 1 and not operator.call.kwargs
    )
    return operator.sources[0] if is_match else None


def _spelled_out_activation(graph: _Graph, group: Group) -> Group:
    """`x * x.sigmoid()` is SiLU, and `x * F.softplus(x).tanh()` is Mish. Many forks write them so."""
    last = group.operators[-1]
    if last.call.function not in (torch.mul, Tensor.mul) or len(last.sources) != 2:
        return group
    for x, gate in (last.sources, last.sources[::-1]):
        producer, outer = graph.groups.get(x), graph.private(gate)
        if producer is None or outer is None or not isinstance(producer.kind, Layer):
            continue
        inner = graph.private(slot) if (slot := _calls(outer, "tanh")) is not None else None
        if _calls(outer, "sigmoid") == x:
            name, parts = "silu", [outer]
        elif inner is not None and _calls(inner, "softplus") == x:
            name, parts = "mish", [inner, outer]
        else:
            continue
        if last.specs[0] == producer.operators[-1].specs[0]:  # autocast runs softplus in float32
            graph.readers[x] -= 1
            return graph.merge(Activation(x, name), parts, group)
    return group


def _layer(graph: _Graph, group: Group) -> Group:
    kind = group.kind
    if isinstance(kind, Conv):
        return group._replace(kind=Layer(kind.x, conv=kind))
    if not isinstance(kind, Norm | Activation):
        return group
    field: dict[str, Any] = {"norm" if isinstance(kind, Norm) else "activation": kind}
    if (before := graph.private(kind.x)) and isinstance(layer := before.kind, Layer):
        has_room = layer.activation is None and (layer.norm is None or isinstance(kind, Activation))
        # Merging moves the BatchNorm to the activation's place, past any other user of its statistics.
        statistics = (
            (layer.norm.running_mean, layer.norm.running_var, layer.norm.counter) if layer.norm else ()
        )
        if has_room and all(graph.readers[slot] <= 1 for slot in statistics if slot is not None):
            return graph.merge(layer._replace(**field), [before], group)
    return group._replace(kind=Layer(kind.x, **field))


def _pyramid(graph: _Graph, group: Group) -> Group:
    if (
        not isinstance(group.kind, Concat)
        or len(set(parts := group.kind.parts)) != len(parts)
        or len(parts) < 2
    ):
        return group
    x, *pooled = parts
    for is_chained in (True, False):
        # In a chain, each pool but the last is also read by the next.
        pools: list[Any] = [graph.private(slot, 1 + (is_chained and slot != parts[-1])) for slot in pooled]
        sources = parts[:-1] if is_chained else [x] * len(pools)
        if all(
            pool and isinstance(pool.kind, MaxPool) and pool.kind.x == source
            for pool, source in zip(pools, sources, strict=True)
        ):
            return graph.merge(Pyramid(x, tuple(pool.kind.size for pool in pools), is_chained), pools, group)
    return group


def _reduction(graph: _Graph, group: Group) -> Group:
    last = group.operators[-1]
    if isinstance(group.kind, Stock) and len(last.sources) == 1:
        is_read = [bool(graph.readers[slot]) for slot in last.results]
        return group._replace(operators=(faster_reduction(last, graph.specs[last.sources[0]], is_read),))
    return group


def fuse(operators: Sequence[Operator], specs: Sequence[Spec], wanted: Collection[int]) -> list[Group]:
    """Group the operators. No slot in `wanted` disappears inside a group."""
    graph = _Graph(operators, specs, wanted)
    for operator in operators:
        group = Group(operator.kind, (operator,))
        for fusion in (_spelled_out_activation, _layer, _pyramid, _reduction):
            group = fusion(graph, group)
        graph.groups[operator.results[0]] = group
    return list(graph.groups.values())
