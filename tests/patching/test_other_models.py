"""Models that are not a bare YOLOv5 detector."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import yolo_kernels as yk
from tests.support.backends import cpu_calls


def tensors(result):
    return [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n"])
def test_ultralytics_models(upstream, name):
    upstream("models.common")  # imports `ultralytics` with its network calls off
    from ultralytics.nn.tasks import DetectionModel

    stock, images = DetectionModel(f"{name}.yaml", verbose=False), torch.rand(2, 3, 128, 160)
    patched = yk.patch(copy.deepcopy(stock))
    with cpu_calls() as calls:
        results = [tensors(model(images)) for model in (patched, stock)]
    assert yk.explain(patched).share > 0.9
    assert calls.count("pool_forward") == 1 and "convolve_with_stats" in calls
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-3)
    for result in results:
        sum(tensor.square().mean() for tensor in result).backward()
    ours, theirs = (model.model[0].conv.weight.grad for model in (patched, stock))
    assert (ours - theirs).norm() < 3e-3 * theirs.norm()
    with torch.inference_mode():
        torch.testing.assert_close(
            *(model.eval().fuse(verbose=False)(images)[0] for model in (patched, stock)), rtol=1e-3, atol=1e-3
        )


def test_ultralytics_conv2_and_sppf_options(upstream):
    upstream("models.common")
    from ultralytics.nn.modules import SPPF, Conv2

    stock, x = torch.nn.Sequential(Conv2(8, 8), SPPF(8, 8, 3, n=2, shortcut=True)), torch.randn(2, 8, 6, 7)
    with cpu_calls() as calls:
        torch.testing.assert_close(yk.patch(copy.deepcopy(stock))(x), stock(x), rtol=1e-4, atol=1e-5)
    assert calls.count("pool_forward") == 1


def test_a_segmentation_model_keeps_its_masks_and_still_pickles(upstream):
    yolo = upstream("models.yolo")
    stock = yolo.SegmentationModel(str(yolo.FILE.parent / "segment/yolov5n-seg.yaml")).eval()
    patched, images = pickle.loads(pickle.dumps(yk.patch(copy.deepcopy(stock)))), torch.rand(1, 3, 64, 96)
    with cpu_calls() as calls, torch.no_grad():
        torch.testing.assert_close(patched(images), stock(images), rtol=1e-4, atol=1e-4)
    assert calls and yk.explain(patched).share > 0.85
    frozen, (rows, prototypes, _) = yk.freeze(stock), stock(images)
    torch.testing.assert_close(frozen(images)[:2], (rows, prototypes), rtol=1e-4, atol=1e-4)
    expected = yk.non_max_suppression(frozen(images)[0], 0.0001, nm=32, max_det=5)
    torch.testing.assert_close(frozen.detect(images, 0.0001, max_det=5), expected)
    assert expected[0].shape == (5, 38)


def test_autoshape(upstream, data):
    cv2, loaded = pytest.importorskip("cv2"), yk.models.load(data / "yolov5n.pt")
    model = upstream("models.yolo").Model(copy.deepcopy(loaded.yaml))
    model.load_state_dict(loaded.state_dict())
    wrapped = upstream("models.common").AutoShape(model.fuse(), verbose=False)
    picture = np.ascontiguousarray(
        cv2.imread(str(data / "coco128/images/train2017/000000000036.jpg"))[..., ::-1]
    )
    expected = wrapped(picture).xyxy[0]
    with cpu_calls() as calls:
        torch.testing.assert_close(yk.patch(wrapped)(picture).xyxy[0], expected, rtol=1e-4, atol=1e-3)
    assert len(expected) > 0
    assert {"bind_network", "predict"} <= set(calls)
