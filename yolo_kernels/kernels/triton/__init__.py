"""The Triton back end. Importing it imports Triton, so only `loading.triton` does."""

from .batch_norm_act import batch_norm_backward, batch_norm_forward
from .convolution import (
    backward_strategies,
    convolve,
    convolve_and_measure,
    convolve_backward,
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
    "convolve_and_measure",
    "convolve_backward",
    "fingerprint",
    "forward_strategies",
    "pool_backward",
    "pool_forward",
    "supports",
]
