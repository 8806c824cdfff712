"""A disk that fills up, for tests of what is left afterwards."""

import contextlib
import resource


@contextlib.contextmanager
def files_limited_to(size):
    """The system takes a write up to `size` bytes of its file and refuses the rest, as a full disk does."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
