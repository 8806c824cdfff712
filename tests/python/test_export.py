import onnx
import onnxruntime
import pytest
import torch

import yolo_kernels as yk
from tests.models.support import settled
from tests.support.full_disk import files_limited_to
from tests.support.programs import words
from yolo_kernels.cli import export


def assert_same_in_onnx_runtime(path, model, images):
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert not onnx.load(path).functions
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [actual] = session.run(["output0"], {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(images)[0], rtol=1e-4, atol=1e-4)


@pytest.fixture
def weights(config_file, tmp_path):
    model = yk.models.build(yk.models.build(config_file).yaml | {"classic": True})
    yk.models.save(settled(model, torch.rand(4, 3, 64, 64)), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_yolov5n_at_any_size(data, tmp_path):
    path = export.main(words("--weights", data / "yolov5n.pt", "--output", tmp_path / "n.onnx", "--dynamic"))
    model = yk.patch(yk.models.load(data / "yolov5n.pt"))
    for shape in ((1, 3, 32, 160), (3, 3, 128, 96)):
        assert_same_in_onnx_runtime(path, model, torch.rand(shape))
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert (metadata["stride"], metadata["names"][:13]) == ("32", "{0: 'person',")
    assert b"yolo_kernels/" not in path.read_bytes()


def test_a_fixed_size_and_an_earlier_file(weights):
    flags = words("--weights", weights, "--img", 64, 90, "--batch-size", 2)
    weights.with_suffix(".onnx").write_text("earlier")
    with pytest.raises(ValueError, match=r"model\.onnx exists"):
        export.main(flags)
    with pytest.raises(OSError, match=r"too large: .*model\.onnx"), files_limited_to(1000):
        export.main([*flags, "--exist-ok"])
    assert weights.with_suffix(".onnx").read_text() == "earlier"
    path = export.main([*flags, "--exist-ok"])
    assert_same_in_onnx_runtime(path, yk.models.load(weights), torch.rand(2, 3, 64, 96))


def test_a_graph_that_disagrees_is_not_written(weights, monkeypatch):
    def convert_and_drift(model, *arguments, convert=export.convert):
        exported = convert(model, *arguments)
        model.head.anchors *= 1.01
        return exported

    monkeypatch.setattr(export, "convert", convert_and_drift)
    with pytest.raises(ValueError, match="ONNX Runtime's outputs differ"):
        export.main(words("--weights", weights, "--img", 64))
    assert not weights.with_suffix(".onnx").exists()
