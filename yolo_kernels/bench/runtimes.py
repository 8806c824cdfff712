"""ONNX Runtime and OpenVINO as peers, where they are installed: float32, torch's thread count, offline."""

import importlib
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

Runtime = Callable[[Tensor], Tensor]


def _onnx_runtime(exported: bytes) -> Runtime:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _openvino(exported: bytes) -> Runtime:
    # Importing OpenVINO reports to its makers, unless this import fails.
    sys.modules.setdefault("openvino_telemetry", cast(Any, None))
    core = importlib.import_module("openvino").Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # it would take bfloat16 where the processor has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(
        core.read_model(io.BytesIO(exported)), "CPU", settings
    ).create_infer_request()
    return lambda images: torch.from_numpy(
        request.infer([images.numpy()], share_inputs=True, share_outputs=True)[0]
    )


def runtimes(model: nn.Module, images: Tensor) -> dict[str, Runtime]:
    """Each is compiled for the shape of `images` alone, and gives the model's first output."""
    makers = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}
    installed = {name: make for name, (package, make) in makers.items() if importlib.util.find_spec(package)}
    if not (
        images.is_cpu and images.dtype == torch.float32 and installed and importlib.util.find_spec("onnx")
    ):
        return {}
    exported: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the exporter that upstream uses is deprecated
        torch.onnx.export(model, (images,), exported, input_names=["images"], dynamo=False)
    return {name: make(exported.getvalue()) for name, make in installed.items()}
