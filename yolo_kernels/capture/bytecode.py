"""What a function's bytecode says of how it asks for a tensor's type."""

import builtins
import dis
import functools
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

from torch import Tensor

_COMPARISONS = "IS_OP", "COMPARE_OP", "CONTAINS_OP"
ATTRIBUTE_READS = "LOAD_ATTR", "LOAD_METHOD"
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_TYPE_BLIND = frozenset({"torch", "yolo_kernels", *sys.stdlib_module_names})


def _calls_of(name: str, steps: Sequence[dis.Instruction]) -> Iterator[int | None]:
    """For each use of a built-in function, the index of the step that calls it, or None if unclear."""
    for start, first in enumerate(steps):
        if first.opname == "LOAD_GLOBAL" and first.argval == name:
            depth, call = 0, None
            for index, step in enumerate(steps[start:], start):
                depth += dis.stack_effect(step.opcode, step.arg)
                if step.opcode in _JUMPS or depth < 1:
                    break
                if depth == 1 and step.opname.startswith("CALL"):  # only the result is left on the stack
                    call = index
                    break
            yield call


@functools.lru_cache(1024)
def class_reads(code: CodeType) -> frozenset[int]:
    """The offsets at which it runs `isinstance(x, ...)`, `x.__class__` or a class pattern of `match`."""
    steps = list(dis.get_instructions(code))
    calls = {
        index for name in ("isinstance", "getattr") for index in _calls_of(name, steps) if index is not None
    }
    calls |= {
        index - 1 for index in calls if steps[index - 1].opname == "PRECALL"
    }  # Python 3.11 may call there
    return frozenset(
        step.offset
        for index, step in enumerate(steps)
        if index in calls or step.opname in (*ATTRIBUTE_READS, "MATCH_CLASS")
    )


def _is_compared_with_other_class(following: Sequence[dis.Instruction], names: Mapping[str, Any]) -> bool:
    """Whether the steps after `type(x)` are the likes of `is list` or `in (nn.Conv2d, nn.Linear)`."""
    values: list[Any] = []
    for step in following:
        if step.opname == "LOAD_GLOBAL":
            values.append(names.get(step.argval))
        elif step.opname == "LOAD_ATTR" and values and isinstance(values[-1], ModuleType):
            values[-1] = vars(values[-1]).get(step.argval)
        elif step.opname not in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET"):
            kinds = [kind for own in values for kind in (own if type(own) in (tuple, list, set) else [own])]
            is_other = bool(kinds) and all(isinstance(kind, type) and kind is not Tensor for kind in kinds)
            return is_other and step.opname in _COMPARISONS
    return False


def _is_for_a_message(following: Sequence[dis.Instruction]) -> bool:
    """Whether the steps after `type(x)` read its name, format it, or end in `raise`."""
    ends = (s for s in following if s.opcode in _JUMPS or s.opname.startswith(("RAISE", "RETURN", "STORE")))
    is_text = following[0].opname.startswith(("FORMAT", "CONVERT_VALUE", *ATTRIBUTE_READS))
    return is_text or next(ends, following[-1]).opname.startswith("RAISE")


@functools.lru_cache(1024)
def _uses_of_type(code: CodeType) -> list[Sequence[dis.Instruction]]:
    """The steps that follow each `type(x)`, unless it is for a message. There are none if it is unclear."""
    steps = list(dis.get_instructions(code))
    uses = ([] if index is None else steps[index + 1 :] for index in _calls_of("type", steps))
    return [following for following in uses if not (following and _is_for_a_message(following))]


def package_of(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def is_type_blind(scope: dict[str, Any]) -> bool:
    """Whether these globals are those of a package to which any tensor is the same."""
    return package_of(scope) in _TYPE_BLIND


def may_tell_tensor_types(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether it has the likes of `type(x) is Tensor`, `type(a) == type(b)` or `table[type(x)]`."""
    if "type" not in code.co_names or is_type_blind(scope):
        return False
    names = ChainMap(scope, vars(builtins))
    return not all(_is_compared_with_other_class(following, names) for following in _uses_of_type(code))
