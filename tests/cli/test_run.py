"""`run` is invisible to the script, but for the speed."""

import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "yolo_kernels", "run"]


def both_ways(tmp_path, source, *arguments):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/tool.py").write_bytes(source.encode())
    results = [
        subprocess.run([*launcher, *arguments], cwd=tmp_path, capture_output=True, text=True)
        for launcher in ([sys.executable], RUN)
    ]
    assert (results[1].returncode, results[1].stdout) == (results[0].returncode, results[0].stdout)
    assert results[1].stderr.splitlines()[-1:] == results[0].stderr.splitlines()[-1:]
    return results[1]


@pytest.mark.parametrize("target", [["scripts/tool.py"], ["-m", "scripts.tool"]], ids=["script", "module"])
def test_arguments_and_surroundings(tmp_path, target):
    source = "\ufeffimport sys\r\n"
    source += "print(__name__, __file__, sys.argv, sys.path[0], 'torch' in sys.modules, 'é')\r\n"
    arguments = ["--help", "-m", "--", "two words", "", "-h"]
    assert f"{str(arguments)[1:]} " in both_ways(tmp_path, source, *target, *arguments).stdout


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise ValueError('mine')", 1),
        ("import signal; signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
    ],
)
def test_exit_status(tmp_path, source, status):
    assert both_ways(tmp_path, source, "scripts/tool.py").returncode == status


def test_the_script_is_the_outermost_frame(tmp_path):
    source = "import inspect\nprint((lambda: [info[1:4] for info in inspect.stack()])())"
    assert both_ways(tmp_path, source, "scripts/tool.py").stdout.count("scripts/tool.py") == 2


def test_data_loader_workers(tmp_path):
    source = """
import torch
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, index): return index * index
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        print(*torch.utils.data.DataLoader(Squares(), 3, num_workers=1, multiprocessing_context=method))
"""
    assert both_ways(tmp_path, source, "scripts/tool.py").stdout == "tensor([0, 1, 4])\n" * 2


def test_a_missing_script():
    result = subprocess.run([*RUN, "absent.py"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        2,
        "yolo-kernels run: there is no file or Python command 'absent.py'\n",
    )
