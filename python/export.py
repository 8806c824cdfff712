"""Export a checkpoint to ONNX with standard operators, and check that ONNX Runtime gives the same outputs."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from toolkit.options import IMAGE_SIZE_FLAGS, fit_image_size, kernels, largest_stride, new_parser, positive
from toolkit.terminal import console, run_program, say

import yolo_kernels as yk

# For pixels and probabilities alike: |difference| <= tolerance * (1 + |value|).
_TOLERANCE = 1e-3


def parse_options(arguments: Sequence[str] | None) -> Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--weights", type=Path, required=True, help="the checkpoint")
    add("--output", type=Path, help="the file to write, in place of the checkpoint's name with .onnx")
    add("--exist-ok", action="store_true", help="replace the file if it exists")
    add(*IMAGE_SIZE_FLAGS, type=positive, nargs="+", default=[640], help="one side, or height and width")
    add("--batch-size", type=positive, default=1, help="images in a batch")
    add("--dynamic", action="store_true", help="let the batch size, the height and the width vary")
    add("--opset", type=positive, default=18, help="the version of ONNX's operator set, 18 or later")
    add("--include", choices=["onnx"], default="onnx", help="the format")
    options = parser.parse_args(arguments)
    if len(options.imgsz) > 2:
        parser.error("--imgsz takes one side, or a height and a width")
    if not 18 <= options.opset <= onnx.defs.onnx_opset_version():
        parser.error(f"--opset must be from 18 to {onnx.defs.onnx_opset_version()}")
    return options


def convert(model: yk.models.DetectionModel, images: torch.Tensor, opset: int, dynamic: bool) -> bytes:
    axes = None
    if dynamic:
        # The exporter takes a size of 1 for a constant, so no map of its example may be that small.
        stride = largest_stride(model)
        images = images.new_zeros(2, images.shape[1], 2 * stride, 3 * stride)
        axes = ({0: "batch", 2: "height", 3: "width"},)
    program = torch.onnx.export(
        model,
        (images,),
        input_names=["images"],
        output_names=["output0"],
        opset_version=opset,
        dynamic_shapes=axes,
        verbose=False,
    )
    assert program is not None
    graph = program.model_proto
    metadata = {"stride": str(largest_stride(model)), "names": str(dict(enumerate(model.names)))}
    onnx.helper.set_model_props(graph, metadata)
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    onnx.checker.check_model(graph)
    return graph.SerializeToString()


def largest_difference(exported: bytes, model: yk.models.DetectionModel, images: torch.Tensor) -> float:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
    import onnxruntime

    session = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])
    actual = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    expected = model(images)[0]
    return ((actual - expected).abs() / (1 + expected.abs())).max().item()


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> Path:
    options = parse_options(arguments)
    model = yk.models.load(options.weights).fuse()
    output = options.output or options.weights.with_suffix(".onnx")
    if output.suffix.lower() != ".onnx":
        raise ValueError(f"--output must end in .onnx, but is {output}")
    if output.exists() and not options.exist_ok:
        raise ValueError(f"{output} exists; choose another --output, or replace it with --exist-ok")
    model.head.export = True
    if not options.no_fused:
        yk.patch(model)

    sides = [fit_image_size(side, model) for side in options.imgsz]
    images = torch.rand(options.batch_size, model.yaml["ch"], sides[0], sides[-1])
    with console.status("Exporting"), kernels(options.no_fused):
        exported = convert(model, images, options.opset, options.dynamic)
        difference = largest_difference(exported, model, images)
    if not difference <= _TOLERANCE:
        raise ValueError(
            f"ONNX Runtime's outputs differ from PyTorch's by {difference:.1e}; nothing is written"
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(exported)
    say(f"Wrote {output} ({len(exported) / 1e6:.1f} MB). ONNX Runtime agrees to within {difference:.1e}")
    return output


if __name__ == "__main__":
    run_program(main)
