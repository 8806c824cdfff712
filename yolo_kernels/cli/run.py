"""Run an upstream YOLOv5 script, unedited, on the fused ops."""

import argparse
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from ..import_hook import accelerate


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "yolo-kernels run (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.PARSER, help="the script and its own arguments")


def run(arguments: argparse.Namespace) -> int:
    """Sets the process up as `python` would. Whatever the script raises passes through."""
    target = arguments.command[0]
    if not arguments.is_module and not os.path.isfile(target):
        print(f"yolo-kernels run: there is no file {target!r}", file=sys.stderr)
        return 2
    sys.argv = arguments.command
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(target))
    accelerate()
    if arguments.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return 0
    # Unlike `runpy.run_path`, this leaves the script as `__main__` for its threads and exit handlers.
    sys.modules["__main__"] = script = ModuleType("__main__")
    script.__file__ = path = os.path.abspath(target)
    script.__loader__ = loader = SourceFileLoader("__main__", path)
    exec(loader.source_to_code(loader.get_data(path), path), vars(script))
    return 0
