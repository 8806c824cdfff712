"""Runs upstream's ComputeLoss on the fused loss. Its instances stay upstream's, and keep their attributes."""

import copy
import functools
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .... import ops
from ....capture.wrapping import Function
from ....patching.recognition import is_plain
from ....runtime.dispatch import sample_values
from ..compute_loss import current_settings
from .verdicts import is_swapped

_CALL_NAMES = frozenset(
    "torch zeros device build_targets enumerate shape dtype split nc sigmoid cat bbox_iou squeeze "
    "append mean detach clamp type sort_obj_iou argsort gr full_like cn cp range BCEcls BCEobj balance "
    "autobalance item ssi hyp".split()
)
_TARGET_NAMES = frozenset(
    "torch na shape ones device arange float view repeat cat tensor range nl anchors max hyp T stack "
    "ones_like zeros_like chunk long append clamp_".split()
)
_IOU_NAMES = frozenset("torch chunk clamp clamp_ minimum maximum min max math pi atan pow no_grad".split())
_FOCAL_NAMES = frozenset("torch loss_fcn sigmoid alpha gamma reduction mean sum".split())
_NUMBERS = frozenset({-1, 0, 0.0001, 0.5, 0.9999, 1, 2, 3, 4, 5, 6, 7})
_CPU = torch.device("cpu")

# For each criterion: the state that was judged, and the options that it came to, if it is swapped.
_judged: weakref.WeakKeyDictionary[Any, tuple[Any, ops.LossOptions | None]] = weakref.WeakKeyDictionary()


def _bce_modules(criterion: Any) -> list[Any]:
    outer: list[Any] = [getattr(criterion, name, None) for name in ("BCEcls", "BCEobj")]
    return outer + [bce.loss_fcn for bce in outer if hasattr(bce, "loss_fcn")]


def _state(criterion: Any) -> list[Any]:
    """What a script might change beyond the settings that every call reads. No GPU value is read."""
    state = [
        list(vars(criterion)),
        *(getattr(criterion, name, None) for name in ("cp", "cn", "nc", "na", "nl")),
    ]
    for bce in _bce_modules(criterion):
        weights = (getattr(bce, name, None) for name in ("weight", "pos_weight"))
        state += [bce, *(getattr(bce, name, None) for name in ("gamma", "alpha", "reduction"))]
        state += [
            (id(weight), weight.is_inference() or weight._version) for weight in weights if weight is not None
        ]
    return state


def _is_familiar(criterion: Any, stock: Function) -> bool:
    bces = _bce_modules(criterion)
    return (
        is_plain(stock, _CALL_NAMES, _NUMBERS, comparisons=2)
        and is_plain(
            getattr(getattr(criterion, "build_targets", None), "__func__", None),
            _TARGET_NAMES,
            _NUMBERS,
            comparisons=5,
        )
        and is_plain(stock.__globals__.get("bbox_iou"), _IOU_NAMES, _NUMBERS, comparisons=0)
        and all(
            type(bce) is nn.BCEWithLogitsLoss
            or is_plain(getattr(type(bce), "forward", None), _FOCAL_NAMES, _NUMBERS, comparisons=2)
            for bce in bces
        )
    )


def _built_options(criterion: Any) -> ops.LossOptions:
    """Upstream builds these into its BCE modules once, and a later change of `hyp` does not reach them."""
    cls_pw, obj_pw = (float(getattr(bce, "loss_fcn", bce).pos_weight) for bce in _bce_modules(criterion)[:2])
    gamma = getattr(criterion.BCEobj, "gamma", 0.0)
    return ops.LossOptions(cls_pw=cls_pw, obj_pw=obj_pw, fl_gamma=gamma, label_smoothing=2 * criterion.cn)


def _fused(criterion: Any, built: ops.LossOptions, p: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    return ops.detection_loss(p, targets, *current_settings(criterion, built))


def _trial(criterion: Any, stock: Function) -> tuple[Any, Any]:
    """On CPU copies, with every branch taken, on boxes from tiny to large."""
    built, sides = _built_options(criterion), [4 + level for level in range(criterion.nl)]
    targets = sample_values(_CPU, 24, 6)
    targets[:, 0], targets[:, 1] = (2 * targets[:, 0]).floor(), (criterion.nc * targets[:, 1]).floor()
    targets[:, 4:] = 0.002 * 400 ** targets[:, 4:5] * (0.5 + targets[:, 5:]) ** torch.tensor([0, 1])
    results: tuple[list[Any], list[Any]] = [], []
    for ratio, is_special in ((1.0, False), (0.6, True)):
        for result, call in zip(
            results, (lambda twin, *rest: _fused(twin, built, *rest), stock), strict=True
        ):
            twin = copy.copy(criterion)
            twin.BCEcls, twin.BCEobj = (copy.deepcopy(bce).cpu() for bce in _bce_modules(criterion)[:2])
            twin.anchors = 0.03 * 100 ** sample_values(_CPU, twin.nl, twin.na, 1).expand(-1, -1, 2)
            twin.device, twin.gr, twin.balance = _CPU, ratio, [1.0 + side for side in sides]
            twin.sort_obj_iou = twin.autobalance = is_special
            shapes = [(2, twin.na, side, side + 2, 5 + twin.nc) for side in sides]
            levels = [(6 * sample_values(_CPU, *shape) - 3).requires_grad_() for shape in shapes]
            loss, parts = call(twin, levels, targets.clone())
            result += [loss, parts, torch.autograd.grad(100 * loss, levels), torch.as_tensor(twin.balance)]
    return results


def install(module: ModuleType) -> None:
    kind = module.ComputeLoss
    stock = kind.__call__

    @functools.wraps(stock)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = _state(self)
        if self not in _judged or _judged[self][0] != state:
            swapped = is_swapped("loss", _is_familiar(self, stock), lambda: _trial(self, stock))
            _judged[self] = state, _built_options(self) if swapped else None
        options = _judged[self][1]
        return stock(self, *args, **kwargs) if options is None else _fused(self, options, *args, **kwargs)

    kind.__call__ = wrapper
