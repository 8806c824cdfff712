import pytest
import torch

from tests.support.tensors import assert_same_bits, random_targets
from yolo_kernels import models, ops
from yolo_kernels.reference.build_targets import build_targets as reference

ANCHORS = torch.tensor([[[1.25, 1.625], [2, 3.75], [4.125, 2.875]], [[1.875, 3.8], [3.875, 2.8], [3.7, 7.4]]])
GRIDS = [(12, 20), (6, 10)]


def one_level(rows, device, grid=(8, 16), anchors=((2.0, 2.0),), **options):
    """The (anchor, y, x) and the box of each match, for boxes given in grid units."""
    targets = torch.tensor([[0, 0, *row] for row in rows]) / torch.tensor([1, 1, *grid[::-1] * 2])
    indices, boxes, counts = ops.build_targets(
        targets.to(device), torch.tensor([anchors]).to(device), [grid], 1, 1, **options
    )
    return indices[0, : counts[0], 1:4].tolist(), boxes[0, : counts[0]].tolist()


def assert_reports(message, call, device):
    """A GPU reports a bad row by the next call."""
    if device.type == "cuda":
        call()
        torch.cuda.synchronize()
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("classic", [False, True], ids=["v5", "classic"])
@pytest.mark.parametrize("rows", [0, 1, 65, 600])
def test_equals_the_reference(detection_device, rows, classic):
    targets = random_targets(rows, 4, 7)
    targets[::2, 2:] = (targets[::2, 2:] * 40).round() / 40  # on the edges and the middles of cells
    matches = ops.build_targets(
        targets.to(detection_device), ANCHORS.to(detection_device), GRIDS, 4, 7, 3.0, classic
    )
    assert_same_bits(
        [tensor.cpu() for tensor in matches], list(reference(targets, ANCHORS, GRIDS, 3.0, classic))
    )
    assert matches.indices.shape == (2, 15 * rows, 5)


def test_equals_upstream_in_order(detection_device, upstream):
    model, grids = models.build("yolov5n"), [(48, 80), (24, 40), (12, 20)]
    targets = random_targets(300, 4, 80)
    targets[::2, 2:4] = (targets[::2, 2:4] * 160).round() / 160
    levels = [torch.empty(4, 3, *grid, 0) for grid in grids]
    classes, boxes, indices, _ = upstream("utils.loss").ComputeLoss(model).build_targets(levels, targets)
    ours = ops.build_targets(
        targets.to(detection_device), model.head.anchors.to(detection_device), grids, 4, 80
    )
    for level, count in enumerate(ours.counts.tolist()):
        assert_same_bits(
            ours.indices[level, :count].cpu().long(), torch.stack([*indices[level], classes[level]], 1)
        )
        assert_same_bits(ours.boxes[level, :count].cpu(), boxes[level])


def test_neighbours(detection_device):
    assert one_level([(3.25, 4.75, 2, 2)], detection_device)[0] == [[0, 4, 3], [0, 4, 2], [0, 5, 3]]
    assert one_level([(3.5, 4.5, 2, 2)], detection_device)[0] == [[0, 4, 3]]
    assert len(one_level([(3, 4, 2, 2)], detection_device)[0]) == 5


def test_a_centre_on_the_far_edge_takes_the_last_cell(detection_device):
    cells, boxes = one_level([(16, 8, 2, 2)], detection_device)
    assert (cells[0], boxes[0]) == ([0, 7, 15], [1, 1, 2, 2])


def test_a_centre_far_outside_stays_on_the_grid(detection_device):
    cells, _ = one_level([(1e30, -1e30, 2, 2)], detection_device)
    assert {tuple(cell) for cell in cells} == {(0, 0, 15)}


def test_the_anchor_threshold_is_strict_and_zero_rows_are_padding(detection_device):
    rows = [(1.5, 1.5, 8, 2), (2.5, 1.5, 7.99, 2), (3.5, 1.5, 2, 0.5), (0, 0, 0, 0), (4.5, 1.5, -0.0, 2)]
    assert one_level(rows, detection_device)[0] == [[0, 1, 2]]


def test_classic_takes_the_centre_cell_and_the_first_best_anchor(detection_device):
    rows, anchors = (
        [(3.25, 4.75, 3, 3), (1, 1, 0.01, 0.01), (0, 0, 0, 0)],
        ((1.0, 1.0), (2.0, 4.0), (4.0, 2.0)),
    )
    assert one_level(rows, detection_device, anchors=anchors, classic=True)[0] == [[0, 1, 1], [1, 4, 3]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_other_dtypes_and_strides(detection_device, dtype):
    targets, anchors = (
        random_targets(30, 2, 3).to(dtype).T.contiguous().T,
        ANCHORS.to(dtype).mT.contiguous().mT,
    )
    matches = ops.build_targets(targets.to(detection_device), anchors.to(detection_device), GRIDS, 2, 3)
    assert_same_bits(
        [tensor.cpu() for tensor in matches], list(reference(targets, anchors, GRIDS, 4.0, False))
    )


BAD_VALUES = [
    (0, 2, "image index"),
    (0, -3, "image index"),
    (1, 3, "class"),
    (1, -4, "class"),
    (1, 0.5, "class"),
    (1, 1e20, "class"),
    (2, torch.nan, "NaN"),
    (5, torch.inf, "infinite"),
    (4, -0.1, "negative"),
]


@pytest.mark.parametrize(("column", "value", "cause"), BAD_VALUES)
def test_the_first_bad_row_is_named(detection_device, column, value, cause):
    targets, anchors = random_targets(300, 2, 3, detection_device), ANCHORS[:1, :1].to(detection_device)
    targets[[270, 290], column] = value
    assert_reports(
        f"row 270 .*{cause}", lambda: ops.build_targets(targets, anchors, GRIDS[:1], 2, 3), detection_device
    )
    assert ops.build_targets(targets[:270], anchors, GRIDS[:1], 2, 3).counts.item() > 0


@pytest.mark.parametrize(("column", "value", "cause"), BAD_VALUES)
def test_the_reference_names_the_same_row(column, value, cause):
    targets = random_targets(9, 2, 3)
    targets[[4, 7], column] = value
    with pytest.raises(ValueError, match=f"row 4 .*{cause}"):
        ops.detection_loss([torch.zeros(2, 3, *grid, 8).double() for grid in GRIDS], targets, ANCHORS)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.zeros(3, 5), ANCHORS, GRIDS, 1, 1), ValueError, r"targets must be \(rows, 6\)"),
        ((torch.zeros(3, 6).long(), ANCHORS, GRIDS, 1, 1), TypeError, "floating-point"),
        ((torch.zeros(3, 6), ANCHORS, GRIDS[:1], 1, 1), ValueError, r"anchors must be \(1,"),
        ((torch.zeros(3, 6), ANCHORS.to("meta"), GRIDS, 1, 1), ValueError, "anchors is on meta"),
        ((torch.zeros(3, 6), ANCHORS, [(4, 4), (0, 2)], 1, 1), ValueError, r"not \(0, 2\)"),
        ((torch.zeros(3, 6), torch.ones(9, 3, 2), [(4, 4)] * 9, 1, 1), ValueError, "1 to 8 levels"),
        ((torch.zeros(6).expand(10**8, 6), ANCHORS, GRIDS, 1, 1), ValueError, "could make more than"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.build_targets(*arguments)
