"""A small folder of labelled pictures, and a comparison of what two data sets make of it."""

import random

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from tests.support.anchor_free import package

SIZE = 64
SHAPES = [(64, 48), (43, 64), (101, 75), (30, 41), (150, 197), (64, 64), (90, 33), (57, 80)]  # width, height
MILD = dict.fromkeys("degrees shear perspective flipud mixup copy_paste".split(), 0.0)
MILD.update(hsv_h=0.015, hsv_s=0.7, hsv_v=0.4, translate=0.1, scale=0.5, fliplr=0.5, mosaic=1.0)
STRONG = MILD | {"degrees": 20.0, "shear": 5.0, "perspective": 0.001, "translate": 0.3, "scale": 0.8}
STRONG.update(flipud=0.5, mixup=0.5, copy_paste=0.5, mosaic=0.7, hsv_h=0.1)


def shapes_of(number):
    """One picture's classes and polygons. The third picture has none, and the boxes reach the edges."""
    generator = np.random.default_rng(number)
    polygons = generator.uniform(-0.1, 1.1, (5, 1, 2)) + generator.uniform(-0.3, 0.3, (5, 4, 2))
    polygons = [points for points in polygons.clip(0, 1).round(4) if np.ptp(points, 0).min() > 0]
    return [] if number == 2 else [(int(generator.integers(3)), points) for points in polygons]


def box_of(points):
    return [*(points.max(0) + points.min(0)) / 2, *np.ptp(points, 0)]


def write_dataset(folder, has_polygons=False):
    """Returns the folder of pictures. They are JPEG files, but for the last."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for number, shape in enumerate(SHAPES):
        coarse = np.random.default_rng(number).integers(256, size=(7, 9, 3), dtype=np.uint8)
        suffix = "png" if shape == SHAPES[-1] else "jpg"
        Image.fromarray(coarse).resize(shape, Image.BICUBIC).save(folder / f"images/{number}.{suffix}")
        rows = [[kind, *(x.ravel() if has_polygons else box_of(x))] for kind, x in shapes_of(number)]
        (folder / f"labels/{number}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return folder / "images"


def upstream_dataset(module, images, size=SIZE, augment=True, hyp=MILD, kind=None, **options):
    kind = kind or module.LoadImagesAndLabels
    dataset = kind(str(images), size, 3, augment=augment, hyp=hyp and dict(hyp), stride=8, **options)
    if augment:
        dataset.albumentations.transform = None  # whether or not that package is installed
    return dataset


def anchor_free_dataset(images, augment=True, rect=False, cache=False, task="detect", size=SIZE, **settings):
    hyp = package("cfg").get_cfg(overrides=settings)
    data = {"names": dict(enumerate("abc")), "channels": 3}
    options = {"imgsz": size, "augment": augment, "rect": rect, "cache": cache, "hyp": hyp, "batch_size": 3}
    return package("data.dataset").YOLODataset(str(images), data=data, task=task, stride=8, **options)


def seed(value=0):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def epoch(dataset, collate=None, batch_size=3, **options):
    """Each sample by itself, then a loader's batches, and then the next number of each random generator."""
    seed()
    samples = [dataset[index] for index in range(len(dataset))]
    batches = list(DataLoader(dataset, batch_size, collate_fn=collate or dataset.collate_fn, **options))
    return samples, batches, random.random(), np.random.rand(), torch.rand(()).item()


def assert_same_data(ours, theirs):
    """Pixels may differ by rounding, and boxes by float32's. Everything else is equal, types included."""
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        assert_same_data([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same_data(*pair)
    elif isinstance(ours, np.ndarray):
        assert_same_data(torch.from_numpy(ours.copy()), torch.from_numpy(theirs.copy()))
    elif isinstance(ours, torch.Tensor) and ours.dtype == torch.uint8:
        assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)
        error = (ours.float() - theirs).abs().nan_to_num().sum() / max(ours.numel(), 1)
        assert error < 0.5, f"pixels differ by {error:.2f} levels on average"
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=2e-6, equal_nan=True)
    else:
        assert ours == theirs, (ours, theirs)
