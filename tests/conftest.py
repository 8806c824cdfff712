import os
from pathlib import Path

import pytest
import torch

from yolo_kernels.bench import upstream as upstream_package

os.environ["YOLO_KERNELS_STRICT"] = "1"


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
