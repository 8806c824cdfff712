"""What is known of a tensor before it is computed, and the layout that stock PyTorch would give it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    precision: torch.dtype
    """A dtype that holds the values exactly. CUDA's autocast upsamples float16 maps into float32, say."""

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        """A tensor without ordinary memory, such as a sparse one, is on no device that is recorded."""
        dtype, is_ordinary = tensor.dtype, tensor.layout == torch.strided and not tensor.is_quantized
        device = tensor.device if is_ordinary else torch.device("meta")
        return Spec(tuple(tensor.shape), tensor.stride(), dtype, device, tensor.requires_grad, dtype)

    @property
    def is_map(self) -> bool:
        """Whether it is a batch of feature maps that is large enough for the two layouts to differ."""
        shape = self.shape
        return len(shape) == 4 and shape[0] > 0 and shape[1] > 1 and shape[2] * shape[3] > 1

    @property
    def is_channels_last(self) -> bool:
        """The test by which PyTorch picks a result's layout: `is_channels_last_strides_2d` in c10."""
        if len(self.shape) != 4 or self.strides[1] == 0:
            return False
        least = self.strides[1]
        for axis in (1, 3, 2, 0):
            if self.strides[axis] < least or (axis == 0 and least == self.strides[1]):
                return False
            least = self.strides[axis] * self.shape[axis]
        return True

    @property
    def is_regular(self) -> bool:
        """Whether it is a map in one of the two layouts, or some channels of such a map."""
        if not self.is_map:
            return False
        _, _, height, width = self.shape
        image, channel, row, column = self.strides
        if self.is_channels_last:
            return (image, channel, row) == (height * width * column, 1, width * column)
        return (channel, row, column) == (height * width, width, 1) and image >= self.shape[1] * channel

    def dense(self, shape: Sequence[int], channels_last: bool | None = None) -> "Spec":
        """A new tensor of another shape, by default in this one's layout."""
        if self.is_channels_last if channels_last is None else channels_last:
            _, channels, height, width = shape
            strides = [height * width * channels, 1, width * channels, channels]
        else:
            strides = [1] * len(shape)
            for axis in reversed(range(1, len(shape))):
                strides[axis - 1] = strides[axis] * max(shape[axis], 1)
        return self._replace(shape=tuple(shape), strides=tuple(strides))
