"""Real predictions: yolov5n on coco128."""

import copy

import cv2
import numpy as np
import pytest
import torch

import yolo_kernels as yk
from tests.support.backends import cpu_calls, threads
from tests.support.tensors import assert_same_bits
from yolo_kernels.bench.cases.detection import SETTINGS
from yolo_kernels.detection import Detector, read_picture
from yolo_kernels.detection.letterbox import Letterbox


def in_order(boxes):
    """Upstream leaves equal scores in any order."""
    return boxes.float().unique(dim=0)


@torch.no_grad()
@threads(1)
def test_boxes_equal_upstreams_on_every_picture(upstream, trained, photos):
    """In float64, upstream's shift of each class by 7,680 pixels rounds nothing away."""
    oracle, model = upstream("utils.general").non_max_suppression, yk.patch(copy.deepcopy(trained).fuse())
    for photo in photos:
        picture = read_picture(photo)
        image = torch.from_numpy(Letterbox.fit(picture, 640, 32).apply(picture)).permute(2, 0, 1) / 255
        with cpu_calls() as calls:
            decoded, logits = model(image[None])
            for settings in SETTINGS.values():
                (found,) = yk.non_max_suppression(decoded, **settings)
                assert_same_bits(in_order(found), in_order(oracle(decoded.double(), **settings)[0]))
                direct = yk.ops.nms_from_logits(logits, model.head.anchors, model.stride, **settings)
                assert_same_bits(direct.unpadded(), [found])
        assert (calls.count("predict"), calls.count("nms")) == (1, 4)


@torch.no_grad()
def test_the_detector_equals_upstreams_steps_around_the_stock_model(upstream, trained, photos):
    general, letterbox = upstream("utils.general"), upstream("utils.augmentations").letterbox
    detector = Detector(trained, device="cpu")
    for photo in photos[:6]:
        picture = cv2.imread(str(photo))
        image = torch.from_numpy(letterbox(picture)[0]).flip(2).permute(2, 0, 1)[None] / 255
        (expected,) = general.non_max_suppression(trained(image))
        general.scale_boxes(image.shape[2:], expected[:, :4], picture.shape)
        with cpu_calls() as calls:
            found = detector(photo).boxes
        # Upstream pads by whole pixels but takes off half of the sum, which can be half a pixel more.
        torch.testing.assert_close(found[:, :4], expected[:, :4], rtol=0, atol=0.6)
        torch.testing.assert_close(found[:, 4:], expected[:, 4:], rtol=0, atol=1e-4)
        assert ("nms" in calls, "screen" in calls, "decode" in calls) == (True, True, False)


@pytest.mark.parametrize("size", [96, 320, 1280])
def test_letterboxing_is_within_one_level_of_upstreams(upstream, photos, size):
    for picture in (read_picture(photos[1]), read_picture(photos[4])[::-1, :, ::-1]):
        expected = upstream("utils.augmentations").letterbox(np.ascontiguousarray(picture), size)[0]
        assert np.abs(Letterbox.fit(picture, size, 32).apply(picture).astype(int) - expected).max() <= 1
