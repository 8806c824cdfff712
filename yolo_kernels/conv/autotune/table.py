"""What can be said about a layer without timing it: whether memory or arithmetic limits it on this card.

Our kernels win by moving less memory, since BatchNorm and the activation run inside them. cuDNN wins where
the tensor cores are the limit. The border is the card's *ridge*, as in the roofline model: the number of
multiply-adds that it can do in the time that it takes to move one half-precision element.
"""

import functools
import math
from collections.abc import Sequence

import torch

from ...kernels import devices
from .calls import Call, Strategy, output_pixels

# Half-precision multiply-adds, accumulated in float32, per multiprocessor and clock. Where GeForce and
# professional cards differ, this is the lower rate. On sm_100 it is Hopper's, since our tiles were not made
# for its new tensor cores. sm_75 is absent because Triton does not use its tensor cores at all.
_MULTIPLY_ADDS = {80: 1024, 86: 256, 87: 256, 89: 256, 90: 2048, 100: 2048, 103: 2048, 120: 256, 121: 256}
# On these cards, cuDNN is likely faster on overlapping windows, such as 3x3 at stride 1, however narrow.
_DATA_CENTRE = (80, 90, 100, 103)
_LARGE_TILE = 128 * 128  # output elements


@functools.cache
def ridge(device: torch.device) -> float:
    """About 320 on an H100, 150 on an A100 and 70 on an RTX 3060. It is 0 for a card that we do not know."""
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    clock, memory_clock, bus_bits = (
        getattr(card, name, 0) for name in ("clock_rate", "memory_clock_rate", "memory_bus_width")
    )
    multiply_adds = _MULTIPLY_ADDS.get(devices.capability(device), 0) * card.multi_processor_count * clock
    elements = 2 * memory_clock * bus_bits / 16  # memory transfers twice per clock
    return multiply_adds / elements if elements else 0


def favours_triton(call: Call) -> bool:
    """The fixed table. It depends on the layer and the card alone, and not on the batch or the image."""
    weight, geometry = call.weight, call.geometry
    is_overlapping = geometry.kernel != (1, 1) and geometry.stride == (1, 1)
    if weight.dtype == torch.float32 or (
        is_overlapping and devices.capability(weight.device) in _DATA_CENTRE
    ):
        return False
    outputs, inputs, *_ = weight.shape
    moved = outputs + inputs * math.prod(geometry.stride)  # elements per output pixel
    return weight.numel() <= ridge(weight.device) * moved


def worth_timing(call: Call, strategies: Sequence[Strategy]) -> Sequence[Strategy]:
    """Each costs a compilation, so a layer gets two where Triton is likely to win, and otherwise one."""
    elements = len(call.operands[0].x) * output_pixels(call) * len(call.weight)
    is_small = elements < _LARGE_TILE * devices.multiprocessors(call.weight.device)
    if is_small:
        strategies = sorted(strategies, key=lambda strategy: not strategy.small)
    else:
        strategies = [strategy for strategy in strategies if not strategy.small] or strategies
    return strategies[: 2 if favours_triton(call) else 1]
