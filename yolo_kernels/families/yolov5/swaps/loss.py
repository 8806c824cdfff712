"""Runs upstream's `ComputeLoss.__call__` on the fused loss. Its instances stay upstream's.

Every setting is read on every call, since a script may change any of them at any time.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .... import ops
from ....ops.detection_loss import OP
from ...fingerprints import Unpatched
from ...swapping import Swap, is_called_plainly, method_of, require, require_kernel, require_numbers, swap
from ...verdicts import tell
from .. import versions
from . import targets as target_swap

_FOCAL_ALPHA = 0.25  # the kernel's
_IS_TORCH_UNPATCHED = Unpatched(
    *(f"torch.nn.BCEWithLogitsLoss.{name}" for name in ("__call__", "_call_impl", "forward")),
    "torch.nn.functional.binary_cross_entropy_with_logits",
    "torch.binary_cross_entropy_with_logits",
)


def _bce_settings(module: Any) -> tuple[float, float]:
    """The positive weight and the focal exponent of `BCEcls` or `BCEobj`."""
    require(is_called_plainly(module), "a BCE module has hooks, or was replaced")
    gamma, reduction = 0.0, "mean"
    if type(module) is not nn.BCEWithLogitsLoss:
        require(versions.FOCAL_LOSS.match(method_of(module, "forward")), "a BCE module is not a known one")
        require_numbers(module.gamma, module.alpha)
        is_standard = module.gamma > 0 and module.alpha == _FOCAL_ALPHA and module.reduction == "mean"
        require(is_standard, "its focal loss has settings that the kernel lacks")
        gamma, reduction, module = module.gamma, "none", module.loss_fcn
    is_plain = type(module) is nn.BCEWithLogitsLoss and "forward" not in vars(module)
    require(is_plain and is_called_plainly(module), "a BCE module has hooks, or was replaced")
    weight = module.pos_weight
    is_one_number = weight is None or (weight.shape in ((), (1,)) and not weight.requires_grad)
    require(
        is_one_number and module.weight is None and module.reduction == reduction,
        "a BCE module has class weights, a learnable weight or another reduction",
    )
    return 1.0 if weight is None else weight.item(), gamma


def _options(traits: versions.LossTraits, criterion: Any) -> ops.LossOptions:
    require(_IS_TORCH_UNPATCHED(), "torch's BCE loss has been patched")
    (cls_pw, gamma), (obj_pw, obj_gamma) = _bce_settings(criterion.BCEcls), _bce_settings(criterion.BCEobj)
    gains = {name: criterion.hyp[name] for name in ("box", "obj", "cls", "anchor_t")}
    require_numbers(*gains.values(), *criterion.balance, criterion.gr, criterion.cp, criterion.cn)
    require(
        gamma == obj_gamma and 0 <= criterion.gr <= 1 and math.isclose(criterion.cp + criterion.cn, 1),
        "its `gr`, class targets or focal exponents are outside what the kernel computes",
    )
    if criterion.autobalance:
        require(0 <= criterion.ssi < len(criterion.balance) == criterion.nl, "it autobalances unused levels")
    return ops.LossOptions(
        **gains,
        obj_pw=obj_pw,
        cls_pw=cls_pw,
        fl_gamma=gamma,
        label_smoothing=2 * criterion.cn,
        gr=criterion.gr,
        sort_obj_iou=bool(criterion.sort_obj_iou) if traits.sorts is None else traits.sorts,
        autobalance_level=criterion.ssi if criterion.autobalance else -1,
    )


def loss(
    traits: versions.LossTraits, _: Any, criterion: Any, p: Any, targets: Tensor
) -> tuple[Tensor, Tensor]:
    matching = versions.TARGETS.match(method_of(criterion, "build_targets"))
    require(matching and not matching.has_masks, "its `build_targets` is not a known version")
    require_kernel(OP, *p)
    target_swap.check_matching(criterion, p, targets)
    require(not criterion.anchors.requires_grad, "its anchors are learnable")
    require(p[0].shape[-1] == 5 + criterion.nc, "the logits do not have its number of classes")
    options, balance = _options(traits, criterion), criterion.balance
    if criterion.autobalance:
        balance = targets.new_tensor(balance)
    total, parts = ops.detection_loss(p, targets, criterion.anchors, options, balance)
    # Upstream's loss stays finite for some infinite logits, and ours for none. On a GPU this waits, as
    # upstream's does many times.
    is_finite = math.isfinite(total.item())
    target_swap.decline_bad_rows(targets)
    require(is_finite, "the fused loss was not finite")
    if criterion.autobalance:
        criterion.balance = balance.tolist()
    return total, torch.cat([parts, parts.sum(0, keepdim=True)]) if traits.reports_total else parts


def install(module: ModuleType) -> None:
    kind = module.ComputeLoss
    swap(kind, "__call__", "loss", versions.LOSS, loss)

    def build_targets(*arguments: Any) -> Any:
        """A `__call__` that the program has put in the place of ours reaches us only here."""
        if type(vars(kind).get("__call__")) is not Swap:
            tell("loss", "left as written, since its `__call__` was replaced")
        return target_swap.build_targets(*arguments)

    swap(kind, "build_targets", "target building", versions.TARGETS, build_targets)
