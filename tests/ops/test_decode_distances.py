"""The anchor-free decode against its reference in float64, and against a case worked out by hand."""

import math

import pytest
import torch

from tests.support.backends import cpu_calls
from tests.support.tensors import arrange, assert_rounded, exact
from yolo_kernels import ops
from yolo_kernels.runtime.checks import ArgumentError

GRIDS = [(17, 19), (3, 1), (1, 2)]


def logits(device, channels, dtype=torch.float32, layout="planar_slice", images=2):
    return [arrange((3 * torch.randn(images, channels, *grid)).to(device, dtype), layout) for grid in GRIDS]


def strides(device="cpu"):
    return torch.tensor([8, 0, 12, 0, 32], device=device)[::2]


@pytest.mark.parametrize(
    ("bins", "classes", "dtype", "layout", "as_corners"),
    [
        (16, 35, torch.float32, "channels_last_slice", False),
        (19, 1, torch.float16, "planar_slice", True),
        (1, 3, torch.bfloat16, "cropped", False),
    ],
    ids=str,
)
def test_agrees_with_float64(detection_device, bins, classes, dtype, layout, as_corners):
    boxes, scores = (logits(detection_device, size, dtype, layout) for size in (4 * bins, classes))
    values = (bins * torch.rand(bins, 2)).to(detection_device, dtype)[:, 0] if bins > 1 else None
    wide = [exact(x) for x in boxes], [exact(x) for x in scores]
    expected = ops.decode_distances(*wide, GRIDS, strides(), exact(values), as_corners)
    joined = [torch.cat([x.flatten(2) for x in maps], 2) for maps in (boxes, scores)]
    for given, result in (((boxes, scores), None), (joined, torch.float32)):
        found = ops.decode_distances(*given, GRIDS, strides(detection_device), values, as_corners, result)
        assert found.dtype == (result or dtype) and found.is_contiguous()
        assert_rounded(found[:, :4], expected[:, :4])
        assert_rounded(found[:, 4:], expected[:, 4:])


def test_one_cell_by_hand(detection_device):
    """The sides weight the bins 1 and 3 to give 1, 2, 3 and 2.5. A NaN spoils its own axis alone."""
    never = -math.inf
    sides = [0, never, 5, 5, never, 0, 0, math.log(3)]
    boxes = torch.tensor([sides, [math.nan, *sides[1:]]], device=detection_device)[..., None]
    scores = torch.tensor([[0, never], [math.inf, math.nan]], device=detection_device)[..., None]
    stride, bins = (torch.tensor(values, device=detection_device) for values in ([8.0], [1.0, 3.0]))
    found = ops.decode_distances(boxes, scores, [(1, 1)], stride, bins, as_corners=True)
    expected = [[-4, -12, 28, 24, 0.5, 0], [math.nan, -12, 28, 24, 1, math.nan]]
    torch.testing.assert_close(found[..., 0].cpu(), torch.tensor(expected), equal_nan=True)


def test_the_kernel_runs_unless_a_gradient_is_needed():
    boxes, scores, bins = logits("cpu", 8), logits("cpu", 2), torch.rand(2)
    with cpu_calls() as calls:
        plain = ops.decode_distances(boxes, scores, GRIDS, strides(), bins)
        tracked = ops.decode_distances(boxes, scores, GRIDS, strides(), bins.requires_grad_())
    assert calls == ["decode_distances"] and tracked.requires_grad
    torch.testing.assert_close(plain, tracked, atol=1e-4, rtol=1e-5)


def test_an_empty_batch():
    boxes, scores = ([torch.zeros(0, size, *grid) for grid in GRIDS] for size in (8, 2))
    assert ops.decode_distances(boxes, scores, GRIDS, strides(), torch.rand(2)).shape == (0, 6, 328)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bins": torch.rand(3)}, "must have 12 channels"),
        ({"bins": None}, "must have 4 channels"),
        ({"strides": torch.ones(2)}, r"strides must be a \(3,\) tensor"),
        ({"grids": GRIDS[::-1]}, "for grids of"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"grids": GRIDS, "strides": strides(), "bins": torch.rand(2)} | change
    with pytest.raises(ArgumentError, match=message):
        ops.decode_distances(logits("cpu", 8), logits("cpu", 2), **arguments)
