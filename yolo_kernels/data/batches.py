"""Batches for training and for scoring, by number, and the processes that draw them."""

import math
import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any, Protocol

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..kernels.loading import REFERENCE
from ..ops import Canvas, warp_pictures
from ..runtime import dispatch
from .augmentation import augment
from .dataset import Split

_PREFETCH = 2  # batches for each process


class Batches(Protocol):
    largest_shape: tuple[int, ...]

    def shape(self, number: int) -> tuple[int, ...]:
        """(images, 3, height, width)."""

    def draw(self, number: int, images: numpy.ndarray) -> Any:
        """Fills the images, and returns what goes with them."""


class TrainingBatches:
    """This process's part of every batch of a run, by step. The images come with their targets.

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
        self.split, self.hyp, self.batch_size, self.seed = split, dict(hyp), batch_size, seed
        self.rank, self.ranks = rank, ranks
        self.pictures = len(split) - len(split) % ranks  # every process must get as many as the others
        self.steps_per_epoch = math.ceil(self.pictures / batch_size)
        self.largest_shape = self.shape(0)
        self._orders: dict[int, numpy.ndarray] = {}  # of the latest epoch alone

    def shape(self, step: int) -> tuple[int, ...]:
        left = self.pictures - step % self.steps_per_epoch * self.batch_size
        return min(left, self.batch_size) // self.ranks, 3, self.split.image_size, self.split.image_size

    def draw(self, step: int, images: numpy.ndarray) -> numpy.ndarray:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if (order := self._orders.get(epoch)) is None:
            order = numpy.random.default_rng([self.seed, epoch]).permutation(len(self.split))[: self.pictures]
            self._orders = {epoch: order}
        indices = order[batch * self.batch_size :][self.rank : self.batch_size : self.ranks].tolist()
        seed = self.seed << 64 | epoch << 32
        return numpy.concatenate(
            [
                augment(self.split, index, self.hyp, Random(seed | index), images[number], number)
                for number, index in enumerate(indices)
            ]
        )


class ScoringBatches:
    """Pictures of like shape, centred in the smallest rectangle that leaves half a stride of margin.

    The images come with their indices and places. A place is the picture's left, top, width and height.
    """

    def __init__(self, split: Split, batch_size: int, stride: int) -> None:
        self.split, self.stride = split, stride
        order = sorted(range(len(split)), key=lambda index: split.sizes[index][1] / split.sizes[index][0])
        self.groups = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        self.largest_shape = max(map(self.shape, range(len(self))), key=math.prod)

    def __len__(self) -> int:
        return len(self.groups)

    def shape(self, batch: int) -> tuple[int, ...]:
        widths, heights = zip(*(self.split.scaled_sizes[index] for index in self.groups[batch]), strict=True)
        sides = (math.ceil(max(sides) / self.stride + 0.5) * self.stride for sides in (heights, widths))
        return len(widths), 3, *sides

    def draw(self, batch: int, images: numpy.ndarray) -> tuple[list[int], numpy.ndarray]:
        (height, width), places = images.shape[2:], []
        for index, image in zip(self.groups[batch], images, strict=True):
            tile = self.split.centred(index, width, height)
            warp_pictures(Canvas([tile], width, height), image)
            places.append((tile.left, tile.top, tile.width, tile.height))
        return self.groups[batch], numpy.array(places)


def _start_method() -> str | None:
    """Python 3.14 no longer forks by default. Each process would then import torch, and copy the cache."""
    return multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else None)


def load(
    batches: Batches,
    order: Sequence[int],
    workers: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Iterator[tuple[Tensor, Any]]:
    """The batches that `order` numbers, with the images on the device: bytes, or else levels from 0 to 1."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    workers = max(min(workers, cores, len(order) - 1), 0)
    if not workers and device.type == "cpu" and dtype in (torch.uint8, torch.float32):
        yield from map(_Drawing(batches, order, 0, dtype).__getitem__, range(len(order)))
        return
    # The one more slot is the batch in hand, which is copied before the next is asked for.
    slots = min(_PREFETCH * workers + 1, len(order)) if workers else 0
    loader = DataLoader(
        _Drawing(batches, order, slots, torch.uint8),
        batch_size=None,
        num_workers=workers,
        prefetch_factor=_PREFETCH if workers else None,
        multiprocessing_context=_start_method() if workers else None,
        collate_fn=tuple,  # the default would send each array through shared memory of its own
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # it draws a seed that we do not use, by default from the global one
    )
    for images, rest in loader:
        images = images.to(device, non_blocking=device.type == "cuda").to(dtype, copy=True)
        yield images if dtype == torch.uint8 else images.div_(255), rest


class _Drawing(Dataset):
    """Processes draw into slots of shared memory, in turn. Fresh pages would cost as much as the drawing."""

    def __init__(self, batches: Batches, order: Sequence[int], slots: int, dtype: torch.dtype) -> None:
        self.batches, self.order, self.dtype = batches, order, dtype
        size = math.prod(batches.largest_shape)
        self.slots = [torch.empty(size, dtype=dtype, device="cpu").share_memory_() for _ in range(slots)]

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, position: int) -> tuple[Tensor, Any]:
        number = self.order[position]
        shape = self.batches.shape(number)
        if self.slots:
            images = self.slots[position % len(self.slots)][: math.prod(shape)].view(shape)
        else:
            # Unlike torch, NumPy asks for huge pages, which cost far less to touch.
            images = torch.from_numpy(numpy.empty(shape, "uint8" if self.dtype == torch.uint8 else "float32"))
        # `reference_only` is for comparing a model with and without kernels, which takes the same batches.
        backend = dispatch.override()
        with dispatch.use(None if backend is REFERENCE else backend):
            return images, self.batches.draw(number, images.numpy())
