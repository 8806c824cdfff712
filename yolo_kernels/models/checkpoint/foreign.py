"""Says what a file is, when it is not from `torch.save`."""

from pathlib import Path

_EXPORTS = {
    ".onnx": "an ONNX",
    ".engine": "a TensorRT",
    ".trt": "a TensorRT",
    ".tflite": "a TensorFlow Lite",
    ".pb": "a TensorFlow",
    ".mlmodel": "a Core ML",
    ".xml": "an OpenVINO",
}
_DARKNET_VERSIONS = (b"\0\0\0\0\1\0\0\0", b"\0\0\0\0\2\0\0\0")  # major and minor, as 32-bit integers


def what_it_is(path: Path, start: bytes) -> str:
    """A sentence for a refusal. `start` is the file's first few dozen bytes."""
    suffix = path.suffix.lower()
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer to a checkpoint; fetch the file itself with `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "this is a web page, not a checkpoint; download the file again from its direct link"
    if suffix in _EXPORTS:
        return f"this is {_EXPORTS[suffix]} export, not a checkpoint; use the .pt file that it was made from"
    if start.startswith(_DARKNET_VERSIONS):
        return "these are Darknet weights, which cannot be loaded; use a .pt checkpoint of YOLOv3 or YOLOv5"
    if suffix in (".yaml", ".yml"):
        return "this is a YAML file, not a checkpoint; `build` and --cfg take a model's configuration"
    if suffix == ".safetensors":
        return "this is a safetensors file, which holds no model; use build(...).load_state_dict(...)"
    return f"not a PyTorch checkpoint: the file starts with {start[:8]!r}"
