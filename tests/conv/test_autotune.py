"""The choice between cuDNN and our convolutions. A made-up timer stands in for the GPU's."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.backends import interpreted
from tests.support.layers import Arguments, Layer, Part
from tests.support.tensors import assert_same_bits
from yolo_kernels import ops
from yolo_kernels.conv.aten import AtenConv
from yolo_kernels.conv.autotune import cache as timings
from yolo_kernels.conv.autotune import trials
from yolo_kernels.conv.autotune.backend import AutotunedConv, for_graphs
from yolo_kernels.conv.autotune.trials import Times
from yolo_kernels.conv.autotune.tuner import Tuner
from yolo_kernels.kernels import devices, loading

LAYER = Layer([Part(8, adds=True, gap=8), Part(8, None)], [Part(8), Part(8, gap=8)])
CALLS = {"convolve": "inference", "convolve_with_stats": "training", "convolve_backward": "backward"}


class Kernels:
    """A back end whose two strategies are the library in disguise. It has a timer that knows them."""

    def __init__(self, library=(3, 1), first=(2, 1), second=(1, 1), faults=None, release="1"):
        self.times, self.faults = {"library": library, "first": first, "second": second}, faults or {}
        self.cpu, self.release, self.ran, self.timed = loading.cpu().kernels, release, None, []
        self.tuner = Tuner(self.timer)

    def timer(self, run, device):
        run()
        self.timed.append(self.ran)
        return Times(*self.times[self.ran])

    def supports(self, operands, weight, geometry):
        return geometry.stride == (1, 1)

    def fingerprint(self):
        return self.release

    def forward_strategies(self, *_):
        return ["first", "second"]

    backward_strategies = forward_strategies

    def __getattr__(self, name):
        if name not in CALLS:
            self.ran = "library"
            return getattr(self.cpu, name)

        def call(*arguments):
            *arguments, self.ran = arguments
            if isinstance(fault := self.faults.get(self.ran), Exception):
                raise fault
            if fault == "wrong":
                arguments = [own * 1.1 if torch.is_tensor(own) else own for own in arguments]
            return getattr(AtenConv(self.cpu), name)(*arguments)

        return call

    def chosen(self, size=(2, 4, 4), layer=LAYER, dtype=torch.float32, method="convolve_with_stats"):
        given = Arguments(layer, size, dtype, "cpu")
        getattr(AutotunedConv(self, self.tuner), method)(*getattr(given, CALLS[method])())
        return self.ran


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_KERNELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("YOLO_KERNELS_CONVOLUTIONS", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def deterministic():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield


@pytest.mark.parametrize("method", CALLS)
@pytest.mark.parametrize("fastest", ["library", "first", "second"])
def test_the_fastest_is_chosen_and_timed_once(method, fastest):
    kernels = Kernels(**{fastest: (0.5, 0.1)})
    assert [kernels.chosen(method=method) for _ in range(2)] == [fastest] * 2
    assert kernels.timed == ["library", "first", "second"]


def test_host_time_counts_outside_graphs_only():
    kernels = Kernels(library=(3, 1), first=(1, 4), second=(2, 5))
    given = Arguments(LAYER, (2, 4, 4), torch.float32, "cpu")
    assert kernels.chosen() == "library"
    with for_graphs():
        assert kernels.chosen() == "first"
        convolver = AutotunedConv(kernels, kernels.tuner)
    assert len(kernels.timed) == 3
    with ThreadPoolExecutor(1) as autograd:
        autograd.submit(convolver.convolve_backward, *given.backward()).result()
    assert kernels.ran == "first"


@pytest.mark.parametrize("method", CALLS)
def test_trials_leave_no_trace(method):
    arguments = getattr(Arguments(LAYER, (2, 4, 4), torch.float32, "cpu"), CALLS[method])()
    twins, kernels, state = (
        tree_map_only(torch.Tensor, torch.clone, arguments),
        Kernels(),
        torch.get_rng_state(),
    )
    actual = getattr(AutotunedConv(kernels, kernels.tuner), method)(*arguments), arguments
    expected = getattr(AtenConv(kernels.cpu), method)(*twins), twins
    assert kernels.timed
    assert_same_bits(*([x for x in tree_leaves(own) if torch.is_tensor(x)] for own in (actual, expected)))
    assert_same_bits(torch.get_rng_state(), state)


def test_an_overflowing_step_condemns_no_kernel():
    kernels, given = Kernels(), Arguments(LAYER, (2, 4, 4), torch.float16, "cpu")
    given.incoming[0].grad_out.fill_(torch.inf)
    AutotunedConv(kernels, kernels.tuner).convolve_backward(*given.backward())
    assert kernels.ran == "second"


@pytest.mark.parametrize("method", CALLS)
@pytest.mark.parametrize("fault", ["wrong", RuntimeError("no compiler")], ids=["wrong", "unbuilt"])
def test_a_faulty_strategy_is_dropped_with_one_warning(method, fault, monkeypatch):
    cause = "differs" if fault == "wrong" else "no compiler"
    with pytest.raises(RuntimeError, match=f"YOLO_KERNELS_STRICT.*{cause}"):
        Kernels(faults={"second": fault}).chosen(method=method)
    monkeypatch.delenv("YOLO_KERNELS_STRICT")
    kernels = Kernels(faults={"second": fault})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [kernels.chosen((batch, 4, 4), method=method) for batch in (2, 8)] == ["first"] * 2
    assert [cause in str(warning.message) for warning in caught] == [True]


def test_a_cached_winner_is_still_checked(monkeypatch):
    assert Kernels().chosen() == "second"
    monkeypatch.delenv("YOLO_KERNELS_STRICT")
    kernels = Kernels(faults={"second": "wrong"})
    with pytest.warns(UserWarning, match="differs"):
        assert (kernels.chosen(), kernels.timed) == ("first", [])


def test_without_memory_for_trials_the_library_runs(cache):
    assert Kernels(faults={"first": torch.OutOfMemoryError()}).chosen() == "library"
    assert not cache.exists()


def test_nothing_is_tried_in_a_capture(monkeypatch):
    kernels = Kernels()
    kernels.chosen()
    with monkeypatch.context() as capture:
        capture.setattr(devices, "is_capturing", lambda device: True)
        capture.setattr(trials, "sample", None)
        assert [kernels.chosen(size) for size in [(2, 4, 5), (9, 4, 4)]] == ["second", "library"]
    assert len(kernels.timed) == 3
    assert kernels.chosen((9, 4, 4)) == "second"


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_follows_a_table(cache):
    kernels, wide = Kernels(library=(0, 0)), Layer([Part(128)], [Part(128)], 3)
    assert [kernels.chosen(layer=own, dtype=torch.bfloat16) for own in (LAYER, wide)] == ["first", "library"]
    assert not kernels.timed and not cache.exists()


def test_multi_scale_training_measures_a_few_times():
    kernels = Kernels()
    assert {kernels.chosen((1, side, side)) for side in range(10, 31)} == {"second"}
    assert len(kernels.timed) == 4 * 3


def test_forcing(monkeypatch):
    kernels = Kernels(library=(0, 0))
    monkeypatch.setenv("YOLO_KERNELS_CONVOLUTIONS", "triton")
    assert kernels.chosen() == "first"
    assert kernels.chosen(layer=Layer([Part(8)], [Part(8)], 3, 2)) == "library"
    with ops.use_convolutions("cudnn"):
        assert kernels.chosen() == "library"
    assert not kernels.timed
    with pytest.raises(ValueError, match="'triton', 'cudnn'"):
        ops.use_convolutions("fastest")
    monkeypatch.setenv("YOLO_KERNELS_CONVOLUTIONS", "1")
    with pytest.raises(ValueError, match="YOLO_KERNELS_CONVOLUTIONS must be"):
        kernels.chosen()


def test_the_next_process_reads_the_cache_unless_something_changed(monkeypatch):
    Kernels().chosen()
    assert Kernels(library=(0, 0)).chosen() == "second"
    assert Kernels(library=(0, 0), release="2").chosen() == "library"
    monkeypatch.setattr(devices, "model_name", lambda device: "another GPU")
    assert Kernels(first=(0, 0)).chosen() == "first"


def _with_gpu_time(value):
    return lambda text: text.replace('"gpu": 3', f'"gpu": {value}')


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-20],
        lambda text: "\xff\0" * 9,
        lambda text: "[" * 100_000,
        lambda text: "[1]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"second"', '"third"'),
        *map(_with_gpu_time, ["NaN", "-1", '"3"', "null", "9" * 400]),
    ],
)
def test_a_damaged_record_is_measured_again(cache, damage):
    Kernels().chosen()
    (path,) = cache.rglob("*.json")
    path.write_text(damage(path.read_text()), encoding="latin-1")
    assert Kernels(first=(0, 0)).chosen() == "first"
    assert json.loads(path.read_text())["times"]["first"] == {"gpu": 0, "host": 0}


@pytest.mark.parametrize("obstacle", ["a file in its place", "read-only"])
def test_a_cache_that_cannot_be_written_does_no_harm(cache, obstacle, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if obstacle == "read-only":
        monkeypatch.setattr(Path, "write_text", refuse)  # permissions would not stop root
    else:
        cache.touch()
    kernels = Kernels()
    assert [kernels.chosen(), kernels.chosen(), len(kernels.timed)] == ["second", "second", 3]
    assert not list(cache.parent.glob("cache/convolutions/*"))


def test_ranks_that_write_at_once_leave_whole_records(cache):
    def rank(number):
        for _ in range(30):
            timings.write("layer", dict.fromkeys("ab", Times(number, number)))
            times = timings.read("layer", "ab")
            assert times["a"] == times["b"]

    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(rank, range(4)))
    assert len(list(cache.glob("convolutions/*"))) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_real_strategies_pass_their_trials(dtype):
    timed = []
    convolver = AutotunedConv(interpreted(), Tuner(lambda run, device: timed.append(run) or Times(1, 1)))
    given = Arguments(LAYER, (2, 4, 4), dtype, "cpu")
    convolver.convolve(*given.inference())
    _, joined = convolver.convolve_with_stats(*given.training())
    convolver.convolve_backward(*given.backward(joined))
    assert len(timed) == 3 + 3 + 4


@pytest.mark.gpu
def test_measuring_on_a_gpu(cache):
    if devices.capability(torch.device("cuda")) < 80:
        pytest.skip("this GPU's convolutions are cuDNN's")
    convolver = AutotunedConv(loading.triton().kernels, Tuner(trials.time_on_gpu))
    given = Arguments(Layer([Part(32)], [Part(64)], 3, 2), (8, 320, 320), torch.float16, "cuda")
    calls = {method: getattr(given, name)() for method, name in CALLS.items()}
    state = torch.cuda.get_rng_state()
    for method, arguments in calls.items():
        getattr(convolver, method)(*arguments)
    assert_same_bits(torch.cuda.get_rng_state(), state)
    assert given.statistics[0].running.batches == 1
    assert [len(json.loads(path.read_text())["times"]) > 1 for path in cache.rglob("*.json")] == [True] * 3
