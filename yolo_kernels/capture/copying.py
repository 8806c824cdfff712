"""Copies a model, for `freeze` and `explain`."""

import copy
from typing import TypeVar

from torch import Tensor, nn

from ..runtime.torch_compat import own_buffers, own_parameters

Model = TypeVar("Model", bound=nn.Module)


def copy_of(model: Model) -> Model:
    """A deep copy. `deepcopy` alone refuses a computed tensor in an attribute, as pruning masks leave."""
    tables = (
        table
        for module in model.modules()
        for table in (vars(module), own_buffers(module), own_parameters(module))
    )
    values = (value for table in tables for value in table.values())
    memo = {id(x): x.detach().clone() for x in values if isinstance(x, Tensor) and x.grad_fn is not None}
    return copy.deepcopy(model, memo)
