"""Reads a kernel's machine code, as cuobjdump prints it."""

import re
import subprocess
from typing import NamedTuple

import triton

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_REGISTER = re.compile(r"R(\d+)")
_PREDICATE = re.compile(r"U?P[\dT]")
_MOST_GROUPS = 8  # more than any wait leaves in flight


class HazardError(AssertionError):
    pass


class Instruction(NamedTuple):
    address: int
    is_conditional: bool
    opcode: str
    operands: list[str]

    def __repr__(self):
        return f"{self.address:#x}: {self.opcode} {', '.join(self.operands)}"


def _dump(option, cubin):
    command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled_bytes(cubin):
    return int(re.search(r"STACK:(\d+)", _dump("-res-usage", cubin))[1])


def disassemble(cubin):
    return [
        Instruction(int(address, 16), bool(guard), opcode, operands.split(", "))
        for address, guard, opcode, operands in _LINE.findall(_dump("-sass", cubin))
    ]


def _successors(code, index):
    """Indices. All instructions are 16 bytes long."""
    instruction = code[index]
    if not instruction.opcode.startswith(("BRA", "EXIT")):
        return [index + 1]
    target = [int(instruction.operands[-1], 16) // 16] if instruction.opcode.startswith("BRA") else []
    return target + [index + 1] * (instruction.is_conditional or len(instruction.operands) > 1)


def _registers(operand, count):
    match = _REGISTER.fullmatch(operand.removesuffix(".reuse"))
    return frozenset(range(int(match[1]), int(match[1]) + count) if match else ())


def _written(instruction):
    """The result is the first operand. Only SHFL and LOP3 have a predicate result before it."""
    opcode, operands = instruction.opcode, instruction.operands
    skips = opcode.startswith(("SHFL", "LOP3")) and _PREDICATE.fullmatch(operands[0])
    count = (
        4
        if re.search(r"\.128|88\.4|^HMMA", opcode)
        else 2
        if re.search(r"\.64|88\.2|WIDE|CS2R", opcode)
        else 1
    )
    return _registers(operands[1 if skips else 0], count)


def hazards(code):
    """The instructions that write the first factor of an HGMMA before a wait has retired it.

    `HGMMA d, a, b, c` reads four registers from `a` on, unless `a` is in shared memory. The one marked gsb0
    closes a group, and `WARPGROUP.DEPBAR.LE gsb0, n` waits until at most n groups are in flight. This follows
    every path through the code, with the registers that each group in flight reads; the last one is open.
    """
    found, pending = set(), [(0, (frozenset(),))]
    seen = set(pending)
    while pending:
        index, groups = pending.pop()
        instruction = code[index]
        if instruction.opcode.startswith("HGMMA"):
            groups = *groups[:-1], groups[-1] | _registers(instruction.operands[1], 4)
            if instruction.operands[-1] == "gsb0":
                groups += (frozenset(),)
            if len(groups) > _MOST_GROUPS:
                groups = groups[0] | groups[1], *groups[2:]
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(instruction.operands[1], 16) :]
        elif any(groups) and any(group & _written(instruction) for group in groups):
            found.add(index)
        while len(groups) > 1 and not groups[0]:
            groups = groups[1:]
        states = {(successor, groups) for successor in _successors(code, index)} - seen
        seen |= states
        pending += states
    return [code[index] for index in sorted(found)]


def loop_length(code):
    """Instructions in a round of the kernel's only loop, without what only the first tile does."""
    loops = [(to, index) for index in range(len(code)) for to in _successors(code, index) if to < index]
    [(first, last)] = loops
    to_the_end = {last: 1}
    for index in reversed(range(first, last)):
        to_the_end[index] = 1 + min(to_the_end[to] for to in _successors(code, index) if to <= last)
    return to_the_end[first]
