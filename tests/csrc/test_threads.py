"""The parallel loops, on OpenMP's threads and on our helpers. threads.cpp has the checks."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import setup

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernels have one thread")

ON_BOTH = [
    "each_task_runs_once",
    "a_slow_thread_keeps_only_its_current_task",
    "exceptions_reach_the_caller",
    "loops_do_not_nest",
    "the_number_of_threads_can_fall",
    "tasks_round_as_the_caller_does",
]
ON_HELPERS = [
    "callers_have_their_own_helpers_which_end_with_them",
    "idle_helpers_sleep",
    "a_helper_that_never_comes_holds_nobody_up",
]
ON_OPENMP = ["late_threads_of_openmp_are_replaced", "only_repeated_stalls_mean_a_busy_machine"]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    environment = os.environ | {
        "LD_PRELOAD": "",
        "OMP_WAIT_POLICY": "passive",
        "TSAN_OPTIONS": "halt_on_error=1",
    }

    @functools.cache
    def build(*extra):
        source, program = (
            Path(__file__).with_name("threads.cpp"),
            tmp_path_factory.mktemp("threads") / "program",
        )
        flags = [*setup.COMMON_FLAGS, "-O0", "-DYK_ISA=baseline", "-pthread", *setup.OPENMP, *extra]
        subprocess.run([*setup.COMPILER, source, *flags, "-o", program], check=True, env=environment)
        return program

    def run(name, threads, *flags):
        command = ["setarch", "-R", build(*flags), name, threads]  # TSan needs a fixed address space
        assert subprocess.check_output(command, text=True, env=environment, timeout=300) == "passed\n"

    return run


@pytest.mark.parametrize("name", ON_BOTH + ON_OPENMP)
def test_on_openmp(check, name):
    check(name, "openmp")


@pytest.mark.parametrize("name", ON_BOTH + ON_HELPERS)
def test_on_helpers_without_a_race(check, name):
    """TSan cannot see OpenMP's barriers, so it checks the helpers alone."""
    check(name, "helpers", "-fsanitize=thread")


@pytest.mark.parametrize("threads", ["openmp", "helpers"])
def test_a_forked_child_has_threads(check, threads):
    check("a_forked_child_has_threads", threads)
