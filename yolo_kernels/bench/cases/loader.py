"""One core's augmented batch: `Loader` against upstream's data set, with Albumentations and Kornia beside."""

import contextlib
import functools
import importlib
import io
import itertools
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from ...files import writing
from ...models.hyperparameters import DEFAULT_HYPERPARAMETERS
from .. import upstream
from ..case import Case, Contest, Run, Setup

_AUGMENTATIONS = {
    "default": dict(DEFAULT_HYPERPARAMETERS),
    "high": {**DEFAULT_HYPERPARAMETERS, "scale": 0.9, "mixup": 0.1, "copy_paste": 0.1},
    "rotating": {**DEFAULT_HYPERPARAMETERS, "degrees": 15.0, "shear": 2.0, "perspective": 0.0005},
}
_COCO_SIDE = 640
_PHOTO_SIDE = 4032  # a phone's 12 million pixels
_BOXES = 7  # in a picture, as in COCO
_FILES_PER_IMAGE = 16  # of a batch, so that the cached pictures do not fit in the processor's caches
_MOST_FILES = 128


def loader(setup: Setup) -> Iterator[Case]:
    if not upstream.is_installed():
        return
    cases = [(name, source) for source in ("RAM", "JPEG") for name in ("default", "high")]
    cases.append(("rotating", "RAM"))
    if setup.size >= _COCO_SIDE // 2:
        cases.append(("default", "12 MP JPEG"))
    for name, source in cases:
        label = f"{setup.batch} of {setup.size} px, {name}, from {source}"
        yield Case("loader", label, functools.partial(_contest, setup, name, source))


def _photo(width: int, height: int, generator: np.random.Generator) -> Image.Image:
    """Noise at every scale. As a JPEG file it takes about 2 bits a pixel, like a photograph."""
    image = Image.fromarray(generator.integers(0, 256, (3, 4, 3), np.uint8))
    for divisor in (64, 16, 4, 2, 1):
        pixels = np.asarray(image.resize((width // divisor, height // divisor)), np.int16)
        grain = generator.integers(-2 - divisor, 3 + divisor, (*pixels.shape[:2], 1), np.int16)
        image = Image.fromarray((pixels + 3 * grain.clip(-15, 15)).clip(0, 255).astype(np.uint8))
    return image


@functools.cache
def _data_set(side: int, count: int) -> tempfile.TemporaryDirectory[str]:
    """It is deleted when the program ends. The files are copies of a few pictures, a third of them tall."""
    directory, generator = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    images, labels = (Path(directory.name, name) for name in ("images", "labels"))
    images.mkdir()
    labels.mkdir()
    for index in range(count):
        if index < 3:
            size = side, side * 3 // 4
            with writing(images / f"{index}.jpg") as file:
                _photo(*(size if index else size[::-1]), generator).save(file, "JPEG", quality=85)
        else:
            with writing(images / f"{index}.jpg") as file:
                file.write((images / f"{index % 3}.jpg").read_bytes())
        rows = np.c_[
            np.zeros(_BOXES), generator.uniform((0.2, 0.2, 0.03, 0.03), (0.8, 0.8, 0.4, 0.4), (_BOXES, 4))
        ]
        with writing(labels / f"{index}.txt") as file:
            np.savetxt(file, rows, "%.4g")
    with writing(Path(directory.name, "data.yaml"), "w") as file:
        file.write("train: images\nnc: 1\n")
    return directory


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """As in a loader process. Upstream's import has done the same for OpenCV."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _contest(setup: Setup, augmentation: str, source: str) -> Contest:
    from ...data.loader import Loader  # it changes Pillow's settings

    hyp, cache, is_large = _AUGMENTATIONS[augmentation], source == "RAM", source.startswith("12")
    count = setup.batch * (1 if is_large else max(min(_FILES_PER_IMAGE, _MOST_FILES // setup.batch), 1))
    folder = Path(_data_set(_PHOTO_SIDE if is_large else _COCO_SIDE, count).name)
    settings: dict[str, Any] = {"size": setup.size, "batch_size": setup.batch, "hyp": hyp, "cache": cache}
    with (
        io.StringIO() as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        ours = Loader(folder / "data.yaml", workers=0, dtype=torch.uint8, **settings)
        theirs = upstream.load("utils.dataloaders").LoadImagesAndLabels(
            str(folder / "images"), setup.size, setup.batch, True, hyp, cache_images=cache and "ram"
        )
    theirs.albumentations.transform = None  # it is in use wherever it is installed, and only adds time
    batches = itertools.chain.from_iterable(itertools.repeat(ours))

    def upstreams() -> Any:
        return theirs.collate_fn([theirs[random.randrange(count)] for _ in range(setup.batch)])[:2]

    libraries = {"Albumentations": _albumentations, "Kornia": _kornia} if cache and not hyp["mixup"] else {}
    return Contest(
        {"": lambda: next(batches)},
        {"upstream": upstreams},
        tolerance=None,  # each entrant draws views of its own
        beside={
            name: make(theirs, setup)
            for name, make in libraries.items()
            if upstream.is_installed(name.lower())
        },
        during=_one_thread,
        sample_seconds=0.05,  # a batch's time depends on its views
    )


def _albumentations(data: Any, setup: Setup) -> Run:
    """Its nearest pipeline. Its mosaic fits four cells into the image, so it never fills a larger canvas."""
    with mock.patch.dict(os.environ, NO_ALBUMENTATIONS_UPDATE="1"):
        library = importlib.import_module("albumentations")
    hyp, size = data.hyp, (setup.size, setup.size)
    steps = [
        library.Mosaic(target_size=size, cell_shape=size, fill=114, p=1),
        library.Affine(
            scale=(1 - hyp["scale"], 1 + hyp["scale"]),
            translate_percent=(-hyp["translate"], hyp["translate"]),
            rotate=(-hyp["degrees"], hyp["degrees"]),
            shear=(-hyp["shear"], hyp["shear"]),
            keep_ratio=True,
            fill=114,
            p=1,
        ),
        library.HueSaturationValue(p=1),
        library.HorizontalFlip(),
    ]
    pipeline = library.Compose(steps, library.BboxParams("yolo", min_visibility=0.1))

    def sample() -> Any:
        chosen = random.choices(range(len(data)), k=4)
        own, *others = ({"image": data.ims[i], "bboxes": np.roll(data.labels[i], -1, 1)} for i in chosen)
        result = pipeline(**own, mosaic_metadata=others)
        return torch.from_numpy(result["image"]).permute(2, 0, 1), torch.as_tensor(result["bboxes"])

    def batch() -> Any:
        images, boxes = zip(*(sample() for _ in range(setup.batch)), strict=True)
        return torch.stack(images), boxes

    return batch


def _kornia(data: Any, setup: Setup) -> Run:
    """Its nearest pipeline, on a batch that is already padded to squares. It is spared the boxes."""
    library, hyp = importlib.import_module("kornia.augmentation"), data.hyp
    pipeline = torch.nn.Sequential(
        library.RandomMosaic((setup.size, setup.size), p=1),
        library.RandomAffine(
            hyp["degrees"], (hyp["translate"],) * 2, (1 - hyp["scale"], 1 + hyp["scale"]), hyp["shear"], p=1
        ),
        library.ColorJiggle(hyp["hsv_v"], 0, hyp["hsv_s"], hyp["hsv_h"], p=1),
        library.RandomHorizontalFlip(),
    )
    images = torch.zeros(setup.batch, 3, setup.size, setup.size, dtype=torch.uint8)
    for image, pixels in zip(images, data.ims, strict=False):
        image[:, : len(pixels), : pixels.shape[1]] = torch.from_numpy(pixels).permute(2, 0, 1)
    return lambda: pipeline(images / 255)
