import os
import sys
from pathlib import Path

import pytest
import torch

from tests import stub_gpu
from tests.support import builds
from tests.support.backends import DETECTION_BACKENDS, HAS_GPU, LAYER_BACKENDS, running_on
from tests.support.fake_graphs import fake_graphs, graphs  # noqa: F401  (fixtures)
from yolo_kernels.bench import upstream as upstream_package

os.environ["YOLO_KERNELS_STRICT"] = "1"
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


def pytest_sessionstart():
    if builds.SANITIZER in os.environ and (name := os.environ.get("YOLO_KERNELS_ISA")):
        sys.modules["yolo_kernels._C"] = builds.cpu_core(name)
        print(f"sanitized core: {name}")


def pytest_configure(config):
    config.addinivalue_line("markers", "stub_gpu: runs on the stub GPU, in one process for all such tests")


def pytest_collection_modifyitems(items):
    """Off the stub, tests/stub_gpu/test_marked.py stands for the tests that need it."""
    items.sort(key=lambda item: item.path.name != "test_sanitizers.py")  # last, they would leave workers idle
    if not stub_gpu.is_active():
        items[:] = [item for item in items if not item.get_closest_marker("stub_gpu")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(params=LAYER_BACKENDS)
def layer_device(request):
    """Runs the test on each back end of the ops whose GPU kernel is in Triton."""
    with running_on(request.param) as device:
        yield device


@pytest.fixture(params=DETECTION_BACKENDS)
def detection_device(request):
    """Runs the test on each back end of the ops whose GPU kernel is in CUDA C++."""
    with running_on(request.param) as device:
        yield device


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The folder that holds yolov5n.pt, coco128/ and bccd/."""
    if "YOLO_KERNELS_TEST_DATA" not in os.environ:
        pytest.skip("YOLO_KERNELS_TEST_DATA does not name a folder of real weights and images")
    return Path(os.environ["YOLO_KERNELS_TEST_DATA"])


@pytest.fixture(scope="session")
def upstream():
    """Imports a module of the oracle: `upstream("models.yolo")`."""
    if not upstream_package.is_installed():
        pytest.skip("the yolov5 package is not installed")
    return upstream_package.load
