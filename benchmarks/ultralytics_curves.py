"""Train a model of the `ultralytics` package on BCCD from one seed, fused and stock, and draw both runs.

python benchmarks/ultralytics_curves.py path/to/bccd docs/ultralytics-curves.png
"""

import argparse
import csv
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from PIL import Image

import yolo_kernels as yk
from yolo_kernels.bench import upstream
from yolo_kernels.data.labels import read_labels
from yolo_kernels.files import writing

NAMES = ["RBC", "WBC", "Platelets"]
PANELS = {
    "train/box_loss": "Box loss",
    "train/cls_loss": "Class loss",
    "metrics/mAP50(B)": "mAP50",
    "metrics/mAP50-95(B)": "mAP50-95",
}
Curves = dict[str, list[float]]


def convert(source: Path, folder: Path, size: int) -> Path:
    """Copy the data set in the package's format, at the training size, and return its data file."""
    for split in ("train", "val"):
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for name in (source / f"ImageSets/Main/{split}.txt").read_text().split():
            with Image.open(source / f"JPEGImages/{name}.jpg") as picture:
                rows, _ = read_labels(source / f"Annotations/{name}.xml", NAMES, picture.size)
                picture.thumbnail((size, size))
                picture.save(images / f"{name}.png")
            lines = (f"{c:.0f} {(x + r) / 2} {(y + b) / 2} {r - x} {b - y}\n" for c, x, y, r, b in rows)
            (labels / f"{name}.txt").write_text("".join(lines))
    data = folder / "bccd.yaml"
    data.write_text(
        json.dumps({"path": str(folder), "train": "images/train", "val": "images/val", "names": NAMES})
    )
    return data


def train(arguments: argparse.Namespace, data: Path, name: str) -> tuple[Curves, float]:
    """Each column of the run's results, and the processor time that it took."""
    model = upstream.load("models", "ultralytics").YOLO(arguments.model)
    if name == "fused":
        yk.patch(model)
    start = time.process_time()
    model.train(
        data=str(data),
        project=str(data.parent),
        name=name,
        imgsz=arguments.size,
        epochs=arguments.epochs,
        seed=arguments.seed,
        batch=8,
        nbs=8,  # a step for every batch, since the run is short
        mosaic=0.0,
        device="cpu",
        workers=0,
        amp=False,
        plots=False,
    )
    seconds = time.process_time() - start
    with (data.parent / name / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {column: [float(row[column]) for row in rows] for column in ("epoch", *PANELS)}, seconds


def draw(runs: dict[str, Curves], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 2.9), layout="constrained")
    panels: Any = figure.subplots(1, len(PANELS))
    for axes, (column, heading) in zip(panels, PANELS.items(), strict=True):
        for (name, curves), style in zip(runs.items(), ("-", "--"), strict=True):
            axes.plot(curves["epoch"], curves[column], style, label=name)
        axes.set(title=heading, xlabel="epoch")
    panels[0].legend()
    figure.suptitle(title, parse_math=False)
    with writing(path, "wb") as file:
        figure.savefig(file, format=path.suffix[1:], dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bccd", type=Path, help="the folder with Annotations, ImageSets and JPEGImages")
    parser.add_argument("chart", type=Path)
    parser.add_argument("--model", default="yolov8n.yaml")
    parser.add_argument("--size", type=int, default=300)
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # The trainer would download this font, even with no plots to draw.
    font = upstream.load("utils", "ultralytics").USER_CONFIG_DIR / "Arial.ttf"
    if not font.exists():
        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), font)
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        data = convert(arguments.bccd, Path(folder), arguments.size)
        for name in ("stock", "fused"):
            runs[name], seconds = train(arguments, data, name)
            last = ", ".join(f"{heading} {runs[name][column][-1]:.3f}" for column, heading in PANELS.items())
            print(f"{name}: {last}; {seconds:.0f} s of processor time")
    draw(
        runs,
        f"{Path(arguments.model).stem} on BCCD at {arguments.size} px, from random weights",
        arguments.chart,
    )


if __name__ == "__main__":
    main()
