"""The Triton back end. Importing it imports Triton, so only `loading.triton` does."""

import functools
import hashlib
from pathlib import Path

import triton

from ..compiler.release import is_checked
from .batch_norm.launchers import batch_norm_backward, batch_norm_forward
from .pool import pool_backward, pool_forward

if HAS_CONVOLUTIONS := is_checked():
    from .conv.launchers import (
        backward_strategies,
        convolve,
        convolve_backward,
        convolve_with_stats,
        forward_strategies,
        supports,
    )

__all__ = [
    "backward_strategies",
    "batch_norm_backward",
    "batch_norm_forward",
    "convolve",
    "convolve_backward",
    "convolve_with_stats",
    "fingerprint",
    "forward_strategies",
    "pool_backward",
    "pool_forward",
    "supports",
]


@functools.cache
def fingerprint() -> str:
    """Changes with Triton's release, and with any source file in this folder or below it."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return f"{triton.__version__} {hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:16]}"
