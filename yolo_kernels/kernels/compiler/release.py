"""Whether the installed Triton is one of the releases that the tests check.

The convolutions depend on the code that a release generates for tensor cores, and fast launches and parallel
compilation depend on its internals. Any other release runs only the BatchNorm and pooling kernels, through
Triton's public interface, and leaves convolutions to cuDNN.
"""

import functools

CHECKED_RELEASES = "3.6", "3.8"


@functools.cache
def installed_release() -> str | None:
    """Such as "3.8", or None if there is no Triton."""
    try:
        import triton
    except ImportError:
        return None
    return ".".join(triton.__version__.split(".")[:2])


def is_checked() -> bool:
    return installed_release() in CHECKED_RELEASES
