"""Score a checkpoint on a labelled data set: mAP50 and mAP50-95."""

from argparse import Namespace
from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from .. import models, patch
from ..data.data_file import DataFile
from ..data.dataset import Split
from ..terminal import console
from ..text import printable
from ..training import scoring
from ..training.options import (
    add_data_options,
    choose_device,
    fit_image_size,
    fraction,
    kernels,
    new_parser,
    positive,
)


def parse_options(arguments: Sequence[str] | None) -> Namespace:
    parser = new_parser("val", __doc__)
    add_data_options(parser, batch_size=32)
    add = parser.add_argument
    add("--weights", required=True, help="the checkpoint")
    add("--task", choices=["train", "val", "test"], default="val", help="the split to score")
    add("--conf-thres", "--conf", type=fraction, help="the lowest confidence that counts")
    add("--iou-thres", "--iou", type=fraction, help="the overlap above which NMS drops a box")
    add("--max-det", type=positive, help="the most boxes in a picture")
    add("--augment", action="store_true", help="use test-time augmentation")
    add("--half", action="store_true", help="run the model in fp16")
    add("--verbose", action="store_true", help="show each class, even if there are 50 or more")
    parser.set_defaults(**scoring.NMS_DEFAULTS)
    options = parser.parse_args(arguments)
    if not options.data:
        parser.error("the following arguments are required: --data")
    return options


def check_classes(model: models.DetectionModel, data: DataFile) -> None:
    if model.nc != len(data.names):
        raise ValueError(f"the model has {model.nc} classes, but {data.path} has {len(data.names)}")
    if model.names != data.names and sorted(model.names) == sorted(data.names):
        raise ValueError(f"{data.path}: `names` must be in the model's order, which is {model.names}")


def show(scores: Sequence[scoring.Score]) -> None:
    figures = (Column(title, justify="right") for title in ("Boxes", "mAP50", "mAP50-95"))
    table = Table("Class", *figures, box=box.SIMPLE_HEAD)
    for score in scores:
        table.add_row(printable(score.name), str(score.boxes), f"{score.map50:.4f}", f"{score.map50_95:.4f}")
    console.print(table)


def main(arguments: Sequence[str] | None = None) -> list[scoring.Score]:
    options = parse_options(arguments)
    data = DataFile(options.data, options.single_cls)
    model = models.load(options.weights).fuse().to(choose_device(options.device))
    if not options.single_cls:
        check_classes(model, data)
    if options.half:
        model.half()
    if not options.no_fused:
        patch(model)

    split = Split(data, options.task, fit_image_size(options.imgsz, model))
    nms = {key: getattr(options, key) for key in scoring.NMS_DEFAULTS}
    with kernels(options.no_fused):
        settings = options.batch_size, options.workers, nms, options.augment
        detections = scoring.detect(model, split, *settings, use_frozen=not options.no_fused)
    scores = scoring.score(detections, split.labels, split.names)
    show(scores if options.verbose or model.nc < 50 else scores[:1])
    return scores
