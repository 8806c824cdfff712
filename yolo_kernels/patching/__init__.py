"""Everything that knows about other people's modules, ours among them."""

from .compute_loss import ComputeLoss
from .explanation import explain
from .freezing import freeze
from .graphing import graphed
from .switching import patch, unpatch

__all__ = ["ComputeLoss", "explain", "freeze", "graphed", "patch", "unpatch"]
