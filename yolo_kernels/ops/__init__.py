"""The fused ops. Each checks its arguments, picks a back end, allocates, and has a hand-derived backward."""

from ..conv.autotune.backend import use_convolutions
from ..reference.build_targets import Matches
from ..reference.detection_loss import LossOptions
from ..reference.task_aligned_loss import AlignedLossOptions
from ..reference.warp import BoxRule, Canvas, Hsv, Tile
from ..runtime.dispatch import reference_only
from . import registered
from .batch_norm_act import batch_norm_act
from .box_iou import box_iou
from .build_targets import build_targets
from .conv_bn_act import conv_bn_act
from .decode import decode
from .decode_distances import decode_distances
from .detection_loss import detection_loss
from .head_loss import head_loss
from .nms import PaddedBoxes, nms, nms_from_logits
from .pool import spp_pool, sppf_pool
from .task_aligned_loss import task_aligned_loss
from .warp import visible_parts, warp_pictures

__all__ = [
    "AlignedLossOptions",
    "BoxRule",
    "Canvas",
    "Hsv",
    "LossOptions",
    "Matches",
    "PaddedBoxes",
    "Tile",
    "batch_norm_act",
    "box_iou",
    "build_targets",
    "conv_bn_act",
    "decode",
    "decode_distances",
    "detection_loss",
    "head_loss",
    "nms",
    "nms_from_logits",
    "reference_only",
    "registered",
    "spp_pool",
    "sppf_pool",
    "task_aligned_loss",
    "use_convolutions",
    "visible_parts",
    "warp_pictures",
]
