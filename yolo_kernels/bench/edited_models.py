"""YOLOv5 with the edits that people commonly make."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ..models import C3, Concat, Conv, DetectionModel
from ..models.variants import C3Ghost, GhostConv
from . import custom_blocks as custom

Edit = Callable[[Any], None]

_LAST_OF_BACKBONE = 8


def _replacing(choose: Callable[[Any], bool], make: Callable[[Any], nn.Module]) -> Edit:
    def edit(model: Any) -> None:
        for index, layer in enumerate(model.model):
            if choose(layer):
                model.model[index] = new = make(layer)
                vars(new).update(i=layer.i, f=layer.f)

    return edit


def _widths(block: Any) -> tuple[int, int]:
    first, last = (block.cv1, block.cv3) if isinstance(block, C3) else (block, block)
    return first.conv.in_channels, last.conv.out_channels


def _is_c3(layer: Any) -> bool:
    return type(layer) is C3


def _is_downsampling(layer: Any) -> bool:
    return layer.i > 0 and type(layer) is Conv and layer.conv.stride == (2, 2)


def _attending(attention: Callable[[int], nn.Module]) -> Edit:
    return _replacing(
        lambda layer: layer.i == _LAST_OF_BACKBONE,
        lambda layer: nn.Sequential(layer, attention(_widths(layer)[1])),
    )


def _cbam_in_c3(model: Any) -> None:
    for block in filter(_is_c3, model.model):
        for bottleneck in block.m:
            bottleneck.cv2 = nn.Sequential(bottleneck.cv2, custom.Cbam(bottleneck.cv2.conv.out_channels))


def _mish(model: Any) -> None:
    for block in model.modules():
        if isinstance(block, Conv):
            block.act = nn.Mish(inplace=True)


def _all_of(*edits: Edit) -> Edit:
    def edit(model: Any) -> None:
        for own in edits:
            own(model)

    return edit


def _in_backbone(choose: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda layer: layer.i <= _LAST_OF_BACKBONE and choose(layer)


def _inverted_residuals(block: Any) -> nn.Module:
    width, kernel = _widths(block)[1], 5 if block.i > 4 else 3
    blocks: Iterable[nn.Module] = (custom.InvertedResidual(width, width, 1, kernel, 2) for _ in block.m)
    return nn.Sequential(*blocks)


EDITS: dict[str, Edit] = {
    "unedited": _all_of(),
    "SE": _attending(custom.SqueezeExcite),
    "CBAM": _attending(custom.Cbam),
    "CoordAtt": _attending(custom.CoordinateAttention),
    "BiFPN": _replacing(
        lambda layer: type(layer) is Concat, lambda layer: custom.WeightedConcat(len(layer.f))
    ),
    "decoupled head": _replacing(lambda layer: hasattr(layer, "anchors"), custom.DecoupledHead),
    "C2f": _replacing(_is_c3, lambda block: custom.C2f(*_widths(block), len(block.m), block.m[0].add)),
    "renamed C3": _replacing(_is_c3, custom.RenamedC3),
    "CBAM in C3": _cbam_in_c3,
    "Mish": _mish,
    "ResNet blocks": _replacing(_is_c3, lambda block: custom.ResNetBlock(*_widths(block))),
    "Ghost": _all_of(
        _replacing(_is_c3, lambda block: C3Ghost(*_widths(block), len(block.m), block.m[0].add)),
        _replacing(_is_downsampling, lambda conv: GhostConv(*_widths(conv), 3, 2)),
    ),
    "MobileNet": _all_of(
        _replacing(_in_backbone(_is_c3), _inverted_residuals),
        _replacing(_in_backbone(_is_downsampling), lambda conv: custom.InvertedResidual(*_widths(conv), 2)),
    ),
}


def edited(model: DetectionModel, name: str) -> Any:
    """Edit a YOLOv5 of any size, in place."""
    EDITS[name](model)
    return model
