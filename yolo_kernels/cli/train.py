"""Train a YOLOv5 or YOLOv3 model on the fused ops. For several GPUs, start it with torchrun."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from .. import models
from ..training import distributed, results
from ..training.loop import is_finished, train
from ..training.options import (
    add_data_options,
    choose_device,
    count,
    fraction,
    kernels,
    new_parser,
    positive,
)
from ..training.trainer import PRECISIONS

# What a resumed run may change. It takes everything else from its checkpoint.
_MACHINE_OPTIONS = ("resume", "project", "data", "device", "workers", "cache", "no_fused", "recompute")


def parse_options(arguments: Sequence[str] | None) -> tuple[Namespace, dict[str, Any] | None]:
    """The options and, for a resumed run, its saved state."""
    parser = new_parser("train", __doc__)
    add_data_options(parser, batch_size=16)
    add = parser.add_argument
    add("--weights", default="", help="a checkpoint to fine-tune")
    add("--cfg", default="", help="a model's name or YAML file; if empty, the model in --weights")
    add("--hyp", default="", help="a YAML file of changes to the default hyperparameters")
    add("--epochs", type=positive, default=100, help="passes over the training pictures")
    add("--resume", nargs="?", const=True, help="continue from a last.pt, or from the latest in --project")
    add("--optimizer", choices=["SGD", "Adam", "AdamW"], default="SGD", help="the optimiser")
    add("--cos-lr", action="store_true", help="lower the learning rate along a cosine, not a line")
    add("--label-smoothing", type=fraction, default=0.0, help="of the class targets")
    add("--iou", choices=["iou", "giou", "diou", "ciou"], help="the box loss, in place of the model's own")
    add("--amp", choices=["auto", *PRECISIONS], default="auto", help="mixed precision; auto is fp16 on a GPU")
    add("--freeze", type=count, nargs="+", default=[0], help="a number of first layers, or a list of layers")
    add("--patience", type=count, default=100, help="stop after so many epochs with no gain; 0 never stops")
    add("--sync-bn", action="store_true", help="normalise over the batches of all processes")
    add("--recompute", action="store_true", help="keep fewer activations, even where that costs time")
    add("--cache", nargs="?", const="ram", choices=["ram"], help="keep the scaled pictures in memory")
    add("--noval", action="store_true", help="score only the last epoch")
    add("--noautoanchor", action="store_true", help="keep the anchors even if they do not suit the data")
    add("--noplots", action="store_true", help="do not plot the curves or the first batch")
    add("--seed", type=count, default=0, help="of the new weights, the order and the augmentation")
    add("--project", default="runs/train", help="the folder that holds the runs")
    add("--name", default="exp", help="the run's folder; a number is added if it exists")
    options = parser.parse_args(arguments)
    if not options.resume:
        if not (options.data and (options.weights or options.cfg)):
            parser.error("give --data with --weights or --cfg, or else --resume")
        return options, None

    path = results.latest_checkpoint(options.project) if options.resume is True else options.resume
    state = models.load_training_state(path)
    options = parser.parse_args(arguments, Namespace(**state["options"]))
    options.resume = str(path)
    for key, saved in state["options"].items():
        if key not in _MACHINE_OPTIONS and getattr(options, key) != saved:
            raise ValueError(f"a resumed run keeps its --{key.replace('_', '-')}, which is {saved}")
    if is_finished(state["history"], options):
        raise ValueError(f"{path}: the run is finished; to train further, start a new one with --weights")
    return options, state


def main(arguments: Sequence[str] | None = None) -> results.History:
    options, state = parse_options(arguments)
    device = choose_device(options.device)
    if options.sync_bn and options.no_fused and device.type != "cuda":
        raise ValueError("--sync-bn with --no-fused needs GPUs: PyTorch's SyncBatchNorm runs nowhere else")
    if options.recompute and options.no_fused:
        raise ValueError("--recompute needs the fused ops, which --no-fused turns off")
    with distributed.process_group(device), kernels(options.no_fused):
        return train(options, state, device)
