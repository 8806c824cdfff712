"""The `yolo-kernels` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence

from . import bench, detect, doctor

_COMMANDS = {"bench": bench, "detect": detect, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("yolo-kernels", description="Fused kernels that swap into YOLOv5.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command].run(arguments)
    except (OSError, ValueError) as error:
        print(f"yolo-kernels {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
