"""The Triton back end. Importing it imports Triton, so only `loading.triton` does."""

from .batch_norm_act import batch_norm_backward, batch_norm_forward
from .pool import pool_backward, pool_forward

__all__ = ["batch_norm_backward", "batch_norm_forward", "pool_backward", "pool_forward"]
