import colorsys

import numpy
import pytest
import torch

import yolo_kernels as yk
from tests.support.programs import BOXES
from tests.support.tensors import assert_same_bits
from yolo_kernels.data import augmentation
from yolo_kernels.data.augmentation import augment, scale_hsv, warp
from yolo_kernels.data.batches import TrainingBatches, load
from yolo_kernels.data.data_file import DataFile
from yolo_kernels.data.dataset import Sample, Split
from yolo_kernels.models.hyperparameters import DEFAULT_HYPERPARAMETERS

STILL = dict.fromkeys(DEFAULT_HYPERPARAMETERS, 0.0)


@pytest.fixture
def split(data_file):
    return Split(DataFile(data_file), "train", 128, cache=True)


@pytest.mark.parametrize(
    ("changes", "filled"),
    [
        ({"fliplr": 0.5, "flipud": 0.5}, 0.99),
        ({"scale": 0.5, "translate": 0.3}, 0.99),
        ({"mosaic": 1, "scale": 0.5, "translate": 0.1, "fliplr": 0.5}, 0.99),
        ({"degrees": 10, "shear": 5, "perspective": 0.001}, 0.6),
    ],
)
def test_boxes_follow_the_pixels(changes, filled, split, monkeypatch):
    monkeypatch.setattr(augmentation, "_SMALLEST_SIDE", 0)
    monkeypatch.setattr(augmentation, "_SMALLEST_FRACTION", 0)
    views = [augment(split, 0, STILL | changes, numpy.random.default_rng(seed)) for seed in range(30)]
    assert len({view.labels.tobytes() for view in views}) >= 4
    for pixels, labels in views:
        bright, boxed = pixels > 160, numpy.zeros(pixels.shape, bool)
        for category, left, top, right, bottom in labels.round().astype(int):
            inside = bright[top:bottom, left:right, category][1:-1, 1:-1]
            assert inside.size == 0 or inside.mean() > filled
            boxed[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1, category] = True
        assert not (bright & ~boxed).any()


def test_slivers_lose_their_boxes():
    # The middle 100 pixels stay. Of these boxes, that leaves a half, a twentieth, and all of a thin one.
    labels = numpy.array([[0, 0, 60, 100, 80], [1, 0, 0, 55, 100], [2, 60, 60, 62, 100]], float)
    sample = Sample(numpy.zeros((200, 200, 3), numpy.uint8), labels)
    assert warp(sample, 100, STILL, numpy.random.default_rng(0)).labels.tolist() == [[0, 0, 10, 50, 30]]


def test_a_mosaic_shows_four_pictures_and_a_mix_up_eight(split):
    for changes, pictures in (({"mosaic": 1}, 4), ({"mosaic": 1, "mixup": 1}, 8)):
        hyp = STILL | changes | {"scale": 0.6}
        views = [augment(split, 0, hyp, numpy.random.default_rng(seed)) for seed in range(40)]
        assert pictures < max(len(view.labels) for view in views) <= 2 * pictures


def test_hsv_gains():
    hue, saturation, value = colorsys.rgb_to_hsv(40, 200, 120)
    expected = colorsys.hsv_to_rgb(hue * 1.2, saturation * 0.5, value * 1.1)
    scaled = scale_hsv(numpy.array([[[40, 200, 120]]], numpy.uint8), numpy.array([1.2, 0.5, 1.1]))
    numpy.testing.assert_allclose(scaled[0, 0], expected, atol=3)  # hue has steps of two degrees


def test_targets_are_normalised_centres_on_the_padded_image(split):
    images, targets = next(load(TrainingBatches(split, STILL, 2, 0, 0, 1), [0], 0, torch.device("cpu")))
    corners = torch.tensor(BOXES[:, 1:] * (1, 0.75, 1, 0.75) + (0, 0.125, 0, 0.125)).float()
    assert targets[:, :2].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    torch.testing.assert_close(targets[:, 2:], yk.models.boxes.corners_to_centres(corners).repeat(2, 1))
    assert (images.shape, images[0, 0, 64, 32]) == ((2, 3, 128, 128), 1)


def test_an_epoch_has_each_picture_once_in_a_new_order(split):
    batches = TrainingBatches(split, STILL, 3, 0, 0, 1)
    first, second = (
        [image.sum().item() for step in steps for image in batches[step][0]]
        for steps in ((0, 1, 2), (3, 4, 5))
    )
    assert len(first) == len(set(first)) == 8
    assert first != second
    assert sorted(first) == sorted(second)


def test_batches_do_not_depend_on_the_processes(split):
    def batches(rank=0, ranks=1, workers=0):
        source = TrainingBatches(split, DEFAULT_HYPERPARAMETERS, 6, 0, rank, ranks)
        return list(load(source, range(4), workers, torch.device("cpu")))

    alone = batches()
    assert_same_bits(batches(workers=2), alone)
    for rank in range(2):
        assert_same_bits([images for images, _ in batches(rank, 2)], [images[rank::2] for images, _ in alone])
    with pytest.raises(ValueError, match="4 processes cannot share --batch-size 6"):
        batches(ranks=4)
