"""The `yolo-kernels` command. Each subcommand is a module here, which is imported only if it is asked for.

A module has `configure(parser)` and `run(arguments)`, which returns the exit status. The three that python/
also offers as programs have `main(argv)` instead, which returns their results.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from .. import __version__
from ..text import escape_unencodable_output, printable
from .requirements import advice

_COMMANDS = {
    "check": "measure what the fused kernels do for your model, and whether its results stay the same",
    "run": "run a script of upstream YOLOv5 or of `ultralytics`, unedited, on the fused kernels",
    "detect": "find objects in pictures and videos",
    "train": "train a YOLOv5 or YOLOv3 model",
    "val": "score a checkpoint on a labelled data set",
    "export": "export a checkpoint to ONNX",
    "bench": "time the fused ops and whole models against their peers",
    "doctor": "say which back end each op uses, and how to mend a missing one",
}
_PROGRAMS = "train", "val", "export"


def load(name: str) -> ModuleType:
    """A subcommand's module. If a package that it needs is missing, this says how to get it, and exits."""
    if message := advice(name):
        print(f"yolo-kernels {name}: {message}", file=sys.stderr)
        sys.exit(2)
    return importlib.import_module(f".{name}", __name__)


def _run(name: str, argv: Sequence[str]) -> int:
    command = load(name)
    if name in _PROGRAMS:
        command.main(argv)
        return 0
    parser = argparse.ArgumentParser(f"yolo-kernels {name}", description=command.__doc__)
    command.configure(parser)
    return command.run(parser.parse_args(argv))


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("yolo-kernels", description="Fused kernels that swap into YOLOv5.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).name
    if name == "run":  # its output, errors and Ctrl-C are the script's own
        return _run(name, argv[1:])
    escape_unencodable_output()
    if name in ("bench", "check"):  # the profiler, which counts their memory, would log harmless warnings
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        return _run(name, argv[1:])
    except (OSError, ValueError) as error:
        print(f"yolo-kernels {name}: {printable(error, multiline=True)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
