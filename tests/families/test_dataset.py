"""Upstream's data set gives the same samples under `accelerate`, whatever its settings and edits."""

import functools
import os
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from tests.families.copies import source_of
from tests.families.mutation import mutant
from tests.support.backends import cpu_calls
from tests.support.datasets import (
    MILD,
    SIZE,
    STRONG,
    assert_same_data,
    epoch,
    upstream_dataset,
    write_dataset,
)
from yolo_kernels.families import verdicts
from yolo_kernels.families.datasets import loaders, sending
from yolo_kernels.families.yolov5.swaps.dataset import mosaic
from yolo_kernels.runtime.dispatch import reference_only

pytestmark = pytest.mark.filterwarnings("ignore")

NAME = "utils.dataloaders"
SAMPLES = 16  # of an `epoch`: each picture by itself, and in a batch


@pytest.fixture
def compare(copies, pictures):
    """Gives how often the kernel ran. `edit(module, dataset)` may return another data set."""

    def compare(edit=None, has_polygons=False, loader=None, images=None, **options):
        results = []
        for module in copies(NAME):
            dataset = upstream_dataset(module, images or pictures("yolov5", has_polygons), **options)
            collate = getattr(dataset, options.get("collate", "collate_fn"))
            dataset = (edit and edit(module, dataset)) or dataset
            with cpu_calls() as calls:
                results.append(epoch(dataset, **{"collate": collate} | (loader or {})))
        assert_same_data(results[1], results[0])
        return len(calls)

    return compare


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hyp": STRONG},
        {"hyp": STRONG, "cache_images": "ram"},
        {"hyp": STRONG | {"mosaic": 1.0}, "size": 33, "cache_images": True},
        {"hyp": STRONG, "rect": True},
        {"hyp": MILD | {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0, "scale": 0, "translate": 0, "mosaic": 0.5}},
        {"hyp": STRONG | {"copy_paste": 0.0}, "has_polygons": True},
        {"hyp": STRONG, "has_polygons": True},
        {"augment": False, "hyp": None},
        {"augment": False, "hyp": None, "rect": True, "pad": 0.5, "cache_images": "ram"},
    ],
)
def test_known_code_is_swapped(compare, options):
    assert compare(**options) >= SAMPLES
    assert verdicts._told == {
        "training data" if options.get("augment", True) else "validation data": ["swapped"]
    }


def test_the_disk_cache_is_read_in_place_of_the_files(compare, tmp_path):
    def darken(_, dataset):
        for file in dataset.npy_files:
            np.save(file, np.load(file).clip(0, 100))

    assert compare(darken, images=write_dataset(tmp_path / "own"), cache_images="disk") == SAMPLES


def test_image_weights_and_a_closed_mosaic_are_read_on_every_call(compare):
    def edit(_, dataset):
        epoch(dataset)
        dataset.indices, dataset.mosaic = [5, 5, 0, 1, 7, 7, 7, 2], False
        dataset.hyp["fliplr"] = 1.0

    assert compare(edit) == SAMPLES


def test_a_batch_is_drawn_in_place_and_only_for_the_known_collate_function(copies, pictures):
    dataset = upstream_dataset(copies(NAME)[1], pictures("yolov5"), cache_images="ram")
    batch = torch.zeros(4, 3, SIZE, SIZE, dtype=torch.uint8)
    with mock.patch.object(loaders, "new_bytes", return_value=batch):
        images = next(iter(DataLoader(dataset, 4, collate_fn=dataset.collate_fn)))[0]
    assert images is batch and batch.flatten(1).any(1).all()
    for image, *_ in next(iter(DataLoader(dataset, 4, collate_fn=list))):
        assert image.untyped_storage().nbytes() == image.numel()


def test_quad_batches(compare, upstream):
    collate = upstream(NAME).LoadImagesAndLabels.collate_fn4
    assert compare(loader={"collate": collate, "batch_size": 4}, cache_images="ram") == SAMPLES


def test_images_of_two_shapes_fail_to_stack_as_they_do_in_upstream(copies, pictures):
    dataset = upstream_dataset(copies(NAME)[1], pictures("yolov5"), augment=False, rect=True)
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        next(iter(DataLoader(dataset, 8, collate_fn=dataset.collate_fn)))


def test_a_picture_outside_the_view_is_not_read(copies, pictures):
    module = copies(NAME)[1]
    dataset = upstream_dataset(module, pictures("yolov5"), hyp=MILD | {"translate": 0.4})
    dataset.indices, dataset.im_files = [0] * 8, dataset.im_files[:1] * 8
    with mock.patch.object(mosaic, "read_jpeg", side_effect=mosaic.read_jpeg) as read:
        epoch(dataset)
    assert SAMPLES <= read.call_count < 3.5 * SAMPLES
    assert min(call.args[1] for call in read.call_args_list) < 0.5
    assert dataset.ims == [None] * 8


class Forwarding:
    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image, *rest = self.dataset[index]
        return 255 - image, *rest


def subclassed(name, change):
    def edit(module, dataset):
        def method(self, index):
            first, *rest = getattr(module.LoadImagesAndLabels, name)(self, index)
            return change(first), *rest

        dataset.__class__ = type("Mine", (type(dataset),), {name: method})

    return edit


def albumented(change):
    def transform(image, bboxes, class_labels):
        kept = np.random.rand(len(bboxes)) < 0.6
        return {"image": change(image), "bboxes": bboxes[kept], "class_labels": class_labels[kept]}

    return lambda _, dataset: setattr(dataset.albumentations, "transform", transform)


def stale_shapes(_, dataset):
    dataset.shapes = dataset.shapes[::-1][:5]


def other_labels(_, dataset):
    dataset.labels[3] = dataset.labels[3].astype(float)
    dataset.labels[4][0, 1] = np.nan


def with_alpha(_, dataset):
    dataset.ims = [np.dstack([picture, picture[..., :1]]) for picture in dataset.ims]


EDITS = {
    "wrapper": (lambda _, dataset: Forwarding(dataset), "swapped"),
    "subsets": (lambda _, own: ConcatDataset([Subset(own, [1, 2, 3]), Subset(own, range(5))]), "swapped"),
    "own __getitem__": (subclassed("__getitem__", lambda x: x // 2), "`__getitem__` was replaced. Any call"),
    "own load_image": (subclassed("load_image", lambda x: x // random.randint(1, 3)), "since `load_image`"),
    "own load_mosaic": (subclassed("load_mosaic", lambda x: x // 2), "since `load_mosaic`"),
    "own letterbox": (
        lambda module, _: setattr(module, "letterbox", functools.partial(module.letterbox, color=(0, 0, 0))),
        "a known version. Any call of the original `load_mosaic` or `augment_hsv` is swapped",
    ),
    "no HSV": (
        lambda module, _: setattr(module, "augment_hsv", lambda *_, **__: None),
        "since `augment_hsv`",
    ),
    "other defaults": (
        lambda module, _: setattr(module.box_candidates, "__defaults__", (12, 100, 0.1, 1e-16)),
        "since `random_perspective`",
    ),
    "Albumentations": (
        albumented(lambda x: x[:50, 3:].copy()),
        "swapped, with Albumentations run as written",
    ),
    "four channels": (with_alpha, "not three channels of bytes"),
    "stale shapes": (stale_shapes, "swapped"),
    "other labels": (other_labels, "not finite float32 rows"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_keeps_its_effect(compare, name, capsys):
    edit, verdict = EDITS[name]
    calls = compare(edit, hyp=STRONG, cache_images=name == "four channels")
    assert calls > 0 or name == "four channels"
    assert verdict in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["cv2.warpAffine", "cv2.cvtColor", "cv2.imread", "numpy.fliplr", "numpy.full"]
)
def test_a_patched_library_keeps_its_effect(compare, monkeypatch, name):
    library, attribute = name.split(".")
    stock = getattr(sys.modules[library], attribute)
    monkeypatch.setattr(name, functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs) // 2))
    compare()
    assert verdicts._told["training data"][0].startswith("left as written")


def test_without_a_kernel_it_runs_as_written(copies, pictures):
    with reference_only():
        theirs, ours = (epoch(upstream_dataset(module, pictures("yolov5")))[0] for module in copies(NAME))
    assert all(torch.equal(own[0], other[0]) for own, other in zip(ours, theirs, strict=True))
    assert verdicts._told == {"training data": ["left as written, since no CPU kernel is in use"]}


def test_forked_workers_give_the_same_batches_and_one_verdict(compare, capfd):
    compare(hyp=STRONG, loader={"num_workers": 2, "multiprocessing_context": "fork"})
    assert capfd.readouterr().err.count("yolo_kernels: training data: swapped") == 1


def test_a_worker_draws_into_a_batch_again_only_once_nothing_views_it():
    sender = sending.Sender()

    def send(value):
        images = sender.new_batch(2, 3, 4, 4).fill_(value)
        function, arguments = sender.packed(images, images).__reduce__()
        return function(*arguments)

    first = send(1)
    address, views = first.data_ptr(), [first[1], first.numpy()[0], first.untyped_storage()]
    del first
    while views:
        assert send(2).data_ptr() != address and torch.as_tensor(views.pop(0)[0]).eq(1).all()
    assert len(sender._lent) <= 2
    kept = send(3)
    address = kept.data_ptr()
    del kept
    kept = send(4)
    assert kept.data_ptr() == address

    memory = sender._lent[-1]
    sending._Forks.note()
    del kept
    send(5)
    assert memory[sending._HEADER :].eq(4).all()
    with mock.patch.object(sending, "_has_room", return_value=False):
        images = sender.new_batch(2, 3, 4, 4)
    assert sender.packed(images, images) is images and not sender._lent


def test_a_spawned_worker_is_swapped_too(upstream, pictures, tmp_path):
    """The data set comes from a module that is quick to import, and the worker reports what it runs."""
    (tmp_path / "utils").mkdir()
    imports = "import math, random, cv2, numpy as np, torch\nfrom pathlib import Path\n"
    imports += "from torch.utils.data import Dataset\n"
    (tmp_path / "utils/dataloaders.py").write_text(imports + source_of(NAME))
    stock = upstream_dataset(upstream(NAME), pictures("yolov5"))
    torch.save(vars(stock) | {"albumentations": None}, tmp_path / "state.pt")
    (tmp_path / "main.py").write_text("""
import os, torch, numpy as np
from utils.dataloaders import Albumentations, LoadImagesAndLabels as Data

def start(worker):
    np.random.seed(0)
    os.write(1, type(Data.__getitem__).__name__.encode())

if __name__ == "__main__":
    dataset, extra = Data.__new__(Data), Albumentations.__new__(Albumentations)
    extra.transform = None
    vars(dataset).update(torch.load("state.pt", weights_only=False), albumentations=extra)
    options = dict(num_workers=1, worker_init_fn=start, generator=torch.Generator().manual_seed(0))
    loader = torch.utils.data.DataLoader(
        dataset, 4, collate_fn=Data.collate_fn, multiprocessing_context="spawn", **options
    )
    torch.save(list(loader), "batches.pt")
    assert loader.worker_init_fn is start
""")
    command = [sys.executable, "-m", "yolo_kernels", "run", "main.py"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("StandIn", "yolo_kernels: training data: swapped\n")
    options = {"worker_init_fn": lambda _: np.random.seed(0), "generator": torch.Generator().manual_seed(0)}
    loader = DataLoader(
        stock, 4, collate_fn=stock.collate_fn, num_workers=1, multiprocessing_context="fork", **options
    )
    assert_same_data(torch.load(tmp_path / "batches.pt", weights_only=False), list(loader))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        ("LoadImagesAndLabels.__getitem__", 10),
        ("LoadImagesAndLabels.load_mosaic", 8),
        ("LoadImagesAndLabels.load_image", 4),
        ("LoadImagesAndLabels.collate_fn", 4),
        ("random_perspective", 8),
        *((name, 4) for name in ("letterbox", "augment_hsv", "mixup", "copy_paste", "box_candidates")),
        *((name, 3) for name in ("xywhn2xyxy", "xyxy2xywhn")),
    ],
)
def test_a_mutant_keeps_its_own_result(copies, pictures, function, count):
    rng, survivors = random.Random(function), 0
    for _ in range(count):
        source, outcomes = mutant(rng, source_of(NAME), function), []
        for module in copies(NAME, source):
            verdicts._told.clear()
            # An edit of the blend may wrap around, and so magnify the rounding of a resize. A cache has none.
            options = {"hyp": STRONG, "cache_images": function == "mixup"}
            dataset = upstream_dataset(module, pictures("yolov5", function == "copy_paste"), 32, **options)
            try:
                outcomes.append(epoch(dataset))
            except Exception as error:
                outcomes.append(type(error))
        assert_same_data(outcomes[1], outcomes[0])
        survivors += type(outcomes[0]) is tuple
        # Many edits change nothing on these inputs. They must not be swapped either.
        assert ("swapped" in verdicts._told["training data"]) == ("collate" in function)
    assert survivors > 0
