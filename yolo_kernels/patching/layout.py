"""Runs a whole detector channels-last, which convolutions prefer, when nothing in it could tell.

Only the input is converted; PyTorch's operators and ours keep the layout from there. Weights stay as they
are, since upstream's `fuse()` fails on channels-last ones. A custom layer or a hook might call `.view` on
its input, so with one of those the model keeps the layout that it is given.
"""

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.wrapping import Function, has_hooks, original
from ..plan.bind import runs_in_float32
from ..runtime.dispatch import is_compiled
from .recognition import HARMLESS_NAMES, judged_once, names_in

_PIXELS_PER_ROOT_WEIGHT = 32  # where the layouts break even, for models from yolov5s to yolov5x6
_least_pixels: weakref.WeakKeyDictionary[nn.Module, float] = weakref.WeakKeyDictionary()

_TORCH_LAYERS = frozenset(
    {
        *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Upsample, nn.MaxPool2d, nn.ZeroPad2d),
        *(nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.SyncBatchNorm),
        *(nn.SiLU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.Mish),
    }
)

# All that the known blocks and heads mention. Detect's one view splits the channel axis, which
# works in either layout, and its results are contiguous.
BLOCK_NAMES = HARMLESS_NAMES | set("add d conv bn act cv1 cv2 cv3 cv4 m shortcut".split())
HEAD_NAMES = HARMLESS_NAMES | set(
    "m nl na nc no shape view reshape permute contiguous training export dynamic grid anchor_grid _make_grid "
    "isinstance Segment split sigmoid stride anchors classic decode zip".split()
)


@judged_once
def mentions_only(function: Function | None, names: frozenset[str]) -> bool:
    code = getattr(function and original(function), "__code__", None)
    return code is not None and names_in(code) <= names


def obstacle(detector: Any) -> str | None:
    """Why the detector must keep its input's layout."""
    layers = detector.model
    head, pending = layers[-1], [layers]
    if not hasattr(head, "anchors"):
        return "it does not end in a Detect"
    while pending:
        module = pending.pop()
        if has_hooks(module):
            return f"a {type(module).__name__} in it has hooks"
        if type(module) not in _TORCH_LAYERS or "forward" in module.__dict__:
            names = HEAD_NAMES if module is head else BLOCK_NAMES
            if not mentions_only(getattr(module.forward, "__func__", None), names):
                return f"its {type(module).__name__} may depend on the layout"
        pending += [child for child in module._modules.values() if child is not None]
    return None


def is_worthwhile(detector: nn.Module, x: Tensor) -> bool:
    """In half precision on a CPU, each channels-last convolution transposes its weights for oneDNN.

    Small inputs do not repay that. The gain grows with the pixels times the model's width, and the cost
    with its width squared.
    """
    if is_compiled() or not x.is_cpu or runs_in_float32(x):
        return True
    if detector not in _least_pixels:
        weights = sum(parameter.numel() for parameter in detector.parameters())
        _least_pixels[detector] = _PIXELS_PER_ROOT_WEIGHT * math.sqrt(weights)
    return x.shape[0] * x.shape[2] * x.shape[3] >= _least_pixels[detector]


def preferred(detector: nn.Module, x: Tensor) -> Tensor:
    return x if obstacle(detector) else x.contiguous(memory_format=torch.channels_last)
