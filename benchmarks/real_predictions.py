"""Times decode, NMS and logits to boxes on a trained model's predictions, against upstream.

python -m benchmarks.real_predictions yolov5n.pt coco128/images/train2017
"""

import argparse
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import yolo_kernels as yk
from yolo_kernels.bench.case import Case, Contest, Setup
from yolo_kernels.bench.cases.detection import SETTINGS, decode_contest, logits_contest, nms_contest
from yolo_kernels.bench.measuring import median_seconds, prepared
from yolo_kernels.detection import read_picture
from yolo_kernels.detection.letterbox import Letterbox
from yolo_kernels.detection.sources import find_sources


def square_input(file: Path, size: int) -> Tensor:
    picture = read_picture(file)
    return torch.from_numpy(Letterbox.fit(picture, size, size).apply(picture)).permute(2, 0, 1) / 255


def contests(
    setup: Setup, head: yk.models.Detect, decoded: Tensor, levels: list[Tensor]
) -> Iterator[tuple[str, Callable[[], Contest]]]:
    yield "decode", functools.partial(decode_contest, setup, head, levels)
    for label, settings in SETTINGS.items():
        yield f"NMS, {label}", functools.partial(nms_contest, decoded, settings)
        yield f"logits to boxes, {label}", functools.partial(logits_contest, head, levels, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("source", help="a folder or a glob of pictures")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--every", type=int, default=1, help="take every so many pictures")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    setup, files = (
        Setup(arguments.device, compile=False),
        find_sources(arguments.source).files[:: arguments.every],
    )
    model = yk.patch(yk.models.load(arguments.weights).fuse().to(setup.device))

    times: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for first in range(0, len(files), arguments.batch):
        images = torch.stack(
            [square_input(file, arguments.size) for file in files[first:][: arguments.batch]]
        )
        with torch.no_grad():
            decoded, levels = model(images.to(setup.device))
        for label, prepare in contests(setup, model.head, decoded, levels):
            contest = prepared(Case(label, files[first].name, prepare))
            runs = {("ours", name): run for name, run in contest.ours.items()} | contest.peers
            seconds = median_seconds(runs, setup.device, budget=0)
            peer = min(seconds[name] for name in contest.peers)
            for name in contest.ours:
                times[f"{label} {name}"].append((seconds["ours", name], peer))

    print(f"{'ms per image':56}{'ours':>8}{'peer':>8}{'ratio':>8}{'least':>8}")
    for label, pairs in times.items():
        ours, peer = (1000 * sum(side) / len(files) for side in zip(*pairs, strict=True))
        least = min(theirs / own for own, theirs in pairs)
        print(f"{label:56}{ours:8.3f}{peer:8.3f}{peer / ours:8.1f}{least:8.1f}")


if __name__ == "__main__":
    main()
