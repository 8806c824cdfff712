"""Hypothesis strategies for the ops' inputs. It draws the forms, and a seed draws the values."""

import math
import os

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.tensors import DTYPES

SOAK = int(os.environ.get("YOLO_KERNELS_TEST_SOAK", "0"))

dtypes = st.sampled_from(DTYPES)


def examples(count):
    """Passes `draw` to the test, for the same examples on every run. A soak takes more, and new ones."""

    def decorate(test):
        @settings(
            max_examples=count * (SOAK or 1),
            derandomize=not SOAK,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def run(arguments, data):
            torch.manual_seed(data.draw(st.integers(0, 2**16), label="seed"))
            test(data.draw, *arguments)

        return lambda *arguments: run(arguments)

    return decorate


def sizes(largest, smallest=1):
    """Any size, but most often one next to a multiple of a register's width."""
    edges = [size for size in (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65) if size <= largest]
    return st.sampled_from([size for size in edges if size >= smallest]) | st.integers(smallest, largest)


def stored(draw, values):
    """`values` in any order of axes, perhaps as a slice among NaNs, or with one axis expanded."""
    rank = values.dim()
    usual = [tuple(range(rank)), *{4: [(0, 2, 3, 1)], 5: [(0, 1, 4, 2, 3), (0, 2, 3, 1, 4)]}.get(rank, [])]
    order = draw(st.sampled_from(usual) | st.permutations(range(rank)), label="order")
    change, axis = draw(
        st.tuples(st.sampled_from(["", "", "slice", "step", "expand"]), st.integers(0, rank - 1)),
        label="view",
    )
    shape, index = list(values.shape), [slice(None)] * rank
    if change == "slice":
        shape[axis], index[axis] = shape[axis] + 3, slice(1, -2)
    elif change == "step":
        shape[axis], index[axis] = 2 * shape[axis], slice(1, None, 2)
    whole = torch.empty_permuted(shape, order, dtype=values.dtype, device=values.device).fill_(math.nan)
    view = whole[tuple(index)].copy_(values)
    return view.narrow(axis, 0, 1).expand(values.shape) if change == "expand" and view.numel() else view
