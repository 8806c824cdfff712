"""`yolo-kernels detect`, on a model with random weights that finds something everywhere."""

import json
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import yolo_kernels as yk
from tests.models.support import small_config
from yolo_kernels.cli import main
from yolo_kernels.detection import Detector, detect
from yolo_kernels.detection.video import Video

OUTPUT = Path("runs/detect")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = yk.models.build(small_config())
    model.names = ["[bold]cat", "dog[/]"]
    for conv in model.head.m:
        conv.bias.data.fill_(1)
    yk.models.save(model, "model.pt")


def command(source, *options):
    return main(
        ["detect", "--weights", "model.pt", "--source", source, "--size", "32", "--max-det", "3", *options]
    )


def noise():
    return np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)


def pictures(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise()).save(name)


def video(name, frames):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"MJPG"), 12, (64, 48))
    for _ in range(frames):
        writer.write(noise())
    writer.release()


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def entries(folder=OUTPUT):
    return json.loads((folder / "detections.json").read_text())


def test_a_folder(capsys):
    pictures("in/a.jpg", "in/写真.PNG", "in/deeper/b.jpg", "in/.hidden.jpg")
    Path("in/notes.txt").write_text("no picture")
    assert command("in", "--save-conf") == 0
    written = contents(OUTPUT)
    assert set(written) == {
        "annotated/a.jpg",
        "annotated/写真.jpg",
        "labels/a.txt",
        "labels/写真.txt",
        "detections.json",
    }
    found = Detector("model.pt", size=32, max_det=3)("in/a.jpg")
    assert written["labels/a.txt"].decode() == found.yolo_text(scores=True)
    expected = {"file": "in/a.jpg", "frame": None, "width": 64, "height": 48, "labels": "labels/a.txt"}
    assert entries()[0] == expected | {"detections": found.records()}
    assert Image.open(OUTPUT / "annotated/a.jpg").size == (64, 48)
    summary, errors = capsys.readouterr()
    assert [line.split()[-1] for line in errors.splitlines() if "skipped" in line] == [
        "in/deeper",
        "in/notes.txt",
    ]
    for text in (
        "model and NMS",
        "Pictures: 2",
        "Boxes: 6",
        found.records()[0]["name"],
        "Results: runs/detect",
    ):
        assert text in summary


def test_a_glob_whose_files_share_names():
    pictures("in/x/a.jpg", "in/x/a.png", "in/x/a-2.jpg", "in/y/a.jpg")
    assert command("in/**", "--no-pictures") == 0
    labels = {entry["file"]: entry["labels"] for entry in entries()}
    assert labels == {
        "in/x/a-2.jpg": "labels/x/a-2.txt",
        "in/x/a.jpg": "labels/x/a.txt",
        "in/x/a.png": "labels/x/a-3.txt",
        "in/y/a.jpg": "labels/y/a.txt",
    }
    assert set(contents(OUTPUT)) == {*labels.values(), "detections.json"}


def test_each_page_of_a_stack():
    page = Image.fromarray(noise())
    page.save("stack.tif", save_all=True, append_images=[page.resize((20, 30))])
    assert command("stack.tif") == 0
    assert [(entry["frame"], entry["width"]) for entry in entries()] == [(0, 64), (1, 20)]
    assert set(contents(OUTPUT / "annotated")) == {"stack.tif/000000.jpg", "stack.tif/000001.jpg"}


def test_videos():
    video("clip é.avi", 5), video("other.avi", 2)
    assert command("*.avi") == 0
    assert [entry["frame"] for entry in entries()] == [0, 1, 2, 3, 4, 0, 1]
    assert len(contents(OUTPUT / "labels/clip é.avi")) == 5
    annotated = Video(OUTPUT / "annotated/clip é.mp4")
    assert (annotated.frame_rate, [frame.pixels.shape for frame in annotated]) == (12, [(48, 64, 3)] * 5)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_phones_video_is_turned_as_opencv_turns_it(degrees):
    pixels = np.zeros((47, 63, 3), np.uint8)
    pixels[:16, :32, 0] = 255
    with av.open("phone.mp4", "w") as file:
        stream = file.add_stream("mpeg4", Fraction(30000, 1001), width=63, height=47)
        stream.set_display_rotation(degrees)
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")), *stream.encode()])
    expected = cv2.VideoCapture("phone.mp4").read()[1][..., ::-1]
    (frame,) = (each.pixels for each in Video(Path("phone.mp4")))
    assert frame.shape == expected.shape == ((63, 47, 3) if degrees % 180 else (47, 63, 3))
    assert np.abs(frame.astype(int) - expected).mean() < 3
    assert command("phone.mp4") == 0
    annotated = Video(OUTPUT / "annotated/phone.mp4")
    assert (annotated.frame_rate, [each.pixels.shape for each in annotated]) == (
        Fraction(30000, 1001),
        [frame.shape],
    )


def test_a_video_whose_title_is_not_utf_8():
    video("clip.avi", 2)
    content = Path("clip.avi").read_bytes()
    assert b"Lavf" in content
    Path("clip.avi").write_bytes(content.replace(b"Lavf", b"Caf\xe9"))
    assert command("clip.avi") == 0


def test_a_picture_with_too_many_pixels_is_refused_from_its_header(capsys):
    for side in (16384, 16385):
        Path(f"{side}.pgm").write_bytes(f"P5 {side} 16384 255\n".encode())
    assert command("*.pgm") == 1
    at_the_limit, past_it = capsys.readouterr().err.splitlines()
    assert ("limit of 268435456 pixels" in at_the_limit, "limit of 268435456 pixels" in past_it) == (
        False,
        True,
    )


def test_unreadable_files_are_named_and_skipped(capsys):
    pictures("in/cut.jpg", "in/good.jpg")
    video("in/short.avi", 20)
    for path in (Path("in/cut.jpg"), Path("in/short.avi")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    Path("in/[red]empty.png").touch()
    Path("in/text.mp4").write_text("no video")
    Path("in/link.jpg").symlink_to("absent.jpg")
    assert command("in") == 1
    summary, errors = capsys.readouterr()
    causes = {"cut.jpg": "truncated", "[red]empty.png": "not a picture", "text.mp4": "no frame"}
    for name, cause in (causes | {"link.jpg": "No such file", "short.avi": "of its 1.7 seconds"}).items():
        assert [cause in line for line in errors.splitlines() if f"in/{name}" in line] == [True]
    assert "Unreadable files: 5 of 6" in summary
    assert {entry["file"] for entry in entries()} == {"in/good.jpg", "in/short.avi"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8():
    pictures("in/\udce9.jpg")
    video("clip.avi", 1)
    Path("clip.avi").rename("in/\udce9:.avi")
    assert command("in") == 0
    assert [entry["file"] for entry in entries()] == ["in/\udce9.jpg", "in/\udce9:.avi"]


def test_earlier_results_and_sources_are_never_overwritten():
    pictures("in/[1].jpg")
    assert command("in/[1].jpg") == 0
    before = contents(OUTPUT), contents("in")
    assert [command("in", "--max-det", "1"), command("in", "--output", "in")] == [0, 0]
    assert (contents(OUTPUT), contents("in")) == before
    assert [len(entries(Path(name))[0]["detections"]) for name in ("runs/detect-2", "in-2")] == [1, 3]


def test_an_interrupted_run_leaves_valid_results():
    def interrupt(_):
        raise KeyboardInterrupt

    pictures("in/a.jpg", "in/b.jpg")
    with pytest.raises(KeyboardInterrupt):
        detect(Detector("model.pt", size=32), "in", on_progress=interrupt)
    assert [entry["file"] for entry in entries()] == ["in/a.jpg"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "'absent' is not a file, a folder or a glob"),
        (["in", "--size", "32", "32", "32"], "a height and a width"),
        (["in", "--output", "a", "--name", "b"], "either --output"),
        (["."], "has no pictures or videos"),
        (["in", "--weights", "absent.pt"], "absent.pt"),
        (["in", "--iou-thres", "45"], "iou_thres must be from 0 to 1"),
        (["in", "--output", "model.pt/results"], "model.pt"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_writes_nothing(capsys, arguments, message):
    pictures("in/a.jpg")
    assert command(*arguments) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_the_package_and_its_other_commands_load_no_picture_library():
    program = "import sys, yolo_kernels.cli.detect; print({'av', 'PIL'} & set(sys.modules))"
    root = Path(yk.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=root) == "set()\n"


def test_it_needs_no_optional_package_and_no_unicode_terminal():
    pictures("in/a.jpg"), video("in/b.avi", 2)
    program = """
import sys
sys.modules.update(dict.fromkeys(["cv2", "faster_coco_eval", "lxml", "onnx", "scipy"]))
from yolo_kernels.cli import main
sys.exit(main())
"""
    arguments = ["detect", "--weights", "model.pt", "--source", "in", "--size", "32", "--output", "été"]
    environment = os.environ | {"PYTHONPATH": str(Path(yk.__file__).parents[1]), "PYTHONIOENCODING": "ascii"}
    assert rb"\xe9t\xe9" in subprocess.check_output(
        [sys.executable, "-c", program, *arguments], env=environment
    )
    assert len(entries(Path("été"))) == 3


def test_upstreams_spellings_a_rectangular_size_and_a_dtype():
    pictures("in/a.png")
    options = "--img 32 64 --conf 0.1 --iou 0.5 --agnostic-nms --nosave --save-txt --project out --name first"
    assert command("in", *options.split(), "--dtype", "bfloat16") == 0
    assert sorted(path.name for path in Path("out/first").rglob("*.*")) == ["a.txt", "detections.json"]
    assert len(Path("out/first/labels/a.txt").read_text().splitlines()) == 3
