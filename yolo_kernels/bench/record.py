"""The JSON record of a run: its results, and all that is needed to judge or repeat them."""

import datetime
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..files import writing
from ..kernels import loading
from .case import Setup

VERSION = 2
_ADDED_IN_VERSION_2: dict[str, Any] = {
    "title": "",
    "spread": None,
    "is_noisy": False,
    "beside_seconds": {},
    "error": None,
    "peer_errors": {},
}

Record = dict[str, Any]


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return names[0] if names else platform.processor() or platform.machine()


def _commit() -> str | None:
    """YOLO_KERNELS_COMMIT stands in where the source was copied without its history."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return os.environ.get("YOLO_KERNELS_COMMIT")
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version(), "cuda": torch.version.cuda}
    found["yolo-kernels"] = __version__
    for name in ("torch", "triton", "yolov5", "openvino"):
        found[name] = next((package.version for package in importlib.metadata.distributions(name=name)), None)
    return found


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()


def environment(device: torch.device) -> Record:
    return {
        "date": datetime.date.today().isoformat(),
        "commit": _commit(),
        "device": device_name(device),
        "cpu_kernels": loading.cpu().name,
        "threads": torch.get_num_threads(),
        "allocator": {name: value for name, value in os.environ.items() if name.startswith("MALLOC_")},
        "versions": versions(),
    }


def start(setup: Setup) -> Record:
    dtype = str(setup.dtype).removeprefix("torch.")
    workload = vars(setup) | {"device": setup.device.type, "dtype": dtype}
    return {"version": VERSION} | environment(setup.device) | {"setup": workload, "results": []}


def write(record: Record, path: Path) -> None:
    """Replaces the file in one step, so that an interrupted run leaves the last whole record."""
    with writing(path, "w") as file:
        file.write(json.dumps(record, indent=1) + "\n")


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(record, dict) or not {"version", "setup", "results"} <= record.keys():
        raise ValueError(f"{path} is not a record of `yolo-kernels bench`")
    if record["version"] not in (1, VERSION):
        raise ValueError(f"{path} has version {record['version']}, but this release reads 1 and {VERSION}")
    return record | {"results": [_ADDED_IN_VERSION_2 | row for row in record["results"]]}
