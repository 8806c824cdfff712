"""YOLOv5 and YOLOv3, upstream's and ours."""

from torch import nn

from ...capture.wrapping import original
from ..swapping import running
from . import head, versions
from .recognition import has_known_loop, head_traits, loop_of

__all__ = ["head", "is_stateless"]


def is_stateless(module: nn.Module) -> bool:
    """Whether the module's own `forward` is a known block, head or model loop, none of which keeps state."""
    if loop_of(module):
        return has_known_loop(module)
    if versions.BLOCK.match(running(module, "forward")):
        # Upstream's Segment calls the `Detect.forward` that it has stored.
        stored = vars(module).get("detect")
        return stored is None or bool(versions.HEAD.match(original(stored), running(module, "_make_grid")))
    return bool(head_traits(module))
