"""Writes a recording out as a Python function. For one convolution on a GPU, that is about:

    def replay(given, stream):
        t0 = given['result', 4]; t1 = given['weight', 5]
        p0 = t0.data_ptr(); p1 = t1.data_ptr()
        if (p0 - 0 | p1 - 0) & 15: return None
        t2 = c0((16, 64, 80, 80), (409600, 1, 5120, 64), c1)
        p2 = t2.data_ptr()
        c2(stream, p1, (p0, p0 + 64), (p2,), None)
        return {('result', 6): t2}

A view that only launches use is never made: it becomes an offset from its owner's address.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_compat import raw_allocators
from ..ir import Key
from .recorder import Kind, Operation, Recorder, Variable, is_record, leaves

Replay = Callable[[dict[Key, Tensor], int], dict[Key, Tensor] | None]
"""It returns None, having done nothing, if an address is not aligned as it was for the compiled kernels."""

_ALIGNMENT = 16
_MOST_POOLED_BYTES, _POOLED_ALIGNMENT = 1 << 20, 512


class _Writer:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {"new": tuple.__new__}
        self.addressed: set[Variable] = set()
        """The tensors whose addresses are needed."""
        self._numbers: dict[Variable, int] = {}

    def name(self, variable: Variable, prefix: str = "t") -> str:
        return f"{prefix}{self._numbers.setdefault(variable, len(self._numbers))}"

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def address(self, variable: Variable) -> str:
        owner = variable.root
        self.addressed.add(owner)
        offset = variable.address - owner.address
        return f"{self.name(owner, 'p')} + {offset}" if offset else self.name(owner, "p")

    def expression(self, value: Any, leaf: Callable[[Variable], str]) -> str:
        if isinstance(value, Variable):
            return leaf(value)
        if value is None or type(value) in (int, bool):
            return repr(value)
        if not leaves(value, Variable):
            return self.constant(value)
        items = "".join(f"{self.expression(item, leaf)}, " for item in value)
        return f"new({self.constant(type(value))}, ({items}))" if is_record(value) else f"({items})"

    def statement(self, operation: Operation) -> str:
        is_launch = operation.kind is Kind.LAUNCH
        leaf: Callable[[Variable], str] = self.address if is_launch else self.name
        arguments = ["stream"] * is_launch + [self.expression(own, leaf) for own in operation.arguments]
        arguments += [f"{name}={self.expression(own, leaf)}" for name, own in operation.keywords.items()]
        call, results = f"{self.constant(operation.function)}({', '.join(arguments)})", operation.results
        if isinstance(results, list):
            return f"[{', '.join(self.name(own) if own else '_' for own in results)}] = {call}"
        return f"{self.name(results)} = {call}" if results else call


def _pool_scratch(recorder: Recorder, device: torch.device) -> list[Operation]:
    """The operations, with one allocation for all the small tensors that only launches use."""
    calls = (operation for operation in recorder.operations if operation.kind is Kind.CALL)
    tensors = {own.root for operation in calls for own in operation.reads()}
    tensors.update(own.root for own in recorder.outputs.values())
    scratch, shifts, end = Variable(0), {}, 0
    for variable, size in recorder.allocations.items():
        if size <= _MOST_POOLED_BYTES and variable not in tensors:
            shifts[variable] = end - variable.address
            end += size + -size % _POOLED_ALIGNMENT
    operations = [Operation(Kind.CALL, raw_allocators[device.type], ((end,), (1,), torch.uint8), {}, scratch)]
    for operation in recorder.operations:
        pooled = [own for own in leaves(operation.results, Variable) if own.root in shifts]
        for own in pooled:
            own.address, own.owner = own.address + shifts[own.root], scratch
        if not pooled:
            operations.append(operation)
    return operations if shifts else recorder.operations


def generate(recorder: Recorder, device: torch.device) -> Replay:
    """It goes through the operations backwards, and so meets each tensor first where it can be freed."""
    writer, live = _Writer(), set(recorder.outputs.values())
    returned = ", ".join(f"{key!r}: {writer.name(variable)}" for key, variable in recorder.outputs.items())
    lines = [f"return {{{returned}}}"]
    for operation in reversed(_pool_scratch(recorder, device)):
        results = leaves(operation.results, Variable)
        if operation.kind is Kind.VIEW and live.isdisjoint(results):
            continue
        read = operation.reads()
        if operation.kind is Kind.LAUNCH:
            read = [own.root for own in read]
        if finished := [own for own in dict.fromkeys([*read, *results]) if own not in live]:
            lines.append(f"del {', '.join(map(writer.name, finished))}")
        live.update(read)
        lines += (
            f"{writer.name(own, 'p')} = {writer.name(own)}.data_ptr()"
            for own in results
            if own in writer.addressed
        )
        lines.append(writer.statement(operation))

    used = [own for own in recorder.inputs if own in live]
    addressed = [own for own in used if own in writer.addressed]
    head = [f"{writer.name(own)} = given[{recorder.inputs[own]!r}]" for own in used]
    head += [f"{writer.name(own, 'p')} = {writer.name(own)}.data_ptr()" for own in addressed]
    for start in range(0, len(addressed), 64):  # Python's compiler recurses over a long expression
        offsets = (
            f"{writer.name(own, 'p')} - {own.address % _ALIGNMENT}" for own in addressed[start : start + 64]
        )
        head.append(f"if ({' | '.join(offsets)}) & {_ALIGNMENT - 1}: return None")
    source = "\n    ".join(["def replay(given, stream):", *head, *reversed(lines)])
    exec(compile(source, "<replay of a plan>", "exec"), writer.constants)
    return writer.constants.pop("replay")
