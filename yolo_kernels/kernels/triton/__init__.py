"""The Triton back end. Importing it imports Triton, so only `loading.triton` does."""

from .batch_norm_act import batch_norm_backward, batch_norm_forward
from .conv.launchers import (
    backward_strategies,
    convolve,
    convolve_backward,
    convolve_with_stats,
    fingerprint,
    forward_strategies,
    supports,
)
from .pool import pool_backward, pool_forward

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
