"""Converts a model to ONNX, and compares what ONNX Runtime makes of it with PyTorch's outputs."""

import io
import os
import warnings
from typing import Any

import onnx
import torch

from ..models import DetectionModel
from ..runtime.torch_compat import RELEASE
from .options import largest_stride

_NAMES: dict[str, Any] = {"input_names": ["images"], "output_names": ["output0"]}
_DYNAMIC_AXES = {0: "batch", 2: "height", 3: "width"}


def _exported(model: DetectionModel, images: torch.Tensor, opset: int, dynamic: bool) -> onnx.ModelProto:
    axes = (_DYNAMIC_AXES,) if dynamic else None
    program = torch.onnx.export(
        model, (images,), **_NAMES, opset_version=opset, dynamic_shapes=axes, verbose=False
    )
    assert program is not None
    return program.model_proto


def _traced(model: DetectionModel, images: torch.Tensor, opset: int, dynamic: bool) -> onnx.ModelProto:
    """By the exporter that was the default before torch 2.9."""
    axes = {"images": _DYNAMIC_AXES, "output0": {0: "batch", 1: "rows"}} if dynamic else None
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # about the checks of shapes
        torch.onnx.export(model, (images,), file, **_NAMES, opset_version=opset, dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def convert(model: DetectionModel, images: torch.Tensor, opset: int, dynamic: bool) -> bytes:
    if dynamic:
        # The exporter takes a size of 1 for a constant, so no feature map of its example may be that small.
        stride = largest_stride(model)
        images = images.new_zeros(2, images.shape[1], 2 * stride, 3 * stride)
    graph = (_exported if RELEASE >= (2, 9) else _traced)(model, images, opset, dynamic)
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
