"""The model that a new run starts from."""

from argparse import Namespace
from pathlib import Path

from .. import models
from ..data.settings import read_hyperparameters
from ..terminal import say


def starting_model(options: Namespace, names: list[str]) -> models.DetectionModel:
    """The architecture of `--cfg`, or else of `--weights`, with each tensor of `--weights` that fits it."""
    trained = models.load(options.weights) if options.weights else None
    model = models.build(trained.yaml if trained and not options.cfg else options.cfg, nc=len(names))
    changes = read_hyperparameters(Path(options.hyp), [*model.hyp, "anchors"]) if options.hyp else {}
    if anchors_per_level := round(changes.pop("anchors", 0)):
        model = models.build(model.yaml | {"anchors": anchors_per_level})
    if model.yaml["ch"] != 3:
        raise ValueError(f"pictures are read as RGB, but the model takes {model.yaml['ch']} channels")
    if options.noautoanchor and not model.head.anchors.all() and (options.cfg or anchors_per_level):
        raise ValueError("the model's anchors are placeholders; list real ones, or leave out --noautoanchor")
    model.names = names
    model.hyp.update(changes)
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


def freeze_layers(model: models.DetectionModel, layers: list[int]) -> None:
    """Stop training the listed layers. One number stands for that many from the start."""
    frozen = set(range(layers[0]) if len(layers) == 1 else layers)
    if not frozen < set(range(len(model.model))):
        raise ValueError(f"--freeze must name some but not all of the layers 0 to {len(model.model) - 1}")
    for index in frozen:
        model.model[index].requires_grad_(False)
