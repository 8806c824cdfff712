"""IoU, GIoU, DIoU and CIoU of paired boxes."""

import math

import torch
from torch import Tensor

KINDS = ("iou", "giou", "diou", "ciou")
FORMATS = ("xywh", "xyxy")

_EPSILON = 1e-7


def widen(tensor: Tensor) -> Tensor:
    """Half precision is for storage only: arithmetic is in float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _spans(boxes: Tensor, fmt: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The low corner, high corner, centre and size."""
    first, second = widen(boxes).split(2, -1)
    if fmt == "xywh":
        return first - second / 2, first + second / 2, first, second
    return first, second, (first + second) / 2, second - first


def _aspect_angle(size: Tensor) -> Tensor:
    """atan(width / height), with a finite gradient however small the box. A point has an angle of zero."""
    scale = size.detach().abs().amax(-1)
    is_point = scale < 1e-30
    width, height = size.unbind(-1)
    scale = torch.where(is_point, 1, torch.where(height < 0, -scale, scale))
    return torch.atan2(torch.where(is_point, 0, width / scale), torch.where(is_point, 1, height / scale))


def box_iou(a: Tensor, b: Tensor, kind: str, fmt: str) -> Tensor:
    a_low, a_high, a_centre, a_size = _spans(a, fmt)
    b_low, b_high, b_centre, b_size = _spans(b, fmt)
    reach = torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)
    overlap = torch.where(reach < 0, 0, reach)
    intersection = overlap[..., 0] * overlap[..., 1]
    union = a_size[..., 0] * a_size[..., 1] + b_size[..., 0] * b_size[..., 1] - intersection + _EPSILON
    value = iou = intersection / union

    hull = torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low)
    if kind == "giou":
        area = hull[..., 0] * hull[..., 1] + _EPSILON
        value = iou - (area - union) / area
    if kind in ("diou", "ciou"):
        value = iou - (a_centre - b_centre).square().sum(-1) / (hull.square().sum(-1) + _EPSILON)
    if kind == "ciou":
        v = 4 / math.pi**2 * (_aspect_angle(b_size) - _aspect_angle(a_size)).square()
        alpha = v / ((1 - iou).clamp(min=0) + v + _EPSILON)
        value = value - alpha.detach() * v
    return value.to(torch.promote_types(a.dtype, b.dtype))
