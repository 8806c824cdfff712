"""Messages, progress bars and errors. Text is printed as it is, never read as markup."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .text import escape_unencodable_output, printable

Item = TypeVar("Item")

_MOST_LISTED = 10

# Under torchrun only the first process speaks.
console = Console(markup=False, emoji=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0")


def say(message: str) -> None:
    console.print(printable(message, multiline=True), soft_wrap=True)


def listing(lines: Sequence[str]) -> str:
    """The first few lines, indented, and a count of the rest."""
    rest = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  {line}" for line in [*lines[:_MOST_LISTED], *rest])


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    return Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    )


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    with progress_bar() as progress:
        yield from progress.track(items, total, description=description)


def run_program(main: Callable[[], object]) -> None:
    """Run `main`, and report bad input as a message rather than a traceback."""
    escape_unencodable_output()
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(printable(f"error: {error}", multiline=True))
    except KeyboardInterrupt:
        sys.exit(130)
