"""What `check` found, and how it is printed."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...capture.work import Summary
from ...patching.explanation import Explanation, Unfused
from ...text import columns, printable
from ..record import device_name
from ..timing import NOISY_LEGEND, Ratio
from .comparison import Difference

_MOST_COSTS = 5
_LEAST_COST = 0.001  # of the model's work


class Speed(NamedTuple):
    job: str
    workload: str
    stock_layout: str
    """The faster of the two that stock PyTorch was timed in."""
    stock_seconds: float
    fused_seconds: float
    ratio: Ratio
    stock_peak_bytes: int
    fused_peak_bytes: int


@dataclass(repr=False)
class Report:
    """It prints as one screen, and is true if it has `passed`."""

    model: str
    device: torch.device
    dtype: torch.dtype
    speeds: list[Speed] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """What the fused model raised where the stock one ran."""
    remarks: list[str] = field(default_factory=list)
    explanation: Explanation | None = None
    seconds: float = 0

    @property
    def passed(self) -> bool:
        return not self.errors and all(difference.is_rounding for difference in self.differences)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<check of {self.model}: {'passed' if self.passed else 'FAILED'}>"

    def __str__(self) -> str:
        threads = f", threads: {torch.get_num_threads()}" if self.device.type == "cpu" else ""
        dtype = str(self.dtype).removeprefix("torch.")
        title = f"{self.model} in {dtype} on {device_name(self.device)}{threads} ({self.seconds:.0f} s)"
        sections = [title], self._speeds() + self.remarks, self._differences(), self._costs(), self._verdict()
        return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)

    def _speeds(self) -> list[str]:
        if not self.speeds:
            return []
        rows: list[tuple[str, ...]] = [
            ("", "stock ms", "fused ms", "speed-up (spread)", "stock MB", "fused MB")
        ]
        for speed in self.speeds:
            times = (f"{1e3 * seconds:.1f}" for seconds in (speed.stock_seconds, speed.fused_seconds))
            peaks = (f"{peak / 1e6:.0f}" for peak in (speed.stock_peak_bytes, speed.fused_peak_bytes))
            rows.append((speed.job, *times, str(speed.ratio), *peaks))
        workloads = dict.fromkeys(
            f"{speed.job.split(',')[0].capitalize()}: {speed.workload}. Stock is best {speed.stock_layout}."
            for speed in self.speeds
        )
        return [
            *columns(rows, "<>><>>"),
            "MB is the peak beyond the model's weights. In inference, ours includes a packed copy of them.",
            *workloads,
            *[NOISY_LEGEND] * any(s.ratio.is_noisy for s in self.speeds),
        ]

    def _differences(self) -> list[str]:
        precisions = list(dict.fromkeys(own.precision for own in self.differences))
        rows = [("Largest relative difference", *(f"{name} (allowed)" for name in precisions), "")]
        for group in dict.fromkeys(own.group for own in self.differences):
            found = {own.precision: own for own in self.differences if own.group == group}
            cells = {name: f"{own.value:.1e} ({own.allowed:.1e})" for name, own in found.items()}
            verdict = next((f"WRONG: {own.name}" for own in found.values() if not own.is_rounding), "ok")
            rows.append((group, *(cells.get(name, "") for name in precisions), verdict))
        return columns(rows, f"<{'>' * len(precisions)}<") if precisions else []

    def _costs(self) -> list[str]:
        if self.explanation is None:
            return []
        groups: dict[tuple[str, str], list[Unfused]] = {}
        for own in self.explanation.unfused:
            groups.setdefault((own.type, own.reason), []).append(own)
        costs = sorted(((sum(own.share for own in group), group) for group in groups.values()), reverse=True)
        rows = []
        for share, (first, *others) in costs[:_MOST_COSTS]:
            if share >= _LEAST_COST:
                names = (first.name or "the model") + f" and {len(others)} more" * bool(others)
                rows.append((f"  {share:.1%}", f"{first.type} ({names})", first.reason))
        if not (rows and self.explanation.share):
            return [f"{Summary(self.explanation.share, self.explanation.reason)}."]
        heading = f"{min(self.explanation.share, 0.99):.0%} of the work is fused. These layers cost speed:"
        return [heading, *columns(rows, "><<")]

    def _verdict(self) -> list[str]:
        if self.passed:
            return ["PASSED: the results are the same, to within rounding."]
        advice = "Use this model unpatched, and please report it with the output of `yolo-kernels doctor`."
        return [*self.errors, f"FAILED: the results differ. {advice}"]
