"""The real launches compile well for every supported GPU, under the oldest and the installed Triton."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.emulation import ROOT

SHARED_MEMORY = pytest.importorskip("tests.support.compilation").SHARED_MEMORY
OLDEST_TRITON = Path(sys.prefix, "triton-3.6")  # the Makefile installs it
PRODUCTS = ("convolve_kernel", "input_gradient_kernel", "weight_gradient_kernel")
WRITERS = (*PRODUCTS, "join_kernel", "apply_kernel", "gradient_kernel", "forward_kernel", "backward_kernel")


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("release", ["installed", "3.6"])
def test_launches_compile(release, capability):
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
            # The stem's pixels are 6 bytes apart, so it reads them in pairs of channels.
            assert kernel["wide_loads"] > 0 or scenario == "stem", (scenario, kernel)
            if kernel["name"] in WRITERS:
                assert kernel["wide_stores"] > 0, (scenario, kernel)
            if kernel["name"] in PRODUCTS:
                assert kernel["products"] > kernel["narrow_accesses"] == 0, (scenario, kernel)
                assert capability != 90 or kernel["hgmma"] > kernel["awaited_hgmma"], (scenario, kernel)

    for scenario in ("changing shapes", "changing convolutions"):
        names = [kernel["name"] for kernel in report["scenarios"][scenario]]
        assert len(names) == len(set(names)), "a new batch or image size caused a compilation"
    assert set(PRODUCTS) & set(names) == (set(PRODUCTS) if capability >= 80 else set())
