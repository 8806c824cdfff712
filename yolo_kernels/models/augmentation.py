"""Test-time augmentation: the predictions for three views of each image, in the image's own pixels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .head import Detect

_PADDING_GREY = 0.447


def predict_augmented(predict: Callable[[Tensor], Tensor], images: Tensor, head: Detect) -> Tensor:
    """Concatenate what `predict` decodes at full size, at 0.83 mirrored, and at 0.67.

    The largest view leaves the largest objects to the others, and the smallest view the smallest.
    """
    if head.training:
        raise RuntimeError("test-time augmentation needs a model in evaluation mode: call model.eval()")
    strides = head.stride.tolist()
    finest, coarsest = min(strides), max(strides)

    rows = []
    for scale, mirrored, skipped in ((1.0, False, coarsest), (0.83, True, None), (0.67, False, finest)):
        view = _shrink(images.flip(3) if mirrored else images, scale, int(coarsest))
        decoded = predict(view)
        x, rest = (decoded[..., :4] / scale).split([1, 3], -1)
        decoded = torch.cat([images.shape[3] - x if mirrored else x, rest, decoded[..., 4:]], -1)

        # Each level's share of the rows is that of its cells.
        cells = [(coarsest / stride) ** 2 for stride in strides]
        ends = [round(decoded.shape[1] * sum(cells[:end]) / sum(cells)) for end in range(1, head.nl)]
        for stride, level in zip(strides, decoded.tensor_split(ends, 1), strict=True):
            if stride != skipped or finest == coarsest:
                rows.append(level)
    return torch.cat(rows, 1)


def _shrink(images: Tensor, scale: float, multiple: int) -> Tensor:
    """Resize by `scale`, then pad the right and the bottom up to a multiple of `multiple`."""
    if scale == 1:
        return images
    sides = [side * scale for side in images.shape[2:]]
    bottom, right = (math.ceil(side / multiple) * multiple - int(side) for side in sides)
    resized = functional.interpolate(images, [int(side) for side in sides], mode="bilinear")
    return functional.pad(resized, (0, right, 0, bottom), value=_PADDING_GREY)
