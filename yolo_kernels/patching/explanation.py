"""`explain`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..capture import entry, recorder
from ..capture.copying import copy_of
from ..capture.torch_patches import patched_function
from ..capture.work import Summary, Work, summarize
from ..capture.wrapping import is_switched_on, modules_of
from ..ops.batch_norm_act import OP as BATCH_NORM
from ..runtime.dispatch import KERNEL_DTYPES

_SIDE = 256  # of the made-up picture: a multiple of every usual stride


class Row(NamedTuple):
    name: str
    type: str
    kernel: str | None
    """The back end, if most of the block's work is fused."""
    reason: str | None
    """The main reason for the work that is not."""
    share: float
    """Of the block's work, that which is fused."""


class Explanation(list[Row]):
    """One row per block. It prints as one line, and with `details` as a table under that line."""

    def __init__(self, rows: Iterable[Row], summary: Summary, details: bool) -> None:
        super().__init__(rows)
        self.share, self.reason = summary
        self._details = details

    def __repr__(self) -> str:
        lines = [str(Summary(self.share, self.reason))]
        if self._details and self:
            cells = [(row.name or "(model)", row.type, _note(row)) for row in self]
            name_width, type_width = (max(len(line[i]) for line in cells) for i in (0, 1))
            lines += [f"{name:{name_width}}  {kind:{type_width}}  {note}" for name, kind, note in cells]
        return "\n".join(lines)


def _note(row: Row) -> str:
    if row.kernel is None:
        return f"stock: {row.reason}"
    return row.kernel if row.reason is None else f"{row.kernel}, {row.share:.0%}; {row.reason}"


def obstacle(model: nn.Module, x: Tensor) -> str | None:
    """Why nothing at all is recorded in a call on `x`."""
    if not any(map(is_switched_on, model.modules())):
        return "the model is not patched"
    if x.is_floating_point() and x.dtype not in KERNEL_DTYPES:
        return f"{x.dtype} has no kernels"
    if name := patched_function():
        return f"{name} has been replaced"
    if not entry.can_record(x):
        backend = BATCH_NORM.backend(x.device)
        if backend.kernels is None:
            return backend.problem or f"{x.device.type} has no kernels"
        return "a tracer, a torch function mode or `reference_only` is active"
    return None


def _made_up_input(model: nn.Module) -> Tensor:
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if first is None:
        raise ValueError(
            "the model has no convolution to tell its input by. Pass one: explain(model, images)"
        )
    channels = first.in_channels
    holders = (module for module in model.modules() if type(module).__name__ == "Focus")
    if any(first in holder.modules() for holder in holders):
        channels //= 4  # it stacks each square of four pixels first
    return first.weight.new_zeros(2, channels, _SIDE, _SIDE).detach()


class _Spans:
    """Notes which of the recorder's operators each block calls."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._marks: dict[nn.Module, list[Any]] = {}
        for block in blocks:
            self._marks[block] = []
            # A hook would make a head run as written, so the instance's own call is wrapped instead.
            vars(block)["_call_impl"] = self._marking(block, block._call_impl)

    def _marking(self, block: nn.Module, call: Any) -> Any:
        def mark() -> Any:
            own = recorder.current()
            return own and (own, own.tape.node.depth, len(own.unrecorded))

        def marked(*args: Any, **kwargs: Any) -> Any:
            start, result = mark(), call(*args, **kwargs)
            self._marks[block].append((start, mark()))
            return result

        return marked

    def work(self, block: nn.Module, recorded: dict[Any, dict[int, Work]]) -> list[Work]:
        works: list[Work] = []
        for start, end in self._marks[block]:
            if start is not None and (own := recorded.get(start[0])) is not None:
                works += [own[position] for position in range(start[1], end[1]) if position in own]
                works += start[0].unrecorded[start[2] : end[2]]
        return works


def explain(model: nn.Module, *inputs: Any, details: bool = False) -> Explanation:
    """What share of the model's work a call would fuse now, and the main reason for the rest.

    It calls a copy of the model once, on `inputs` or else on a made-up batch of pictures. The result is
    also a list with one `Row` for each block, which `details` prints.
    """
    modules_of(model)
    is_made_up, twin = not inputs, copy_of(model)
    inputs = inputs or (_made_up_input(twin),)
    blocks = {name: m for name, m in modules_of(twin) if not type(m).__module__.startswith("torch.")}
    x = entry.first_tensor(inputs)
    if isinstance(x, Tensor) and (reason := obstacle(twin, x)):
        rows = (Row(name, type(block).__name__, None, reason, 0.0) for name, block in blocks.items())
        return Explanation(rows, Summary(0.0, reason), details)

    spans, recordings = _Spans(blocks.values()), []
    gpus = {p.device.index for p in twin.parameters() if p.is_cuda}
    try:
        with (
            torch.random.fork_rng(gpus),
            entry.using(listeners=(lambda _, own: recordings.append(own),), graphs_training=False),
        ):
            twin(*inputs)
    except Exception as error:
        if is_made_up:
            raise ValueError(
                f"the model failed on a made-up batch ({error}). Pass one: explain(model, images)"
            ) from error
        raise
    recorded = {recording: recording.work() for recording in recordings}
    whole = summarize(work for own, works in recorded.items() for work in (*works.values(), *own.unrecorded))
    backend = BATCH_NORM.backend(recordings[0].device).name if recordings else None

    def row(name: str, block: nn.Module) -> Row:
        share, reason = summarize(spans.work(block, recorded))
        return Row(name, type(block).__name__, backend if share >= 0.5 else None, reason, share)

    return Explanation((row(*item) for item in blocks.items()), whole, details)
