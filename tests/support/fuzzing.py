"""Damage to files and to what they hold, and the rule that a reader must keep."""

from hypothesis import strategies as st

_NUMBERS = [0, 1, -1, 2, 3, 7, -3, 0.5, -0.5, 1e-30, 1e30, 1e308, 10**6, 2**31, 2**63, 10**400]
_OTHERS = [float("nan"), float("inf"), None, True, False, [], {}, [[]], [1, 2], [0, 0], {"a": 1}]
_WORDS = [
    "",
    "nc",
    "anchors",
    "nearest",
    "~nobody",
    "a\0b",
    "é" * 300,
    "nn.ELU('a')",
    "nn.LeakyReLU([1])",
    "(1, 2)",
]
_MARKS = b"[ ] { } : , - ' \" # &a *a !!set ? | < > </ &#0; 1e999 -1 nan 9999999999".split()
_PIECES = [*_MARKS, b"\t", b"\r", b"\n", b"\0", b"\xff", b"\xef\xbb\xbf"]

values = st.sampled_from([*_NUMBERS, *_OTHERS, *_WORDS])


def altered(draw, value, replacements=values):
    """A copy of nested lists and dicts, with one item replaced or left out."""
    if not isinstance(value, list | dict) or not value or draw(st.integers(0, 9)) == 9:
        return draw(replacements)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    if draw(st.integers(0, 9)) == 9:
        del copy[key]
    else:
        copy[key] = altered(draw, copy[key], replacements)
    return copy


def garbled(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(content) + 1)))
        piece = draw(st.sampled_from(_PIECES) | st.binary(max_size=2))
        content = content[:start] + piece + content[start + draw(st.sampled_from([0, 1, 1, 2, 9])) :]
    return content


def read_or_refused(read, path):
    """What was read, or None if the file was refused in a short message that names it."""
    try:
        return read(path)
    except ValueError as error:
        assert path.name in str(error) and len(str(error)) < 3000, str(error)[:5000]
        return None
