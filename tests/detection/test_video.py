"""Videos keep their timing, a whole one is never called cut, and results so far survive."""

import errno
import json
import os
import signal
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

import yolo_kernels as yk
from tests.models.support import small_config
from tests.support.builds import ROOT
from tests.support.full_disk import files_limited_to
from yolo_kernels.detection import Detector, detect

STEADY = [40 * index for index in range(30)]  # milliseconds


@pytest.fixture(scope="module")
def detector():
    return Detector(yk.models.build(small_config()), size=32, device="cpu")


def record(path, times, sound=0, codec="libx264", options=None):
    noise = np.random.default_rng(0).integers(256, size=(len(times), 48, 64, 3), dtype=np.uint8)
    with av.open(str(path), "w", options=options) as file:
        video = file.add_stream(codec, 25, width=64, height=48)
        video.codec_context.time_base = Fraction(1, 1000)
        audio = sound and file.add_stream("aac", 8000, layout="mono")
        for time, pixels in zip(times, noise, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux(audio.encode(silence) + audio.encode())
    return path


def frame_times(folder):
    with av.open(str(next(folder.glob("annotated/*.mp4")))) as file:
        return [round(1000 * frame.time) for frame in file.decode(video=0)]


def entries(folder):
    return json.loads((folder / "detections.json").read_text())


@pytest.mark.parametrize(
    ("name", "times", "settings"),
    [
        ("uneven.mkv", [*STEADY, 1500, 1700, 5000], {}),
        ("uneven.mp4", [*STEADY, 1500, 1700, 5000], {}),
        ("dropped-frames.avi", [*STEADY, 1600, 2000], {"codec": "mpeg4"}),
        ("trimmed.mp4", [time - 600 for time in STEADY], {}),
        ("late.mkv", [time + 9000 for time in STEADY], {}),
        ("longer-sound.mkv", STEADY, {"sound": 3}),
        ("camcorder.MTS", STEADY, {}),
        ("stream.flv", STEADY, {}),
        ("bare.h264", STEADY, {}),
    ],
)
def test_a_whole_video_keeps_its_timing(name, times, settings, detector, tmp_path):
    record(tmp_path / name, times, **settings)
    report = detect(detector, tmp_path, tmp_path / "out")
    shown = [time - max(times[0], 0) for time in times if time >= 0]
    assert (report.unreadable, report.pictures, frame_times(report.folder)) == ({}, len(shown), shown)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mkv", {}), ("a.mp4", {"movflags": "faststart"}), ("a.flv", {})]
)
def test_a_cut_video_is_named_and_keeps_its_frames(name, options, detector, tmp_path):
    path = record(tmp_path / name, STEADY, options=options)
    os.truncate(path, path.stat().st_size // 2)
    report = detect(detector, path, tmp_path / "out")
    assert "it is cut short" in report.unreadable[path]
    assert 0 < report.pictures == len(frame_times(report.folder)) < len(STEADY)


def test_the_frames_after_a_damaged_one_are_read(detector, tmp_path):
    path = record(tmp_path / "a.mkv", STEADY, codec="mpeg4")
    with av.open(str(path)) as file:
        packet = bytes(list(file.demux())[5])
    path.write_bytes(path.read_bytes().replace(packet, b"\xff" * len(packet)))
    report = detect(detector, path, tmp_path / "out")
    assert "damaged: 1 of its packets" in report.unreadable[path]
    assert frame_times(report.folder) == [time for time in STEADY if time != 200]


def test_a_full_disk_leaves_the_results_so_far(detector, tmp_path):
    path = record(tmp_path / "a.mkv", STEADY)
    size = next(detect(detector, path, tmp_path / "whole").folder.glob("annotated/*")).stat().st_size
    with pytest.raises(OSError, match=r"a\.mp4") as raised, files_limited_to(size * 2 // 3):
        detect(detector, path, tmp_path / "out")
    assert raised.value.errno == errno.EFBIG
    kept = frame_times(tmp_path / "out")
    assert kept == STEADY[: len(kept)] and 12 <= len(kept) <= len(entries(tmp_path / "out")) < len(STEADY)


STOPPED_AFTER_20_FRAMES = """
import os, sys
from yolo_kernels.cli import main
from yolo_kernels.detection.results import Results

def add_frame(results, video, frame, *others, add_frame=Results.add_frame):
    if frame.number == 20:
        os.kill(os.getpid(), int(sys.argv[1]))
    add_frame(results, video, frame, *others)

Results.add_frame = add_frame
main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("number", "status", "frames"), [(signal.SIGTERM, 143, 20), (signal.SIGKILL, -9, 12)]
)
def test_a_stopped_run_leaves_the_results_so_far(number, status, frames, tmp_path):
    yk.models.save(yk.models.build(small_config()), tmp_path / "model.pt")
    flags = "--weights", tmp_path / "model.pt", "--size", "32", "--output", tmp_path / "out"
    command = sys.executable, "-c", STOPPED_AFTER_20_FRAMES, str(int(number)), "detect", *flags
    assert (
        subprocess.run([*command, "--source", record(tmp_path / "a.mkv", STEADY)], cwd=ROOT).returncode
        == status
    )
    kept = frame_times(tmp_path / "out")
    assert kept == STEADY[: len(kept)] and frames <= len(kept) <= len(entries(tmp_path / "out")) == 20
