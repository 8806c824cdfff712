"""A training run from start to end: its epochs, and the files that it writes after each."""

import contextlib
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import yaml

from .. import models
from ..data.batches import load
from ..data.data_file import DataFile
from ..data.dataset import Split
from ..data.loader import Loader
from ..files import writing
from ..terminal import progress_bar, say
from . import distributed, results, scoring
from .anchors import fit_anchors
from .batch_picture import write_batch_picture
from .initial_model import freeze_layers, starting_model
from .options import fit_image_size
from .trainer import Trainer

_SECONDS_PER_REPORT = 1  # reading a loss waits for the GPU


def is_finished(history: results.History, options: Namespace) -> bool:
    stale_epochs = history[-1]["epoch"] - results.best_epoch(history)["epoch"] if history else 0
    return len(history) == options.epochs or 0 < options.patience <= stale_epochs


def train_epoch(trainer: Trainer, epoch: int, loader: Loader) -> dict[str, float]:
    steps, title = trainer.steps_per_epoch, f"Epoch {epoch + 1}/{trainer.options.epochs}"
    total, next_report = torch.zeros(3, device=trainer.device), 0.0
    with progress_bar() as progress:
        task = progress.add_task(title, total=steps)
        for index, (images, targets) in enumerate(loader):
            total += trainer.step(epoch * steps + index, images, targets)
            progress.advance(task)
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + _SECONDS_PER_REPORT
                progress.update(task, description=f"{title}  loss {total.sum().item() / (index + 1):.4f}")
    if trainer.has_diverged():
        raise ValueError(f"the weights stopped being finite in epoch {epoch + 1}; try a lower lr0 in --hyp")
    losses = dict(zip(results.LOSSES, distributed.all_reduce_mean(total / steps).tolist(), strict=True))
    return {"epoch": epoch + 1, **losses, "x/lr": trainer.learning_rate}


def record_epoch(trainer: Trainer, history: results.History, validation: Split, folder: Path) -> None:
    """Add scores to the latest row and write the run's files. last.pt comes last: a run resumes from it."""
    options, row = trainer.options, history[-1]
    if not options.noval or len(history) == options.epochs:
        batch_size = 2 * options.batch_size // distributed.world_size()
        detections = scoring.detect(trainer.average, validation, batch_size, options.workers)
        overall = scoring.score(detections, validation.labels, validation.names)[0]
        row.update({results.MAP50: overall.map50, results.MAP50_95: overall.map50_95})
        if results.best_epoch(history) is row:
            models.save(trainer.average, folder / "weights/best.pt")
    results.write_results(history, folder / "results.csv")
    if is_finished(history, options) and not options.noplots:
        results.plot_curves({"": [history]}, folder / "results.png")
    state = {"options": vars(options), "history": history, "trainer": trainer.state_dict()}
    models.save(trainer.average, folder / "weights/last.pt", training=state)
    say(f"Epoch {len(history)}/{options.epochs}  {results.describe(row)}")


def run_folder(options: Namespace, hyp: dict[str, Any]) -> Path:
    if options.resume:
        checkpoint = Path(options.resume).absolute()
        if checkpoint.parts[-2:] == ("weights", "last.pt"):
            return checkpoint.parent.parent
    folder = results.new_folder(options.project, options.name)
    for name, settings in (("opt.yaml", vars(options)), ("hyp.yaml", hyp)):
        with writing(folder / name, "w") as file:
            yaml.safe_dump(settings, file, sort_keys=False)
    return folder


def train(options: Namespace, state: dict[str, Any] | None, device: torch.device) -> results.History:
    torch.manual_seed(options.seed)
    data = DataFile(options.data, options.single_cls)
    model = models.load(options.resume) if state else starting_model(options, data.names)
    if model.names != data.names:
        raise ValueError(f"{data.path}: the classes are no longer the run's, which are {model.names}")
    freeze_layers(model, options.freeze)
    image_size = fit_image_size(options.imgsz, model)
    rank, ranks = distributed.rank(), distributed.world_size()
    loader = Loader(
        data,
        size=image_size,
        batch_size=options.batch_size,
        hyp=model.hyp,
        cache=bool(options.cache),
        workers=options.workers,
        seed=options.seed,
        device=device,
    )
    validation = Split(data, "val", image_size, bool(options.cache)) if rank == 0 else None
    if not (state or options.noautoanchor):
        fit_anchors(model, loader.split)

    trainer = Trainer(model, options, device, loader.batches)
    history: results.History = state["history"] if state else []
    if state:
        trainer.load_state_dict(state["trainer"])
    folder = distributed.broadcast(run_folder(options, model.hyp) if rank == 0 else Path())
    say(f"Training {'plain PyTorch' if options.no_fused else 'fused'} on {ranks} x {device.type} in {folder}")

    if rank == 0 and not options.noplots:
        images, targets = next(load(loader.batches, [0], 0, torch.device("cpu"), torch.uint8))
        write_batch_picture(images, torch.from_numpy(targets), data.names, folder / "train_batch0.jpg")

    loader.epoch = len(history)
    with contextlib.closing(loader):
        while not is_finished(history, options):
            history.append(train_epoch(trainer, len(history), loader))
            if validation:
                record_epoch(trainer, history, validation, folder)
            history = distributed.broadcast(history)
    say(f"The best epoch was {results.best_epoch(history)['epoch']}: {folder / 'weights/best.pt'}")
    return history
