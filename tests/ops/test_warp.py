import contextlib
import multiprocessing

import numpy as np
import pytest
import torch

from tests.support.backends import running_on
from yolo_kernels import ops
from yolo_kernels.kernels import loading
from yolo_kernels.ops import BoxRule, Canvas, Hsv, Tile, warp
from yolo_kernels.runtime.checks import ArgumentError


@pytest.fixture(params=loading.INSTRUCTION_SETS)
def kernel(request):
    with running_on(request.param):
        yield


@pytest.fixture(params=[*loading.INSTRUCTION_SETS, "reference"])
def anyhow(request):
    with ops.reference_only() if request.param == "reference" else running_on(request.param):
        yield


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def alone(pixels, labels=None, **settings):
    height, width = pixels.shape[:2]
    return Canvas([Tile(pixels, 0, 0, width, height, labels)], width, height, **settings)


def drawn(canvas, width, height, **options):
    """(height, width, 3) levels, and the targets."""
    out = np.empty((3, height, width), np.uint8)
    targets = ops.warp_pictures(canvas, out, **options)
    return out.transpose(1, 2, 0).astype(int), targets


def random_matrix(random, kind):
    matrix = np.diag([*np.exp(random.uniform(-2.5, 1.5, 2)), 1])
    matrix[:2, 2] = random.uniform(-30, 30, 2)
    if kind == "shift":
        matrix[:2] = np.c_[np.eye(2), matrix[:2, 2].round()]
    if kind in ("affine", "perspective"):
        matrix[:2] += np.c_[random.normal(0, 0.7, (2, 2)), (20, 20)]
    if kind == "perspective":  # the horizon is often in view
        matrix[2, :2] = random.normal(0, 0.01, 2)
    return None if kind == "none" else matrix


def random_canvas(random, kind):
    tiles = []
    for _ in range(random.integers(1, 6)):
        size = random.integers(1, 90, 2).tolist()
        stored = random.integers(1, 200, 2) if random.random() < 0.5 else size[::-1]
        pixels = random.integers(0, 256, (*stored, 3), np.uint8)
        labels = random.random((random.integers(5), 5), np.float32)
        place = random.integers(-30, 70, 2).tolist()
        tiles.append(Tile(pixels, *place, *size, labels, area=bool(random.integers(2))))
    return Canvas(tiles, 100, 80, random_matrix(random, kind), random.random(), bool(random.integers(2)))


KINDS = ["none", "shift", "zoom", "affine", "perspective"]


@pytest.mark.parametrize("kind", KINDS)
def test_equals_the_reference(kind, kernel):
    random, differences, boxes = np.random.default_rng(0), [], 0
    for index in range(40):
        canvas, size = random_canvas(random, kind), random.integers(1, 110, 2).tolist()
        rule = BoxRule(inset=[0, 0.5, None][index % 3], drops_empty=index % 5 == 0)
        options = {
            "flip_lr": index % 2,
            "flip_ud": index // 2 % 2,
            "fill": index,
            "index": index,
            "rule": rule,
        }
        pixels, targets = drawn(canvas, *size, **options)
        with ops.reference_only():
            expected, expected_targets = drawn(canvas, *size, **options)
        np.testing.assert_array_equal(targets, expected_targets)
        differences.append(abs(pixels - expected).ravel())
        boxes += len(targets)
    assert boxes > 20
    assert np.concatenate(differences).max() <= 1
    assert np.concatenate(differences).mean() < 0.002  # ties between two levels


@pytest.mark.parametrize(
    "hsv", [Hsv(), Hsv(1.0131, 1.57, 0.71), Hsv(0.6, 0.33, 1.39, -200.7), Hsv(3, 0, 9, 31)]
)
def test_mix_up_and_hsv_have_the_references_bits(hsv, kernel):
    first, second = noise(150, 201, 3), noise(150, 201, 3, seed=1)
    first[:50] = first[:50, :, :1] // 2 + first[:50] % 4  # nearly grey
    first[60:70] = second[60:70] = 114
    for options in ({}, {"mix": alone(second), "weight": 0.4137}):
        with ops.reference_only():
            expected = drawn(alone(first), 201, 150, hsv=hsv, **options)[0]
        np.testing.assert_array_equal(drawn(alone(first), 201, 150, hsv=hsv, **options)[0], expected)


SOURCES = {
    "dense": lambda: noise(9, 70, 3),
    "bgr": lambda: noise(9, 70, 3)[..., ::-1],
    "upside down": lambda: noise(9, 70, 3)[::-1],
    "mirrored": lambda: noise(9, 70, 3)[:, ::-1],
    "all reversed": lambda: noise(9, 70, 3)[::-1, ::-1, ::-1],
    "rgba": lambda: noise(9, 70, 4)[..., :3],
    "bgra": lambda: noise(9, 70, 4)[..., 2::-1],
    "mirrored argb": lambda: noise(9, 70, 4)[:, ::-1, 1:],
    "planar": lambda: noise(3, 9, 70).transpose(1, 2, 0),
    "turned": lambda: np.rot90(noise(70, 9, 3)),
    "every other": lambda: noise(18, 140, 3)[::2, ::2],
    "cropped": lambda: noise(20, 90, 3)[3:12, 11:81],
    "grey": lambda: noise(9, 70),
    "mirrored grey": lambda: noise(9, 70, 1)[:, ::-1],
    "green": lambda: noise(9, 70, 3)[..., 1],
    "one colour": lambda: np.broadcast_to(noise(3), (9, 70, 3)),
    "one pixel": lambda: noise(1, 1, 3),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_may_have_any_strides(source, kernel):
    pixels = SOURCES[source]()
    dense = np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)).copy()
    np.testing.assert_array_equal(drawn(alone(pixels), *pixels.shape[1::-1])[0], dense)
    resized = [drawn(Canvas([Tile(each, -3, 1, 45, 13)], 50, 20), 50, 20)[0] for each in (pixels, dense)]
    np.testing.assert_array_equal(*resized)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    "part",
    [
        lambda memory: memory.reshape(4, 20, 80)[:3, 2:7, 1:38],
        lambda memory: memory.reshape(4, 20, 80)[2::-1, 7:2:-1, 74:0:-2],
        lambda memory: memory[:6000].reshape(20, 100, 3)[2:7, 1:38].transpose(2, 0, 1),
        lambda memory: memory[:6000].reshape(20, 100, 3)[2:7, 1:38, ::-1].transpose(2, 0, 1),
        lambda memory: memory.reshape(20, 80, 4)[2:7, 1:38, :3].transpose(2, 0, 1),
    ],
    ids=["planar", "reversed", "interleaved", "bgr", "rgba"],
)
def test_the_output_may_have_any_strides_and_nothing_else_is_written(part, dtype, kernel):
    pixels, memory, expected = noise(5, 37, 3), np.full(6400, 7, dtype), np.full(6400, 7, dtype)
    part(expected)[...] = pixels.transpose(2, 0, 1) / np.float32(1 if dtype == np.uint8 else 255)
    for flip_lr in (False, True):
        ops.warp_pictures(alone(pixels[:, ::-1] if flip_lr else pixels), part(memory), flip_lr=flip_lr)
        np.testing.assert_array_equal(memory, expected)


def test_a_picture_may_be_drawn_over_itself(kernel):
    pixels = noise(20, 30, 3)
    expected = pixels[::-1].copy()
    ops.warp_pictures(alone(pixels), torch.from_numpy(pixels).permute(2, 0, 1), flip_ud=True)
    np.testing.assert_array_equal(pixels, expected)


@pytest.mark.parametrize("zoom", [1e-30, 1e-5, 2e-4, 1e5, 1e30, -1])
def test_extreme_matrices_read_only_the_pictures(zoom, kernel):
    white = np.full((40, 40, 3), 255, np.uint8)
    for shift in (0, 3, 1e20):
        pixels = drawn(alone(white, matrix=[[zoom, 0, shift], [0, zoom, shift], [0, 0, 1]]), 20, 20)[0]
        assert pixels.min() >= 114
        assert shift or pixels[0, 0, 0] == 255


def test_slivers_lose_their_boxes(anyhow):
    # The middle 100 pixels stay. Of these boxes, that leaves a half, a twentieth, and all of a thin one.
    labels = np.array([[0, 50, 70, 100, 20], [1, 27.5, 50, 55, 100], [2, 61, 80, 1.9, 40]]) / (1, *[200] * 4)
    canvas = alone(noise(200, 200, 3), labels, matrix=[[1, 0, -50], [0, 1, -50], [0, 0, 1]])
    targets = drawn(canvas, 100, 100, index=3, flip_lr=True)[1]
    np.testing.assert_allclose(targets, [[3, 0, 0.75, 0.2, 0.5, 0.2]], rtol=1e-6)
    assert drawn(canvas, 100, 100, rule=BoxRule(1, 0.01))[1][:, 1].tolist() == [0, 1, 2]
    assert drawn(canvas, 100, 100, rule=BoxRule(1, 0.01, max_aspect=15))[1][:, 1].tolist() == [0, 1]


def test_labels_may_have_a_frame_of_their_own(anyhow):
    tile = Tile(None, 0, 0, 10, 10, np.array([[5, 0.5, 0.5, 1, 1]]), label_frame=(2.5, 0, 5, 20))
    targets = drawn(Canvas([tile], 10, 10, clip_boxes=False), 10, 10, rule=BoxRule(inset=None))[1]
    assert targets.tolist() == [[0, 5, 0.5, 1, 0.5, 2]]


@pytest.mark.parametrize("kind", KINDS)
def test_only_what_is_in_view_is_asked_for(kind):
    random, asked, needless, tiles = np.random.default_rng(1), [], 0, 0

    def only_the_part(tile):
        def load(part):
            asked.append(part)
            pixels, inside = np.zeros_like(tile.pixels), np.s_[part.top : part.bottom, part.left : part.right]
            pixels[inside] = tile.pixels[inside]
            return pixels

        return tile._replace(pixels=load)

    for _ in range(60):
        canvas = random_canvas(random, kind)
        eager = [tile._replace(pixels=noise(tile.height, tile.width, 3)) for tile in canvas.tiles]
        lazy = drawn(canvas._replace(tiles=[only_the_part(tile) for tile in eager]), 40, 30)
        np.testing.assert_equal(lazy, drawn(canvas._replace(tiles=eager), 40, 30))
        for tile, part in zip(eager, ops.visible_parts(canvas, 40, 30), strict=True):
            is_seen = (drawn(canvas._replace(tiles=[tile]), 40, 30)[0] != 114).any()
            needless, tiles = needless + bool(part and not is_seen), tiles + 1
    assert 20 < len(asked) < tiles - 20
    assert needless < 0.1 * len(asked)  # a tile can fall between the pixels of a strong zoom


@pytest.mark.parametrize("kind", KINDS)
def test_geometry_differs_from_opencvs_by_rounding(kind):
    cv2, random = pytest.importorskip("cv2"), np.random.default_rng(2)
    picture = cv2.GaussianBlur(noise(300, 411, 3), (5, 5), 0)
    for size, area in (((411, 300), False), ((137, 100), True), ((150, 111), True), ((500, 170), False)):
        resized = cv2.resize(picture, size, interpolation=cv2.INTER_AREA if area else cv2.INTER_LINEAR)
        matrix = random_matrix(random, kind)
        pixels = drawn(Canvas([Tile(picture, 0, 0, *size, area=area)], *size, matrix), 128, 96)[0]
        matrix = np.eye(3) if matrix is None else matrix
        expected = cv2.warpPerspective(resized, matrix, (128, 96), borderValue=(114,) * 3)
        assert abs(pixels - expected).mean() < 0.2


def test_hsv_differs_from_opencvs_by_rounding():
    cv2, pixels, gains = pytest.importorskip("cv2"), noise(256, 256, 3), (1.0123, 0.777, 1.2345)
    tables = np.arange(256)[:, None] * gains
    tables[:, 0] %= 180
    hsv = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), tables.clip(0, 255).astype(np.uint8)[None])
    difference = abs(
        drawn(alone(pixels), 256, 256, hsv=Hsv(*gains))[0] - cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    )
    assert difference.max() <= 1
    assert difference.mean() < 0.02


def test_runs_in_a_forked_process_after_openmp_has():
    torch.ones(1 << 20).sum()
    canvas, out = alone(noise(300, 300, 3)), torch.zeros(3, 300, 300, dtype=torch.uint8).share_memory_()
    process = multiprocessing.get_context("fork").Process(target=ops.warp_pictures, args=(canvas, out))
    process.start()
    process.join(200)
    np.testing.assert_array_equal(out.permute(1, 2, 0), canvas.tiles[0].pixels)


@pytest.mark.parametrize("is_strict", [False, True])
def test_without_the_extension_the_reference_runs(is_strict, monkeypatch):
    monkeypatch.setattr(warp, "_widest_cpu_backend", lambda: loading.missing("no extension for pictures"))
    monkeypatch.setenv("YOLO_KERNELS_STRICT", str(int(is_strict)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            pytest.raises(RuntimeError) if is_strict else pytest.warns(match="no extension for pictures")
        )
        np.testing.assert_array_equal(drawn(alone(noise(4, 5, 3)), 5, 4)[0], noise(4, 5, 3))


PICTURE = noise(4, 4, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": np.zeros((4, 4, 3), np.uint8)}, r"\(3, height, width\)"),
        ({"out": np.zeros((3, 0, 4), np.uint8)}, r"\(3, height, width\)"),
        ({"out": np.zeros((3, 4, 4))}, "float64"),
        ({"out": torch.zeros(3, 4, 4, dtype=torch.bfloat16)}, "bfloat16"),
        ({"out": torch.zeros(3, 4, 4, device="meta")}, "on meta"),
        ({"out": torch.zeros(3, 4, 4, requires_grad=True)}, "with a gradient"),
        ({"out": torch.zeros(1, 4, 4).expand(3, 4, 4)}, "expanded"),
        ({"out": np.frombuffer(bytes(48), np.uint8).reshape(3, 4, 4)}, "writable"),
        ({"canvas": PICTURE}, "must be a Canvas"),
        ({"canvas": Canvas([PICTURE], 4, 4)}, "must be Tiles"),
        ({"canvas": Canvas(iter(alone(PICTURE).tiles), 4, 4)}, "must be a list"),
        ({"canvas": alone(PICTURE, zoom=np.nan)}, "zoom"),
        ({"canvas": Canvas([], 0, 4)}, "a canvas must be 1 to"),
        ({"canvas": Canvas([Tile(PICTURE, 0.5, 0, 4, 4)], 4, 4)}, "whole pixels"),
        ({"canvas": Canvas([Tile(PICTURE, -(2**31), 0, 4, 4)], 4, 4)}, "a tile must be 1 to"),
        ({"canvas": Canvas([Tile(lambda _: None, 0, 0, 4, 4)], 4, 4)}, "not NoneType"),
        ({"canvas": Canvas([Tile(PICTURE[:0], 0, 0, 4, 4)], 4, 4)}, r"not \(0, 4, 3\)"),
        ({"canvas": Canvas([Tile(PICTURE, 0, 0, 4, 4, None, (1, 2))], 4, 4)}, "label_frame"),
        ({"canvas": alone(PICTURE / 255)}, "uint8 array, not an array of float64"),
        ({"canvas": alone(noise(4, 4, 4))}, r"not \(4, 4, 4\)"),
        ({"canvas": alone(PICTURE, np.zeros((2, 4)))}, "rows of class"),
        ({"canvas": alone(PICTURE, matrix=np.eye(3)[:2])}, "3 x 3"),
        ({"canvas": alone(PICTURE, matrix=np.ones((3, 3)))}, "inverse"),
        ({"canvas": alone(PICTURE, matrix=np.eye(3) * np.nan)}, "finite"),
        ({"weight": 1.5}, "weight"),
        ({"fill": 256}, "fill"),
        ({"hsv": Hsv(float("nan"))}, "finite"),
        ({"hsv": (1, 1, 1)}, "an Hsv"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ops.warp_pictures(**{"canvas": alone(PICTURE), "out": torch.zeros(3, 4, 4), **arguments})


def test_labels_must_be_finite(anyhow):
    with pytest.raises(ValueError, match="labels must be finite"):
        drawn(alone(PICTURE, np.array([[0, 0.5, np.nan, 1, 1]])), 4, 4)
