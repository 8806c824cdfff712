"""The functions that a back end provides. csrc/kernels.h describes their arguments.

The caller checks the arguments and allocates every output, and the kernel fills them. A detection kernel is
called through `devices.launch`, which appends the stream.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .arguments import Normalization, RunningStatistics


class LayerKernels(Protocol):
    """BatchNorm and pooling: C++ on the CPU, and Triton on a GPU."""

    def batch_norm_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        out: Tensor | None,
        channels_last: bool,
        norm: Normalization,
        running: RunningStatistics | None,
        /,
    ) -> None: ...

    def batch_norm_backward(
        self,
        x: Tensor,
        grad_out: Tensor,
        grad_x: Tensor | None,
        channels_last: bool,
        norm: Normalization,
        reduce: bool,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        count: int,
        /,
    ) -> None: ...

    pool_forward: Callable[[Tensor, Tensor, Tensor | None, bool, tuple[int, ...], bool], None]
    pool_backward: Callable[[Tensor, Tensor, Tensor, bool, tuple[int, ...], bool], None]


class DetectionKernels(Protocol):
    """IoU, target building, the losses, decode and NMS: C++ on the CPU, and CUDA C++ on a GPU."""

    box_iou_forward: Callable[..., None]
    box_iou_backward: Callable[..., None]
    build_targets: Callable[..., None]
    loss_workspace_terms: Callable[[], tuple[int, int, int]]
    loss_forward: Callable[..., None]
    loss_backward: Callable[..., None]
    head_loss_forward: Callable[..., None]
    head_loss_scratch_bytes: Callable[..., int]
    head_loss_backward: Callable[..., None]
    aligned_loss_workspace_bytes: Callable[..., int]
    aligned_loss_forward: Callable[..., None]
    aligned_loss_backward: Callable[..., None]
    decode: Callable[..., None]
    decode_distances: Callable[..., None]
    nms_workspace_bytes: Callable[[int, int, int, bool], int]
    nms: Callable[..., None]


class CpuConvKernels(LayerKernels, Protocol):
    """The C++ convolutions, and the frozen network and head that are built on them."""

    has_amx: Callable[[], bool]
    has_fast_products: Callable[[torch.dtype], bool]
    choose_algorithm: Callable[..., int]
    packed_weight_size: Callable[..., int]
    pack_weight: Callable[..., None]
    convolve: Callable[..., None]
    convolve_with_stats: Callable[..., None]
    convolution_gradients: Callable[..., None]
    sparse_head_gradients: Callable[..., None]
    bind_network: Callable[..., Callable[[Sequence[Tensor], Tensor], None]]
    bind_hash: Callable[[Sequence[Tensor]], Callable[[], list[int]]]
    screen: Callable[..., None]
    predict: Callable[..., None]


class TritonConvKernels(LayerKernels, Protocol):
    """The Triton convolutions of kernels/triton/conv/."""

    supports: Callable[..., bool]
    fingerprint: Callable[[], str]
    forward_strategies: Callable[..., list[Any]]
    backward_strategies: Callable[..., list[Any]]
    convolve: Callable[..., None]
    convolve_with_stats: Callable[..., tuple[Tensor, Tensor | None]]
    convolve_backward: Callable[..., tuple[list[Tensor | None], Tensor | None]]
