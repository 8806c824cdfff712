"""The strict interpreter notices planted faults."""

import pytest
import torch

from tests.support.backends import interpreted, skip_unless_triton_is_checked

skip_unless_triton_is_checked()
triton = pytest.importorskip("triton")
tl = triton.language


def faulty(x, y, FAULT: tl.constexpr):
    lanes = tl.arange(0, 8)
    if FAULT == "out-of-bounds":
        tl.load(x + lanes + 1)
    elif FAULT == "another program":
        tl.store(y + lanes, 1.0)
    elif FAULT == "written since the last barrier":
        tl.store(y + lanes, 1.0)
        tl.load(y + 7 - lanes)
    elif FAULT == "another lane":
        tl.store(y + lanes, tl.load(y + 7 - lanes))
    elif FAULT == "int32 overflow":
        tl.load(x + lanes * 2**30 * 0)
    elif FAULT == "bfloat16 arithmetic":
        narrow = tl.load(x + lanes).to(tl.bfloat16)
        tl.store(y + lanes, narrow + narrow)
    else:
        tl.store(y + lanes, tl.load(x + lanes, lanes < 5))


@pytest.mark.parametrize(
    "fault",
    [
        "out-of-bounds",
        "another program",
        "written since the last barrier",
        "another lane",
        "int32 overflow",
        "bfloat16 arithmetic",
    ],
)
def test_planted_fault(fault):
    interpreted()
    with pytest.raises(triton.TritonError, match=fault):
        triton.jit(faulty)[(2,)](torch.ones(9)[:8], torch.zeros(8), fault)


def test_masked_loads_are_poisoned():
    interpreted()
    y = torch.zeros(8)
    triton.jit(faulty)[(1,)](torch.ones(8), y, "masked load")
    assert y.isnan().tolist() == [False] * 5 + [True] * 3
