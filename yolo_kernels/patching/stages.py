"""Cuts a detector's layers into stages: the longest runs that make one plan, and the layers between them."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..plan.ir import Builder, Plan
from .recognition import Function
from .tracing import Map, Tracer, UntraceableError, value_of

IMAGE = -1


class Layer(NamedTuple):
    number: int
    module: Any
    reads: int | tuple[int, ...]
    """One earlier layer's number, or `IMAGE`; or several, which it takes as a list."""

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.reads,) if isinstance(self.reads, int) else self.reads

    def argument(self, results: Callable[[int], Any]) -> Any:
        return results(self.reads) if isinstance(self.reads, int) else [*map(results, self.reads)]


class Stage(NamedTuple):
    layers: list[Layer]
    plan: Plan | None = None
    readers: Sequence[Callable[[], Any]] = ()
    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()
    """The layers whose results are the plan's inputs and outputs."""
    obstacle: str = "it has no convolution to be fused with"
    """Why there is no plan."""

    def units(self) -> list[Any]:
        """The plan's units as they are now, with a string for any that cannot be fused any more."""
        return [read() for read in self.readers]


class _Result(NamedTuple):
    number: int


class _Recorder:
    """Stands in for a layer in the detector's own loop."""

    def __init__(self, layer: Any, calls: list[Layer]) -> None:
        self.f, self.i, self._layer, self._calls = layer.f, layer.i, layer, calls

    def __call__(self, x: Any) -> _Result:
        reads = tuple(item.number for item in x) if type(x) is list else x.number
        self._calls.append(Layer(len(self._calls), self._layer, reads))
        return _Result(len(self._calls) - 1)


def layers_of(detector: Any, loop: Function) -> list[Layer] | None:
    """What the detector's `loop` calls on what. None unless it returns the last layer's result."""
    calls: list[Layer] = []
    try:
        recorders = [_Recorder(layer, calls) for layer in detector.model]
        result = loop(SimpleNamespace(model=recorders, save=detector.save), _Result(IMAGE))
    except (TypeError, AttributeError, ValueError, LookupError):
        return None
    return calls if calls and type(result) is _Result and result.number == len(calls) - 1 else None


class _Draft(NamedTuple):
    """A stage that can still grow."""

    layers: list[Layer]
    tracer: Tracer
    values: dict[int, Any]

    @staticmethod
    def empty() -> "_Draft":
        return _Draft([], Tracer(Builder(), []), {})

    def extended(self, layer: Layer) -> "_Draft":
        tracer, values = self.tracer.copy(), self.values.copy()
        values |= {
            number: tracer.builder.input() for number in dict.fromkeys(layer.sources) if number not in values
        }
        argument = layer.argument(lambda number: Map(tracer.builder, values[number]))
        values[layer.number] = value_of(tracer.trace(layer.module, argument))
        return _Draft([*self.layers, layer], tracer, values)

    def finish(self, later: Sequence[Layer]) -> list[Stage]:
        own = [layer.number for layer in self.layers]
        wanted = {number for layer in later for number in layer.sources} if later else set(own[-1:])
        outputs = [number for number in own if number in wanted]
        if not self.tracer.readers or not outputs:
            return [Stage([layer]) for layer in self.layers]
        plan = self.tracer.builder.finish([self.values[number] for number in outputs])
        inputs = [number for number in self.values if number not in own]
        return [Stage(self.layers, plan, self.tracer.readers, inputs, outputs)]


def stages_of(layers: Sequence[Layer]) -> list[Stage]:
    used = {layer.number for layer in layers[-1:]}
    for layer in reversed(layers):
        used.update(layer.sources if layer.number in used else ())
    stages, draft = [], _Draft.empty()
    for position, layer in enumerate(layers):
        try:
            if layer.number not in used:  # in a plan, autograd would give it zeros where it has no gradient
                raise UntraceableError("its result is never used")
            draft = draft.extended(layer)
        except UntraceableError as error:
            stages += [*draft.finish(layers[position:]), Stage([layer], obstacle=str(error))]
            draft = _Draft.empty()
    return stages + draft.finish([])


def run_stages(stages: Sequence[Stage], x: Any, run_plan: Callable[[Stage, list[Any]], Any]) -> Any:
    """`run_plan` gives a stage's outputs from its inputs, or None to have its layers called one by one."""
    results = {IMAGE: x}
    last_reader = {
        number: layer.number for stage in stages for layer in stage.layers for number in layer.sources
    }
    for stage in stages:
        outputs = run_plan(stage, [results[number] for number in stage.inputs]) if stage.plan else None
        if outputs is not None:
            results.update(zip(stage.outputs, outputs, strict=True))
        for layer in stage.layers:
            if outputs is None:
                results[layer.number] = layer.module(layer.argument(results.__getitem__))
            for number in layer.sources:
                if last_reader[number] == layer.number:
                    results.pop(number, None)
    return results[stages[-1].layers[-1].number]
