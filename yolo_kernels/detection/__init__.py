"""From pictures, videos and streams to boxes: what `yolo-kernels detect` runs. It uses Pillow and PyAV."""

from ..data.pictures import read_picture
from .detections import Detections
from .detector import Detector
from .running import Report, detect

__all__ = ["Detections", "Detector", "Report", "detect", "read_picture"]
