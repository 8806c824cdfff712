"""Measure what the fused kernels do for a model, and whether its results stay the same."""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import check, models
from ..bench import upstream
from ..training.options import BATCH_FLAGS, DTYPES, IMAGE_SIZE_FLAGS, choose_device, positive

_TRUST_ADVICE = (
    "If it is from a fork or from `ultralytics` and you trust it, add --trust-code. "
    "For a fork, run the command in the fork's folder"
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="WEIGHTS_OR_YAML", help="a checkpoint, a YAML file, or a name such as yolov5s")
    add("--device", default="", help="cpu, or a GPU such as 0 (default: a GPU if there is one)")
    add("--dtype", choices=DTYPES, help="default: fp32 on the CPU, fp16 on a GPU")
    add(*BATCH_FLAGS, type=positive, help="images in a training step (default: what fits in --seconds)")
    add(*IMAGE_SIZE_FLAGS, type=positive, help="their side (default: what fits in --seconds, up to 640)")
    add("--seconds", type=float, default=60, help="the time to stay within (default: %(default)s)")
    add(
        "--trust-code",
        action="store_true",
        help="load with the fork in this folder, or with `ultralytics`. The file can then run any code",
    )
    parser.epilog = "The exit status is 1 if the results differ, and 2 if the model could not be run."


def _is_yaml(source: str) -> bool:
    return Path(source).suffix.lower() in (".yaml", ".yml")


def _ultralytics_model(source: str) -> nn.Module:
    return upstream.load("models", "ultralytics").YOLO(source).model


def _with_its_own_code(source: str) -> nn.Module:
    sys.path.insert(0, str(Path.cwd()))
    if _is_yaml(source) and not Path("models/yolo.py").is_file():
        return _ultralytics_model(source)
    with upstream.importing():
        if _is_yaml(source):
            return importlib.import_module("models.yolo").Model(source)
        saved: Any = torch.load(source, map_location="cpu", weights_only=False)
    found = (saved.get("ema"), saved.get("model")) if isinstance(saved, dict) else (saved,)
    if (model := next((own for own in found if isinstance(own, nn.Module)), None)) is None:
        raise ValueError("it holds no module under `ema` or `model`")
    return model


def _load(source: str, is_trusted: bool) -> nn.Module:
    """Unless it `is_trusted`, nothing in the user's file is run."""
    exists = Path(source).exists()
    if not exists and source.removesuffix(".yaml") in models.NAMES:
        return models.build(source.removesuffix(".yaml"))
    if not exists and not (_is_yaml(source) and upstream.is_installed("ultralytics")):
        hint = ". A name such as yolo11n.yaml needs the `ultralytics` package" * _is_yaml(source)
        raise FileNotFoundError(f"{source!r} is neither a file nor one of {', '.join(models.NAMES)}{hint}")
    if exists and not is_trusted:
        try:
            return models.build(source) if _is_yaml(source) else models.load(source)
        except ValueError as error:
            raise ValueError(f"{error}\n{_TRUST_ADVICE}") from error
    try:
        return _with_its_own_code(source) if exists else _ultralytics_model(source)  # such as yolo11n.yaml
    except Exception as error:
        raise ValueError(f"{source} did not load: {type(error).__name__}: {error}") from error


def run(arguments: argparse.Namespace) -> int:
    device = choose_device(arguments.device)
    model = _load(arguments.model, arguments.trust_code).float().to(device)
    print(f"Checking {arguments.model!r}...", file=sys.stderr)
    sizes = {"batch": arguments.batch_size, "size": arguments.imgsz}
    return 0 if check(model, **sizes, dtype=DTYPES.get(arguments.dtype), seconds=arguments.seconds) else 1
