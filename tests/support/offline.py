"""A folder in which the `yolov5` package's scripts run on real weights and images, with no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib

OFFLINE = ["unshare", "--map-root-user", "--net"]
SCRIPT = str(Path(__file__).with_name("upstream_script.py"))
RUN = ["-m", "yolo_kernels", "run"]


def can_go_offline():
    return shutil.which("unshare") and not subprocess.run([*OFFLINE, "true"]).returncode


def python_in(folder, data):
    """Runs Python in `folder`, with yolov5n.pt, all.yaml (coco128) and few.yaml, and returns its output."""
    shutil.copy(data / "yolov5n.pt", folder)
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), folder / "Arial.ttf")
    for name, count in (("all", 128), ("few", 8)):
        for picture in sorted(data.glob("coco128/images/*/*.jpg"))[:count]:
            for source in (picture, *data.glob(f"coco128/labels/*/{picture.stem}.txt")):
                (kind := folder / name / source.parts[-3]).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, kind / source.name)
        images, names = folder / name / "images", [f"class{index}" for index in range(80)]
        (folder / f"{name}.yaml").write_text(f"train: {images}\nval: {images}\nnc: 80\nnames: {names}\n")
    environment = os.environ | {
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
        "YOLOv5_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(folder),
        "YOLOV5_CONFIG_DIR": str(folder),
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }

    def run(*arguments):
        command = [*OFFLINE, sys.executable, *arguments]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout + result.stderr

    return run
