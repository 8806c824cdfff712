"""A record as a bar chart."""

from pathlib import Path

from matplotlib.figure import Figure

from ..files import writing
from . import report
from .record import Record

_WIN, _LOSS = "#2a7fb8", "#c9503c"
_WIDEST_LINEAR_RANGE = 8  # with a larger ratio among them, the bars are on a log scale
_PLAIN_WORDS = {"NHWC eager": "PyTorch channels-last", "NCHW eager": "PyTorch", "upstream": "YOLOv5's own"}


def _label(row: report.Row) -> str:
    if not row["title"]:
        return report.name_of(row)
    peer = row["peer"]
    for term, words in _PLAIN_WORDS.items():
        peer = peer.replace(term, words)
    return f"{row['title']}\nagainst {peer}"


def draw(record: Record, path: Path) -> None:
    """A bar for each row's ratio, with its spread, in the format that the path's suffix names."""
    rows = record["results"]
    ratios, height = [*map(report.ratio_of, rows)], 0.5 if rows[0]["title"] else 0.25
    figure = Figure(figsize=(8, 1.1 + height * len(rows)), layout="constrained")
    axes = figure.subplots()
    for position, (value, spread, is_noisy) in enumerate(ratios):
        low, high = spread or (value, value)
        axes.barh(position, value - 1, 0.7, left=1, color=_WIN if value >= 1 else _LOSS)
        axes.hlines(position, low, high, color="black", linewidth=1)
        text = f"{value:.{2 if value < 2 else 1}f}x{' (noisy)' * is_noisy}"
        axes.annotate(text, (max(high, 1), position), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [*map(_label, rows)], parse_math=False)
    ends = [end for ratio in ratios for end in ratio.spread or [ratio.value]]
    least, most = min(1, *ends), max(2, *ends)
    if most > _WIDEST_LINEAR_RANGE:
        axes.set_xscale("log", base=2)
    axes.set_xlim((least / 1.2, most * 2) if most > _WIDEST_LINEAR_RANGE else (least - 0.25, most * 1.2))
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="Times as fast as the best alternative")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(report.title(record, has_dtype=not rows[0]["title"]), fontsize="medium", parse_math=False)
    with writing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
