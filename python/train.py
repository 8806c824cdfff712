"""Train a YOLOv5 or YOLOv3 model on the fused ops. For several GPUs, start it with torchrun."""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from toolkit import processes, runs, scoring
from toolkit.anchors import fit_anchors
from toolkit.batches import TrainingBatches, load
from toolkit.datafile import DataFile
from toolkit.dataset import Split
from toolkit.options import (
    add_data_options,
    choose_device,
    count,
    fit_image_size,
    fraction,
    kernels,
    new_parser,
    positive,
)
from toolkit.starting import freeze_layers, starting_model
from toolkit.terminal import progress_bar, run_program, say
from toolkit.trainer import PRECISIONS, Trainer

import yolo_kernels as yk

# What a resumed run may change. It takes everything else from its checkpoint.
_MACHINE_OPTIONS = ("resume", "project", "data", "device", "workers", "cache", "no_fused", "recompute")
_SECONDS_PER_REPORT = 1  # reading a loss waits for the GPU


def parse_options(arguments: Sequence[str] | None) -> tuple[Namespace, dict[str, Any] | None]:
    """The options and, for a resumed run, its saved state."""
    parser = new_parser(__doc__)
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
    add("--noplots", action="store_true", help="do not plot the curves")
    add("--seed", type=count, default=0, help="of the new weights, the order and the augmentation")
    add("--project", default="runs/train", help="the folder that holds the runs")
    add("--name", default="exp", help="the run's folder; a number is added if it exists")
    options = parser.parse_args(arguments)
    if not options.resume:
        if not (options.data and (options.weights or options.cfg)):
            parser.error("give --data with --weights or --cfg, or else --resume")
        return options, None

    path = runs.latest_checkpoint(options.project) if options.resume is True else options.resume
    state = yk.models.load_training_state(path)
    options = parser.parse_args(arguments, Namespace(**state["options"]))
    options.resume = str(path)
    for key, saved in state["options"].items():
        if key not in _MACHINE_OPTIONS and getattr(options, key) != saved:
            raise ValueError(f"a resumed run keeps its --{key.replace('_', '-')}, which is {saved}")
    if is_finished(state["history"], options):
        raise ValueError(f"{path}: the run is finished; to train further, start a new one with --weights")
    return options, state


def is_finished(history: runs.History, options: Namespace) -> bool:
    stale_epochs = history[-1]["epoch"] - runs.best_epoch(history)["epoch"] if history else 0
    return len(history) == options.epochs or 0 < options.patience <= stale_epochs


def train_epoch(trainer: Trainer, epoch: int, batches: Iterator[Any]) -> dict[str, float]:
    steps, title = trainer.steps_per_epoch, f"Epoch {epoch + 1}/{trainer.options.epochs}"
    total, next_report = torch.zeros(3, device=trainer.device), 0.0
    with progress_bar() as progress:
        task = progress.add_task(title, total=steps)
        for index, (images, targets) in enumerate(itertools.islice(batches, steps)):
            total += trainer.step(epoch * steps + index, images, targets)
            progress.advance(task)
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + _SECONDS_PER_REPORT
                progress.update(task, description=f"{title}  loss {total.sum().item() / (index + 1):.4f}")
    if trainer.has_diverged():
        raise ValueError(f"the weights stopped being finite in epoch {epoch + 1}; try a lower lr0 in --hyp")
    losses = dict(zip(runs.LOSSES, processes.mean(total / steps).tolist(), strict=True))
    return {"epoch": epoch + 1, **losses, "x/lr": trainer.learning_rate}


def record_epoch(trainer: Trainer, history: runs.History, validation: Split, folder: Path) -> None:
    """Add scores to the latest row and write the run's files: last.pt last, since resuming goes by it."""
    options, row = trainer.options, history[-1]
    if not options.noval or len(history) == options.epochs:
        batch_size = 2 * options.batch_size // processes.count()
        detections = scoring.detect(trainer.average, validation, batch_size, options.workers)
        overall = scoring.score(detections, validation.labels, validation.names)[0]
        row.update({runs.MAP50: overall.map50, runs.MAP50_95: overall.map50_95})
        if runs.best_epoch(history) is row:
            yk.models.save(trainer.average, folder / "weights/best.pt")
    runs.write_results(history, folder / "results.csv")
    if is_finished(history, options) and not options.noplots:
        runs.plot_curves({"": [history]}, folder / "results.png")
    state = {"options": vars(options), "history": history, "trainer": trainer.state_dict()}
    yk.models.save(trainer.average, folder / "weights/last.pt", training=state)
    say(f"Epoch {len(history)}/{options.epochs}  {runs.describe(row)}")


def run_folder(options: Namespace, hyp: dict[str, Any]) -> Path:
    if options.resume:
        checkpoint = Path(options.resume).absolute()
        if checkpoint.parts[-2:] == ("weights", "last.pt"):
            return checkpoint.parent.parent
    folder = runs.new_folder(options.project, options.name)
    (folder / "weights").mkdir()
    for name, settings in (("opt.yaml", vars(options)), ("hyp.yaml", hyp)):
        (folder / name).write_text(yaml.safe_dump(settings, sort_keys=False))
    return folder


def train(options: Namespace, state: dict[str, Any] | None, device: torch.device) -> runs.History:
    torch.manual_seed(options.seed)
    data = DataFile(options.data, options.single_cls)
    model = yk.models.load(options.resume) if state else starting_model(options, data.names)
    if model.names != data.names:
        raise ValueError(f"{data.path}: the classes are no longer the run's, which are {model.names}")
    freeze_layers(model, options.freeze)
    image_size = fit_image_size(options.imgsz, model)
    rank, ranks = processes.rank(), processes.count()
    training = Split(data, "train", image_size, bool(options.cache))
    validation = Split(data, "val", image_size, bool(options.cache)) if rank == 0 else None
    if not (state or options.noautoanchor):
        fit_anchors(model, training)

    batches = TrainingBatches(training, model.hyp, options.batch_size, options.seed, rank, ranks)
    trainer = Trainer(model, options, device, batches)
    history: runs.History = state["history"] if state else []
    if state:
        trainer.load_state_dict(state["trainer"])
    folder = processes.from_first(run_folder(options, model.hyp) if rank == 0 else Path())
    say(f"Training {'plain PyTorch' if options.no_fused else 'fused'} on {ranks} x {device.type} in {folder}")

    steps = range(len(history) * batches.steps_per_epoch, options.epochs * batches.steps_per_epoch)
    loaded = load(batches, steps, options.workers, device)
    while not is_finished(history, options):
        history.append(train_epoch(trainer, len(history), loaded))
        if validation:
            record_epoch(trainer, history, validation, folder)
        history = processes.from_first(history)
    say(f"The best epoch was {runs.best_epoch(history)['epoch']}: {folder / 'weights/best.pt'}")
    return history


def main(arguments: Sequence[str] | None = None) -> runs.History:
    options, state = parse_options(arguments)
    device = choose_device(options.device)
    if options.sync_bn and options.no_fused and device.type != "cuda":
        raise ValueError("--sync-bn with --no-fused needs GPUs: PyTorch's SyncBatchNorm runs nowhere else")
    if options.recompute and options.no_fused:
        raise ValueError("--recompute needs the fused ops, which --no-fused turns off")
    with processes.joined(device), kernels(options.no_fused):
        return train(options, state, device)


if __name__ == "__main__":
    run_program(main)
