"""The package's data set gives the same samples with the swap as without it."""

import random

import pytest

from tests.families.anchor_free.test_mutants import definition, put_in
from tests.families.mutation import mutant
from tests.support.anchor_free import package
from tests.support.backends import cpu_calls
from tests.support.datasets import STRONG, anchor_free_dataset, assert_same_data, epoch
from yolo_kernels.families.ultralytics import scope
from yolo_kernels.families.ultralytics.swaps.dataset import install

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = 16  # of an `epoch`: each picture by itself, and in a batch


@pytest.fixture
def compare(pictures):
    """Gives how often the kernel ran, or None if the data set raises an error with and without the swap."""
    install(package("data.dataset"))

    def compare(edit=None, has_polygons=False, loader=None, **options):
        results = []
        for is_on in (False, True):
            dataset = anchor_free_dataset(pictures("ultralytics", has_polygons), **options)
            if edit:
                edit(dataset)
            with scope.entered(is_on), cpu_calls() as calls:
                try:
                    results.append((epoch(dataset, **loader or {}), dataset.buffer))
                except Exception as error:
                    results.append(type(error))
            assert is_on or not calls
        assert_same_data(results[1], results[0])
        return len(calls) if type(results[0]) is tuple else None

    return compare


@pytest.mark.parametrize(
    "options",
    [
        {},
        STRONG,
        STRONG | {"cache": "ram", "bgr": 0.5, "copy_paste_mode": "mixup", "size": 33},
        STRONG | {"rect": True},
        STRONG | {"edit": lambda dataset: dataset.close_mosaic(package("cfg").get_cfg())},
        STRONG | {"edit": lambda dataset: setattr(dataset, "max_buffer_length", 3)},
        {"augment": False},
        {"augment": False, "rect": True, "has_polygons": True},
        {"augment": False, "task": "segment", "has_polygons": True},
    ],
)
def test_known_code_is_swapped(compare, told, options):
    assert compare(**options) == SAMPLES
    assert told == {"training data" if options.get("augment", True) else "validation data": ["swapped"]}


def test_forked_workers_give_the_same_batches(compare):
    assert compare(**STRONG, loader={"num_workers": 2, "multiprocessing_context": "fork"})


def darken(labels):
    instances = labels["instances"]
    assert (instances._bboxes.format, instances.normalized) == ("xyxy", False)
    instances.scale(0.5, random.random())
    return labels | {"img": labels["img"] // 2}


EDITS = {
    "own transform": (
        {"edit": lambda data: data.transforms.insert(3, darken)},
        "with `darken`, `Albumentations` run as written",
    ),
    "Albumentations": (
        {
            "edit": lambda data: vars(data.transforms[3]).update(
                transform=lambda image: {"image": image // 2}, contains_spatial=False
            )
        },
        "with `Albumentations` run as written",
    ),
    "CutMix": ({"cutmix": 0.5}, "with `CutMix`, "),
    "nine pictures": ({"edit": lambda data: setattr(data.transforms[0][0], "n", 9)}, "unusual settings"),
    "segmentation": (
        {"task": "segment", "has_polygons": True},
        "run as written, since its labels are not boxes alone",
    ),
    "own load_image": (
        {"edit": lambda data: setattr(data, "load_image", lambda i: type(data).load_image(data, i, False))},
        "its methods, or code that they call",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_keeps_its_effect(compare, name, capsys):
    options, verdict = EDITS[name]
    assert compare(**STRONG | options)
    assert verdict in capsys.readouterr().err


def test_a_sample_that_starts_over_finds_the_buffer_as_it_was(compare, told):
    def edit(dataset):
        dataset.labels[6]["bboxes"] = dataset.labels[6]["bboxes"].astype(float)
        dataset.max_buffer_length = 3

    assert compare(edit, **STRONG | {"mixup": 1.0})
    assert told["some samples of the training data"] == [
        "left as written, since their labels are not finite float32 rows"
    ]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("data.base", "BaseDataset.get_image_and_label"),
        ("data.augment", "BaseMixTransform.__call__"),
        ("data.augment", "BaseMixTransform.get_params"),
        ("data.augment", "Mosaic._cat_labels"),
        ("data.augment", "MixUp.apply_image"),
        ("data.augment", "RandomPerspective.apply_instances"),
        ("data.augment", "RandomPerspective.box_candidates"),
        ("data.augment", "RandomHSV.apply_image"),
        ("data.augment", "RandomFlip.get_params"),
        ("data.augment", "Format._format_img"),
        ("utils.instance", "Instances.fliplr"),
        ("utils.instance", "Bboxes.add"),
    ],
)
def test_a_mutant_keeps_its_own_result(compare, name, function, told, monkeypatch, tmp_path):
    rng, original = random.Random(function), definition(name, function)
    for index in range(4):  # the first is a plain copy, which must be swapped
        source = mutant(rng, original, function) if index else original
        put_in(monkeypatch, tmp_path / f"mutant{index}.py", name, function, source)
        told.clear()
        compare(**STRONG, size=32)
        assert ("swapped" in told["training data"]) == (index == 0), source
