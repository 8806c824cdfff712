"""Runs the tests that are marked `stub_gpu`. To pick some: `python -m tests.stub_gpu -m pytest FILE`."""

import re
import subprocess
from pathlib import Path

import pytest

from tests import stub_gpu
from tests.stub_gpu.build import is_available

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not is_available(), reason=is_available.__doc__)
def test_on_the_stub_gpu():
    files = [
        path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.stub_gpu", path.read_text())
    ]
    command = stub_gpu.command(
        "-m", "pytest", "-q", "-m", "stub_gpu", "-p", "no:cacheprovider", *sorted(files)
    )
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-2000:]
