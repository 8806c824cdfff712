"""The native core under the sanitizers: the CPU kernels as they are, and the CUDA kernels on host threads."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.builds import ROOT, SANITIZER

# The sanitizers cannot see AVX-512's masked accesses, and the other two differ little.
INSTRUCTION_SET = os.environ.get("YOLO_KERNELS_ISA", "baseline")
# A race takes real threads to see, and they are slow.
RACES = (
    "emulated and (test_equals_the_reference or first_bad_row or crowded_cell or no_targets or broadcasting "
    "or (test_dtypes_and_strides and channels_last) or (best_30000 and equal) or with_masks "
    "or (thousands_of_candidates and False) or (test_more_than_one_tile_of and classes) "
    "or contested_anchors)"
)


@pytest.mark.parametrize(
    ("sanitizer", "runtime", "tests"),
    [
        pytest.param("address,undefined", "libasan.so", INSTRUCTION_SET, id="cpu"),
        pytest.param("address,undefined", "libasan.so", "emulated", id="cuda"),
        pytest.param("thread", "libtsan.so", RACES, id="cuda-races"),
    ],
)
def test_op_tests_pass_under_a_sanitizer(sanitizer, runtime, tests):
    # The runtime intercepts C++ exceptions only if the C++ library is loaded with it.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    environment = os.environ | {
        SANITIZER: sanitizer,
        "LD_PRELOAD": " ".join(preload),
        # GCC 12's runtimes guess the size of a library's thread-local block, and at some addresses wrongly.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:intercept_tls_get_addr=0",
        "TSAN_OPTIONS": "halt_on_error=1:intercept_tls_get_addr=0",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    if tests == INSTRUCTION_SET:
        environment["YOLO_KERNELS_ISA"] = INSTRUCTION_SET
    else:
        environment.pop("YOLO_KERNELS_ISA", None)
    # TSan needs a fixed address space, which `setarch -R` gives.
    command = [
        "setarch",
        "-R",
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "tests/ops",
        "tests/conv",
        "tests/csrc",
        "tests/plan",
        "tests/capture",
        "tests/patching",
        "tests/families",
        "tests/frozen",
        "-k",
        f"({tests}) and not upstream",
    ]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d\d passed", result.stdout)
    assert (f"sanitized core: {INSTRUCTION_SET}" in result.stdout) == (tests == INSTRUCTION_SET)
