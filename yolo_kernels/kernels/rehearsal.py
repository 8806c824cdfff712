"""Finds out which Triton kernels some code needs, without compiling or running them.

    with rehearsing() as variants:
        kernels.batch_norm_forward(x, None, out, True, norm, None)  # leaves `out` unwritten
    compiler.pool().compile(variants)

Only our Triton launches are held back. PyTorch's own operators still run, on uninitialised values, so the
rehearsed code must not use them to change anything that lasts.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .compiler.variant import Variant


class _State(threading.local):
    variants: "set[Variant] | None" = None


state = _State()


def is_rehearsing() -> bool:
    return state.variants is not None


@contextlib.contextmanager
def rehearsing() -> "Iterator[set[Variant]]":
    """Yields a set that gathers the kernels which this thread launches and which are not loaded yet."""
    outer, variants = state.variants, set["Variant"]()
    state.variants = variants
    try:
        yield variants
    finally:
        state.variants = outer
