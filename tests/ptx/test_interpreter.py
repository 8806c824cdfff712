"""The interpreter notices faults that are planted in a real kernel's PTX."""

import re

import pytest
import torch

from tests.ptx import process
from tests.support.layers import Arguments, Layer, Part, check_training
from yolo_kernels.kernels import loading

card = pytest.importorskip("tests.ptx.card")
triton = pytest.importorskip("triton")
tl = triton.language


def run_edited(name, edit, step):
    """Runs `step` as it is, which must pass, and then with an edit to the PTX of its kernel of that name."""
    with card.launching() as launched:
        step()
    [(handle, kernel)] = [
        item for item in card.driver().kernels.items() if item[1] in launched if item[1].name == name
    ]
    assert edit(kernel.ptx) != kernel.ptx
    try:
        card.driver().load(handle, edit(kernel.ptx))
        return step()
    finally:
        card.driver().load(handle, kernel.ptx)


def convolve_with_fault(pattern, replacement):
    given = Arguments(Layer([Part(64)], [Part(64)]), (2, 19, 21), torch.float16, "cpu")
    run_edited(
        "convolve_kernel",
        lambda ptx: re.sub(pattern, replacement, ptx),
        lambda: check_training(loading.triton().kernels, given),
    )


FAULTS = {
    "unknown instruction": (r"rsqrt\.approx\.ftz", "tanh.approx"),
    "unknown instruction.*cvt.rz": (r"cvt\.rn\.f16", "cvt.rz.f16"),
    "unknown operand": (r"%ctaid\.y", "%smid"),
    "global access out of bounds": (r"@%p\d+ (st\.global\.v4)", r"\1"),
    "misaligned global access": (r"(st\.global\.v4.*)\+ 0", r"\1+ 8"),
    "shared access out of bounds": (r"mov\.[bu]32\s+(%r\d+), global_smem", r"add.u32 \1, global_smem, 4096"),
    "misaligned shared access": (r"mov\.[bu]32\s+(%r\d+), global_smem", r"add.u32 \1, global_smem, 4"),
    "with no barrier": (r"bar\.sync\s+0;", ""),
    "that some threads skip": (r"bar\.sync", r"setp.lt.u32 %p1, %tid.x, 32; @%p1 bar.sync"),
    "cp.async that was not awaited": (r"(cp\.async\.wait_group\s+)\d", r"\g<1>9"),
    "no proxy fence": (r"fence\.proxy\S+", ""),
    "wgmma in flight": (r"wgmma\.wait_group.*", ""),
}


@pytest.mark.parametrize("message", FAULTS)
def test_planted_fault(message):
    with pytest.raises(RuntimeError, match=message):
        process.run(90, convolve_with_fault, *FAULTS[message])


def test_a_wrong_layout_gives_wrong_values():
    with pytest.raises(AssertionError, match="not close"):
        process.run(90, convolve_with_fault, r"(stmatrix\S+)\.trans", r"\1")


@triton.jit
def number(x):
    tl.store(x + tl.arange(0, 128), tl.arange(0, 128))


def launch_on_a_freed_tensor():
    compiled = number[(1,)](torch.empty(128, dtype=torch.int32))
    compiled[1, 1, 1](torch.empty(128, dtype=torch.int32).data_ptr())


def test_a_freed_tensor():
    with pytest.raises(RuntimeError, match="not in a live tensor"):
        process.run(90, launch_on_a_freed_tensor)


def count_in_threes():
    """Each thread adds 3 in a loop of its own length, and all meet at a barrier before they store."""
    loop = r"""
        { .reg .pred done; .reg .b32 left, total;
          mov.b32 left, \2; mov.b32 total, 0;
          $again: setp.eq.b32 done, left, 0; @done bra $end;
          add.s32 total, total, 3; sub.s32 left, left, 1; bra $again;
          $end: bar.sync 0; \1 { total }; }"""
    x = torch.empty(128, dtype=torch.int32)
    store = r"(st\.global\.b32 \[.*\],) \{ (%r\d+) \};"
    run_edited("number", lambda ptx: re.sub(store, loop, ptx), lambda: number[(1,)](x))
    return x.tolist()


def test_threads_that_branch_apart_rejoin():
    assert process.run(90, count_in_threes) == list(range(0, 3 * 128, 3))
