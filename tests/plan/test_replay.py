"""A replayed pass must do exactly what running it would."""

import pytest
import torch

import yolo_kernels as yk
from tests import stub_gpu
from tests.plan.networks import assert_matches, copy_of, outcome, pyramid
from yolo_kernels.conv.autotune import backend
from yolo_kernels.kernels.allocation import empty_like
from yolo_kernels.kernels.recording import recording
from yolo_kernels.plan import replay
from yolo_kernels.plan.replay import Replayer
from yolo_kernels.plan.steps import Convolve

RECORDED = replay.PLAIN_RUNS + 1
A, B, OUT = ("a", 0), ("b", 0), ("out", 0)


class Counted:
    """A function behind a `Replayer`, which counts the calls that were not replayed."""

    def __init__(self, function):
        self.function, self.runs, self.replayer = function, 0, Replayer(torch.device("cpu"))

    def _run(self, given):
        self.runs += 1
        return {OUT: self.function(given[A], given[B])}

    def __call__(self, a, b, signature=()):
        return self.replayer(signature, self._run, {A: a, B: b})[OUT]


def difference(a, b):
    out = empty_like(a).copy_(a)
    for part, own in zip(out.chunk(2), b.chunk(2), strict=True):
        part.sub_(own, alpha=2)
    return out


def test_two_names_for_one_tensor_while_recording_may_be_two_tensors_later():
    function, a, b = Counted(difference), torch.rand(4), torch.rand(4)
    for _ in range(RECORDED):
        function(a, a)
    first, second = function(a, b), function(b, a)
    torch.testing.assert_close((first, second), (a - 2 * b, b - 2 * a))
    assert function.runs == RECORDED
    function(a, b, "another signature")
    assert function.runs == RECORDED + 1


def test_it_records_while_torch_functions_are_disabled():
    function = Counted(difference)
    with torch._C.DisableTorchFunction():
        for _ in range(RECORDED + 1):
            a, b = torch.rand(2, 4)
            torch.testing.assert_close(function(a, b), a - 2 * b)
    assert function.runs == RECORDED


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize("body", [lambda a, b: a * b.sum().item(), lambda a, _: a + OUTSIDE])
def test_values_and_unknown_tensors_are_never_recorded(body):
    function = Counted(body)
    for _ in range(RECORDED + 2):
        a, b = torch.rand(2, 4)
        torch.testing.assert_close(function(a, b), body(a, b))
    assert function.runs == RECORDED + 2


def test_nothing_is_recorded_while_the_autotuner_may_change_its_mind(monkeypatch):
    def undecided(a, b):
        if function.runs <= 5:
            monkeypatch.setattr(backend, "_provisional_calls", backend.provisional_calls() + 1)
        return a + b

    function = Counted(undecided)
    for _ in range(12):
        function(*torch.rand(2, 4))
    assert function.runs == 5 + RECORDED


class Launch:
    """Stands in for a compiled Triton kernel, and notes the addresses that it is given."""

    is_interpreted = False

    def __init__(self):
        self.addresses = []

    def __call__(self, first, rest):
        if listener := recording.get():
            return listener.launch(self, (first, rest))
        self.addresses.append((first.data_ptr(), (rest[0].data_ptr(), None)))

    def runner(self, *_):
        return lambda stream, *addresses: self.addresses.append(addresses)


def test_a_launch_gets_the_addresses_of_views_unless_their_alignment_has_changed():
    def launching(a, b):
        out = empty_like(a)
        launch(out[4:][2:], (b.view(2, 4)[1], None))
        return out

    launch, function, values = Launch(), Counted(launching), torch.rand(64)
    for start, runs in [(0, 1), (8, 2), (16, 3), (24, 3), (33, 4), (40, 4)]:
        b = values[start : start + 8]
        out = function(values[:8], b)
        assert launch.addresses[-1] == (out.data_ptr() + 24, (b.data_ptr() + 16, None))
        assert function.runs == runs
    assert len(launch.addresses) == 6


def test_temporaries_that_only_launches_use_share_one_allocation():
    def launching(a, b):
        first, second = empty_like(a), empty_like(b)
        launch(first, (second[2:][1:], None))
        launch(second, (first[1:], None))
        return a

    launch, function = Launch(), Counted(launching)
    for _ in range(RECORDED + 1):
        function(torch.rand(200), torch.rand(8))
    first = launch.addresses[-2][0]
    assert launch.addresses[-2:] == [(first, (first + 1024 + 12, None)), (first + 1024, (first + 4, None))]


@pytest.mark.parametrize("norm", ["train", "eval"])
def test_a_replayed_plan_sees_new_weights_and_inputs(monkeypatch, norm):
    net = pyramid(norm=norm, bias=True)
    with torch.set_grad_enabled(norm == "train"):
        for _ in range(RECORDED):
            outcome(net.fused, net, net.inputs())
        for rule in ("forward", "backward", "infer"):
            monkeypatch.delattr(Convolve, rule)
        for x in net.state.values():
            x.data.mul_(2)
        inputs = net.inputs()
        assert_matches(outcome(net.fused, net, inputs), outcome(net.plain, net, inputs, torch.float64))


@pytest.mark.stub_gpu
def test_on_cuda_a_replay_makes_the_same_launches_and_fills_nothing(monkeypatch, request):
    def step():
        with stub_gpu.counting() as counts:
            with torch.autocast("cuda"):
                outputs = net.fused(inputs, state)
            torch.autograd.grad(outputs, weights, [x.detach() for x in outputs])
        return counts

    net = pyramid()
    state, inputs = (
        {name: copy_of(x, device="cuda") for name, x in net.state.items()},
        [net.inputs()[0].cuda()],
    )
    weights = [x for x in state.values() if x.requires_grad]
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    expected, *_ = backend.settle(step), *(step() for _ in range(RECORDED))
    for rule in ("forward", "backward"):
        monkeypatch.delattr(Convolve, rule)
    replayed = step()
    assert replayed.kernels == expected.kernels and any("convolve" in name for name in expected.kernels)
    assert replayed.fills == replayed.waits == 0


@pytest.mark.stub_gpu
def test_batched_gradients_on_cuda():
    block, x = yk.patch(yk.models.C3(8, 8).cuda()), torch.empty(2, 8, 16, 16, device="cuda")
    weight, batch = block.cv1.conv.weight, torch.ones(3, device="cuda")
    (gradients,) = torch.autograd.grad(block(x).sum(), weight, batch, is_grads_batched=True)
    assert gradients.shape == (3, *weight.shape)
