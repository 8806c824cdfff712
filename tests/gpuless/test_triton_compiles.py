"""The real launches compile well for every supported GPU, under the oldest and the installed Triton."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.emulation import ROOT

OLDEST_TRITON = Path(sys.prefix, "triton-3.6")  # the Makefile installs it
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("release", ["installed", "3.6"])
def test_launches_compile(release, capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if release != "installed":
        if not OLDEST_TRITON.is_dir():
            pytest.skip("Triton 3.6 is not installed beside the current one")
        environment["PYTHONPATH"] = str(OLDEST_TRITON)
    command = [sys.executable, "-m", "tests.support.compilation", str(capability)]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert release == "installed" or report["version"].startswith(release)

    for scenario, kernels in report["scenarios"].items():
        assert kernels, scenario
        for kernel in kernels:
            assert kernel["stack"] == kernel["atomics"] == 0, (scenario, kernel)
            assert kernel["shared"] <= SHARED_MEMORY[capability], (scenario, kernel)
            assert kernel["wide_loads"] > 0, (scenario, kernel)
            if kernel["name"] in ("apply_kernel", "gradient_kernel", "forward_kernel", "backward_kernel"):
                assert kernel["wide_stores"] > 0, (scenario, kernel)

    names = [kernel["name"] for kernel in report["scenarios"]["changing shapes"]]
    assert len(names) == len(set(names)), "a new batch or image size caused a compilation"
