"""Compiles Triton kernels in other processes, which leave them in Triton's cache on disk.

Triton's own `AsyncCompileMode` uses threads. Its front end is Python, so those threads would take the
interpreter lock from each other and from the training loop, could not be stopped when the program exits, and
would be in the middle of LLVM when a data loader forks.
"""

from .client import CompilerPool, pool

__all__ = ["CompilerPool", "pool"]
