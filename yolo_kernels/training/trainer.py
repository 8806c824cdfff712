"""The optimisation: loss, optimiser, warm-up and schedule, mixed precision, and the averaged model."""

import contextlib
import copy
import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .. import ComputeLoss, graphed, models, patch
from ..data.batches import TrainingBatches
from ..runtime.torch_compat import foreach_lerp_
from . import distributed

PRECISIONS = {"off": None, "fp16": torch.float16, "bf16": torch.bfloat16}

_NOMINAL_BATCH = 64  # gradients are accumulated over about this many pictures
_SHORTEST_WARM_UP = 100  # steps
_LARGEST_GRADIENT_NORM = 10.0
_AVERAGE_DECAY = 0.9999
_AVERAGE_RAMP = 2000  # updates


class Trainer:
    """Trains `model` in place. `average` is the moving average of its weights, which is what gets scored."""

    def __init__(
        self,
        model: models.DetectionModel,
        options: Namespace,
        device: torch.device,
        batches: TrainingBatches,
    ) -> None:
        self.options, self.device, self.steps_per_epoch = options, device, batches.steps_per_epoch
        self.hyp, self.updates, self._pending = model.hyp, 0, 0
        self.model = model.to(device).train()
        if not options.no_fused:
            patch(model, options.recompute or None)
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.wrapped = distributed.wrap_in_ddp(model, device, options.sync_bn)
        self._parameters = list(model.parameters())
        self._averaged, self._current = _floating_state(self.average), _floating_state(model)

        self.compute_loss = ComputeLoss(model, iou=options.iou)
        self.compute_loss.hyp = _scaled_gains(model, batches.split.image_size)
        self.forward: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = (
            self._plain_forward if options.no_fused else graphed(self.wrapped, self.compute_loss)
        )
        self.full_accumulation = max(_NOMINAL_BATCH / options.batch_size, 1)
        decay = self.hyp["weight_decay"] * options.batch_size * round(self.full_accumulation) / _NOMINAL_BATCH
        self.optimizer = _optimizer(model, options.optimizer, decay)
        _start_momenta(self.optimizer)
        automatic = "fp16" if device.type == "cuda" else "off"
        self.precision = PRECISIONS[automatic if options.amp == "auto" else options.amp]
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision is torch.float16)

    def step(self, step: int, images: Tensor, targets: Tensor) -> Tensor:
        """Learn from the run's batch number `step`, and return the box, objectness and class losses."""
        accumulation = self._schedule(step)
        self._pending += 1
        # An epoch ends on an update, so that a checkpoint leaves no gradient behind.
        updating = self._pending >= accumulation or (step + 1) % self.steps_per_epoch == 0
        wrapped: Any = self.wrapped
        with wrapped.no_sync() if wrapped is not self.model and not updating else contextlib.nullcontext():
            with torch.autocast(self.device.type, self.precision, enabled=self.precision is not None):
                loss, parts = self.forward(images, targets)
            # DDP averages the gradients, but the loss is a sum over the pictures.
            self.scaler.scale(loss * distributed.world_size()).backward()
        if updating:
            self._update()
        return parts

    def _plain_forward(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.compute_loss(self.wrapped(images), targets)

    @property
    def learning_rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def _schedule(self, step: int) -> int:
        """Set the learning rates and the momentum, and return the number of batches in an update."""
        hyp = self.hyp
        done = step // self.steps_per_epoch / self.options.epochs
        remaining = (1 + math.cos(math.pi * done)) / 2 if self.options.cos_lr else 1 - done
        rate = hyp["lr0"] * (hyp["lrf"] + (1 - hyp["lrf"]) * remaining)
        warm_up = max(round(hyp["warmup_epochs"] * self.steps_per_epoch), _SHORTEST_WARM_UP)

        def warmed(start: float, end: float) -> float:
            return float(numpy.interp(step, [0, warm_up], [start, end])) if hyp["warmup_epochs"] else end

        for group, start in zip(self.optimizer.param_groups, (0, 0, hyp["warmup_bias_lr"]), strict=True):
            group["lr"] = warmed(start, rate)
            if "momentum" in group:
                group["momentum"] = warmed(hyp["warmup_momentum"], hyp["momentum"])
        return round(warmed(1, self.full_accumulation))

    def _update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._parameters, _LARGEST_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.updates, self._pending = self.updates + 1, 0
        decay = _AVERAGE_DECAY * (1 - math.exp(-self.updates / _AVERAGE_RAMP))
        foreach_lerp_(self._averaged, self._current, 1 - decay)

    def has_diverged(self) -> bool:
        return not all(tensor.isfinite().all() for tensor in self._averaged)

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs besides the averaged weights, which it starts from."""
        return {
            "weights": _on_cpu(self.model.state_dict()),
            "optimizer": _on_cpu(self.optimizer.state_dict()),
            "scaler": self.scaler.state_dict(),
            "updates": self.updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["weights"])
        groups = [group | {"fused": True} for group in state["optimizer"]["param_groups"]]
        self.optimizer.load_state_dict(state["optimizer"] | {"param_groups": groups})
        _start_momenta(self.optimizer)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.updates = state["updates"]


def _floating_state(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def _on_cpu(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _on_cpu(value) for key, value in state.items()}
    return state.cpu() if isinstance(state, Tensor) else state


def _scaled_gains(model: models.DetectionModel, image_size: int) -> dict[str, Any]:
    """The gains in `hyp` are meant for three levels, 80 classes and 640 pixels."""
    factors = {"box": 1, "cls": model.nc / 80, "obj": (image_size / 640) ** 2}
    return model.hyp | {key: model.hyp[key] * factor * 3 / model.head.nl for key, factor in factors.items()}


def _optimizer(model: models.DetectionModel, name: str, weight_decay: float) -> torch.optim.Optimizer:
    """Three groups: weights, which alone decay; the scales of normalisation; and biases.

    A fused optimiser skips an overflowed step on the device, so the host need not wait to learn of it.
    """
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": decay} for decay in (weight_decay, 0, 0)]
    for key, parameter in model.named_parameters():
        groups[2 if key.endswith("bias") else 1 if parameter.dim() == 1 else 0]["params"].append(parameter)
    rate, momentum = model.hyp["lr0"], model.hyp["momentum"]
    if name == "SGD":
        return torch.optim.SGD(groups, rate, momentum, nesterov=momentum > 0, fused=True)
    return getattr(torch.optim, name)(groups, rate, betas=(momentum, 0.999), fused=True)


def _start_momenta(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD would leave its momenta uninitialised if its first step overflowed."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        for parameter in group["params"]:
            if parameter.requires_grad and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
