"""The modules that a checkpoint can hold, and the plain data that describes one.

A checkpoint records the modules that a model really has, not those that its YAML asks for. The two differ
after pruning, after a layer was swapped, and in releases whose YAML meant other things than today's.
"""

from typing import Any, NamedTuple, TypedDict

from torch import nn

from .. import blocks, variants
from ..activations import ACTIVATIONS, activation_options
from ..head import Detect
from ..limits import MAX_BLOCKS

MAX_MODULES = 20 * MAX_BLOCKS


class Node(TypedDict):
    """One module, such as `{"kind": "Concat", "settings": {"d": 1}, "children": {}}`."""

    kind: str
    settings: dict[str, Any]
    children: dict[str, "Node"]


class Schema(NamedTuple):
    cls: type[nn.Module]
    settings: list[str]
    """For a torch layer, its constructor's arguments. For a block, the attributes that `forward` reads."""
    children: list[str] | None
    """None for a container, whose children may have any names."""


def _schema(cls: type[nn.Module], settings: str = "", children: str = "") -> Schema:
    return Schema(cls, settings.split(), children.split())


_CONVOLUTION = "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode"
_C3_VARIANTS = blocks.C3, variants.C3x, variants.C3Ghost, variants.C3TR, variants.C3SPP

_TORCH_LAYERS = [
    Schema(nn.Sequential, [], None),
    Schema(nn.ModuleList, [], None),
    _schema(nn.Conv2d, _CONVOLUTION),
    _schema(nn.ConvTranspose2d, f"{_CONVOLUTION} output_padding"),
    _schema(nn.BatchNorm2d, "num_features eps momentum affine track_running_stats"),
    _schema(nn.GroupNorm, "num_groups num_channels eps affine"),
    _schema(nn.MaxPool2d, "kernel_size stride padding dilation return_indices ceil_mode"),
    _schema(nn.AvgPool2d, "kernel_size stride padding ceil_mode count_include_pad divisor_override"),
    _schema(nn.Upsample, "size scale_factor mode align_corners recompute_scale_factor"),
    _schema(nn.ZeroPad2d, "padding"),
    _schema(nn.Dropout, "p inplace"),
    _schema(nn.Dropout2d, "p inplace"),
    _schema(nn.Linear, "in_features out_features bias"),
    _schema(nn.MultiheadAttention, "embed_dim num_heads dropout add_zero_attn batch_first"),
    _schema(nn.PReLU, "num_parameters"),
    *(Schema(cls, activation_options(name), []) for name, cls in ACTIVATIONS.items()),
]
_BLOCKS = [
    *(_schema(cls, "folded", "conv bn act") for cls in (blocks.Conv, variants.DWConv)),
    *(_schema(cls, "add", "cv1 cv2") for cls in (blocks.Bottleneck, variants.CrossConv)),
    *(_schema(cls, "", "cv1 cv2 cv3 m") for cls in _C3_VARIANTS),
    *(_schema(cls, "", "cv1 cv2 m") for cls in (blocks.SPP, blocks.SPPF)),
    _schema(blocks.Concat, "d"),
    _schema(variants.Focus, "", "conv"),
    _schema(variants.BottleneckCSP, "", "cv1 cv2 cv3 cv4 bn act m"),
    _schema(variants.MixConv2d, "", "m bn act"),
    _schema(variants.GhostConv, "", "cv1 cv2"),
    _schema(variants.GhostBottleneck, "", "conv shortcut"),
    _schema(variants.TransformerLayer, "", "q k v ma fc1 fc2"),
    _schema(variants.TransformerBlock, "", "linear tr"),
    _schema(Detect, "nc no nl na stride classic", "m"),
]

# By the name that a model YAML uses: "nn.Conv2d" for a torch layer, and "C3" for a block.
SCHEMAS = {f"nn.{each.cls.__name__}": each for each in _TORCH_LAYERS} | {
    each.cls.__name__: each for each in _BLOCKS
}
