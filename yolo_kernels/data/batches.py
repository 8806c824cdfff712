"""Batches for training and for scoring, made in loader processes."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..models.boxes import corners_to_centres
from .augmentation import augment
from .dataset import Split, grey_canvas, paste_centred
from .opencv import cv2

cv2.setNumThreads(0)  # the loader's processes are the parallelism, and OpenCV's threads do not survive a fork


class TrainingBatches(Dataset):
    """This process's part of every batch of a run, by step: (images, targets).

    A picture's view depends on the seed, the epoch and the picture alone. So a run sees the same batches
    however many processes load or train, and whether or not it was resumed.
    """

    def __init__(
        self, split: Split, hyp: Mapping[str, float], batch_size: int, seed: int, rank: int, ranks: int
    ) -> None:
        if batch_size % ranks or len(split) < ranks:
            raise ValueError(
                f"{ranks} processes cannot share --batch-size {batch_size} of {len(split)} pictures evenly"
            )
        self.split, self.hyp, self.batch_size, self.seed = split, hyp, batch_size, seed
        self.rank, self.ranks = rank, ranks
        self.pictures = len(split) - len(split) % ranks  # every process must get as many as the others
        self.steps_per_epoch = math.ceil(self.pictures / batch_size)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        order = numpy.random.default_rng([self.seed, epoch]).permutation(len(self.split))[: self.pictures]
        indices = order[batch * self.batch_size :][self.rank : self.batch_size : self.ranks]
        samples = [
            augment(self.split, index, self.hyp, numpy.random.default_rng([self.seed, epoch, 1 + index]))
            for index in indices
        ]
        rows = [numpy.insert(sample.labels, 0, image, axis=1) for image, sample in enumerate(samples)]
        targets = torch.from_numpy(numpy.concatenate(rows)).float()
        targets[:, 2:] = corners_to_centres(targets[:, 2:]) / self.split.image_size
        return torch.from_numpy(numpy.stack([sample.pixels for sample in samples])), targets


class ScoringBatches(Dataset):
    """Pictures of like shape, centred in the smallest rectangle that leaves half a stride of margin.

    A batch is (images, indices, places). A place is the picture's left, top, width and height in its image.
    """

    def __init__(self, split: Split, batch_size: int, stride: int) -> None:
        self.split, self.stride = split, stride
        order = sorted(range(len(split)), key=lambda index: split.sizes[index][1] / split.sizes[index][0])
        self.groups = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, batch: int) -> tuple[Tensor, list[int], Tensor]:
        samples = [self.split[index] for index in self.groups[batch]]
        largest = numpy.max([sample.pixels.shape[:2] for sample in samples], 0)
        shape = [math.ceil(side / self.stride + 0.5) * self.stride for side in largest]
        canvases = [grey_canvas(*shape) for _ in samples]
        places = [
            (*paste_centred(sample, canvas)[1], *sample.pixels.shape[1::-1])
            for sample, canvas in zip(samples, canvases, strict=True)
        ]
        return torch.from_numpy(numpy.stack(canvases)), self.groups[batch], torch.tensor(places)


def load(batches: Dataset, order: Sequence[int], workers: int, device: torch.device) -> Iterator[Any]:
    """The batches that `order` numbers, with images on the device as (batch, 3, height, width) floats."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=order,
        num_workers=min(workers, cores, len(order) - 1),
        pin_memory=device.type == "cuda",
    )
    for pixels, *rest in loader:
        yield pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous() / 255, *rest
