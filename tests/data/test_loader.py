import functools
import multiprocessing
import subprocess
import sys

import numpy
import pytest
import torch
from PIL import Image

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.programs import BOXES, picture
from tests.support.tensors import assert_same_bits
from yolo_kernels.data import Loader, augmentation, dataset
from yolo_kernels.data.batches import TrainingBatches, load
from yolo_kernels.models.hyperparameters import DEFAULT_HYPERPARAMETERS
from yolo_kernels.training.batch_picture import write_batch_picture

STILL = dict.fromkeys(DEFAULT_HYPERPARAMETERS, 0.0)


@pytest.fixture
def loader(data_file):
    return functools.partial(Loader, data_file, size=128, batch_size=8, workers=0, dtype=torch.uint8)


def epochs(loader, count):
    return [batch for _ in range(count) for batch in loader]


def views(loader, count):
    """Each image as (height, width, 3), with its rows of class and corners in pixels."""
    for images, targets in epochs(loader, count):
        for number, image in enumerate(images):
            own = targets[targets[:, 0] == number]
            corners = yk.models.boxes.centres_to_corners(own[:, 2:]) * image.shape[-1]
            yield image.permute(1, 2, 0).numpy(), torch.cat([own[:, 1:2], corners], 1).numpy()


@pytest.mark.parametrize(
    ("changes", "filled"),
    [
        ({"fliplr": 0.5, "flipud": 0.5}, 0.99),
        ({"scale": 0.5, "translate": 0.3}, 0.99),
        ({"mosaic": 1, "scale": 0.5, "translate": 0.1, "fliplr": 0.5}, 0.99),
        ({"degrees": 10, "shear": 5, "perspective": 0.001}, 0.6),
    ],
)
def test_boxes_follow_the_pixels(changes, filled, loader, monkeypatch):
    keeping_all = functools.partial(yk.ops.warp_pictures, rule=yk.ops.BoxRule(0, 0, numpy.inf))
    monkeypatch.setattr(augmentation, "warp_pictures", keeping_all)
    found = list(views(loader(hyp=STILL | changes), 4))
    assert len({labels.tobytes() for _, labels in found}) >= 4
    for pixels, labels in found:
        bright, boxed = pixels > 160, numpy.zeros(pixels.shape, bool)
        for category, left, top, right, bottom in labels.round().astype(int):
            inside = bright[top:bottom, left:right, category][1:-1, 1:-1]
            assert inside.size == 0 or inside.mean() > filled
            boxed[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1, category] = True
        assert not (bright & ~boxed).any()


def test_the_matrix_is_upstreams_product():
    class Draws:
        random = iter([0.9, 0.2, 0.7, 0.1, 0.8, 0.4, 0.3, 0.6]).__next__

    hyp = {"scale": 0.5, "degrees": 50, "shear": 10, "perspective": 0.001, "translate": 0.1}
    centre, tilt, turn, shear, shift = (numpy.eye(3) for _ in range(5))
    centre[:2, 2], tilt[2, :2], shift[:2, 2] = -100, (0.0006, -0.0002), (46, 52)
    turn[:2] = pytest.importorskip("cv2").getRotationMatrix2D((0, 0), -30, 1.4)
    shear[0, 1], shear[1, 0] = numpy.tan(numpy.radians([4, -8]))
    matrix = augmentation._warped([], 200, 100, hyp, Draws()).matrix
    numpy.testing.assert_allclose(matrix, shift @ shear @ turn @ tilt @ centre, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "size", "hyp"),
    [("coco128/images", 416, {"mixup": 0.5}), ("bccd/JPEGImages", 320, {"degrees": 20, "perspective": 5e-4})],
)
def test_photographs_differ_from_opencvs_pipeline_by_rounding(name, size, hyp, data, data_file, monkeypatch):
    cv2, differences = pytest.importorskip("cv2"), []
    for index, photo in enumerate(sorted((data / name).rglob("*.jpg"))[:8]):
        (data_file.parent / f"images/{index}.png").write_bytes(photo.read_bytes())

    def warped(canvas):
        pixels = numpy.full((4 * size, 4 * size, 3), 114, numpy.uint8)  # with room for tiles that overhang
        for tile in canvas.tiles:
            whole = cv2.imread(str(batches.split.paths[tile.pixels.args[0]]))
            part = pixels[size + tile.top :, size + tile.left :][: tile.height, : tile.width]
            part[:] = cv2.resize(whole, (tile.width, tile.height), interpolation=cv2.INTER_AREA)
        matrix = numpy.array(canvas.matrix)
        return cv2.warpPerspective(
            pixels[size:-size, size:-size], matrix, (size, size), borderValue=[114] * 3
        )

    def compare(canvas, out, *, mix, weight, hsv, **options):
        targets = yk.ops.warp_pictures(canvas, out, mix=mix, weight=weight, hsv=hsv, **options)
        pixels = warped(canvas)
        if mix:
            pixels = (pixels * weight + warped(mix) * (1 - weight)).astype(numpy.uint8)
        tables = (numpy.arange(256)[:, None] * hsv[:3] % (180, 1e9, 1e9)).clip(0, 255).astype(numpy.uint8)
        pixels = cv2.cvtColor(
            cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV), tables[None]), cv2.COLOR_HSV2RGB
        )
        expected = pixels[:, :: -1 if options["flip_lr"] else 1].transpose(2, 0, 1)
        differences.append(abs(out.astype(int) - expected).mean())
        return targets

    monkeypatch.setattr(augmentation, "warp_pictures", compare)
    batches = Loader(data_file, size=size, hyp=hyp, workers=0, dtype=torch.uint8)
    list(batches)
    assert len(differences) == 8
    assert max(differences) < 0.5


def test_a_mosaic_shows_four_pictures_and_a_mix_up_eight(loader):
    for changes, pictures in (({"mosaic": 1}, 4), ({"mosaic": 1, "mixup": 1}, 8)):
        found = views(loader(hyp=STILL | changes | {"scale": 0.6}), 5)
        assert pictures < max(len(labels) for _, labels in found) <= 2 * pictures


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_targets_are_normalised_centres_on_the_padded_image(dtype, loader):
    with cpu_calls() as calls:
        images, targets = next(iter(loader(augment=False, batch_size=2, dtype=dtype)))
    corners = torch.tensor(BOXES[:, 1:] * (1, 0.75, 1, 0.75) + (0, 0.125, 0, 0.125)).float()
    assert targets[:, :2].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    torch.testing.assert_close(targets[:, 2:], yk.models.boxes.corners_to_centres(corners).repeat(2, 1))
    assert (images.shape, images.dtype, images[0, 0, 64, 32]) == ((2, 3, 128, 128), dtype, 1)
    assert calls == ["warp_pictures"] * 2


def test_an_epoch_has_each_picture_once_in_a_new_order(loader):
    batches = loader(augment=False, batch_size=3)
    first, second = ([image.sum().item() for images, _ in batches for image in images] for _ in range(2))
    assert len(batches) == 3
    assert len(first) == len(set(first)) == 8
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.fixture
def photos(data_file):
    """Of several sizes, some of which are decoded at a half or a quarter."""
    for index, path in enumerate(sorted(data_file.parent.glob("images/*"))):
        path.unlink()
        size = [(128, 96), (50, 90), (400, 300), (800, 768)][index % 4]
        picture(*size, seed=index).save(path.with_suffix(".jpg"), progressive=index > 3)


@pytest.mark.parametrize("hyp", [{"scale": 0.9, "mixup": 0.3}, {"degrees": 40, "perspective": 0.001}])
def test_batches_do_not_depend_on_the_processes_or_the_cache(hyp, photos, loader):
    loader = functools.partial(loader, hyp=hyp, size=64, batch_size=3, dtype=torch.float32)
    state, alone = torch.get_rng_state(), epochs(loader(), 4)
    assert_same_bits(epochs(loader(workers=2), 4), alone)  # each slot of shared memory is used again
    assert_same_bits(epochs(loader(cache=True), 4), alone)
    with yk.ops.reference_only():
        assert_same_bits(epochs(loader(), 1), alone[:3])
    assert torch.equal(torch.get_rng_state(), state)


def test_each_rank_takes_its_share(loader):
    split = loader().split

    def images(rank, ranks):
        source = TrainingBatches(split, DEFAULT_HYPERPARAMETERS, 6, 0, rank, ranks)
        return [images for images, _ in load(source, range(4), 0, torch.device("cpu"))]

    for rank in range(2):
        assert_same_bits(images(rank, 2), [batch[rank::2] for batch in images(0, 1)])
    with pytest.raises(ValueError, match="4 processes cannot share --batch-size 6"):
        images(0, 4)


def test_processes_last_from_epoch_to_epoch_and_a_loop_may_be_left(loader):
    expected, batches = epochs(loader(batch_size=4), 4), loader(batch_size=4, workers=1)
    others = set(multiprocessing.active_children())
    assert_same_bits(list(batches), expected[:2])
    processes = set(multiprocessing.active_children()) - others
    assert_same_bits(next(iter(batches)), expected[2])
    assert len(processes) == 1
    assert_same_bits(list(batches), expected[4:6])
    processes = set(multiprocessing.active_children()) - others
    assert_same_bits(list(batches), expected[6:])
    assert set(multiprocessing.active_children()) - others == processes
    batches.epoch = 1
    assert_same_bits(list(batches), expected[2:4])
    batches.close()
    assert set(multiprocessing.active_children()) == others


def test_pictures_out_of_view_are_not_decoded(loader, monkeypatch):
    batches, read, paths = loader(hyp={"translate": 0.9}), dataset._read, []
    monkeypatch.setattr(dataset, "_read", lambda path, *rest: paths.append(path) or read(path, *rest))
    epochs(batches, 4)
    assert 32 <= len(paths) < 0.9 * 4 * 32
    assert not any(pixels is not None for pixels in batches.split._cache)


def test_a_picture_that_goes_missing_is_named(loader, data_file):
    batches = loader(augment=False)
    (data_file.parent / "images/3.png").unlink()
    with pytest.raises(ValueError, match=r"3\.png.*No such file"):
        list(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be"),
        ({"batch_size": 1.5}, "batch_size must be"),
        ({"workers": -1}, "workers must be"),
        ({"seed": -1}, "seed must be"),
        ({"dtype": torch.int64}, "dtype must be"),
        ({"split": "test"}, "no `test:` entry"),
        ({"hyp": {"mosiac": 0}}, "unknown hyperparameter 'mosiac'"),
        ({"hyp": {"fliplr": 2}}, "fliplr must lie between"),
        ({"hyp": "none.yaml"}, "none.yaml"),
    ],
)
def test_bad_options(options, message, loader):
    with pytest.raises((ValueError, OSError), match=message):
        loader(**options)


def test_hyperparameters_from_a_file_or_a_forks_model(loader, hyp_file):
    expected = list(loader(hyp={"mosaic": 0}))
    assert_same_bits(list(loader(hyp=hyp_file(mosaic=0, lr0=0.1))), expected)
    assert_same_bits(list(loader(hyp={"mosaic": 0, "mosaic9": 1, "loss": "focal"})), expected)


def test_it_needs_no_optional_package(data_file):
    program = f"""import sys
sys.modules.update(dict.fromkeys(["cv2", "lxml", "scipy", "faster_coco_eval"]))
from yolo_kernels.data import Loader
print(len(list(Loader({str(data_file)!r}, size=32, batch_size=3, workers=0))))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("\n3\n")


def test_the_picture_of_a_batch_has_its_boxes(loader, tmp_path):
    images, targets = next(iter(loader(augment=False, batch_size=5)))
    write_batch_picture(images * 0, targets, ["$猫$\n" * 30, "chèvre"], tmp_path / "batch.jpg")
    sheet = numpy.asarray(Image.open(tmp_path / "batch.jpg").convert("L"))
    assert sheet.shape[0] > 2 * 320 and sheet.shape[1] > 4 * 320
    assert abs(numpy.flatnonzero(sheet[324 + 200, :160] > 60) - [40, 41, 119, 120]).max() <= 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.parametrize(("chosen", "expected"), [(None, "ForkProcess"), ("spawn", "SpawnProcess")])
def test_workers_are_forked_unless_the_program_chose_otherwise(loader, monkeypatch, chosen, expected):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: chosen)
    earlier, batches = multiprocessing.active_children(), iter(loader(workers=1))
    next(batches)
    assert [type(own).__name__ for own in multiprocessing.active_children() if own not in earlier] == [
        expected
    ]
