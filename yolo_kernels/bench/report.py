"""A record as a table and as a chart."""

from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from ..files import writing
from .record import Record


def _title(record: Record) -> str:
    setup = record["setup"]
    threads = f", {record['threads']} threads" if setup["device"] == "cpu" else ""
    heap = ", warm heap" if record["allocator"] and setup["device"] == "cpu" else ""
    workload = f"{setup['dtype']}, {setup['model']} at {setup['size']} px"
    return f"{record['device']}{threads}{heap}, torch {record['versions']['torch']}, {workload}"


def table(record: Record) -> Table:
    results = record["results"]
    notes = [f"{row['op']}: {name}: {value:.3f}" for row in results for name, value in row["notes"].items()]
    caption = Text(
        "\n".join(
            [
                "Medians. The floor is the work's bytes or FLOPs at this machine's copy or convolution rate.",
                *notes,
            ]
        )
    )
    result = Table(title=Text(_title(record)), caption=caption, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("op", "case", "fastest peer"):
        result.add_column(heading, overflow="fold")
    for heading in ("peer\nms", "fused\nms", "ratio", "peer\nMB", "fused\nMB", "fused\n/ floor"):
        result.add_column(heading, justify="right", no_wrap=True)
    for row in results:
        result.add_row(
            *(Text(row[name]) for name in ("op", "case", "peer")),
            *(f"{1e3 * seconds:.4g}" for seconds in (row["peer_seconds"][row["peer"]], row["seconds"])),
            Text(f"{row['ratio']:.2f}x", "green" if row["ratio"] >= 1 else "red"),
            *(f"{row[name] / 1e6:.1f}" for name in ("peer_peak_bytes", "peak_bytes")),
            f"{row['seconds'] / row['floor_seconds']:.1f}" if row["floor_seconds"] else "",
        )
    return result


def chart(record: Record, path: Path) -> None:
    """Bars from 1x on a log scale, in the format that the path's suffix names."""
    from matplotlib.figure import Figure

    results = record["results"]
    ratios = [row["ratio"] for row in results]
    figure = Figure(figsize=(8, 1.1 + 0.25 * len(results)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7fb8" if ratio >= 1 else "#c9503c" for ratio in ratios]
    bars = axes.barh(range(len(results)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.set_yticks(range(len(results)), [f"{row['op']}: {row['case']}" for row in results], parse_math=False)
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(1, *ratios) / 2, max(2, *ratios) * 1.6), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("speed-up over the fastest peer")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_title(record), fontsize="medium", parse_math=False)
    with writing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
