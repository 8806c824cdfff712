"""What a function's bytecode says of how it asks for a tensor's type."""

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType

_COMPARISONS = "IS_OP", "COMPARE_OP", "CONTAINS_OP"
_ATTRIBUTE_READS = "LOAD_ATTR", "LOAD_METHOD"
_TENSOR_CLASS_NAMES = "Tensor", "__class__", "type"
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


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
        if index in calls or step.opname in (*_ATTRIBUTE_READS, "MATCH_CLASS")
    )


def _is_compared_with_other_class(following: Sequence[dis.Instruction]) -> bool:
    """Whether the steps after `type(x)` are the likes of `is list` or `in (nn.Conv2d, nn.Linear)`."""
    for index, step in enumerate(following):
        if step.opname in _COMPARISONS:
            return index > 0
        is_name = step.opname in ("LOAD_GLOBAL", *_ATTRIBUTE_READS) and step.argval not in _TENSOR_CLASS_NAMES
        if not (is_name or step.opname in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET")):
            break
    return False


def _is_for_a_message(following: Sequence[dis.Instruction]) -> bool:
    """Whether the steps after `type(x)` read its name, format it, or end in `raise`."""
    ends = (s for s in following if s.opcode in _JUMPS or s.opname.startswith(("RAISE", "RETURN", "STORE")))
    is_text = following[0].opname.startswith(("FORMAT", "CONVERT_VALUE", *_ATTRIBUTE_READS))
    return is_text or next(ends, following[-1]).opname.startswith("RAISE")


@functools.lru_cache(1024)
def may_tell_tensor_types(code: CodeType) -> bool:
    """Whether it has the likes of `type(x) is Tensor`, `type(a) == type(b)` or `table[type(x)]`."""
    if "type" not in code.co_names:
        return False
    steps = list(dis.get_instructions(code))
    return not all(
        index is not None
        and (_is_for_a_message(following := steps[index + 1 :]) or _is_compared_with_other_class(following))
        for index in _calls_of("type", steps)
    )
