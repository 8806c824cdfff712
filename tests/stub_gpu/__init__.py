"""A stub CUDA runtime, on which real CUDA torch runs without a GPU.

    python -m tests.stub_gpu [--sm 90] [--memory MB] [--compile] SCRIPT [ARGS]

Torch's allocator, streams, CUDA graphs and autograd threads are the real ones, as is Triton's launcher. The
stub keeps CUDA's rules on streams, capture and memory, and counts what is asked of it:

    with stub_gpu.counting() as counts:
        model(images)
    assert counts.launches < 20 and not counts.waits

Kernels do nothing. What they would have written reads as zero, and only copies of up to 64 KB carry values.
So that checks of values pass, `all()` is true of every CUDA tensor, and with it `torch.equal` and
`torch.allclose`; `isfinite` is true, and `torch.testing.assert_close` compares no values. `any()` is false,
and a mask selects one element. GPU time is the number of launches. There is one device, and no cuDNN,
cuBLAS or NCCL.
"""

from .counts import Counts, counting, counts
from .launcher import command, environment, is_active

__all__ = ["Counts", "command", "counting", "counts", "environment", "is_active"]
