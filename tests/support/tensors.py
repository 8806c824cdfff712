"""Inputs in awkward layouts, and comparison with float64."""

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["planar", "channels_last"]
ODD_LAYOUTS = ["planar_slice", "channels_last_slice", "cropped", "transposed"]
TINY_MODEL = {
    "nc": 2,
    "depth_multiple": 1,
    "width_multiple": 1,
    "anchors": [[4, 4, 8, 8]],
    "backbone": [[-1, 1, "Conv", [8, 6, 2, 2]], [-1, 1, "C3", [16]], [-1, 1, "SPPF", [16, 5]]],
    "head": [[[2], 1, "Detect", ["nc", "anchors"]]],
}


def arrange(values, layout):
    """The same feature map, stored another way. What surrounds a slice is NaN."""
    images, channels, height, width = values.shape
    wider = 3 * layout.endswith("slice")
    shape = (images, channels + wider, height + (layout == "cropped"), width + (layout == "cropped"))
    order = (0, 2, 3, 1) if layout.startswith("channels_last") else (0, 1, 2, 3)
    order = (3, 0, 2, 1) if layout == "transposed" else order
    whole = torch.empty_permuted(shape, order, dtype=values.dtype, device=values.device).fill_(torch.nan)
    return whole[:, wider // 3 : wider // 3 + channels, :height, :width].copy_(values)


def far_apart(values, axis):
    """The same tensor, with its last index on one axis over 2^31 elements from the first."""
    strides = list(values.stride())
    strides[axis] = 2**31 // (values.shape[axis] - 1) + 24
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=values.device).copy_(values)


def exact(tensor):
    """A float64 copy on the CPU, as a new leaf."""
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_(tensor.requires_grad)


def assert_rounded(actual, expected, slack=4e-6):
    """`actual` is float64's result rounded to its dtype, but for float32 error of `slack` at full scale."""
    expected = expected.detach().cpu().double()
    info = torch.finfo(actual.dtype)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    tolerance = {"rtol": info.eps / 2, "atol": slack * scale + info.smallest_normal * info.eps}
    torch.testing.assert_close(actual.detach().cpu().double(), expected, equal_nan=True, **tolerance)


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def random_targets(rows, images, classes, device="cpu"):
    targets = torch.rand(rows, 6)
    targets[:, 0], targets[:, 1] = torch.randint(images, (rows,)), torch.randint(classes, (rows,))
    targets[:, 4:] = 0.02 + 0.6 * targets[:, 4:] ** 2
    return targets.to(device)
