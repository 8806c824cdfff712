"""Runs a script of the `yolov5` package, with stand-ins for what it cannot import or reach offline.

Usage: `python upstream_script.py train ARGUMENT ...`
"""

import runpy
import sys
from unittest import mock

import numpy as np

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(("roboflow", "roboflow.core", "roboflow.core.version"), mock.Mock()))
    np.trapz = np.trapezoid

    from yolov5.models import common
    from yolov5.utils import downloads

    common.attempt_download_from_hub = downloads.attempt_download_from_hub = lambda *_, **__: None
    runpy.run_module(f"yolov5.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
