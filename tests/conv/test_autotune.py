"""The choice between cuDNN and our convolutions. A made-up timer stands in for the GPU's."""

import hashlib
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.backends import interpreted
from tests.support.layers import Arguments, Layer, Part
from tests.support.tensors import assert_same_bits
from yolo_kernels import ops
from yolo_kernels.conv.aten import AtenConv
from yolo_kernels.conv.autotune import cache as timings
from yolo_kernels.conv.autotune import table, trials, tuner
from yolo_kernels.conv.autotune.backend import AutotunedConv, for_graphs, provisional_calls, settle
from yolo_kernels.conv.autotune.calls import Training
from yolo_kernels.conv.autotune.trials import Times
from yolo_kernels.conv.autotune.tuner import ONE_OFF_CALLS, Tuner
from yolo_kernels.kernels import compiler, devices, loading, rehearsal
from yolo_kernels.runtime import fallback

LAYER = Layer([Part(8, adds=True, gap=8), Part(8, None)], [Part(8), Part(8, gap=8)])
CALLS = {"convolve": "inference", "convolve_with_stats": "training", "convolve_backward": "backward"}


CARD_RIDGE = table.ridge.__wrapped__


class Strategy(str):
    small = False


class Compiler:
    """A pool whose background work ends when a test, or `settle`, waits for it."""

    def __init__(self):
        self.ordered, self.pending = [], set()

    def compile_in_background(self, variants):
        self.ordered += variants
        self.pending |= variants

    def has_finished(self, variants):
        return self.pending.isdisjoint(variants)

    def wait(self):
        self.pending.clear()


class Kernels:
    """A back end whose two strategies are the library in disguise. It has a timer that knows them."""

    def __init__(self, library=(3, 1), first=(2, 1), second=(1, 1), faults=None, release="1"):
        self.times, self.faults = {"library": library, "first": first, "second": second}, faults or {}
        self.cpu, self.release, self.ran, self.timed = loading.cpu().kernels, release, None, []
        self.tuner, self.loaded = Tuner(self.timer), set()

    def timer(self, run, device):
        run()
        self.timed.append(self.ran)
        return Times(*self.times[self.ran])

    def supports(self, operands, weight, geometry):
        return geometry.stride == (1, 1)

    def fingerprint(self):
        return self.release

    def forward_strategies(self, *_):
        return [Strategy("first"), Strategy("second")]

    backward_strategies = forward_strategies

    def __getattr__(self, name):
        if name not in CALLS:
            self.ran = "library"
            return getattr(self.cpu, name)

        def call(*arguments):
            *arguments, strategy = arguments
            if rehearsal.is_rehearsing():
                return rehearsal.state.variants.update({(name, strategy)} - self.loaded)
            assert (name, strategy) not in compiler.pool().pending, "it would have waited for the compiler"
            self.loaded.add((name, strategy))
            self.ran = strategy
            if isinstance(fault := self.faults.get(self.ran), Exception):
                raise fault
            if fault == "wrong":
                arguments = [own * 1.1 if torch.is_tensor(own) else own for own in arguments]
            return getattr(AtenConv(self.cpu), name)(*arguments)

        return call

    def call(self, size=(2, 4, 4), layer=LAYER, dtype=torch.bfloat16, method="convolve_with_stats"):
        given = Arguments(layer, size, dtype, "cpu")
        getattr(AutotunedConv(self, self.tuner), method)(*getattr(given, CALLS[method])())
        return self.ran

    def chosen(self, *arguments, **options):
        return settle(lambda: self.call(*arguments, **options))


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    """Also gives the CPU an H100's ridge, and forgets earlier warnings."""
    own = Compiler()
    monkeypatch.setattr(compiler, "pool", lambda: own)
    monkeypatch.setattr(table, "ridge", lambda device: 320)
    monkeypatch.setattr(fallback, "_reported", set())
    return own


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
    given = Arguments(LAYER, (2, 4, 4), torch.bfloat16, "cpu")
    assert kernels.chosen() == "library"
    with for_graphs():
        assert kernels.chosen() == "first"
        convolver = AutotunedConv(kernels, kernels.tuner)
    assert len(kernels.timed) == 3
    with ThreadPoolExecutor(1) as autograd:
        autograd.submit(settle, lambda: convolver.convolve_backward(*given.backward())).result()
    assert kernels.ran == "first"


@pytest.mark.parametrize("method", CALLS)
def test_trials_leave_no_trace(method):
    arguments = getattr(Arguments(LAYER, (2, 4, 4), torch.bfloat16, "cpu"), CALLS[method])()
    twins = tree_map_only(torch.Tensor, torch.clone, arguments)
    kernels, state = Kernels(), torch.get_rng_state()
    actual, expected = settle(
        lambda: (
            (getattr(AutotunedConv(kernels, kernels.tuner), method)(*arguments), arguments),
            (getattr(AtenConv(kernels.cpu), method)(*twins), twins),
        )
    )
    assert kernels.timed
    if method == "convolve":  # only the library returns its joined input
        actual, expected = arguments, twins
    assert_same_bits(*([x for x in tree_leaves(own) if torch.is_tensor(x)] for own in (actual, expected)))
    assert_same_bits(torch.get_rng_state(), state)


def test_an_overflowing_step_condemns_no_kernel():
    kernels, given = Kernels(), Arguments(LAYER, (2, 4, 4), torch.float16, "cpu")
    given.incoming[0].grad_out.fill_(torch.inf)
    settle(lambda: AutotunedConv(kernels, kernels.tuner).convolve_backward(*given.backward()))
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


@pytest.mark.usefixtures("deterministic")
def test_without_memory_for_the_check_a_deterministic_choice_stands(monkeypatch):
    def refuse(call):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trials, "sample", refuse)
    assert Kernels().call() == "first"


@pytest.mark.parametrize("stage", ["check", "timing"])
def test_a_sticky_error_in_a_trial_says_how_to_avoid_it(stage, monkeypatch):
    kernels = Kernels()

    def synchronize(device):
        if "second" in (kernels.timed if stage == "timing" else [kernels.ran]):
            raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.delenv("YOLO_KERNELS_STRICT")
    monkeypatch.setattr(trials, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match=r"(?s)second.*illegal memory.*YOLO_KERNELS_CONVOLUTIONS=cudnn"):
        kernels.chosen()


def test_an_earlier_error_is_not_blamed_on_a_trial(monkeypatch):
    def synchronize(device):
        raise RuntimeError("device-side assert triggered")

    monkeypatch.delenv("YOLO_KERNELS_STRICT")
    monkeypatch.setattr(trials, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match=r"^device-side assert triggered$"):
        Kernels().chosen()


def test_under_ddp_each_timing_starts_on_an_idle_device_and_is_not_stored(cache, monkeypatch):
    kernels, timed_by_each_wait = Kernels(), set()
    monkeypatch.setattr(trials, "synchronize", lambda device: timed_by_each_wait.add(len(kernels.timed)))
    monkeypatch.setattr(tuner.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(tuner.dist, "get_world_size", lambda: 2)
    assert kernels.chosen() == "second"
    assert timed_by_each_wait == {0, 1, 2, 3} and not cache.exists()


def test_work_runs_on_the_library_until_its_kernels_are_compiled(pool):
    kernels, before = Kernels(), provisional_calls()
    assert [kernels.call() for _ in range(3)] == ["library"] * 3
    assert len(pool.ordered) == 2 and not kernels.timed
    pool.wait()
    assert [kernels.call() for _ in range(3)] == ["second"] * 3
    assert provisional_calls() - before == 4  # the fourth ran the trials


def test_one_off_inference_compiles_no_convolution(pool):
    kernels = Kernels()
    assert {kernels.call(method="convolve") for _ in range(ONE_OFF_CALLS)} == {"library"}
    assert not pool.ordered


def test_the_backward_pass_is_tuned_once_the_forward_pass_is_final(pool):
    kernels, given = Kernels(), Arguments(LAYER, (2, 4, 4), torch.bfloat16, "cpu")
    convolver = AutotunedConv(kernels, kernels.tuner)

    def step():
        convolver.convolve_with_stats(*given.training())
        convolver.convolve_backward(*given.backward())

    step()
    assert {method for method, _ in pool.ordered} == {"convolve_with_stats"}
    settle(step)
    assert kernels.ran == "second" and len(pool.ordered) == 4


def test_with_stored_times_only_the_winner_is_compiled(pool):
    Kernels().chosen()
    pool.ordered.clear()
    assert Kernels().chosen() == "second"
    assert pool.ordered == [("convolve_with_stats", "second")]


def test_nothing_is_tried_or_loaded_in_a_capture(monkeypatch, pool):
    kernels = Kernels()
    kernels.chosen()
    with monkeypatch.context() as capture:
        capture.setattr(devices, "is_capturing", lambda device: True)
        capture.setattr(trials, "sample", None)
        assert [kernels.call(size) for size in [(2, 4, 5), (9, 4, 4)]] == ["second", "library"]
        kernels.loaded.clear()  # as when a new shape needs a kernel of its own
        assert kernels.call((2, 4, 6)) == "library"
    assert (len(kernels.timed), len(pool.ordered)) == (3, 2)
    assert kernels.chosen((9, 4, 4)) == "second"


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_follows_the_table_from_the_first_call(cache, pool):
    kernels, wide = Kernels(library=(0, 0)), Layer([Part(1024)], [Part(1024)])
    for _ in range(ONE_OFF_CALLS + 2):
        assert [kernels.call(), kernels.call(layer=wide)] == ["first", "library"]
        assert [kernels.call(method="convolve"), kernels.call(dtype=torch.float32)] == ["library"] * 2
    assert not (kernels.timed or pool.ordered or cache.exists())


# Each is the capability, multiprocessors, clock and memory clock in kHz, and bus width.
CARDS = {
    "T4": (75, 40, 1590000, 5001000, 256),
    "A100": (80, 108, 1410000, 1593000, 5120),
    "RTX 3060": (86, 28, 1777000, 7501000, 192),
    "RTX 4090": (89, 128, 2520000, 10501000, 384),
    "H100": (90, 132, 1980000, 2619000, 5120),
    "RTX 5090": (120, 170, 2407000, 14001000, 512),
    "of the future": (130, 200, 3000000, 14001000, 512),
    "with no clocks": (90, 132, 0, 0, 0),
}


@pytest.mark.parametrize(
    ("card", "favoured"),
    [
        ("T4", []),
        ("A100", ["1x1 of 128", "1x1 of 256"]),
        ("RTX 3060", ["1x1 of 128"]),
        ("RTX 4090", ["1x1 of 128", "1x1 of 256", "3x3 of 32"]),
        ("H100", ["1x1 of 128", "1x1 of 256", "1x1 of 512", "3x3/2 of 64"]),
        ("RTX 5090", ["1x1 of 128"]),
        ("of the future", []),
        ("with no clocks", []),
    ],
)
def test_the_table_follows_the_card(card, favoured, monkeypatch):
    capability, *numbers = CARDS[card]
    names = "multi_processor_count", "clock_rate", "memory_clock_rate", "memory_bus_width"
    properties = SimpleNamespace(**dict(zip(names, numbers, strict=True)))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(devices, "capability", lambda device: capability)
    monkeypatch.setattr(table, "ridge", lambda device: CARD_RIDGE(torch.device("cuda")))
    layers = {f"1x1 of {width}": Layer([Part(width)], [Part(width)]) for width in (128, 256, 512)}
    layers["3x3 of 32"] = Layer([Part(32)], [Part(32)], 3)
    layers["3x3/2 of 64"] = Layer([Part(64)], [Part(128)], 3, 2)
    calls = {
        name: Training(*Arguments(layer, (1, 2, 2), torch.float16, "cpu").training())
        for name, layer in layers.items()
    }
    assert [name for name, call in calls.items() if table.favours_triton(call)] == favoured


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
        monkeypatch.setattr(timings, "writing", refuse)  # permissions would not stop root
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
    settle(lambda: convolver.convolve(*given.inference()))
    _, joined = settle(lambda: convolver.convolve_with_stats(*given.training()))
    settle(lambda: convolver.convolve_backward(*given.backward(joined)))
    assert len(timed) == 3 * 3


@pytest.mark.gpu
def test_measuring_on_a_gpu(cache, monkeypatch):
    monkeypatch.setattr(compiler, "pool", compiler.client.pool)
    if devices.capability(torch.device("cuda")) < 80:
        pytest.skip("this GPU's convolutions are cuDNN's")
    convolver = AutotunedConv(loading.triton().kernels, Tuner(trials.time_on_gpu))
    given = Arguments(Layer([Part(32)], [Part(64)], 3, 2), (8, 320, 320), torch.float16, "cuda")
    calls = {method: getattr(given, name)() for method, name in CALLS.items()}
    state = torch.cuda.get_rng_state()
    passes = []
    settle(lambda: passes.append([getattr(convolver, method)(*calls[method]) and None for method in calls]))
    assert_same_bits(torch.cuda.get_rng_state(), state)
    assert given.statistics[0].running.batches == len(passes)
    assert [len(json.loads(path.read_text())["times"]) > 1 for path in cache.rglob("*.json")] == [True] * 3


def test_a_record_of_the_first_release_is_read(cache):
    """Its subject names that release's kernels, so today's calls never look for it."""
    subject = "NVIDIA H100 x132 ('2.11.0', 91000, '3.6.0 0123456789abcdef') ('convolve', torch.float16)"
    record = {"version": 1, "subject": subject, "times": {"cuDNN": {"gpu": 2e-05, "host": 3e-05}}}
    (cache / "convolutions").mkdir(parents=True)
    name = hashlib.sha256(subject.encode()).hexdigest()[:32]
    (cache / "convolutions" / f"{name}.json").write_text(json.dumps(record))
    assert timings.read(subject, ["cuDNN"]) == {"cuDNN": Times(2e-05, 3e-05)}
    assert Kernels().chosen() == "second"
