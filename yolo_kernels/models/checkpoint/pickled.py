"""Rebuilds a model from whole pickled modules, as upstream saves them, with none of upstream's code."""

from collections.abc import Collection
from typing import Any

from ..activations import ACTIVATIONS, DEFAULT_ACTIVATION, parse_activation, spell_activation
from ..config import Config, clean
from ..model import DetectionModel, blank
from .restoring import is_torch_class, is_yolo_class, restore
from .unpickling import Inert, children, class_path, descendants, plain_number


def find_model(contents: Any) -> Any:
    saved = contents
    if isinstance(contents, dict):
        saved = contents.get("model") if contents.get("ema") is None else contents["ema"]
    if saved is None or isinstance(saved, dict):
        raise ValueError(
            "the file has no whole model under 'ema' or 'model'; "
            "for a state dict, use build(...).load_state_dict(...)"
        )
    if not is_yolo_class(saved, "Model", "DetectionModel"):
        raise ValueError(f"the file holds a {class_path(saved)}, not a YOLOv5 or YOLOv3 detection model")
    return saved


def rebuild(saved: Any) -> DetectionModel:
    """An fp32 copy on the CPU of a pickled or live model, which must be what its own YAML describes."""
    if list(children(saved)) != ["model"]:
        raise ValueError(f"the saved model must have one child, 'model', not {list(children(saved))}")
    model = blank(_config(saved))
    restore(model.model, children(saved)["model"], "model")

    names = getattr(saved, "names", None)
    if isinstance(names, list | tuple):
        names = dict(enumerate(names))
    if isinstance(names, dict):
        model.names = [_name(names.get(index, index)) for index in range(model.nc)]

    for key, value in (getattr(saved, "hyp", None) or {}).items():
        model.hyp[key] = plain_number(value)
        if isinstance(model.hyp[key], Inert):
            raise ValueError(f"hyp[{key!r}] is a {class_path(value)}, not a number")
    return model


def _name(value: Any) -> str:
    """Upstream's YAML reader turns some names into numbers or truth values."""
    if isinstance(value, Collection) and not isinstance(value, str):
        raise ValueError(f"a class name is a {class_path(value)}")
    return str(value)


def _config(saved: Any) -> Config:
    """The checkpoint's YAML, with the activation that its Convs really use.

    The two differ when the activation was changed in upstream's code, or by a model built before this one.
    """
    config = clean(saved.yaml)
    activations = [children(block)["act"] for block in descendants(saved) if is_yolo_class(block, "Conv")]
    used = {
        _spelling(activation)
        for activation in activations
        if is_torch_class(activation, *ACTIVATIONS) and not is_torch_class(activation, "Identity")
    }
    declared = _spelling(parse_activation(config.get("activation") or DEFAULT_ACTIVATION))
    if len(used) == 1 and declared not in used:
        config["activation"] = used.pop()
    return config


def _spelling(activation: object) -> str:
    return spell_activation(type(activation).__name__, vars(activation))
