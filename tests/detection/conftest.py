import pytest

import yolo_kernels as yk
from yolo_kernels.detection import Detector


@pytest.fixture(scope="session")
def photos(data):
    return sorted((data / "coco128/images/train2017").glob("*.jpg"))


@pytest.fixture(scope="session")
def trained(data):
    return yk.models.load(data / "yolov5n.pt")


@pytest.fixture(scope="session")
def detector(trained):
    return Detector(trained, size=320, device="cpu")
