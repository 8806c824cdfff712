"""Run a script of upstream YOLOv5 or of the `ultralytics` package, unedited, on the fused ops."""

import argparse
import inspect
import itertools
import os
import runpy
import sys
import sysconfig
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from types import FrameType, ModuleType

from ..import_hook import accelerate


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "yolo-kernels run (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "command",
        nargs=argparse.PARSER,
        help="a script, or an installed Python command such as `yolo`, and its own arguments",
    )


def _hide_launcher() -> None:
    """Ends `inspect.stack()` where it would under `python`.

    Upstream installs its `cv2.imread`, which opens any file name, only if the outermost frame is its own.
    """
    outer_frames, launcher = inspect.getouterframes, sys._getframe(1)

    def within_script(frame: FrameType, context: int = 1) -> list[inspect.FrameInfo]:
        return [*itertools.takewhile(lambda info: info.frame is not launcher, outer_frames(frame, context))]

    inspect.getouterframes = within_script


def run(arguments: argparse.Namespace) -> int:
    """Sets the process up as `python` would. Whatever the script raises passes through."""
    target = arguments.command[0]
    command = None
    if not arguments.is_module and not os.path.isfile(target):
        command = next(iter(entry_points(group="console_scripts", name=target)), None)
        if command is None:
            print(f"yolo-kernels run: there is no file or Python command {target!r}", file=sys.stderr)
            return 2
        target = os.path.join(sysconfig.get_path("scripts"), target)
    sys.argv = [target, *arguments.command[1:]]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(target))
    accelerate()
    _hide_launcher()
    if command is not None:
        sys.exit(command.load()())
    if arguments.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return 0
    # Unlike `runpy.run_path`, this leaves the script as `__main__` for its threads and exit handlers.
    sys.modules["__main__"] = script = ModuleType("__main__")
    script.__file__ = path = os.path.abspath(target)
    script.__loader__ = loader = SourceFileLoader("__main__", path)
    exec(loader.source_to_code(loader.get_data(path), path), vars(script))
    return 0
