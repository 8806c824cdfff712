"""Text that came from a file, on its way to a terminal."""

import io
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

_MOST_NAMES = 10


def printable(text: object, multiline: bool = False) -> str:
    """Spells out the control characters, which a terminal would obey."""
    return "".join(
        letter if letter.isprintable() or (multiline and letter == "\n") else ascii(letter)[1:-1]
        for letter in str(text)
    )


def by_suffix(paths: Iterable[Path]) -> list[str]:
    """A line of names for each suffix, so that a thousand files of one kind do not hide one of another."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(path.suffix.lower(), []).append(str(path))
    return [
        ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        for names in groups.values()
    ]


def escape_unencodable_output() -> None:
    """For programs: a name that the terminal's encoding lacks is printed as escapes, and is not an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """The rows as lines of a table. `alignments` has a "<" or a ">" for each column."""
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(alignments, widths, strict=True))
    return [layout.format(*row).rstrip() for row in rows]
