"""Files past a limit are refused by a process that has little memory and processor time to spare."""

import io
import json
import sys
import zipfile

import pytest
import torch
import yaml

from tests.models.support import small_config
from tests.support.programs import finish, start

PROGRAM = """
import json, resource, sys, time
from pathlib import Path
from yolo_kernels.data.data_file import DataFile
from yolo_kernels.data.labels import read_labels
from yolo_kernels import models

pages = int(Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60,) * 2)
readers = {"model": models.build, "checkpoint": models.load, "data": DataFile}
messages = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        readers.get(path.name.split("-")[0], lambda path: read_labels(path, ["a"], (9, 9)))(path)
    except ValueError as error:
        messages[path.name] = str(error)
print(json.dumps(messages))
"""
ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


def model(*rows, **keys):
    return yaml.safe_dump(small_config(*rows, **keys))


def saved(contents):
    file = io.BytesIO()
    torch.save(contents, file)
    return file.getvalue()


def archive(name, size, compression):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as target:
        for member, length in ({"a/data.pkl": 0} | {name: size}).items():
            target.writestr(member, bytes(length))
    return file.getvalue()


def files():
    wide = small_config(*[[-1, 1, "Conv", [32768, 3]]] * 3)
    shared = [1]
    for _ in range(60):
        shared = [shared, shared]
    ours = {"format": "yolo-kernels", "version": 1}
    return {
        "model-wide": (yaml.safe_dump(wide), "1,000,000,000 parameters"),
        "model-deep": (model([-1, 3, "C3", [16]], depth_multiple=1e9), "2,000 blocks"),
        "model-doubled": (model(*[[[-1, -1], 1, "Concat", [1]]] * 30), "1,000,000,000 parameters"),
        "model-pools": (model([-1, 1900, "SPP", [16, [5] * 5000]]), "32 items"),
        "model-aliases": (ALIASES, "100,000 values"),
        "data-aliases": (ALIASES + "nc: *a30", "100,000 values"),
        "data-nested": ("names: " + "[" * 500_000, "16 levels of nesting"),
        "data-large": ("#" * 2**21, "1,048,576 bytes"),
        "data-classes": ("nc: 99999999999", "32,768"),
        "checkpoint-wide": (saved(ours | {"config": wide}), "1,000,000,000 parameters"),
        "checkpoint-shared": (saved(ours | {"config": {"a": shared}}), "16 levels of nesting"),
        "checkpoint-packed": (archive("a/data/0", 2**24, zipfile.ZIP_DEFLATED), "100 bytes packed into each"),
        "checkpoint-pickle": (archive("a/data.pkl", 2**25 + 1, zipfile.ZIP_STORED), "33,554,432 bytes"),
        "labels-many.txt": ("0 0.5 0.5 0.1 0.1\n" * 100_001, "100,000 boxes"),
        "labels-long.txt": ("0 " * 2**20, "1,048,576 characters"),
        "labels-large.xml": (" " * (2**24 + 1), "16,777,216 bytes"),
        "labels-nested.xml": ("<a>" * 100_000, "not valid XML"),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_files_past_a_limit(tmp_path):
    cases = files()
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    [(status, output)] = finish(start("-c", PROGRAM, tmp_path))
    assert status == 0, output
    messages = json.loads(output)
    for name, (_, limit) in cases.items():
        assert name in messages[name] and limit in messages[name], messages[name]
