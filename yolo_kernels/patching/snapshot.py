"""Tells cheaply whether a tree of modules is still what something was derived from."""

import operator
from itertools import chain

from torch import nn

from ..capture.wrapping import hook_tables


class Snapshot:
    """The identity of every module's class, `forward`, plain attributes, children and hooks.

    It does not look at parameters and buffers, nor into any container but a list of numbers, such as a
    layer's sources. It keeps the modules alive.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        hooks = {id(table): table for module in self._modules for table in hook_tables(module)}
        self._hooks = list(hooks.values())
        self._classes = list({type(module) for module in self._modules})
        self._views = [
            table.values() for module in self._modules for table in (vars(module), module._modules)
        ]
        lists = (value for module in self._modules for value in vars(module).values() if type(value) is list)
        self._numbers = [items for items in lists if items and type(items[0]) is int]
        self._seen = self._contents()

    def _contents(self) -> list[object]:
        hooks = list(filter(None, self._hooks))
        values = chain(*self._views, *self._numbers, hooks, *(table.values() for table in hooks))
        return [*map(type, self._modules), *(kind.forward for kind in self._classes), *values]

    def is_current(self) -> bool:
        now = self._contents()
        return len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))
