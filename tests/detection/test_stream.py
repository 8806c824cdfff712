"""Streams, from a server of the test's own on the loopback interface. No camera is ever opened."""

import base64
import contextlib
import http.server
import io
import json
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image

import yolo_kernels as yk
from tests.models.support import small_config
from yolo_kernels.cli import main
from yolo_kernels.detection import Detector, detect, stream
from yolo_kernels.detection.addresses import address_of, without_secrets
from yolo_kernels.detection.video import Video

OUTPUT = Path("runs/detect")
SECRET = "hunter2"
COMMAND = "detect --weights model.pt --size 32 --max-det 3 --source".split()


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yk.models.save(yk.models.build(small_config()), "model.pt")


def part(level):
    """One frame of a motion JPEG, as network cameras send it."""
    Image.new("RGB", (64, 48), (level,) * 3).save(file := io.BytesIO(), "JPEG")
    header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}\r\n\r\n"
    return header.encode() + file.getvalue() + b"\r\n"


@contextlib.contextmanager
def serving(send, headers=(("Content-Type", "multipart/x-mixed-replace; boundary=frame"),)):
    """Gives the URL of a server that wants a password, and then calls `send(write, is_over)`."""
    is_over, expected = threading.Event(), "Basic " + base64.b64encode(f"admin:{SECRET}".encode()).decode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_allowed = self.headers["Authorization"] == expected
            self.send_response(200 if is_allowed else 401)
            for header in headers if is_allowed else [("WWW-Authenticate", 'Basic realm="camera"')]:
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                if is_allowed:
                    send(self.wfile.write, is_over)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://admin:{SECRET}@127.0.0.1:{server.server_port}/live?token={SECRET}"
        finally:
            is_over.set()
            server.shutdown()


def endless(write, is_over):
    while not is_over.wait(0.01):
        write(part(128))


def entries():
    return json.loads((OUTPUT / "detections.json").read_text())


def assert_no_secret(*texts):
    files = [file for file in Path("runs").rglob("*") if file.is_file()]
    assert not any(SECRET in text for text in (*texts, *map(str, files)))
    assert not any(SECRET.encode() in file.read_bytes() for file in files)


def test_a_slow_detector_skips_to_the_latest_frame():
    has_begun, sent = threading.Event(), []

    def send(write, _):
        while not has_begun.wait(0.005):
            sent.append(write(part(0)))
        write(b"".join(map(part, range(0, 250, 5))))

    def stall(_):
        if not has_begun.is_set():
            has_begun.set()
            for thread in threading.enumerate():
                if thread.name.endswith("(_read)"):  # Inductor keeps a `_read_thread` for good
                    thread.join()

    with serving(send) as url:
        report = detect(Detector("model.pt", size=32), url, on_progress=stall)
    assert (report.is_live, report.unreadable, report.pictures) == (True, {}, 2)
    assert (entries()[-1]["frame"], report.dropped_frames) == (len(sent) + 49, len(sent) + 48)
    frames = [*Video(OUTPUT / "annotated/stream.mp4")]
    assert [round(np.median(frame.pixels) / 5) for frame in frames] == [0, 49]
    assert entries()[0]["file"] == url.replace(f"admin:{SECRET}@", "").partition("?")[0]
    assert_no_secret(repr(report))


@pytest.mark.parametrize("container", ["mpegts", "matroska"])
def test_a_recording_at_a_url_loses_no_frame(container):
    with av.open(content := io.BytesIO(), "w", container) as file:
        video = file.add_stream("mpeg2video", 25, width=64, height=48)
        frames = (av.VideoFrame.from_ndarray(np.full((48, 64, 3), i, np.uint8), "rgb24") for i in range(20))
        file.mux([packet for frame in (*frames, None) for packet in video.encode(frame)])
    data = content.getvalue()
    with serving(lambda write, _: write(data), [("Content-Length", len(data))]) as url:
        report = detect(Detector("model.pt", size=32), url, pictures=False)
    assert (report.is_live, report.unreadable) == (False, {})
    assert [entry["frame"] for entry in entries()] == [*range(20)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_with_its_results(number):
    """With SIGTERM the source has also stalled, so that its thread is still in a read."""
    should_stall = threading.Event()

    def send(write, is_over):
        endless(write, should_stall)
        is_over.wait()

    with serving(send if number == signal.SIGTERM else endless) as url:
        command = [sys.executable, "-m", "yolo_kernels", *COMMAND, url]
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        while len([*OUTPUT.glob("labels/stream/*.txt")]) < 5 and process.poll() is None:
            time.sleep(0.05)
        should_stall.set()
        process.send_signal(number)
        output, errors = process.communicate()
    assert (process.returncode, errors) == (128 + number, "")
    assert "Results: runs/detect" in output
    assert len([*Video(OUTPUT / "annotated/stream.mp4")]) >= len(entries()) >= 4
    assert_no_secret(output)


def test_a_source_that_falls_silent_is_named(monkeypatch, capsys):
    def send(write, is_over):
        while not [*OUTPUT.glob("labels/stream/*.txt")] and not is_over.wait(0.005):
            write(part(0))
        is_over.wait()

    monkeypatch.setattr(stream, "TIMEOUT", 1)
    with serving(send) as url:
        assert main([*COMMAND, url]) == 1
    output, errors = capsys.readouterr()
    assert "it broke off: nothing came for" in errors and entries()
    assert_no_secret(output, errors)


@pytest.mark.parametrize("scheme", ["rtsp", "rtmp", "http"])
def test_a_server_that_never_answers_is_given_up(monkeypatch, scheme):
    monkeypatch.setattr(stream, "TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ValueError, match="cannot read"):
        detect(mock.Mock(), f"{scheme}://127.0.0.1:{server.getsockname()[1]}/live/door")


def test_a_wrong_password_is_named_and_not_shown():
    with serving(endless) as url, pytest.raises(ValueError, match="401 Unauthorized") as caught:
        detect(Detector("model.pt", size=32), url.replace("admin", "guest"))
    assert caught.value.__context__ is None and not OUTPUT.exists()
    assert_no_secret("".join(traceback.format_exception(caught.value)))


def test_a_mistyped_url_shows_no_password(capsys):
    assert main([*COMMAND, f"rtsp:/admin:{SECRET}@door/live"]) == 2
    assert "'door/live' is not a file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://door:554/live/1", "rtsp://door:554/live/1"),
        ("rtsp://admin:p@s/s#w:d@door/live", "rtsp://door/live"),
        ("rtsp://admin:pa?ss@door/live", "rtsp://***"),
        ("http://[::1]:80/video.cgi?user=admin&pwd=secret", "http://[::1]:80/video.cgi"),
        ("http://door/video.cgi?pwd=sec@ret", "http://***"),
        ("rtsp://door/user=admin_password=secret_channel=1.sdp", "rtsp://door/***"),
        ("rtsp://admin:secret/live", "rtsp://***"),
        ("rtmp://door/live swfUrl=x password=secret", "rtmp://door/***"),
    ],
)
def test_what_is_shown_of_a_url(url, shown):
    assert without_secrets(url) == address_of(url).title == shown
    assert "secret" not in repr(address_of(url))


@pytest.mark.skipif(sys.platform != "linux", reason="the driver's name is Linux's")
@pytest.mark.parametrize("source", [2, "2", "/dev/video2"])
def test_a_camera_is_opened_through_its_driver(source):
    absent = av.error.FileNotFoundError(2, "No such file or directory")
    with (
        mock.patch("av.open", side_effect=absent) as opened,
        pytest.raises(ValueError, match="'/dev/video2': No"),
    ):
        detect(mock.Mock(), source)
    assert opened.call_args.args[:3] == ("/dev/video2", "r", "v4l2")
    Path("2").mkdir()
    assert address_of("2") is None
