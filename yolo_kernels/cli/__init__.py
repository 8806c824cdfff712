"""The `yolo-kernels` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ..text import printable

_COMMANDS = ("bench", "detect", "doctor", "run")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("yolo-kernels", description="Fused kernels that swap into YOLOv5.")
    commands = parser.add_subparsers(dest="subcommand", required=True)
    # Only the one that is asked for is imported: `run` must not import torch before its script does.
    names = argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS
    modules = {name: importlib.import_module(f".{name}", __name__) for name in names}
    for name, module in modules.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    command = modules[arguments.subcommand]
    if arguments.subcommand == "run":  # errors and Ctrl-C are the script's own
        return command.run(arguments)
    try:
        return command.run(arguments)
    except (OSError, ValueError) as error:
        print(f"yolo-kernels {arguments.subcommand}: {printable(error, multiline=True)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
