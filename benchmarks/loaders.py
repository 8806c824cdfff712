"""Upstream's loaders on one core, as written and under `accelerate`: `python -m benchmarks.loaders DATA`."""

import argparse
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from PIL import Image
from torch.utils.data import DataLoader

from tests.families.copies import both_ways
from tests.support.anchor_free import package
from tests.support.datasets import seed
from yolo_kernels.bench import upstream
from yolo_kernels.families.ultralytics import scope
from yolo_kernels.families.ultralytics.swaps import dataset as anchor_free

_BATCH = 16
_PHOTO_SIDE, _PHOTOS = 4000, 16
_SOURCES = "ram", "jpeg", "photos"
_AUGMENTATIONS = "default", "high", "none"


def _copy_pictures(data: Path, folder: Path, is_large: bool) -> Path:
    """coco128, or some of it enlarged to a phone camera's 12 megapixels."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for file in sorted(data.glob("coco128/images/*/*.jpg"))[: _PHOTOS if is_large else None]:
        shutil.copyfile(file, target := folder / "images" / file.name)
        if is_large:
            with Image.open(file) as picture:
                size = [side * _PHOTO_SIDE // max(picture.size) for side in picture.size]
                picture.resize((size[0], size[1])).save(target, quality=90)
        for labels in data.glob(f"coco128/labels/*/{file.stem}.txt"):
            shutil.copyfile(labels, folder / "labels" / labels.name)
    return folder / "images"


def _settings(augmentation: str) -> dict[str, float]:
    name = f"data/hyps/hyp.scratch-{'high' if augmentation == 'high' else 'low'}.yaml"
    return yaml.safe_load(Path(str(upstream.load("utils").__file__)).parents[1].joinpath(name).read_text())


def _yolov5(modules: Any, images: Path, size: int, augmentation: str, cache: Any) -> Iterator[Any]:
    is_training = augmentation != "none"
    options = {"augment": is_training, "rect": not is_training, "cache_images": cache}
    for module in modules:
        yield module.LoadImagesAndLabels(str(images), size, _BATCH, hyp=_settings(augmentation), **options)


def _ultralytics(_: Any, images: Path, size: int, augmentation: str, cache: Any) -> Iterator[Any]:
    anchor_free.install(module := package("data.dataset"))
    high = {name: _settings("high")[name] for name in ("scale", "mixup", "copy_paste")}
    hyp = package("cfg").get_cfg(overrides=high if augmentation == "high" else {})
    is_training, data = augmentation != "none", {"names": dict.fromkeys(range(80), ""), "channels": 3}
    options = {"augment": is_training, "rect": not is_training, "cache": cache, "batch_size": _BATCH}
    for _ in range(2):
        dataset = module.YOLODataset(str(images), data=data, imgsz=size, hyp=hyp, **options)
        # A large data set misses its buffer of recent pictures once in each sample. So must a small one.
        dataset.max_buffer_length = min(dataset.max_buffer_length, len(dataset) // 4)
        yield dataset


def _milliseconds(dataset: Any, is_swapped: bool, count: int, workers: int) -> float:
    """For each sample, after a first batch. Both ways draw the same samples."""
    seed()
    indices = [index % len(dataset) for index in range(_BATCH + count)]
    options = {"collate_fn": dataset.collate_fn, "num_workers": workers, "prefetch_factor": workers or None}
    with scope.entered(is_swapped):
        batches = iter(DataLoader(dataset, _BATCH, sampler=indices, **options))
        next(batches)
        start = time.perf_counter()
        for _ in range(count // _BATCH):
            next(batches)
        return (time.perf_counter() - start) * 1e3 / count


def main() -> None:
    families = {"yolov5": _yolov5, "ultralytics": _ultralytics}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with coco128/")
    parser.add_argument("--family", nargs="+", choices=families, default=families)
    parser.add_argument("--source", nargs="+", choices=_SOURCES, default=_SOURCES)
    parser.add_argument("--augmentation", nargs="+", choices=_AUGMENTATIONS, default=_AUGMENTATIONS[:2])
    parser.add_argument("--size", nargs="+", type=int, default=[320, 640, 1280])
    parser.add_argument("--workers", type=int, choices=(0, 1), default=0)
    parser.add_argument("--batches", type=int, default=8, help="in a round; of large photographs, one")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    upstream.load("utils.general").cv2.setNumThreads(0)
    print("| Loader | Source | Augmentation | Size | Stock, ms | Ours, ms | Ratio |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        modules = both_ways(Path(name), "utils.dataloaders")
        folders = {
            is_large: _copy_pictures(arguments.data, Path(name, str(is_large)), is_large)
            for is_large in {source == "photos" for source in arguments.source}
        }
        for case in itertools.product(
            arguments.family, arguments.source, arguments.augmentation, arguments.size
        ):
            family, source, augmentation, size = case
            is_large, cache = source == "photos", source == "ram" and source
            pair = list(families[family](modules, folders[is_large], size, augmentation, cache))
            count = _BATCH * (1 if is_large else arguments.batches)
            rounds = [
                [
                    _milliseconds(dataset, bool(way), count, arguments.workers)
                    for way, dataset in enumerate(pair)
                ]
                for _ in range(arguments.rounds)
            ]
            stock, ours = map(statistics.median, zip(*rounds, strict=True))
            print(
                "|",
                *(f"{x} |" for x in case),
                f"{stock:.2f} | {ours:.2f} | {stock / ours:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
