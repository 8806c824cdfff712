"""Command-line options that several programs take, and what they select."""

import argparse
import contextlib
import math
import os
from pathlib import Path

import torch

from .. import models, ops
from ..terminal import say

IMAGE_SIZE_FLAGS = ("--imgsz", "--img", "--img-size", "--size")
BATCH_FLAGS = ("--batch-size", "--batch")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def count(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, not {text}")
    return float(text)


def absolute_path(text: str) -> str:
    return str(Path(text).expanduser().absolute())


def new_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"yolo-kernels {command}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--no-fused", action="store_true", help="run plain PyTorch, for comparison")
    return parser


def add_data_options(parser: argparse.ArgumentParser, batch_size: int) -> None:
    add = parser.add_argument
    add("--data", type=absolute_path, help="the data set's YAML file")
    add(*BATCH_FLAGS, type=positive, default=batch_size, help="pictures in a batch, over all devices")
    add(*IMAGE_SIZE_FLAGS, type=positive, default=640, help="the longer side of a picture, in pixels")
    add("--single-cls", action="store_true", help="treat all classes as one")
    add("--device", default="", help="cpu, mps, or GPUs such as 0 or 0,1; if empty, a GPU if there is one")
    add("--workers", type=count, default=8, help="the most loader processes for each device")


def kernels(no_fused: bool) -> contextlib.AbstractContextManager[object]:
    """A context in which the ops run as `--no-fused` asks."""
    return ops.reference_only() if no_fused else contextlib.nullcontext()


def choose_device(name: str) -> torch.device:
    """This process's device. Under torchrun, each process of a machine takes one of the listed GPUs."""
    name = name.lower().replace("cuda:", "").replace("cuda", "0").replace(" ", "")
    if name == "cpu" or not (name or torch.cuda.is_available()):
        return torch.device("cpu")
    if name == "mps" and torch.backends.mps.is_available():
        return torch.device("mps")
    present = [str(index) for index in range(torch.cuda.device_count())]
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    chosen = name.split(",") if name else present[:processes]
    if not set(chosen) <= set(present):
        raise ValueError(f"--device {name} is not available; choose from {', '.join(['cpu', *present])}")
    if len(chosen) != processes:
        raise ValueError(
            f"each GPU needs one process, but there are {len(chosen)} GPUs and {processes} processes; "
            f"train with torchrun --nproc-per-node {len(chosen)}"
        )
    device = torch.device("cuda", int(chosen[int(os.environ.get("LOCAL_RANK", 0))]))
    torch.cuda.set_device(device)
    return device


def largest_stride(model: models.DetectionModel) -> int:
    """What an image's sides must be a multiple of. A model may go deeper than its coarsest head."""
    return max(int(model.stride.max()), 32)


def fit_image_size(size: int, model: models.DetectionModel) -> int:
    stride = largest_stride(model)
    fitted = math.ceil(size / stride) * stride
    if fitted != size:
        say(f"--imgsz {size} is not a multiple of the model's stride, {stride}, so it becomes {fitted}")
    return fitted
