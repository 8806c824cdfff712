"""Every file is whole or absent, and all of them go through one module."""

import ast
import contextlib
import json
import os
import re
import signal
import stat
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image

from tests.support.builds import ROOT
from tests.support.full_disk import files_limited_to
from yolo_kernels import files
from yolo_kernels.files import GrowingFile, writing


@pytest.fixture(params=["unnamed drafts", "named drafts"])
def path(request, tmp_path, monkeypatch):
    if request.param == "named drafts":  # as on NFS and macOS
        monkeypatch.setattr(files, "_open_unnamed", lambda folder: None)
    (tmp_path / "résultat").write_text("earlier")
    return tmp_path / "résultat"


def write(path, text="new"):
    with writing(path, "w") as file:
        file.write(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_new_file_gets_its_folders_and_follows_the_umask(path):
    new, earlier = path.parent / "a/b" / ("x" * 255), os.umask(0o027)
    try:
        write(new, "é\n")
    finally:
        os.umask(earlier)
    assert (new.read_bytes(), stat.S_IMODE(new.stat().st_mode)) == ("é\n".encode(), 0o640)


def test_a_replaced_file_keeps_its_mode_and_owner(path):
    path.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()
    write(path)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert contents(path.parent) == {path.name: "new"}


def test_links_stay(path):
    symbolic, hard, dangling = (path.with_name(name) for name in ("symbolic", "hard", "dangling"))
    symbolic.symlink_to(path.name), hard.hardlink_to(path), dangling.symlink_to("later")
    write(symbolic), write(dangling)
    assert symbolic.is_symlink() and dangling.is_symlink() and hard.samefile(path)
    assert contents(path.parent) == dict.fromkeys((path.name, "symbolic", "hard", "dangling", "later"), "new")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), FileNotFoundError(2, "No such file", "an input")])
def test_an_error_leaves_the_earlier_file_and_is_passed_on(error, path):
    with pytest.raises(type(error)) as raised, writing(path) as file:
        file.write(bytes(100_000))
        raise error
    assert raised.value is error
    assert contents(path.parent) == {path.name: "earlier"}


def test_of_two_writers_the_last_to_finish_wins(path):
    with writing(path, "w") as first:
        first.write("first")
        first.flush()
        write(path, "second")
        assert path.read_text() == "second"
    assert contents(path.parent) == {path.name: "first"}


def swallow_the_error(file):
    with contextlib.suppress(OSError):
        file.write(bytes(100_000))


@pytest.mark.parametrize(
    "save",
    [
        lambda file: file.write(bytes(200)),
        lambda file: torch.save(torch.ones(100_000), file),
        lambda file: Image.new("RGB", (8, 8)).save(file, "JPEG"),
        swallow_the_error,
    ],
)
def test_a_full_disk_is_reported_whatever_the_library_makes_of_it(save, path):
    with pytest.raises(OSError, match=r"too large: .*résultat"), files_limited_to(100), writing(path) as file:
        save(file)
    assert contents(path.parent) == {path.name: "earlier"}


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_devices_and_pipes_are_written_to(tmp_path):
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"), writing("/dev/full") as file:
        torch.save(torch.ones(100_000), file)
    with open(tmp_path / "log", "a+") as log:  # as `--output /dev/stdout >> log` is
        print("before", file=log, flush=True)
        write(f"/dev/fd/{log.fileno()}")
        log.seek(0)
        assert log.read() == "before\nnew"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no unnamed files")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_writer_leaves_nothing_behind(number, tmp_path):
    (tmp_path / "file").write_text("earlier")
    program = f"""
import os, sys
from yolo_kernels.files import writing
assert "torch" not in sys.modules
with writing(sys.argv[1]) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), {number})
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "file"], cwd=ROOT).returncode == -number
    assert contents(tmp_path) == {"file": "earlier"}


def test_abandoned_drafts_are_removed(tmp_path):
    for name, age in ((".old.yk-draft", 4000), (".busy.yk-draft", 10), (".users-own", 4000)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    write(tmp_path / "file")
    assert set(contents(tmp_path)) == {"file", ".busy.yk-draft", ".users-own"}


@pytest.mark.parametrize("room", [0, 1, 7])
def test_a_growing_file_keeps_its_pieces_so_far(room, path):
    growing = GrowingFile(path, ending=b"]\n")
    growing.append(b"[1")
    assert json.loads(path.read_text()) == [1]
    growing.append(b", 2")
    with pytest.raises(OSError, match="résultat"), files_limited_to(path.stat().st_size + room):
        growing.append(b", 3333333333")
    assert path.read_text() == "[1, 2]\n"


def direct_writes(source):
    """The calls that write a file by its name. A library may be given a file that was opened by `writing`."""
    tree, found = ast.parse(source), []
    opened = {
        ast.unparse(node.optional_vars)
        for node in ast.walk(tree)
        if isinstance(node, ast.withitem) and node.optional_vars
        if ast.unparse(node.context_expr).startswith("writing(")
    } | {
        ast.unparse(node.targets[0])
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("io.BytesIO(")
    }
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func)
        arguments = [ast.unparse(value) for value in [*call.args, *(each.value for each in call.keywords)]]
        if re.search(r"(^|\.)(open|fdopen|FileIO|ZipFile)$", name):
            is_write = any(
                re.fullmatch(r"'[rbt]*[wax+][bt+]*'|.*O_(WRONLY|RDWR).*", each) for each in arguments
            )
        elif re.search(r"\.(save|savez|savetxt|savefig|imwrite|tofile|to_csv)$", name):
            is_write = not name.endswith("models.save")
        else:
            is_write = re.search(
                r"\.write_(text|bytes)$|^shutil\.(copy|move)|^os\.(replace|rename)$|TemporaryFile$", name
            )
        is_file_object = any(each in opened or each.startswith("SimpleNamespace(") for each in arguments)
        if is_write and not is_file_object and ".lock_path" not in "".join(arguments):  # a lock stays empty
            found.append(ast.unparse(call))
    return found


def test_no_other_module_opens_a_file_for_writing():
    for line in (
        "open(p, 'wb')",
        "p.open(mode='a')",
        "p.write_text(t)",
        "torch.save(x, p)",
        "av.open(p, 'w')",
    ):
        assert direct_writes(line) == [line]
    paths = {*ROOT.glob("yolo_kernels/**/*.py"), *ROOT.glob("python/*.py")} - {ROOT / "yolo_kernels/files.py"}
    assert {str(path): calls for path in paths if (calls := direct_writes(path.read_text()))} == {}
