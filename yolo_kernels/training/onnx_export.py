"""Converts a model to ONNX, and compares what ONNX Runtime makes of it with PyTorch's outputs."""

import os

import onnx
import torch

from ..models import DetectionModel
from .options import largest_stride


def convert(model: DetectionModel, images: torch.Tensor, opset: int, dynamic: bool) -> bytes:
    axes = None
    if dynamic:
        # The exporter takes a size of 1 for a constant, so no feature map of its example may be that small.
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


def largest_difference(exported: bytes, model: DetectionModel, images: torch.Tensor) -> float:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
    import onnxruntime

    session = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])
    actual = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    expected = model(images)[0]
    return ((actual - expected).abs() / (1 + expected.abs())).max().item()
