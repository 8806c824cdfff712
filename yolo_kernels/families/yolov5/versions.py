"""The functions of YOLOv5 and YOLOv3 that we know, and the ways in which their versions differ.

known.json holds each version's hash and traits. `python -m tests.known_versions` finds both.
"""

from pathlib import Path
from typing import NamedTuple

from ..fingerprints import NoTraits, Role

KNOWN = Path(__file__).with_name("known.json")


class LossTraits(NamedTuple):
    sorts: bool | None
    """Whether the highest IoU sets a shared cell's objectness. None if `sort_obj_iou` decides."""
    reports_total: bool
    """The detached parts end with their sum."""


class TargetTraits(NamedTuple):
    has_masks: bool
    """It is segmentation's, which also returns each match's mask number and normalised box."""


class NmsTraits(NamedTuple):
    class_offset: int
    """Classes are kept apart by shifting each one's boxes this many pixels."""
    filters_sizes: bool
    """A box with a side under 2 px or over `class_offset` loses its objectness, in the caller's tensor."""
    takes_tuple: bool
    """It accepts all that a model returns in evaluation mode."""


class EmaTraits(NamedTuple):
    has_de_parallel: bool
    """It unwraps the model with `de_parallel`. Older versions ask `is_parallel`."""


class HeadTraits(NamedTuple):
    anchors: str
    """Where its decode reads them: "cached" in a list of grids, "pixels" in a buffer, or our "own" way."""
    inplace: bool | None
    """Whether it decodes in place, and so in the logits' dtype. None if the attribute `inplace` decides."""
    has_export: bool
    """With `export` set, it returns the decoded rows alone."""


class SampleTraits(NamedTuple):
    mixes_own_share: bool
    """Mix-up's second mosaic starts from one of `indices`, which under DDP are this rank's."""
    files: str
    """The attribute that lists the pictures' paths."""
    calls_methods: bool
    """`load_image` and `load_mosaic` are methods. In older versions they are functions of the module."""


class MosaicTraits(NamedTuple):
    calls_methods: bool


class LoadTraits(NamedTuple):
    rounds_up: bool
    """A resized picture's sides are rounded up. Older versions round them down."""
    has_short_names: bool
    """It reads `ims`, `im_files` and `npy_files`. Older versions read `imgs`, `img_files` and `img_npy`."""


class WarpTraits(NamedTuple):
    max_aspect: int
    """A warped box is dropped if one side is this many times the other."""


LOSS = Role(KNOWN, "loss", LossTraits)
FOCAL_LOSS = Role(KNOWN, "focal loss", NoTraits)
TARGETS = Role(KNOWN, "targets", TargetTraits)
# The ignored names serve the time limit, NumPy arrays, and a branch that a constant turns off.
NMS = Role(KNOWN, "nms", NmsTraits, ignored="time print LOGGER np box_iou", has_free_defaults=True)
# The adapter calls these two itself, so they may be edited.
EMA = Role(KNOWN, "ema", EmaTraits, ignored="de_parallel is_parallel")
# These two only choose between branches that agree for a head without masks.
HEAD = Role(KNOWN, "head", HeadTraits, HeadTraits("own", False, True), ignored="Segment check_version")
# These serve the options `augment`, `profile` and `visualize`, which are off by default.
_OPTIONAL = "thop time_sync time_synchronized logger LOGGER print Detect feature_visualization scale_img"
MODEL_LOOP = Role(KNOWN, "model loop", NoTraits, NoTraits(), ignored=f"{_OPTIONAL} predict_augmented")
BLOCK = Role(KNOWN, "block", NoTraits, NoTraits(), ignored="warnings")

# The data set. Each of these is matched by itself, so the others ignore it.
_STAGES = "load_image load_mosaic letterbox copy_paste random_perspective mixup augment_hsv"
_SEPARATE = f"{_STAGES} xywhn2xyxy xyxy2xywhn"
SAMPLE = Role(KNOWN, "sample", SampleTraits, ignored=_SEPARATE)
MOSAIC = Role(KNOWN, "mosaic", MosaicTraits, ignored=_SEPARATE)
LOAD = Role(KNOWN, "load", LoadTraits, ignored="cv2.imread")
READER = Role(KNOWN, "reader", NoTraits)
"""Upstream's replacement for `cv2.imread`."""
LETTERBOX = Role(KNOWN, "letterbox", NoTraits)
# The ignored names of these two serve polygons, which upstream's own code moves.
COPY_PASTE = Role(KNOWN, "copy-paste", NoTraits, ignored="bbox_ioa")
WARP = Role(KNOWN, "warp", WarpTraits, ignored="resample_segments segment2box")
MIXUP = Role(KNOWN, "mix-up", NoTraits)
ALBUMENTATIONS = Role(KNOWN, "albumentations", NoTraits)
"""`Albumentations.__call__`. It does nothing while it has no `transform`."""
HSV = Role(KNOWN, "hsv", NoTraits, has_free_defaults=True)
# The ignored names serve tensors on Apple's GPUs.
BOX_FORMATS = Role(KNOWN, "box formats", NoTraits, ignored="NOT_MACOS14 TORCH_VERSION check_version")
"""`xywhn2xyxy` and `xyxy2xywhn`."""
COLLATE = Role(KNOWN, "collate", NoTraits)
