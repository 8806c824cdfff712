"""`explain`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..capture import entry, recorder
from ..capture.as_written import tensors_in, work_as_written
from ..capture.copying import copy_of, without_wrappers
from ..capture.recorder import Recorder
from ..capture.torch_patches import patched_function
from ..capture.work import Summary, Work, summarize
from ..capture.wrapping import is_switched_on, modules_of
from ..families.registry import network_in
from ..ops.batch_norm_act import OP as BATCH_NORM
from ..runtime.dispatch import KERNEL_DTYPES, TransparentMode
from ..runtime.torch_compat import BatchNorm
from .switching import patch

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


class Unfused(NamedTuple):
    """Work that a block's own code runs as written, apart from that of the blocks inside it."""

    name: str
    type: str
    reason: str
    share: float
    """Of the whole model's work."""


class Explanation(list[Row]):
    """One row per block. It prints as one line, and with `details` as a table under that line."""

    def __init__(
        self, rows: Iterable[Row], summary: Summary, details: bool, unfused: Iterable[Unfused] = ()
    ) -> None:
        super().__init__(rows)
        self.share, self.reason = summary
        self.unfused = list(unfused)
        """The largest first."""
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


def made_up_input(model: nn.Module) -> Tensor:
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


class _Outside(TorchFunctionMode, TransparentMode):
    """Counts the work that no recorder sees, as in the head of a model whose backbone alone is patched."""

    def __init__(self) -> None:
        self.works: list[Work] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if not torch.compiler.is_dynamo_compiling() and recorder.current() is None:
            reason = "it is outside every patched module that is called on a plain tensor"
            self.works += work_as_written(function, kwargs, tensors_in((args, kwargs)), result, reason)
        return result


class _LocalBatchNorm(BatchNorm):
    """Stands in for SyncBatchNorm, which would wait for ranks that do not call `explain`."""

    def _check_input_dim(self, _: Tensor) -> None:
        pass


def stop_synchronizing(twin: nn.Module) -> None:
    for module in twin.modules():
        if type(module) is nn.SyncBatchNorm:
            module.__class__ = _LocalBatchNorm  # type: ignore[assignment]


class _Mark(NamedTuple):
    """How much had been done when a block was entered or left."""

    recording: Recorder | None
    recorded: int
    unrecorded: int
    finished: int
    outside: int


class _Spans:
    """Notes which of the operators each block calls."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self.outside = _Outside()
        self.finished: dict[Recorder, dict[int, Work]] = {}
        self._marks: dict[nn.Module, list[tuple[_Mark, _Mark]]] = {}
        for block in blocks:
            self._marks[block] = []
            # A hook would make a head run as written, so the instance's own call is wrapped instead.
            vars(block)["_call_impl"] = self._marking(block, block._call_impl)

    def note(self, _: nn.Module, recording: Recorder) -> None:
        self.finished[recording] = recording.work()

    def mark(self) -> _Mark:
        own = recorder.current()
        counts = (0, 0) if own is None else (own.tape.node.depth, len(own.unrecorded))
        return _Mark(own, *counts, len(self.finished), len(self.outside.works))

    def _marking(self, block: nn.Module, call: Any) -> Any:
        def marked(*args: Any, **kwargs: Any) -> Any:
            start, result = self.mark(), call(*args, **kwargs)
            self._marks[block].append((start, self.mark()))
            return result

        return marked

    def between(self, start: _Mark, end: _Mark) -> list[Work]:
        works = self.outside.works[start.outside : end.outside]
        for inner, recorded in [*self.finished.items()][start.finished : end.finished]:
            works += [*recorded.values(), *inner.unrecorded]
        if start.recording is not None and (own := self.finished.get(start.recording)) is not None:
            works += [own[position] for position in range(start.recorded, end.recorded) if position in own]
            works += start.recording.unrecorded[start.unrecorded : end.unrecorded]
        return works

    def work(self, block: nn.Module) -> list[Work]:
        return [work for marks in self._marks[block] for work in self.between(*marks)]


def _unfused(
    works: list[Work], spans: _Spans, model: nn.Module, blocks: dict[str, nn.Module]
) -> list[Unfused]:
    """Charges each piece of work to the innermost block that did it. `blocks` has parents first."""
    owners = {id(work): (name, block) for name, block in blocks.items() for work in spans.work(block)}
    total, shares = sum(work.amount for work in works), Counter[tuple[str, str, str]]()
    for work in works:
        if work.reason and work.amount:
            name, block = owners.get(id(work), ("", model))
            shares[name, type(block).__name__, work.reason] += work.amount / total  # type: ignore[assignment]
    return [Unfused(*key, share) for key, share in shares.most_common()]


def explain(model: nn.Module, *inputs: Any, details: bool = False) -> Explanation:
    """What share of the model's work a call would fuse now, and the main reason for the rest.

    It calls a copy of the model once, on `inputs` or else on a made-up batch of pictures. The result is
    also a list with one `Row` for each block, which `details` prints. Of DistributedDataParallel or
    `torch.compile`, it describes the model inside.
    """
    modules_of(model)
    model = without_wrappers(network_in(model))
    is_made_up, twin = not inputs, copy_of(model)
    if not is_switched_on(twin) and is_switched_on(model):
        patch(twin)  # a copy of a GraphModule has lost its attributes
    inputs = inputs or (made_up_input(twin),)
    blocks = {name: m for name, m in modules_of(twin) if not type(m).__module__.startswith("torch.")}
    x = entry.first_tensor(inputs)
    if isinstance(x, Tensor) and (reason := obstacle(twin, x)):
        rows = (Row(name, type(block).__name__, None, reason, 0.0) for name, block in blocks.items())
        return Explanation(rows, Summary(0.0, reason), details)

    stop_synchronizing(twin)
    spans = _Spans(blocks.values())
    start = spans.mark()
    gpus = {p.device.index for p in twin.parameters() if p.is_cuda}
    try:
        with (
            torch.random.fork_rng(gpus),
            entry.using(listeners=(spans.note,), graphs_training=False),
            spans.outside,
        ):
            twin(*inputs)
    except Exception as error:
        if is_made_up:
            raise ValueError(
                f"the model failed on a made-up batch ({error}). Pass one: explain(model, images)"
            ) from error
        raise
    works = spans.between(start, spans.mark())
    backend = next((BATCH_NORM.backend(recording.device).name for recording in spans.finished), None)

    def row(name: str, block: nn.Module) -> Row:
        share, reason = summarize(spans.work(block))
        return Row(name, type(block).__name__, backend if share >= 0.5 else None, reason, share)

    rows = (row(*item) for item in blocks.items())
    return Explanation(rows, summarize(works), details, _unfused(works, spans, twin, blocks))
