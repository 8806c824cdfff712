"""ONNX Runtime and OpenVINO as peers, where they are installed: at torch's thread count, offline."""

import contextlib
import importlib
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

Runtime = Callable[[Tensor], Tensor]

ROUNDING_TOLERANCE = 0.25  # a random network magnifies rounding errors much more than a trained one
_INT8_TOLERANCE = 2.0


def _onnx_runtime(exported: bytes) -> Runtime:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _import_offline(name: str) -> Any:
    # Importing OpenVINO or NNCF reports to their makers, unless this import fails.
    sys.modules.setdefault("openvino_telemetry", cast(Any, None))
    return importlib.import_module(name)


def _openvino(exported: bytes, precision: str | None = None, calibration: Tensor | None = None) -> Runtime:
    """With `calibration` images it is quantized to int8, as YOLOv5's own export does that."""
    core = _import_offline("openvino").Core()
    model = core.read_model(io.BytesIO(exported))
    if calibration is not None:
        nncf = _import_offline("nncf")
        nncf.disable_logging()
        with contextlib.redirect_stdout(io.StringIO()):  # its progress bars
            model = nncf.quantize(
                model,
                nncf.Dataset([calibration.numpy()]),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=1,
            )
    settings: dict[str, Any] = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    if precision:
        settings["INFERENCE_PRECISION_HINT"] = precision
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda images: torch.from_numpy(
        request.infer([images.numpy()], share_inputs=True, share_outputs=True)[0]
    )


class Runtimes(NamedTuple):
    """Each is compiled for one shape of images, and gives the model's first output."""

    float32: dict[str, Runtime]
    rounding: dict[str, Runtime]
    """Those that choose 16 bits by default on this processor."""
    int8: dict[str, Runtime]
    """Nobody's default, since it needs calibration."""

    @property
    def defaults(self) -> dict[str, Runtime]:
        """All that need no calibration."""
        return self.float32 | self.rounding

    def tolerances(self) -> dict[str, float]:
        """For `Contest.approximate`. They only catch a runtime that computes something else."""
        return dict.fromkeys(self.rounding, ROUNDING_TOLERANCE) | dict.fromkeys(self.int8, _INT8_TOLERANCE)


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _export(model: nn.Module, images: Tensor) -> bytes:
    exported: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the exporter that upstream uses is deprecated
        torch.onnx.export(model, (images,), exported, input_names=["images"], dynamo=False)
    return exported.getvalue()


def all_runtimes(model: nn.Module, images: Tensor, rounding: bool = True, int8: bool = True) -> Runtimes:
    """The installed runtimes of a float32 model on a CPU. The flags leave out kinds that are not wanted."""
    found = Runtimes({}, {}, {})
    has_onnx_runtime, has_openvino = _is_installed("onnxruntime"), _is_installed("openvino")
    applies = images.is_cpu and images.dtype == torch.float32 and _is_installed("onnx")
    if not (applies and (has_onnx_runtime or has_openvino)):
        return found
    exported = _export(model, images)
    if has_onnx_runtime:
        found.float32["ONNX Runtime"] = _onnx_runtime(exported)
    if has_openvino:
        openvino = _import_offline("openvino")
        rounds = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != openvino.Type.f32
        rounds &= os.environ.get("ONEDNN_MAX_CPU_ISA") != "AVX2"  # it would still choose bfloat16, and fail
        found.float32["OpenVINO float32" if rounds else "OpenVINO"] = _openvino(exported, "f32")
        if rounds and rounding:
            found.rounding["OpenVINO"] = _openvino(exported)
        if int8 and _is_installed("nncf"):
            found.int8["OpenVINO int8"] = _openvino(exported, calibration=images)
    return found


def runtimes(model: nn.Module, images: Tensor) -> dict[str, Runtime]:
    """Only those in float32."""
    return all_runtimes(model, images, rounding=False, int8=False).float32
