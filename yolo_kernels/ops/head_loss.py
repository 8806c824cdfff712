"""Detect's convolutions and the loss as one op, in which the logits never exist."""

from collections.abc import Sequence

from torch import Tensor

from ..reference.detection_loss import LossOptions
from ..reference.head_loss import head_logits
from .checks import check_feature_map, check_floating
from .detection_loss import detection_loss
from .target_checks import INDEX_LIMIT, check_shapes


def head_loss(
    features: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    options: LossOptions = LossOptions(),  # noqa: B008
    balance: Sequence[float] | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`detection_loss` of the logits that one 1 x 1 convolution per level would make of `features`.

    Args:
        features: Each level's (batch, channels, height, width) input of the head.
        weights: Each level's (anchors * (5 + classes), channels, 1, 1), in any floating-point dtype.
        biases: Each level's (anchors * (5 + classes),).
        targets: As for `detection_loss`, like the other arguments, the results and the errors.
    """
    _check(features, weights, biases, targets, anchors)
    logits = head_logits(features, weights, biases, anchors.shape[1])
    return detection_loss(logits, targets, anchors, options, balance)


def _check(
    features: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
) -> None:
    for name, tensors in (("features", features), ("weights", weights), ("biases", biases)):
        if not isinstance(tensors, list | tuple):
            raise TypeError(f"{name} must be a list of each level's tensor, not {type(tensors).__name__}")
        if len(tensors) != len(features):
            raise ValueError(f"there are {len(features)} levels of features, but {len(tensors)} {name}")
    check_shapes(targets, anchors, len(features), None)
    device, per_cell = targets.device, anchors.shape[1]
    for level, (x, weight, bias) in enumerate(zip(features, weights, biases, strict=True)):
        check_feature_map(f"features[{level}]", x)
        for name, tensor in (("features", x), ("weights", weight), ("biases", bias)):
            check_floating(f"{name}[{level}]", tensor, device)
        batch, channels, height, width = shape = x.shape
        if 0 in shape or batch != features[0].shape[0]:
            raise ValueError(f"features[{level}] is empty or differs in batch size: {tuple(shape)}")
        outputs = biases[0].numel()
        if outputs % per_cell or outputs < 6 * per_cell:
            raise ValueError(f"biases[0] must have {per_cell} * (5 + classes) values, not {outputs}")
        if weight.shape != (outputs, channels, 1, 1) or bias.shape != (outputs,):
            raise ValueError(
                f"weights[{level}] and biases[{level}] must be {(outputs, channels, 1, 1)} and {(outputs,)}, "
                f"not {tuple(weight.shape)} and {tuple(bias.shape)}"
            )
        if max(batch * per_cell * height * width, outputs * (channels + 1)) > INDEX_LIMIT:
            raise ValueError(f"level {level} has more than {INDEX_LIMIT} cells or weights")
