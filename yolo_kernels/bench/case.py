"""What a benchmark case is."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Run = Callable[[], Any]


@dataclass(frozen=True)
class Setup:
    """The workload that the cases take their shapes from."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    model: str = "yolov5s"
    batch: int = 16
    """Used as given. A family may add cases of other batch sizes, such as one image, and labels them so."""
    size: int = 640
    compile: bool = True
    all_shapes: bool = False

    def compiled(self, peers: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
        """The peers, and each under `torch.compile` unless that is switched off."""
        if not self.compile:
            return peers
        return peers | {f"{name}, compiled": torch.compile(peer) for name, peer in peers.items()}


@dataclass
class Contest:
    """Calls that do the same work. Each of `ours` is set against the fastest of `peers`."""

    ours: dict[str, Run]
    peers: dict[str, Run]
    bytes: int = 0
    """The least memory traffic that the work takes, or 0 if that is not what bounds it."""
    flops: int = 0
    tolerance: float | None = 1e-4
    """How far our results may be from the exact ones, relative to their norm. None skips the comparison."""
    comparable: Callable[[Any], Any] = lambda result: result
    """Turns any of the results into nested sequences of tensors, untimed."""
    notes: dict[str, float] = field(default_factory=dict)
    settling_seconds: float = 0
    """For entrants with thread pools of their own, which spin for a while after a call. Each sample then
    follows this pause and an untimed call."""
    exact: Run | None = None
    """The results that the others are compared with. It is not timed. The default is the first peer."""
    approximate: dict[str, float] = field(default_factory=dict)
    """The entrants that compute in a lower precision, each with a tolerance of its own. If there are any,
    the report shows each entrant's error beside its time."""
    beside: dict[str, Run] = field(default_factory=dict)
    """Entrants that are timed and reported, but that the ratio is not taken against. An example is a
    runtime in int8, which needs calibration and is nobody's default."""
    during: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered while the entrants are timed: to keep a core busy, say, or to use a single thread."""
    sample_seconds: float = 0.003
    """A sample repeats a short call until it lasts this long."""


class Case(NamedTuple):
    op: str
    label: str
    prepare: Callable[[], Contest]
    variants: tuple[str, ...] = ("",)
    """The keys of the contest's `ours`, known before it is prepared."""


def tolerance_for(dtype: torch.dtype) -> float:
    """In half precision, stock PyTorch rounds after every operator."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def shape_label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
