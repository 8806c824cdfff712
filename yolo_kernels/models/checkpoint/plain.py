"""Our own checkpoint format: one dictionary of tensors and plain data, which names no class.

A change to the layout needs a new `VERSION`, and `unpack` must go on reading every earlier one.
"""

from typing import Any

from torch import nn

from ..blocks import Conv
from ..folding import fold
from ..model import DetectionModel, blank

FORMAT = "yolo-kernels"
VERSION = 1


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
    modules = list(model.named_modules())
    return {
        "format": FORMAT,
        "version": VERSION,
        "config": model.yaml,
        "names": model.names,
        "hyp": model.hyp,
        "folded": [name for name, block in modules if isinstance(block, Conv) and not hasattr(block, "bn")],
        "batch_norms": {
            name: {"eps": norm.eps, "momentum": norm.momentum}
            for name, norm in modules
            if isinstance(norm, nn.BatchNorm2d)
        },
        "weights": dict(model.state_dict()),
        "training": training,
    }


def unpack(contents: dict[str, Any]) -> DetectionModel:
    model = blank(contents["config"])
    modules: dict[str, Any] = dict(model.named_modules())
    model.names = list(contents["names"])
    model.hyp.update(contents["hyp"])
    for name in contents["folded"]:
        fold(modules[name])
    for name, settings in contents["batch_norms"].items():
        modules[name].eps, modules[name].momentum = settings["eps"], settings["momentum"]
    model.load_state_dict(contents["weights"])
    return model
