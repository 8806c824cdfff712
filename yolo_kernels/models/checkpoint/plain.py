"""Our own checkpoint format: one dictionary of tensors and plain data, which names no importable class.

A change to the layout needs a new `VERSION`, and a migration from the one before it in `unpack`.
"""

import reprlib
from typing import Any

from ..folding import fold
from ..model import DetectionModel, blank
from .assembling import assemble
from .describing import describe

FORMAT = "yolo-kernels"
VERSION = 2


def is_plain(contents: Any) -> bool:
    """Whether a file's contents are in this format. A version that cannot be read is a ValueError."""
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        return False
    if contents["version"] > VERSION:
        raise ValueError(
            f"the checkpoint's format is version {contents['version']}, and this release reads up to "
            f"version {VERSION}; upgrade yolo-kernels"
        )
    return True


def pack(model: DetectionModel, training: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "config": model.yaml,
        "names": model.names,
        "hyp": model.hyp,
        **_structure(model),
        "weights": dict(model.state_dict()),
        "training": training,
    }


def unpack(contents: dict[str, Any]) -> DetectionModel:
    if contents["version"] == 1:
        contents = _from_version_1(contents)
    model = assemble(contents["config"], contents["modules"], contents["sources"], contents["weights"])
    model.names = list(contents["names"])
    if [type(name) for name in model.names] != [str] * model.nc:
        raise ValueError(f"the model needs {model.nc} class names, not {reprlib.repr(model.names)}")
    model.hyp.update(contents["hyp"])
    return model


def _structure(model: DetectionModel) -> dict[str, Any]:
    return {"modules": describe(model.model)[0], "sources": [layer.f for layer in model.model]}


def _from_version_1(contents: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has the modules that `config` builds, except as `folded` and `batch_norms` say."""
    model = blank(contents["config"])
    modules: dict[str, Any] = dict(model.named_modules())
    for name in contents["folded"]:
        fold(modules[name])
    for name, settings in contents["batch_norms"].items():
        modules[name].eps, modules[name].momentum = settings["eps"], settings["momentum"]
    return contents | _structure(model)
