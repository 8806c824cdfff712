"""Takes the Python out of a pass that is run again and again.

A pass spends most of its host time deciding: which view, which back end, which compiled kernel. For tensors
of the same shapes, strides and dtypes it always decides alike. So its third run is recorded (recorder.py),
and later ones execute only the allocations, launches and PyTorch calls, as straight-line code (codegen.py).
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ...conv.autotune.backend import provisional_calls
from ...kernels import devices
from ...kernels.rehearsal import is_rehearsing
from ..ir import Key
from .codegen import Replay, generate
from .recorder import Recorder

Tensors = dict[Key, Tensor]

PLAIN_RUNS = 2  # a shape that is seen only once or twice would not repay a recording
_MOST_SIGNATURES = 16


class Replayer:
    """Runs one function from named tensors to named tensors.

    The function must leave its argument as it is, and must not read a tensor's values. All that it decides by
    must be constant or be part of `signature`, except for the alignment of addresses, which is checked here.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_enabled = device, device.type in ("cpu", "cuda")
        self._replays: dict[Hashable, Replay] = {}
        self._settled_runs: dict[Hashable, int] = {}

    def __call__(
        self, signature: Hashable, function: Callable[[Tensors], Tensors], given: Tensors
    ) -> Tensors:
        if not self._is_enabled or is_rehearsing():
            return function(given)
        if (replay := self._replays.get(signature)) is not None:
            made = devices.launch(replay, self._device, given)
            return function(given) if made is None else made

        # While the autotuner may still change a convolution's kernel, a run does not count.
        runs, provisional, recorder = self._settled_runs.pop(signature, 0), provisional_calls(), None
        if runs == PLAIN_RUNS and len(self._replays) < _MOST_SIGNATURES:
            recorder = Recorder()
        made = recorder.record(function, given) if recorder else function(given)
        if provisional_calls() == provisional:
            if recorder and recorder.obstacle is None:
                self._replays[signature] = generate(recorder, self._device)
            elif len(self._settled_runs) < _MOST_SIGNATURES:
                self._settled_runs[signature] = runs + 1
        return made
