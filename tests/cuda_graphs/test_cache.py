"""GraphCache against plain calls of the same function, on the stand-in for CUDA graphs and on a GPU."""

import collections
import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import fake_graphs as fake
from tests.support.twins import assert_agree
from yolo_kernels.cuda_graphs import cache as limits
from yolo_kernels.cuda_graphs import verification
from yolo_kernels.cuda_graphs.cache import GraphCache
from yolo_kernels.runtime import fallback


def block(inputs, state):
    """Its second result is the only reader of `gain`, and each call changes what the next computes."""
    weight, scale, mean, variance, count, gain, _ = state
    y = F.silu(F.batch_norm(F.conv2d(inputs[0], weight), mean, variance, scale, None, True))
    factor = 1 + 0.1 * count
    count.add_(1)
    return [y * factor, (y * gain).square().sum((2, 3)), y.argmax(1)]


class Caller:
    """Calls `block` on its own state, through a cache or directly."""

    def __init__(self, device, is_graphed):
        self.cache, self.function = GraphCache() if is_graphed else None, block
        generator = torch.Generator().manual_seed(0)
        shapes = (4, 3, 3, 3), (4,), (1,)
        self.parameters = [
            nn.Parameter(torch.randn(shape, generator=generator).to(device)) for shape in shapes
        ]
        self.buffers = [torch.zeros(4).to(device), torch.ones(4).to(device), torch.tensor(0).to(device)]

    def __call__(self, x, key=None, position=0):
        state = [*self.parameters[:2], *self.buffers, self.parameters[2], None]
        return self.cache(self.function, [x], state, key, position) if self.cache else block([x], state)

    def loss(self, x, **options):
        first, second, _ = self(x, **options)
        return first.sin().sum() + second.mean()

    def step(self, x, **options):
        self.loss(x, **options).backward()

    def take_gradients(self):
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return gradients


class Pair:
    def __init__(self, device):
        self.device = device
        self.graphed, self.eager = self.both = Caller(device, True), Caller(device, False)

    def images(self, side=6):
        return torch.randn(2, 3, side, side).to(self.device)

    def compare(self, action, side=6, keep_gradients=False):
        """Runs `action(caller, images)` on both, and returns whether the latest call was replayed."""
        x, results = self.images(side), []
        for caller in self.both:
            result = action(caller, x.clone())
            gradients = [p.grad for p in caller.parameters] if keep_gradients else caller.take_gradients()
            results.append((result, gradients, caller.buffers))
        assert_agree(*results, self.device, is_half=torch.is_autocast_enabled(self.device.type))
        return self.graphed.cache.obstacle is None

    def steps(self, count, **options):
        return [self.compare(Caller.step, **options) for _ in range(count)]

    def infer(self, *sides):
        with torch.no_grad():
            return [self.compare(Caller.__call__, side) for side in sides]


@pytest.fixture
def pair(graphs):
    return Pair(graphs.device)


@pytest.fixture
def warm(pair):
    assert pair.steps(2) == [False, True]
    return pair


def test_the_check_of_a_training_graph_leaves_no_trace(pair, graphs):
    generator = torch.cuda if graphs.device.type == "cuda" else torch
    x, before = pair.images(), generator.get_rng_state()
    for caller in pair.both * 3:
        caller.step(x)
    assert torch.equal(before, generator.get_rng_state())
    assert pair.graphed.buffers[2] == 3 and pair.graphed.buffers[2]._version == 3
    assert pair.steps(1) == [True]
    assert (graphs.captures, graphs.replays) == (2, 2 + 2 * 3)


def test_inference_results_outlive_later_replays(pair, graphs):
    inputs = [pair.images(side) for side in [9, 6] * 4]
    with torch.no_grad():
        assert_agree(*([caller(x) for x in inputs] for caller in pair.both))
    assert (graphs.captures, graphs.replays) == (2, 2 + 4)
    with torch.inference_mode():
        assert pair.compare(Caller.__call__) and pair.graphed(inputs[0])[0].is_inference()


def test_a_graph_captured_in_inference_mode_serves_outside_it(pair):
    with torch.inference_mode():
        assert [pair.compare(Caller.__call__) for _ in range(3)] == [False, False, True]
    assert pair.infer(6) == [True]


def test_keys_layouts_and_autocast_have_graphs_of_their_own(warm):
    assert [warm.compare(lambda caller, x: caller.step(x, key=1)) for _ in range(2)] == [False, True]
    assert [warm.compare(lambda caller, x: caller.step(x.mT)) for _ in range(2)] == [False, True]
    with torch.autocast(warm.device.type, torch.bfloat16):
        assert warm.steps(3) == [False, True, True]
    assert warm.steps(1) == [True]


def test_weights_that_change_in_place_are_read_under_autocast(pair):
    for _ in range(4):
        with torch.autocast(pair.device.type, torch.bfloat16):
            is_replayed = pair.compare(Caller.step)
        for caller in pair.both:
            caller.parameters[0].data.add_(0.3)
    assert is_replayed


@pytest.mark.parametrize(
    "change",
    [
        lambda caller: setattr(caller.parameters[0], "data", caller.parameters[0].data * 2),
        lambda caller: setattr(caller.parameters[0], "data", caller.parameters[0].data.mT),
        lambda caller: caller.parameters[1].requires_grad_(False),
        lambda caller: caller.buffers.__setitem__(0, caller.buffers[0] + 1),
    ],
)
def test_state_that_is_replaced_is_noticed(warm, change):
    for caller in warm.both:
        change(caller)
    assert warm.steps(2) == [False, True]


def test_chained_positions_pass_gradients_to_their_inputs(pair):
    def two_stretches(caller, x):
        middle = caller(x.requires_grad_(), position=0)
        (caller.loss(middle[0][:, :3].contiguous(), position=1) + middle[1].sum()).backward()
        return x.grad

    for caller in pair.both:  # stock's BatchNorm would object to a second update before the backward pass
        caller.buffers[:2] = [buffer.data for buffer in caller.buffers[:2]]
    assert [pair.compare(two_stretches) for _ in range(3)] == [False, True, True]


def twice(caller, x):
    loss = caller.loss(x)
    loss.backward(retain_graph=True)
    (3 * loss).backward()


def one_output_at_a_time(caller, x):
    first, second, _ = caller(x)
    first.square().sum().backward(retain_graph=True)
    second.sum().backward()


def gradient_penalty(caller, x):
    """Its terms are added in another order, so each gradient is compared relative to its length."""
    gradients = torch.autograd.grad(caller.loss(x), caller.parameters, create_graph=True)
    sum(gradient.square().sum() for gradient in gradients).backward()
    return [(gradient.norm(), 1 + gradient / gradient.norm()) for gradient in caller.take_gradients()]


def batched_gradients(caller, x):
    _, second, _ = caller(x)
    rows = torch.eye(8, device=x.device).view(8, 2, 4)
    return torch.autograd.grad(second, caller.parameters, rows, is_grads_batched=True)


def unused_output(caller, x):
    caller(x)[0].square().sum().backward()
    assert caller.parameters[2].grad is None


def some_leaves(caller, x):
    caller.step(x)
    taken = torch.autograd.grad(caller.loss(x), caller.parameters[:2])
    caller.loss(x).backward(inputs=caller.parameters[1:])
    return taken


def two_forwards(order):
    def action(caller, x):
        for loss in [caller.loss(x), caller.loss(x + 1)][::order]:
            loss.backward()

    return action


def two_losses_on_top_of_earlier_gradients(caller, x):
    caller.step(x)
    (caller.loss(x * 2) + caller.loss(x + 1) + caller.parameters[0].square().sum()).backward()


def dropped_result(caller, x):
    caller(x)


def outputs_modified_in_place(caller, x):
    first, second, _ = caller(x)
    (first.mul_(2).sin().sum() + second.add_(1).sum()).backward()


def saved_tensor_hooks(caller, x):
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: packed.append(0) or x.half(), lambda x: x.float()
    ):
        caller.step(x)
    return len(packed)


def on_another_thread(caller, x):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(caller.loss(x).backward).result()


@pytest.mark.parametrize(
    "action",
    [
        twice,
        one_output_at_a_time,
        gradient_penalty,
        batched_gradients,
        unused_output,
        some_leaves,
        two_forwards(1),
        two_forwards(-1),
        two_losses_on_top_of_earlier_gradients,
        dropped_result,
        outputs_modified_in_place,
        saved_tensor_hooks,
        on_another_thread,
    ],
)
def test_what_works_eagerly_works_partway_through_a_run(warm, action):
    warm.compare(action)
    assert warm.steps(3)[-1]


def test_a_loss_that_always_leaves_an_output_out_is_replayed(pair, graphs):
    assert [pair.compare(unused_output) for _ in range(3)] == [False, True, True]
    assert graphs.replays == 2 + 2 * 2


def test_memory_that_is_taken_back_between_the_passes(warm, graphs):
    def action(caller, x):
        loss = caller.loss(x)
        graphs.empty_cache()
        loss.backward()

    assert warm.compare(action)
    assert warm.steps(2) == [False, True]
    graphs.empty_cache()
    assert warm.steps(2) == [False, True]


def test_misuse_raises_as_it_does_eagerly(warm):
    for caller in warm.both:
        loss = caller(warm.images())[1].sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        loss = caller.loss(warm.images())
        with torch.no_grad():
            caller.parameters[0].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_gradients_accumulate_in_the_same_tensors(warm):
    warm.steps(1, keep_gradients=True)
    held = [parameter.grad for parameter in warm.graphed.parameters]
    assert all(warm.steps(3, keep_gradients=True))
    assert all(
        parameter.grad is total for parameter, total in zip(warm.graphed.parameters, held, strict=True)
    )


def test_gradients_have_their_parameters_strides_and_outlive_later_steps(pair):
    for caller in pair.both:
        caller.parameters[0].data = caller.parameters[0].data.contiguous(memory_format=torch.channels_last)
    inputs = [pair.images() for _ in range(4)]
    kept = [[torch.autograd.grad(caller.loss(x), caller.parameters) for x in inputs] for caller in pair.both]
    assert pair.graphed.cache.obstacle is None
    torch.testing.assert_close(*kept, rtol=1e-3, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_on_parameters_fire_once_a_step(pair, register):
    seen = {caller: [] for caller in pair.both}
    for caller, values in seen.items():
        getattr(caller.parameters[0], register)(lambda x, values=values: values.append(x.detach().clone()))
    assert pair.steps(4, keep_gradients=True) == [False, True, True, True]
    assert_agree(*seen.values())


def test_a_hook_on_a_parameters_accumulator_sees_each_gradient(pair):
    accumulators = [torch.autograd.graph.get_gradient_edge(caller.parameters[0]).node for caller in pair.both]
    for accumulator in accumulators:
        accumulator.register_prehook(lambda gradients: (gradients[0].clamp(-1, 1),))
    assert pair.steps(4, keep_gradients=True) == [False, True, True, True]


def test_threads_on_their_own_streams(graphs):
    def work(inputs, _):
        return [F.max_pool2d(inputs[0] * 2, 3)]

    cache, inputs = GraphCache(), [torch.randn(2, 8, side, side).to(graphs.device) for side in [8, 7, 6] * 12]
    streams = torch.get_device_module(graphs.device)
    streams.synchronize()

    def call(x):
        with streams.stream(streams.Stream()):
            return cache(work, [x], [], work, 0)

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(call, inputs))
    streams.synchronize()
    assert_agree(results, [work([x], []) for x in inputs])
    assert graphs.replays >= 12


def wrong_output(inputs, state):
    first, *rest = block(inputs, state)
    return [first * 1.05 if fake._thread.recorder else first, *rest]


def wrong_gradient(inputs, state):
    """Only the smallest parameter's is wrong."""
    *rest, gain, _ = state
    return block(inputs, [*rest, gain * 2 - gain.detach() if fake._thread.recorder else gain, None])


def wrong_statistics(inputs, state):
    weight, scale, mean, *rest = state
    return block(inputs, [weight, scale, mean.clone() if fake._thread.recorder else mean, *rest])


def failing(inputs, state):
    outputs = block(inputs, state)
    if fake._thread.recorder:
        raise RuntimeError("operation not permitted\nCompile with TORCH_USE_CUDA_DSA")
    return outputs


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (wrong_output, "the outputs of a graph's first replay differed"),
        (wrong_gradient, "the gradients of a graph's first replay differed"),
        (wrong_statistics, "the buffers of a graph's first replay differed"),
        (failing, "a capture failed (operation not permitted)"),
    ],
)
def test_a_graph_that_fails_or_disagrees_gives_one_warning(fake_graphs, monkeypatch, function, reason):
    monkeypatch.delenv("YOLO_KERNELS_STRICT")
    monkeypatch.setattr(fallback, "_reported", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for pair in (Pair(fake_graphs.device), Pair(fake_graphs.device)):
            pair.graphed.function = function
            assert pair.steps(4) == [False] * 4
            assert pair.graphed.cache.has_given_up
    assert [reason in str(warning.message) for warning in caught] == [True]


def test_results_that_overflow_prove_nothing(pair):
    pair.steps(1)
    assert not pair.compare(lambda caller, x: caller.step(x * float("inf")))
    assert "not finite" in pair.graphed.cache.obstacle and not pair.graphed.cache.has_given_up


def test_a_function_that_draws_random_numbers_stays_eager(graphs):
    cache, x = GraphCache(), torch.ones(9, device=graphs.device)
    torch.manual_seed(1)
    results = [cache(lambda inputs, _: [F.dropout(inputs[0])], [x], [], None, 0)[0] for _ in range(5)]
    torch.manual_seed(1)
    assert_agree(results, [F.dropout(x) for _ in range(5)])
    assert not graphs.captures


def test_nothing_is_captured_while_convolutions_are_provisional(pair, monkeypatch):
    calls = [0]
    for module in (limits, verification):
        monkeypatch.setattr(module, "provisional_calls", lambda: calls[0])
    hook = pair.graphed.parameters[0].register_hook(lambda _: calls.__setitem__(0, calls[0] + 1))
    assert pair.steps(3) == [False] * 3
    hook.remove()
    assert pair.steps(2) == [False, True]


def test_shapes_that_keep_changing_cost_few_captures(pair, graphs):
    pair.infer(*range(4, 24), *range(4, 24))
    assert graphs.captures == 0
    pair.infer(*range(4, 24))
    assert graphs.captures < 10


def test_a_loop_that_always_needs_recomputing_goes_eager(warm):
    replayed = [warm.compare(twice) for _ in range(40)]
    assert replayed[0] and sum(replayed[-15:]) <= 1


def test_the_least_recently_used_graph_makes_way(pair, monkeypatch):
    monkeypatch.setattr(limits, "MOST_GRAPHS", 2)
    assert pair.infer(9, 9, 9, 8, 8, 8, 9, 7, 7, 7) == [False, False, True] * 2 + [True, False, False, True]
    assert pair.infer(9, 7, 8) == [True, True, False]


def test_graphs_can_be_turned_off(warm, monkeypatch):
    monkeypatch.setenv("YOLO_KERNELS_GRAPHS", "0")
    assert warm.steps(2) == [False, False]


def test_copies_hold_nothing_of_ours(warm):
    assert copy.deepcopy(warm.graphed.cache) == collections.OrderedDict()
    assert b"yolo_kernels" not in pickle.dumps(warm.graphed.cache)
