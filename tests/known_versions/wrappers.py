"""The checks for AutoShape and DetectMultiBackend. Their own code runs, among stand-ins for what it calls."""

import contextlib
import functools
import inspect
import pathlib
import types
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import nn

from yolo_kernels.families.yolov5 import hub, versions

from .parity import check_keeps_no_state

_NMS = versions.NmsTraits(class_offset=7680, filters_sizes=False, takes_tuple=True)


class _Network(nn.Module):
    """Predicts a row for each 8 x 8 pixels, from their values."""

    def __init__(self, returns_rows):
        super().__init__()
        self.conv, self.returns_rows = nn.Conv2d(3, 8, 8, 8), returns_rows

    def rows(self, x):
        rows = (4 * self.conv(x.contiguous())).flatten(2).mT.sigmoid()
        return torch.cat([30 * rows[..., :4], rows[..., 4:]], 2)

    def forward(self, x, augment=False, profile=False):
        return self.rows(x) if self.returns_rows else (self.rows(x), None)


def _nms(prediction, conf_thres, iou_thres, classes, agnostic=False, multi_label=False, labels=(), max_det=9):
    return hub.suppress(
        _NMS, None, prediction, conf_thres, iou_thres, classes, agnostic, multi_label, (), max_det
    )


def check_autoshape(kind, _):
    """With a channels-last batch and screened rows, the `Detections` must get what they get without."""
    forward = kind.forward.__wrapped__
    check_keeps_no_state(forward)
    idle = mock.Mock(return_value=contextlib.nullcontext())
    forward.__globals__.update(
        dict.fromkeys(("Profile", "time_sync", "time_synchronized", "autocast", "smart_amp_autocast"), idle),
        **dict.fromkeys(("scale_boxes", "scale_coords"), lambda _, boxes, shape: boxes.mul_(shape[0])),
        Detections=lambda pictures, boxes, _, __, names, shape: (
            [*map(torch.tensor, pictures)],
            boxes,
            shape,
        ),
        Image=Image,
        Path=pathlib.Path,
        PosixPath=pathlib.PosixPath,
        amp=types.SimpleNamespace(autocast=idle),
        letterbox=lambda picture, *_, **__: (picture[:32, :48],),
        make_divisible=lambda size, _: size,
        non_max_suppression=_nms,
    )
    pictures = [*np.random.default_rng(0).integers(0, 256, (2, 50, 60, 3), np.uint8)]
    for has_backend in (False, True) if "dmb" in forward.__code__.co_names else (False,):
        autoshape, network, screened = kind(), _Network(has_backend), []
        autoshape.model = network
        vars(autoshape).update(pt=True, amp=False, dmb=has_backend, stride=torch.tensor([8]), names=[])
        vars(autoshape).update(conf=0.4, iou=0.5, classes=[0, 2], agnostic=True, multi_label=True, max_det=20)

        def candidates(network, screened, x, threshold):
            screened.append(threshold)
            rows = network.rows(x)
            return (rows * (rows[..., 4:5] > threshold)).flip(1)

        with torch.no_grad(), mock.patch.object(versions.NMS, "match", lambda _: _NMS):
            predict = functools.partial(candidates, network, screened)
            ours = hub.run_known(autoshape, kind.forward, predict, list(pictures))
        torch.testing.assert_close(ours, autoshape(list(pictures)))
        assert screened == [0.4] and all(map(len, ours[1]))


def check_multi_backend(kind, _):
    """Around a PyTorch model, it must pass the images in and the decoded rows out, and store nothing."""
    for function in filter(inspect.isfunction, vars(kind).values()):
        check_keeps_no_state(function)
    images, rows = torch.rand(1, 3, 8, 8), torch.rand(1, 4, 6)
    for output in ((rows,), (rows, [torch.rand(2)])):
        backend, before = kind(), (images.clone(), rows.clone())
        vars(backend).update(pt=True, jit=False, nhwc=False, fp16=False, device=images.device)
        vars(backend).setdefault("from_numpy", getattr(backend, "from_numpy", lambda x: x))
        backend.model = mock.Mock(return_value=output)
        result = backend(images)
        assert backend.model.call_args.args == (images,) and not any(backend.model.call_args.kwargs.values())
        assert (result[0] if isinstance(result, list | tuple) else result) is rows
        torch.testing.assert_close((images, rows), before, rtol=0, atol=0)
