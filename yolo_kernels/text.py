"""Text that came from a file, on its way to a terminal."""


def printable(text: object, multiline: bool = False) -> str:
    """Spells out the control characters, which a terminal would obey."""
    return "".join(
        letter if letter.isprintable() or (multiline and letter == "\n") else ascii(letter)[1:-1]
        for letter in str(text)
    )
