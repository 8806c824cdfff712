"""The tree of all that a model has been seen to do. Each path from a root is one forward pass.

A call that was seen before at the same place costs one look-up: the checks of its arguments, its results'
shapes and the plans that follow are all cached on its node.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.torch_compat import storage_id
from .lowering import Schedule
from .operators import Call, Operator, Stock
from .rules import OUT_OF_PLACE, RULES, VIEWS, Value, Verdict, known
from .spec import Spec
from .work import multiply_adds, work_of

_MOST_BRANCHES = 16  # with more, some number among the arguments changes on every call


class Node:
    __slots__ = (
        "branches",
        "container",
        "cut",
        "depth",
        "new_specs",
        "next",
        "offsets",
        "operator",
        "overwrites",
        "parent",
        "schedule",
        "watched",
    )

    def __init__(self, parent: "Node | None" = None, operator: Operator | None = None) -> None:
        self.parent, self.operator = parent, operator
        self.depth: int = 0 if parent is None else parent.depth + (operator is not None)
        self.next: dict[Hashable, Node | None] = {}
        """None stands for a call that cannot be recorded."""
        self.branches = 0
        self.new_specs: Sequence[Spec] = ()
        """Of the slots that the operator added: tensors that it was the first to read, then its results."""
        self.container: Callable[[list[Any]], Any] | None = None
        self.overwrites = False
        self.offsets: Sequence[int] = ()
        self.schedule: Schedule | None = None
        """Where there is no operator: how to run those since the previous such node."""
        self.cut: tuple[int, ...] | None = None
        """The slots that were held when native code made the tape run here, inside `checkpoint`. The
        recomputation must do the same, even if that code only filled a cache and does not run again."""
        self.watched: Any = None
        """The `Session.epoch` in which the code after this node was seen to call no C++ extension."""

    def pending(self, start: "Node | None" = None) -> list[Operator]:
        """The operators since `start`, or since the last flush."""
        node, operators = self, []
        while node is not start and node.operator is not None and node.parent is not None:
            operators.append(node.operator)
            node = node.parent
        return operators[::-1]

    def flushed(self, specs: Sequence[Spec], held: Collection[int], parameters: Collection[int]) -> "Node":
        node = Node(self)
        node.schedule = Schedule(self.pending(), specs, held, parameters)
        return node

    def extended(self, call: Call, specs: Sequence[Spec], new_specs: Sequence[Spec]) -> "Node | None":
        """The node for a call that has not been made here before, if it can be recorded."""
        # A root branches for each size of image, and a head for each number of targets.
        if self.branches >= _MOST_BRANCHES and self.parent is not None and call.function is not known:
            return None
        overwrites = call.function in OUT_OF_PLACE or bool(dict(call.kwargs).get("inplace"))
        kwargs = tuple(item for item in call.kwargs if item[0] != "inplace")
        call = Call(OUT_OF_PLACE.get(call.function, call.function), call.args, kwargs)
        specs, sources = [*specs, *new_specs], call.slots()
        values = {slot: Value(slot, specs[slot]) for slot in sources}
        try:
            verdict: Verdict | None = call.apply(RULES[call.function], values)
            if verdict is not None and verdict.specs is None:
                verdict = _probed(verdict, call, values)
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError):
            return None  # run at once, a faulty call raises PyTorch's own error
        if verdict is None or verdict.specs is None:
            return None
        needs_grad = torch.is_grad_enabled() and any(specs[slot].requires_grad for slot in sources)
        results = [
            spec._replace(requires_grad=needs_grad and spec.dtype.is_floating_point) for spec in verdict.specs
        ]
        if overwrites and results != [specs[sources[0]]]:
            return None
        work = 0.0
        if call.function in VIEWS and isinstance(verdict.kind, Stock):
            call = _in_any_layout(call, bool(verdict.offsets))
        if not (verdict.offsets and isinstance(verdict.kind, Stock)):
            depth = multiply_adds(call.function.__name__, [specs[slot].shape for slot in sources])
            work = work_of([spec.shape for spec in results], depth)
        slots = range(len(specs), len(specs) + len(results))
        self.branches += 1
        node = Node(self, Operator(verdict.kind, call, sources, slots, results, work, self.depth))
        node.new_specs, node.overwrites = [*new_specs, *results], overwrites
        node.container, node.offsets = verdict.container, verdict.offsets
        return node


def _probed(verdict: Verdict, call: Call, values: dict[int, Value]) -> Verdict | None:
    """Run an operator once on uninitialised memory, for its results' shapes, strides and dtypes."""
    if not values or not all(spec.dtype.is_floating_point for _, spec in values.values()):
        return None  # `x * 1` and `x * 1.0` would differ in dtype, yet have equal keys
    probes = {
        slot: torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)
        for slot, (_, spec) in values.items()
    }
    result = call.apply(call.function, probes)
    results = [result] if isinstance(result, Tensor) else list(result)
    if any(out is probe or not out.numel() for out in results for probe in probes.values()):
        return None
    is_view = storage_id(results[0]) == storage_id(next(iter(probes.values())))
    return Verdict(
        verdict.kind,
        [*map(Spec.of, results)],
        None if isinstance(result, Tensor) else type(result),
        [int(out.storage_offset()) for out in results] if is_view else (),
    )


def _in_any_layout(call: Call, is_view: bool) -> Call:
    """In the kernels' layout, `view` may fail, and `reshape` may share memory where stock's would copy."""
    if is_view:
        return call._replace(function=Tensor.reshape) if call.function is Tensor.view else call

    @functools.wraps(call.function)
    def copying(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        out = call.function(x, *args, **kwargs)
        return out.clone() if storage_id(out) == storage_id(x) else out

    return call._replace(function=copying)
