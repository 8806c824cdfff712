"""The public loader: augmented batches of a data set, epoch after epoch."""

import difflib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from ..models.hyperparameters import DEFAULT_HYPERPARAMETERS
from ..models.limits import whole_number
from .batches import TrainingBatches, load
from .data_file import DataFile
from .dataset import Split
from .pictures import MOST_PIXELS
from .settings import checked_hyperparameters, read_hyperparameters

_AUGMENTATION = (
    "hsv_h hsv_s hsv_v degrees translate scale shear perspective flipud fliplr mosaic mixup".split()
)


class Loader:
    """Each loop over it is the next epoch of `(images, targets)`, in a new order and with new views.

    Images are (batch, 3, size, size) RGB. Targets are rows of image, class, x, y, w and h, as `ComputeLoss`
    takes them. Both are on `device`. A batch depends on the seed, the epoch and its pictures alone, and not
    on `workers`, `cache` or the number of processes that train.

    Args:
        data: A data set's YAML file. Every picture and label of the split is checked at once.
        split: The file's key for the pictures.
        batch_size: Over all processes: once `torch.distributed` is initialised, each gets its share.
        hyp: A hyperparameter file or mapping, such as `model.hyp`. Missing keys have the default values.
        augment: If false, each picture is only scaled and centred. The order is still random.
        cache: Keep every picture in memory, scaled to `size`. Otherwise none is kept.
        workers: The most loader processes. With 0, this one loads.
        dtype: Floating-point images have levels from 0 to 1, and uint8 ones from 0 to 255.

    Attributes:
        names: The classes.
        epoch: The epoch that the next loop gives, from 0. Set it to resume.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | DataFile,
        split: str = "train",
        *,
        size: int = 640,
        batch_size: int = 16,
        hyp: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        augment: bool = True,
        cache: bool = False,
        workers: int = 8,
        seed: int = 0,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        size = whole_number(size, "size", 1, int(MOST_PIXELS**0.5))
        batch_size = whole_number(batch_size, "batch_size", 1, sys.maxsize)
        seed = whole_number(seed, "seed", 0, 2**64 - 1)
        self.workers, self.device = whole_number(workers, "workers", 0, sys.maxsize), torch.device(device)
        if not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype == torch.uint8)):
            raise ValueError(f"dtype must be torch.uint8 or a floating-point one, not {dtype}")
        settings = _settings(hyp) if augment else dict.fromkeys(_AUGMENTATION, 0.0)
        group = torch.distributed
        is_distributed = group.is_available() and group.is_initialized()
        rank, ranks = (group.get_rank(), group.get_world_size()) if is_distributed else (0, 1)

        self.split = Split(data if isinstance(data, DataFile) else DataFile(Path(data)), split, size, cache)
        self.names, self.dtype, self.epoch = self.split.names, dtype, 0
        self.batches = TrainingBatches(self.split, settings, batch_size, seed, rank, ranks)
        self._streams: dict[int, Iterator[tuple[Tensor, Any]]] = {}  # by the step that it gives next

    def __len__(self) -> int:
        return self.batches.steps_per_epoch

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        first = whole_number(self.epoch, "epoch", 0, 2**32 - 1) * len(self)
        self.epoch += 1
        return self._epoch(first)

    def _epoch(self, first: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The processes run on into the next epoch. If a loop is left early, the next one starts new ones."""
        stream = self._streams.get(first)
        self.close()
        stream = stream or load(
            self.batches, range(first, sys.maxsize), self.workers, self.device, self.dtype
        )
        for step, (images, rows) in enumerate(itertools.islice(stream, len(self)), 1):
            if step == len(self):
                self._streams = {first + step: stream}
            targets = torch.from_numpy(rows)
            if self.device.type == "cuda":
                targets = targets.pin_memory().to(self.device, non_blocking=True)
            yield images, targets.to(self.device)

    def close(self) -> None:
        """Ends the loader's processes, as dropping it does. Another loop starts them again."""
        self._streams = {}


def _settings(hyp: str | os.PathLike[str] | Mapping[str, Any] | None) -> dict[str, float]:
    if hyp is None or isinstance(hyp, Mapping):
        # A model's `hyp` may have keys of any fork, so only a key that looks misspelt is an error.
        given = checked_hyperparameters(_ours_among(hyp or {}), DEFAULT_HYPERPARAMETERS, "hyp")
    else:
        given = read_hyperparameters(Path(hyp), [*DEFAULT_HYPERPARAMETERS, "anchors"])
    return {key: given.get(key, DEFAULT_HYPERPARAMETERS[key]) for key in _AUGMENTATION}


def _ours_among(hyp: Mapping[str, Any]) -> dict[str, Any]:
    absent = [key for key in _AUGMENTATION if key not in hyp]
    return {
        key: value
        for key, value in hyp.items()
        if key in _AUGMENTATION or difflib.get_close_matches(str(key), absent, cutoff=0.8)
    }
