"""Runs a patched detector's layers as plans, in place of its own loop."""

from collections import OrderedDict
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..capture.wrapping import Function, original, wrap
from ..plan.bind import job_for, runs_in_float32
from ..plan.run import run
from ..runtime.dispatch import is_compiled
from ..runtime.layout import prefers_channels_last
from . import layout
from .recognition import HARMLESS_NAMES
from .snapshot import Snapshot
from .stages import Stage, layers_of, run_stages, stages_of

METHOD = "_forward_once"
_RECOMPUTE = "_yolo_kernels_recomputes"
_SCHEDULE = "_yolo_kernels_schedule"

_LOOP_NAMES = HARMLESS_NAMES | set(
    "model f i save type isinstance int select _profile_one_layer feature_visualization".split()
)


def is_detector(module: nn.Module) -> bool:
    layers = module._modules.get("model")
    loop = getattr(type(module), METHOD, None)
    return isinstance(layers, nn.Sequential) and len(layers) > 0 and layout.mentions_only(loop, _LOOP_NAMES)


class Traced(NamedTuple):
    stages: list[Stage]
    """Empty if the detector's loop is not understood."""
    may_change_layout: bool


class Schedule:
    """A detector's stages, traced again whenever a layer, a hook or a setting has changed.

    It lives on the detector, since a table would keep alive a detector that its own hooks refer to. A copy or
    a pickle gets an empty dictionary in its place, and so holds nothing of ours.
    """

    def __init__(self, layers: nn.Module) -> None:
        self.layers = layers
        self._traced: tuple[Snapshot, Traced] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()

    def current(self, detector: nn.Module) -> Traced:
        if self._traced is None or not self._traced[0].is_current():
            stages = stages_of(layers_of(detector, original(getattr(type(detector), METHOD))) or [])
            self._traced = Snapshot(self.layers), Traced(stages, layout.obstacle(detector) is None)
        return self._traced[1]


def traced(detector: Any) -> Traced:
    schedule = vars(detector).get(_SCHEDULE)
    if not isinstance(schedule, Schedule) or schedule.layers is not detector.model:
        schedule = vars(detector)[_SCHEDULE] = Schedule(detector.model)
    return schedule.current(detector)


def switch_on(detector: nn.Module, recompute: bool | None) -> None:
    wrap(detector, METHOD, _forward)
    if recompute is not None:
        vars(detector)[_RECOMPUTE] = bool(recompute)


def forget(module: nn.Module) -> None:
    for name in (_RECOMPUTE, _SCHEDULE):
        vars(module).pop(name, None)


def _forward(stock: Function, detector: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Upstream's further arguments ask for profiles and pictures of single layers."""
    recompute = vars(detector).get(_RECOMPUTE)
    if x.dim() != 4 or not (recompute or layout.is_worthwhile(detector, x)):
        return "the input is too small to gain"
    # DataParallel makes new replicas for every step, and each would be traced.
    is_fleeting = "_is_replica" in vars(detector) and not recompute
    if (
        is_compiled()
        or is_fleeting
        or any((*args, *kwargs.values()))
        or not (schedule := traced(detector)).stages
    ):
        return stock(detector, layout.preferred(detector, x), *args, **kwargs)
    if recompute is None:
        recompute = x.is_cpu and runs_in_float32(x)  # there, it costs no time
    keeps_planar = not (schedule.may_change_layout or prefers_channels_last(x))

    def run_plan(stage: Stage, inputs: list[Any]) -> list[Tensor] | None:
        units = stage.units()
        if stage.plan is None or str in map(type, units) or not (job := job_for(stage.plan, units, inputs)):
            return None
        return [out.contiguous() if keeps_planar else out for out in run(job, inputs, recompute)]

    return run_stages(schedule.stages, x, run_plan)
