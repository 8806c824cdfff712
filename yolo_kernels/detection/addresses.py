"""The address of a camera or a stream. It may hold a password, so only its `title` is ever shown."""

import os
import re
import sys
from dataclasses import dataclass, field

_URL = re.compile(r"\s*([A-Za-z][\w+.-]+)://(.*?)\s*", re.DOTALL)
_CAMERA = re.compile(r"\d+|/dev/video\d+|/dev/v4l/.+")
_HIDDEN = "***"


@dataclass(frozen=True)
class Address:
    title: str
    location: str = field(repr=False)
    """What FFmpeg opens."""
    device_format: str | None = None
    """FFmpeg's name for a camera's driver. None for a URL."""


def without_secrets(text: str) -> str:
    """`rtsp://admin:p@ss@door:554/live?token=1` becomes `rtsp://door:554/live`.

    People paste passwords unescaped, and some cameras want them in the path, as `/user=admin_password=1`.
    So a URL parser would leave parts of them in. If the host cannot be told, nothing is shown of it.
    """
    scheme, rest = (f"{url[1]}://", url[2]) if (url := _URL.fullmatch(text)) else ("", text)
    credentials, _, place = rest.rpartition("@")
    if re.search("[?=]", credentials):  # the @ may be inside a parameter
        return scheme + _HIDDEN
    host, path = re.fullmatch(r"([^/?#&; ]*)(.*)", place, re.DOTALL).groups()  # type: ignore[union-attr]
    if not re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]*)(:\d+)?", host):
        return scheme + _HIDDEN
    path = re.split("[?#]", path)[0]
    return scheme + host + (path if re.fullmatch(r"[\w/.~-]*", path) else f"/{_HIDDEN}")


def address_of(source: str | int | os.PathLike[str]) -> Address | None:
    """None if the source is not a URL, a camera's number or its device."""
    text = str(source) if isinstance(source, int) else os.fspath(source)
    if url := _URL.fullmatch(text):
        return Address(without_secrets(text), f"{url[1].lower()}://{url[2]}")
    if not _CAMERA.fullmatch(text) or (
        text.isdecimal() and isinstance(source, str | os.PathLike) and os.path.exists(text)
    ):
        return None
    if sys.platform == "darwin":
        return Address(f"camera {text}", text, "avfoundation")
    device = f"/dev/video{int(text)}" if text.isdecimal() else text
    return Address(device, device, "v4l2")
