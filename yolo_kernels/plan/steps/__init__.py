"""The kinds of step. Each class holds all the rules of its kind: see `ir.Step`."""

from .add import Add
from .boundary import Input, Output, admit, is_saved_by_stock
from .convolve import Convolve
from .join import Join
from .norm_act import NormActStep
from .normalize import Normalize
from .pool import Pool

__all__ = [
    "Add",
    "Convolve",
    "Input",
    "Join",
    "NormActStep",
    "Normalize",
    "Output",
    "Pool",
    "admit",
    "is_saved_by_stock",
]
