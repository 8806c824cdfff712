"""The model that a new run starts from."""

import contextlib
import copy
from argparse import Namespace
from pathlib import Path

from .. import models
from ..data.settings import read_hyperparameters
from ..models.config import Config
from ..models.hyperparameters import DEFAULT_HYPERPARAMETERS
from ..terminal import say


def starting_model(options: Namespace, names: list[str]) -> models.DetectionModel:
    """The architecture of `--cfg`, or else of `--weights`, with each tensor of `--weights` that fits it."""
    trained = models.load(options.weights) if options.weights else None
    known = [*DEFAULT_HYPERPARAMETERS, "anchors"]
    changes = read_hyperparameters(Path(options.hyp), known) if options.hyp else {}
    anchors_per_level = round(changes.pop("anchors", 0))
    if trained and not options.cfg:
        model = _with_new_head(trained, len(names), anchors_per_level)
    else:
        model = models.build(options.cfg, nc=len(names))
        if anchors_per_level:
            model = models.build(model.yaml | {"anchors": anchors_per_level})
    if model.yaml["ch"] != 3:
        raise ValueError(f"pictures are read as RGB, but the model takes {model.yaml['ch']} channels")
    if options.noautoanchor and not model.head.anchors.all() and (options.cfg or anchors_per_level):
        raise ValueError("the model's anchors are placeholders; list real ones, or leave out --noautoanchor")
    model.names = names
    model.hyp.update(changes)
    if model.hyp["copy_paste"]:
        say("copy_paste is left out of this run: it needs masks, and only boxes are read")
    if options.label_smoothing:
        model.hyp["label_smoothing"] = options.label_smoothing

    if trained:
        if any(isinstance(block, models.Conv) and not hasattr(block, "bn") for block in trained.modules()):
            raise ValueError(f"{options.weights}: its batch normalisation is folded, so it cannot be trained")
        wanted = model.state_dict()
        fitting = {
            name: tensor
            for name, tensor in trained.state_dict().items()
            if name in wanted
            and tensor.shape == wanted[name].shape
            and not (name.endswith("anchors") and (options.cfg or anchors_per_level))
        }
        model.load_state_dict(fitting, strict=False)
        say(f"Took {len(fitting)} of {len(wanted)} tensors from {options.weights}")
    return model


def _with_new_head(trained: models.DetectionModel, nc: int, anchors_per_level: int) -> models.DetectionModel:
    """The checkpoint's own layers, pruned ones included, under a Detect for these classes and anchors."""
    layers, old = copy.deepcopy(trained.model), trained.head
    config = trained.yaml | {"nc": nc} | ({"anchors": anchors_per_level} if anchors_per_level else {})
    if (nc, anchors_per_level) != (old.nc, 0):
        layers[-1] = _new_head(config, old, anchors_per_level or old.na)
    return models.DetectionModel.from_layers(config, layers, [layer.f for layer in trained.model]).train()


def _new_head(config: Config, old: models.Detect, anchors_per_level: int) -> models.Detect:
    """The head that this seed gives with `--cfg`, or one for `old`'s inputs if the YAML has others."""

    def inputs(head: models.Detect) -> tuple[list[int], list[float]]:
        return [next(conv.parameters()).shape[1] for conv in head.m], head.stride.tolist()

    with contextlib.suppress(ValueError):  # a fork's YAML may not build, though its layers are standard
        head = models.build(config).head
        if (inputs(head), head.na) == (inputs(old), anchors_per_level):
            return head
    placeholders = [list(range(2 * anchors_per_level))] * old.nl
    return models.Detect(config["nc"], placeholders, *inputs(old), old.classic)


def freeze_layers(model: models.DetectionModel, layers: list[int]) -> None:
    """Stop training the listed layers. One number stands for that many from the start."""
    frozen = set(range(layers[0]) if len(layers) == 1 else layers)
    if not frozen < set(range(len(model.model))):
        raise ValueError(f"--freeze must name some but not all of the layers 0 to {len(model.model) - 1}")
    for index in frozen:
        model.model[index].requires_grad_(False)
