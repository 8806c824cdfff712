"""Makes a plan, one operation at a time.

A channel slice costs nothing, because `finish` splits each tensor wherever a slice of it begins or ends. In a
C2f block, `cv1(x).chunk(2, 1)` becomes one convolution with two outputs. Each half then has a gradient of its
own, and in inference each is written straight to its place in the block's concatenation.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..kernels.convolver import Geometry
from .ir import Plan, Source, Step
from .steps import Add, Convolve, Input, Join, Normalize, Output, Pool


class Value(NamedTuple):
    """A feature map while a plan is being built: its sources, concatenated."""

    sources: tuple[Source, ...]

    @property
    def channels(self) -> int:
        return sum(source.channels for source in self.sources)

    def edges(self) -> Iterator[int]:
        """The channels at which the sources begin and end."""
        return itertools.accumulate((source.channels for source in self.sources), initial=0)

    def narrow(self, start: int, stop: int) -> "Value":
        sources = []
        for source, edge in zip(self.sources, self.edges(), strict=False):
            first, last = max(start - edge, 0), min(stop - edge, source.channels)
            if first < last:
                sources.append(source._replace(start=source.start + first, stop=source.start + last))
        return Value(tuple(sources))


class Builder:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._channels: list[int] = []
        self._inputs: list[int] = []  # their places among the steps
        self._params = 0
        self._joined: dict[Value, Value] = {}
        self._unmerged: dict[tuple[Value, Geometry], tuple[int, Convolve]] = {}

    def input(self, channels: int) -> Value:
        self._inputs.append(len(self._steps))
        return self.append(Input((), self.new_tensor(channels), len(self._inputs) - 1))

    def convolve(self, x: Value, geometry: Geometry, out_channels: int, may_merge: bool = True) -> Value:
        """Takes the next entry of `params`, a `ConvParams`.

        Two convolutions of one value become one step, at the place of the first. So `may_merge` must be false
        where the order matters: for SyncBatchNorm, and for a BatchNorm that the plan runs twice in training.
        """
        if any(_overlap(*pair) for pair in itertools.combinations(x.sources, 2)):
            x = self._written_out(x)  # a convolution makes only one gradient for each tensor
        step = Convolve(x.sources, self.new_tensor(out_channels), self._next_param(), geometry)
        if may_merge and geometry.groups == 1:
            if (x, geometry) in self._unmerged:
                index, first = self._unmerged.pop((x, geometry))
                outputs, params = first.outputs + step.outputs, first.params + step.params
                self._steps[index] = replace(first, outputs=outputs, params=params)
                return self._result_of(step)
            self._unmerged[x, geometry] = len(self._steps), step
        return self.append(step)

    def normalize(self, x: Value) -> Value:
        """BatchNorm, an activation or both. Takes the next entry of `params`, a `NormActArgs`."""
        return self.append(Normalize(x.sources, self.new_tensor(x.channels), self._next_param()))

    def add(self, first: Value, second: Value) -> Value:
        """A sum of concatenations becomes a concatenation of sums."""
        if first.channels != second.channels:
            raise ValueError(f"cannot add {first.channels} channels to {second.channels}")
        terms = [
            x if all(source.scale == 1 for source in x.sources) else self._written_out(x)
            for x in (first, second)
        ]
        sums = []
        for start, stop in itertools.pairwise(sorted({edge for x in terms for edge in x.edges()})):
            sources = sorted(x.narrow(start, stop).sources[0] for x in terms)
            sums.append(self.append(Add(tuple(sources), self.new_tensor(stop - start))))
        return self.concatenate(sums)

    def pool(self, x: Value, sizes: Sequence[int], chained: bool) -> Value:
        """`x` and its max-pools of stride 1, concatenated. If `chained`, each pools the one before it."""
        output = self.new_tensor(x.channels * (1 + len(sizes)))
        return self.append(Pool(x.sources, output, tuple(sizes), chained))

    @staticmethod
    def concatenate(values: Sequence[Value]) -> Value:
        sources: list[Source] = []
        for source in (source for x in values for source in x.sources):
            if sources and sources[-1] == source._replace(start=sources[-1].start, stop=source.start):
                source = source._replace(start=sources.pop().start)  # it goes on where the last one stopped
            sources.append(source)
        return Value(tuple(sources))

    def channels(self, x: Value, start: int, stop: int) -> Value:
        """A slice. One that leaves out a whole part of a concatenation has the concatenation written out.

        That part's weights then get a gradient of zeros, as in PyTorch, and not None.
        """
        if not 0 <= start < stop <= x.channels:
            raise ValueError(f"channels {start} to {stop} are no range within {x.channels}")
        part = x.narrow(start, stop)
        if {source.tensor_id for source in x.sources} > {source.tensor_id for source in part.sources}:
            return self._written_out(x).narrow(start, stop)
        return part

    @staticmethod
    def upsample(x: Value, scale: int) -> Value:
        return Value(tuple(source._replace(scale=source.scale * scale) for source in x.sources))

    def finish(self, values: Sequence[Value]) -> Plan:
        """The plan whose outputs are `values`. The builder is left as it is."""
        first = len(self._channels)
        outputs = [Output(x.sources, (first + position,), position) for position, x in enumerate(values)]
        split, channels = _split_at_slices(
            [*self._steps, *outputs], self._channels + [x.channels for x in values]
        )
        return Plan(
            tuple(step for steps in split for step in steps),
            channels,
            tuple(split[index][0] for index in self._inputs),
            tuple(steps[0] for steps in split[len(self._steps) :]),
        )

    def new_tensor(self, channels: int) -> tuple[int]:
        """The `outputs` of a new step."""
        self._channels.append(channels)
        return (len(self._channels) - 1,)

    def append(self, step: Step) -> Value:
        self._steps.append(step)
        return self._result_of(step)

    def _result_of(self, step: Step) -> Value:
        return Value((Source(step.outputs[0], 0, self._channels[step.outputs[0]]),))

    def _written_out(self, x: Value) -> Value:
        if x not in self._joined:
            self._joined[x] = self.append(Join(x.sources, self.new_tensor(x.channels)))
        return self._joined[x]

    def _next_param(self) -> tuple[int]:
        self._params += 1
        return (self._params - 1,)


def _overlap(first: Source, second: Source) -> bool:
    return first.tensor_id == second.tensor_id and first.start < second.stop and second.start < first.stop


def _cuts(steps: Sequence[Step], channels: Sequence[int]) -> list[set[int]]:
    """For each tensor, the channels at which its pieces begin and end."""
    cuts = [{0, width} for width in channels]
    for source in (source for step in steps for source in step.sources):
        cuts[source.tensor_id] |= {source.start, source.stop}

    # The terms and the result of a sum must be cut alike, which may pass a cut on to further sums.
    aligned = [
        (*step.sources, Source(step.outputs[0], 0, channels[step.outputs[0]]))
        for step in steps
        if not step.concatenates
    ]
    count = 0
    while count != (count := sum(map(len, cuts))):
        for ranges in aligned:
            offsets = {
                cut - own.start for own in ranges for cut in cuts[own.tensor_id] if own.start < cut < own.stop
            }
            for own in ranges:
                cuts[own.tensor_id] |= {own.start + offset for offset in offsets}
    return cuts


def _split_at_slices(
    steps: Sequence[Step], channels: Sequence[int]
) -> tuple[list[list[Step]], tuple[int, ...]]:
    """Renumber the tensors so that every source is a whole one. Returns each step's replacements."""
    widths: list[int] = []
    pieces: list[dict[int, int]] = []  # for each old tensor, the new ones by their first channel
    for cuts in _cuts(steps, channels):
        pieces.append({})
        for start, stop in itertools.pairwise(sorted(cuts)):
            pieces[-1][start] = len(widths)
            widths.append(stop - start)

    def pieces_of(source: Source) -> list[Source]:
        within = (
            new for start, new in pieces[source.tensor_id].items() if source.start <= start < source.stop
        )
        return [Source(new, 0, widths[new], source.scale) for new in within]

    split = [
        step.split([*map(pieces_of, step.sources)], [[*pieces[old].values()] for old in step.outputs])
        for step in steps
    ]
    return split, tuple(widths)
