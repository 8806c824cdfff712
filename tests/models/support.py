"""Small models and comparisons that the tests of this folder share."""

import torch
from torch import nn

ANCHORS = [[10, 13, 16, 30], [30, 61, 62, 45]]


def small_config(*rows, **keys):
    """A two-level detector of a few thousand parameters. `rows` go in after its first row."""
    return {
        "nc": 2,
        "depth_multiple": 1.0,
        "width_multiple": 1.0,
        "anchors": ANCHORS,
        "backbone": [[-1, 1, "Conv", [16, 3, 2]], *rows],
        "head": [[-1, 1, "Conv", [16, 3, 2]], [[-2, -1], 1, "Detect", ["nc", "anchors"]]],
    } | keys


@torch.no_grad()
def settled(model, images):
    """Put `model` in evaluation mode with the statistics of `images`, so that every layer affects its output.

    With fresh statistics, activations fade towards zero, and any two deep models agree.
    """
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.2)
        norm.momentum = 1.0
    model.train()(images)
    for norm in norms:
        norm.momentum = 0.03
    return model.eval()


@torch.no_grad()
def assert_same_outputs(model, expected, images, tolerance=1e-5):
    torch.testing.assert_close(model(images), expected(images), rtol=tolerance, atol=tolerance)
