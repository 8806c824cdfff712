import pytest
import torch

from yolo_kernels.models import boxes

CORNERS = torch.tensor([385.52992, 60.030003, 600.50016, 357.190137])
LABEL = torch.tensor([0.770336, 0.489695, 0.335891, 0.697559])


def test_corners_to_a_label():
    torch.testing.assert_close(
        boxes.normalise(boxes.corners_to_centres(CORNERS), width=640, height=426), LABEL
    )


def test_a_label_to_corners():
    corners = boxes.centres_to_corners(boxes.denormalise(LABEL, width=640, height=426))
    torch.testing.assert_close(corners, CORNERS, rtol=0, atol=1e-3)


def test_whole_pixels_give_fractions():
    corners = torch.tensor([[[0, 0, 5, 3]]])
    assert boxes.corners_to_centres(corners).tolist() == [[[2.5, 1.5, 5, 3]]]
    assert boxes.normalise(corners, width=10, height=4).tolist() == [[[0, 0, 0.5, 0.75]]]


def test_no_boxes():
    assert boxes.denormalise(torch.empty(0, 4), width=8, height=8).shape == (0, 4)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 4\), not \(2, 6\)"):
        boxes.centres_to_corners(torch.zeros(2, 6))
    with pytest.raises(ValueError, match="positive size, not 0 x 5"):
        boxes.normalise(CORNERS, width=0, height=5)
