"""Prepares a file in the format of PyTorch 1.5 and earlier, as YOLOv5's first releases are, for safe loading.

Such a file is five pickles and then the tensors' bytes. It records each module's class with its source, as
the persistent id `("module", cls, file, source)`, which `torch.load(weights_only=True)` refuses. Each one
is rewritten as a call of `ModuleClass` on the same four values.
"""

import io
import pickletools
from typing import Any

from ..limits import MAX_PICKLE_BYTES, check_total

SIGNATURE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # torch's magic number, pickled

_PICKLES_TO_THE_MODEL = 4  # the magic number, the version, the system, and the saved object
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # as protocol 2 writes them


class ModuleClass:
    """Calling this gives back the class, and drops its source."""

    def __new__(cls, _tag: str, module_class: Any, _file: str, _source: str) -> Any:
        return module_class


def rewrite(content: bytes) -> tuple[io.BytesIO, set[str]]:
    """The file as `torch.load` can read it, and the full names of its classes and functions."""
    source, result, names = io.BytesIO(content), io.BytesIO(), set()
    copied = tuple_start = 0
    recent = ["", ""]
    for _ in range(_PICKLES_TO_THE_MODEL):
        for opcode, argument, position in pickletools.genops(source):
            assert position is not None
            check_total(position, "bytes beside its tensors", MAX_PICKLE_BYTES)
            if opcode.name == "GLOBAL":
                module, name = str(argument).split(" ")
                names.add(f"{_PYTHON_2_MODULES.get(module, module)}.{name}")
            elif opcode.name == "MARK":
                tuple_start = position
            elif opcode.name == "BINPERSID" and recent == ["BINUNICODE", "TUPLE"]:  # a storage's ends in None
                result.write(content[copied:tuple_start] + f"c{__name__}\nModuleClass\n".encode())
                result.write(content[tuple_start:position] + b"R")
                copied = position + 1
            if not opcode.name.endswith("PUT"):
                recent = [recent[1], opcode.name]
    result.write(memoryview(content)[copied:])
    result.seek(0)
    return result, names
