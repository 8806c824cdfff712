"""Small models and batches for the `ultralytics` package."""

import torch

from yolo_kernels.bench import upstream


def package(name):
    return upstream.load(name, "ultralytics")


def config(is_end_to_end=False, classes=3):
    """Two levels, with YOLO11's blocks. The end-to-end form has YOLO26's head."""
    return {
        "nc": classes,
        "end2end": is_end_to_end,
        "reg_max": 1 if is_end_to_end else 16,
        "backbone": [
            [-1, 1, "Conv", [16, 3, 2]],
            [-1, 1, "Conv", [16, 3, 2]],
            [-1, 1, "C2f", [16, True]],
            [-1, 1, "Conv", [16, 3, 2]],
            [-1, 1, "SPPF", [128, 3]],
            [-1, 1, "C2PSA", [128]],
            [-1, 1, "Conv", [16, 1, 1]],
        ],
        "head": [
            [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
            [[-1, 2], 1, "Concat", [1]],
            [[8, 6], 1, "Detect", ["nc"]],
        ],
    }


def small_model(is_end_to_end=False, classes=3):
    """In training mode, with statistics and biases that give lively predictions."""
    model = package("nn.tasks").DetectionModel(config(is_end_to_end, classes), verbose=False)
    model.args = package("cfg").get_cfg()
    with torch.no_grad():
        for name, parameter in model.model[-1].named_parameters():
            if "cv3" in name and name.endswith(".2.bias"):
                parameter.normal_(-1, 0.2)
        norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 0.9
            norm.weight.fill_(0.5)
        for _ in range(3):
            model(torch.rand(2, 3, 32, 48))
    return model


def batch(rows=9, classes=3, images=2, size=(32, 48)):
    """Its boxes overlap, and some are smaller than a cell."""
    return {
        "img": torch.rand(images, 3, *size),
        "batch_idx": torch.randint(images, (rows,)).sort().values.float(),
        "cls": torch.randint(classes, (rows, 1)).float(),
        "bboxes": torch.cat([0.3 + 0.4 * torch.rand(rows, 2), 0.08 + 0.5 * torch.rand(rows, 2)], 1),
    }


def scene(classes=3, extras=0):
    """Crowded predictions for two images, as a head returns them."""
    scale = torch.tensor([100, 100, 40, 40] + [1] * (classes + extras))
    return (torch.rand(2, 200, len(scale)) * scale).mT.contiguous()
