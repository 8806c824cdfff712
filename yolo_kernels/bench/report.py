"""A record as a table. Its columns have fixed widths, so that each row can be printed as it is measured."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..text import printable
from .record import Record
from .timing import NOISY_LEGEND, Ratio

Row = dict[str, Any]

_LINE = "{:{width}} {:>9} {:>9}  {:21}{:>11} {:>5}  {}"
_AGAINST_RUNTIMES = "frozen", "autoshape", "busy"


def title(record: Record, has_dtype: bool = True) -> str:
    setup = record["setup"]
    threads = f", {record['threads']} threads" if setup["device"] == "cpu" else ""
    heap = ", warm heap" if record["allocator"] and setup["device"] == "cpu" else ""
    workload = f"{setup['dtype']}, " * has_dtype + f"{setup['model']} at {setup['size']} px"
    return f"{record['device']}{threads}{heap}, torch {record['versions']['torch']}, {workload}"


def name_of(row: Row) -> str:
    return row["title"] or f"{row['op']} {row['case']}"


def ratio_of(row: Row) -> Ratio:
    return Ratio(row["ratio"], row["spread"], row["is_noisy"])


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.4g}" if seconds < 1 else f"{1e3 * seconds:.0f}"


class Table:
    """Gives the lines of a record whose rows will have these names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._width = max(map(len, names), default=0)

    def _line(self, *cells: str) -> str:
        return printable(_LINE.format(*cells, width=self._width))

    def heading(self, record: Record) -> Iterator[str]:
        yield printable(title(record))
        yield self._line("", "fused ms", "peer ms", "ratio (spread)", "MB / peer's", "floor", "fastest peer")

    def row(self, row: Row) -> Iterator[str]:
        """The row, and under it whatever else was measured."""
        yield self._line(
            name_of(row),
            *map(_milliseconds, (row["seconds"], row["peer_seconds"][row["peer"]])),
            str(ratio_of(row)),
            " / ".join(f"{row[name] / 1e6:.0f}" for name in ("peak_bytes", "peer_peak_bytes")),
            f"{row['seconds'] / row['floor_seconds']:.1f}" if row["floor_seconds"] else "",
            row["peer"],
        )
        errors = row["peer_errors"]
        remarks = [f"error {row['error']:.1e}, the peer's {errors[row['peer']]:.1e}"] if errors else []
        for name, seconds in row["beside_seconds"].items():
            error = f", error {errors[name]:.1e}" if errors else ""
            remarks.append(f"{name}: {_milliseconds(seconds)} ms, {seconds / row['seconds']:.2f}x{error}")
        remarks += [f"{name}: {value:.3f}" for name, value in row["notes"].items()]
        yield from (printable(f"    {remark}") for remark in remarks)

    def legend(self, record: Record) -> Iterator[str]:
        yield ""
        yield "Times are medians, and a spread is the middle half of the rounds' ratios."
        yield "MB is the peak of PyTorch's allocator in one call, without what is kept between calls."
        yield "`floor` is our time over that of the work's bytes or FLOPs at this machine's best rate."
        if any(row["is_noisy"] for row in record["results"]):
            yield NOISY_LEGEND
        if not record["setup"].get("compile", True):
            yield "No peer ran under torch.compile."
        if any(all("reference" in name for name in row["peer_seconds"]) for row in record["results"]):
            yield "`reference` is our plain PyTorch, which flatters us. Install `yolov5` or `ultralytics`."
        peers = {name for row in record["results"] for name in row["peer_seconds"]}
        serves = any(row["op"] in _AGAINST_RUNTIMES for row in record["results"])
        if serves and record["setup"]["device"] == "cpu" and not any("OpenVINO" in name for name in peers):
            yield "OpenVINO did not run. It is usually the fastest peer on a CPU: install the `bench` extra."
