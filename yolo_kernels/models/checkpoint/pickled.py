"""Rebuilds a model from whole modules, pickled as upstream saves them or live, with none of their code."""

from collections.abc import Collection
from typing import Any

from torch import nn

from ..activations import ACTIVATIONS, DEFAULT_ACTIVATION, parse_activation, spell_activation
from ..config import Config, clean
from ..model import DetectionModel
from .assembling import assemble
from .describing import CustomCodeError, describe, has_hooks, kind_of, own_tensors
from .unpickling import Inert, children, class_path, descendants, plain_number

# Wrappers that hand a batch of images to one child unchanged, by that child's name.
_WRAPPERS = {
    **dict.fromkeys(("nn.DataParallel", "nn.DistributedDataParallel"), "module"),
    **dict.fromkeys(("AutoShape", "autoShape", "DetectMultiBackend"), "model"),
    "torch.optim.swa_utils.AveragedModel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
}
_MOST_WRAPPERS = 8
_OTHER_TASKS = {"SegmentationModel": "segment", "ClassificationModel": "classify"}  # and their folders


def unwrapped(model: Any) -> Any:
    """The model inside `torch.compile`, DDP, AutoShape and the like. A wrapper that has hooks stays on."""
    for _ in range(_MOST_WRAPPERS):
        name = _WRAPPERS.get(kind_of(model) or class_path(model))
        if name not in children(model) or has_hooks(model):
            break
        if "forward" in vars(model) and name != "_orig_mod":  # a compiled model always has one
            break
        model = children(model)[name]
    return model


def find_model(contents: Any) -> Any:
    """The detector in a file's contents, or in a live object."""
    saved = contents
    if isinstance(contents, dict):
        saved = contents.get("model") if contents.get("ema") is None else contents["ema"]
    if saved is None or isinstance(saved, dict):
        raise ValueError(
            "there is no whole model under 'ema' or 'model'; "
            "for a state dict, use build(...).load_state_dict(...)"
        )
    saved = unwrapped(saved)
    if class_path(saved).startswith("ultralytics."):
        raise ValueError(
            "this is a model of the `ultralytics` package, such as the anchor-free YOLOv5u or YOLOv8. "
            "Open and save it with `ultralytics.YOLO`, and give its `.model` to `yolo_kernels.patch`"
        )
    if script := _OTHER_TASKS.get(kind_of(saved) or ""):
        raise ValueError(
            f"this is a {kind_of(saved)}, not a detection model. Keep it in upstream's format, and run it "
            f"from upstream's folder with `yolo-kernels run {script}/predict.py`"
        )
    if kind_of(saved) in ("Model", "DetectionModel"):
        return saved
    if any(kind_of(module) == "Detect" for module in descendants(saved)):
        raise CustomCodeError(f"the model is a {class_path(saved)}, with code or hooks around a detector")
    raise ValueError(f"this is a {class_path(saved)}, not a YOLOv5 or YOLOv3 detection model")


def rebuild(saved: Any) -> DetectionModel:
    """An fp32 copy on the CPU, in evaluation mode, of a pickled or live model."""
    if has_hooks(saved) or "forward" in vars(saved):
        raise CustomCodeError("the model has hooks or a forward of its own")
    if (parts := [*children(saved), *own_tensors(saved)]) != ["model"]:
        raise CustomCodeError(f"the model holds {parts}, where a standard one holds only 'model'")
    layers = children(saved)["model"]
    config = clean(saved.md if "md" in vars(saved) else saved.yaml)  # release 1.0 calls it `md`
    _move_predictors_into_head(layers, config)
    root, weights = describe(layers)
    sources = [layer.f for layer in children(layers).values()]
    model = assemble(_with_real_activation(config, saved), root, sources, weights)

    model.names = class_names(getattr(saved, "names", None), model.nc)
    for key, value in (getattr(saved, "hyp", None) or {}).items():
        model.hyp[key] = plain_number(value)
        if isinstance(model.hyp[key], Inert):
            raise ValueError(f"hyp[{key!r}] is a {class_path(value)}, not a number")
    return model


def class_names(names: Any, count: int) -> list[str]:
    """Upstream keeps a list or a dict, and its YAML reader turns some names into numbers or truth values."""
    numbered = dict(enumerate(names)) if isinstance(names, list | tuple) else names
    values = [numbered.get(index, index) if isinstance(numbered, dict) else index for index in range(count)]
    if nested := [value for value in values if isinstance(value, Collection) and not isinstance(value, str)]:
        raise ValueError(f"a class name is a {class_path(nested[0])}")
    return list(map(str, values))


def _move_predictors_into_head(layers: Any, config: Config) -> None:
    """Release 1.0 has the head's convolutions among the layers. Identities take their places."""
    *body, (_, head) = children(layers).items()
    if not isinstance(head, Inert) or kind_of(head) != "Detect" or children(head):
        return
    saved: Any = head
    rows, predictors = config["backbone"] + config["head"], nn.ModuleList()
    for level, source in enumerate(saved.f):
        name, predictor = body[source]
        predictors._modules[str(level)], layers._modules[name] = predictor, nn.Identity()
        layers._modules[name].f = predictor.f
        rows[source % len(body)][2:] = "nn.Identity", []
    saved._modules["m"], rows[-1][0] = predictors, saved.f


def _with_real_activation(config: Config, saved: Any) -> Config:
    """Names the activation that the Convs really use, so that `build(model.yaml)` makes the same ones.

    The two differ in releases before 4.0, and when the activation was changed in upstream's code.
    """
    activations = [children(block).get("act") for block in descendants(saved) if kind_of(block) == "Conv"]
    used = {
        spell_activation(name, vars(activation))
        for activation in activations
        if (name := (kind_of(activation) or "").removeprefix("nn.")) in ACTIVATIONS and name != "Identity"
    }
    declared = parse_activation(config.get("activation") or DEFAULT_ACTIVATION)
    if len(used) == 1 and spell_activation(type(declared).__name__, vars(declared)) not in used:
        config["activation"] = used.pop()
    return config
