"""A network as a list of steps over numbered maps, whatever its input size and its weights.

Concatenation and upsampling are not steps: they are part of how a step reads its input.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..kernels.convolver import Geometry

Shape = tuple[int, ...]


class Source(NamedTuple):
    map: int
    scale: int = 1


Value = tuple[Source, ...]
"""Maps, each enlarged by its scale, side by side along the channels."""


class Input(NamedTuple):
    sources: tuple[()]
    outputs: tuple[int]
    position: int


class Convolve(NamedTuple):
    """Convolution, normalisation and activation, with one output per unit of weights."""

    sources: Value
    outputs: tuple[int, ...]
    geometry: Geometry
    units: tuple[int, ...]


class Add(NamedTuple):
    """The sum of two sources, neither enlarged."""

    sources: Value
    outputs: tuple[int]


class Pool(NamedTuple):
    """One source, not enlarged, and its max-pools."""

    sources: Value
    outputs: tuple[int]
    sizes: tuple[int, ...]
    chained: bool


class Join(NamedTuple):
    """Writes a value out as one map."""

    sources: Value
    outputs: tuple[int]


class Output(Join):
    """A `Join` whose map is returned."""


Step = Input | Convolve | Add | Pool | Join


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Step, ...]

    @functools.cached_property
    def outputs(self) -> list[int]:
        return [step.outputs[0] for step in self.steps if isinstance(step, Output)]

    @functools.cached_property
    def readers(self) -> dict[int, list[int]]:
        """The steps that read each map, in order."""
        readers: dict[int, list[int]] = {map: [] for map in self.producers}
        for index, step in enumerate(self.steps):
            for source in step.sources:
                readers[source.map].append(index)
        return readers

    @functools.cached_property
    def producers(self) -> dict[int, int]:
        return {map: index for index, step in enumerate(self.steps) for map in step.outputs}

    @functools.cached_property
    def last_reads(self) -> list[set[int]]:
        """For each step, the maps that no later one reads."""
        return [
            {source.map for source in step.sources if self.readers[source.map][-1] == index}
            for index, step in enumerate(self.steps)
        ]


def _convolved_shape(shape: Shape, weight: Shape, geometry: Geometry) -> Shape:
    images, channels, *sides = shape
    outputs, inputs, *kernel = weight
    if inputs * geometry.groups != channels:
        raise ValueError(f"a convolution takes {inputs * geometry.groups} channels, not {channels}")
    size = geometry.output_size(*sides)
    if tuple(kernel) != geometry.kernel or outputs % geometry.groups or min(*size, outputs) < 1:
        raise ValueError(f"a weight of the shape {tuple(weight)} does not fit a map of the shape {shape}")
    return images, outputs, *size


@functools.lru_cache(256)
def shapes_of(plan: Plan, inputs: tuple[Shape, ...], weights: tuple[Shape, ...]) -> dict[int, Shape]:
    """Every map's shape, from those of the inputs and of each unit's weight. Raises if they do not fit."""
    shapes: dict[int, Shape] = {}
    for step in plan.steps:
        if isinstance(step, Input):
            shapes[step.outputs[0]] = tuple(inputs[step.position])
            continue
        parts = [
            (*shapes[map][:2], *(scale * side for side in shapes[map][2:])) for map, scale in step.sources
        ]
        images, channels, *sides = parts[0]
        if len({part if isinstance(step, Add) else (part[0], *part[2:]) for part in parts}) > 1:
            raise ValueError(
                f"maps of the shapes {parts} do not line up. "
                "Make the images' sides multiples of the model's stride"
            )
        if not isinstance(step, Add):
            channels = sum(part[1] for part in parts) * (1 + len(step.sizes) if isinstance(step, Pool) else 1)
        shape = images, channels, *sides
        if isinstance(step, Convolve):
            for output, unit in zip(step.outputs, step.units, strict=True):
                shapes[output] = _convolved_shape(shape, weights[unit], step.geometry)
        else:
            shapes[step.outputs[0]] = shape
    return shapes


@dataclass
class Builder:
    """Makes a plan, one operation at a time."""

    steps: list[Step] = field(default_factory=list)
    inputs: int = 0
    maps: int = 0
    units: int = 0
    _unmerged: dict[tuple[Value, Geometry], int] = field(default_factory=dict)

    def copy(self) -> "Builder":
        return replace(self, steps=self.steps.copy(), _unmerged=self._unmerged.copy())

    def input(self) -> Value:
        self.inputs += 1
        return self._append(Input((), self._new_map(), self.inputs - 1))

    def convolve(self, value: Value, geometry: Geometry, may_merge: bool = True) -> Value:
        """Takes the next unit of weights. Two convolutions of one value become one step."""
        if len({source.map for source in value}) < len(value):
            value = self._join(value)  # a convolution makes one gradient per map
        self.units += 1
        step = Convolve(value, self._new_map(), geometry, (self.units - 1,))
        if may_merge and geometry.groups == 1:
            if (index := self._unmerged.pop((value, geometry), None)) is not None:
                first = self.steps[index]
                assert isinstance(first, Convolve)
                self.steps[index] = Convolve(
                    value, first.outputs + step.outputs, geometry, first.units + step.units
                )
                return (Source(step.outputs[0]),)
            self._unmerged[value, geometry] = len(self.steps)
        return self._append(step)

    def add(self, first: Value, second: Value) -> Value:
        """The later map comes second."""
        return self._append(Add(tuple(sorted(self._single(first) + self._single(second))), self._new_map()))

    def pool(self, value: Value, sizes: tuple[int, ...], chained: bool) -> Value:
        return self._append(Pool(self._single(value), self._new_map(), sizes, chained))

    @staticmethod
    def upsample(value: Value, scale: int) -> Value:
        return tuple(Source(source.map, source.scale * scale) for source in value)

    def finish(self, values: Sequence[Value]) -> Plan:
        return Plan((*self.steps, *(Output(value, self._new_map()) for value in values)))

    def _single(self, value: Value) -> Value:
        return value if len(value) == value[0].scale == 1 else self._join(value)

    def _join(self, value: Value) -> Value:
        return self._append(Join(value, self._new_map()))

    def _append(self, step: Step) -> Value:
        self.steps.append(step)
        return (Source(step.outputs[0]),)

    def _new_map(self) -> tuple[int]:
        self.maps += 1
        return (self.maps - 1,)
