"""Export a checkpoint to ONNX with standard operators, and check that ONNX Runtime gives the same outputs."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch

from .. import models, patch
from ..files import writing
from ..terminal import console, say
from ..training.onnx_export import convert, largest_difference
from ..training.options import BATCH_FLAGS, IMAGE_SIZE_FLAGS, fit_image_size, kernels, new_parser, positive

# For pixels and probabilities alike: |difference| <= tolerance * (1 + |value|).
_TOLERANCE = 1e-3


def parse_options(arguments: Sequence[str] | None) -> Namespace:
    parser = new_parser("export", __doc__)
    add = parser.add_argument
    add("--weights", type=Path, required=True, help="the checkpoint")
    add("--output", type=Path, help="the file to write, in place of the checkpoint's name with .onnx")
    add("--exist-ok", action="store_true", help="replace the file if it exists")
    add(*IMAGE_SIZE_FLAGS, type=positive, nargs="+", default=[640], help="one side, or height and width")
    add(*BATCH_FLAGS, type=positive, default=1, help="images in a batch")
    add("--dynamic", action="store_true", help="let the batch size, the height and the width vary")
    add("--opset", type=positive, default=18, help="the version of ONNX's operator set, 18 or later")
    add("--include", choices=["onnx"], default="onnx", help="the format")
    options = parser.parse_args(arguments)
    if len(options.imgsz) > 2:
        parser.error("--imgsz takes one side, or a height and a width")
    if not 18 <= options.opset <= onnx.defs.onnx_opset_version():
        parser.error(f"--opset must be from 18 to {onnx.defs.onnx_opset_version()}")
    return options


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> Path:
    options = parse_options(arguments)
    model = models.load(options.weights).fuse()
    output = options.output or options.weights.with_suffix(".onnx")
    if output.suffix.lower() != ".onnx":
        raise ValueError(f"--output must end in .onnx, but is {output}")
    if output.exists() and not options.exist_ok:
        raise ValueError(f"{output} exists; choose another --output, or replace it with --exist-ok")
    model.head.export = True
    if not options.no_fused:
        patch(model)

    sides = [fit_image_size(side, model) for side in options.imgsz]
    images = torch.rand(options.batch_size, model.yaml["ch"], sides[0], sides[-1])
    with console.status("Exporting"), kernels(options.no_fused):
        exported = convert(model, images, options.opset, options.dynamic)
        difference = largest_difference(exported, model, images)
    if not difference <= _TOLERANCE:
        raise ValueError(
            f"ONNX Runtime's outputs differ from PyTorch's by {difference:.1e}; nothing is written"
        )
    with writing(output) as file:
        file.write(exported)
    say(f"Wrote {output} ({len(exported) / 1e6:.1f} MB). ONNX Runtime agrees to within {difference:.1e}")
    return output
