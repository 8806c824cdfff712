"""Edited models, patched or frozen, against the same model unpatched in either layout."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ... import freeze
from ..case import Case, Contest, Setup, tolerance_for
from ..edited_models import EDITS, edited
from ..workload import skeleton
from .model import step_contest, stock_peers


def _model(setup: Setup, name: str) -> Any:
    return edited(copy.deepcopy(skeleton(setup.model)), name).to(setup.device)


def _frozen_contest(setup: Setup, name: str) -> Contest:
    """The peers have each Conv's BatchNorm folded, as upstream's scripts do."""
    model = _model(setup, name).eval().fuse().to(setup.dtype)
    images, peers = stock_peers(setup, model, setup.dtype)
    frozen = freeze(model)
    return Contest(
        ours={"": functools.partial(frozen, images)},
        peers={title: torch.no_grad()(functools.partial(peer, x)) for title, (peer, x) in peers.items()},
        comparable=lambda result: result[0] if isinstance(result, tuple) else result,
        tolerance=tolerance_for(setup.dtype),
    )


def _step_contest(setup: Setup, name: str) -> Contest:
    return step_contest(setup, _model(setup, name))


def edited_models(setup: Setup) -> Iterator[Case]:
    """A training step, and one image frozen. No peer is compiled."""
    if not setup.model.startswith("yolov5"):
        return
    training = replace(setup, batch=max(2, setup.batch), compile=False)
    inference = replace(training, batch=1)
    for name in EDITS:
        yield Case(
            "edited", f"{name}, step of {training.batch}", functools.partial(_step_contest, training, name)
        )
        yield Case("edited", f"{name}, frozen", functools.partial(_frozen_contest, inference, name))
