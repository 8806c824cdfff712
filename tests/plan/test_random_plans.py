"""Plans of any wiring against plain PyTorch in float64, in every way that a plan can run."""

import functools
import pickle

import pytest
import torch

from tests.plan.networks import assert_matches, outcome, pyramid, random_network
from tests.support.backends import cpu_calls
from tests.support.strategies import SOAK
from tests.support.tensors import assert_same_bits
from yolo_kernels.plan import replay
from yolo_kernels.plan.frozen.frozen_plan import FrozenPlan
from yolo_kernels.plan.passes.reference import evaluate

SEEDS = pytest.mark.parametrize("seed", range(30 * (SOAK or 1)))
CONSTANT = "eval", None


def inputs_for(net, seed):
    layout = torch.channels_last if seed % 2 else torch.contiguous_format
    return [x.contiguous(memory_format=layout).requires_grad_(seed % 4 < 2) for x in net.inputs()]


def exact(net, inputs, **options):
    return outcome(net.plain, net, inputs, torch.float64, **options)


def recorded_and_replayed(function):
    """The results of the first call, and of the first that is replayed. They must have the same bits."""
    first, *_, replayed = (function() for _ in range(replay.PLAIN_RUNS + 2))
    assert_same_bits(replayed, first)
    return replayed


@SEEDS
def test_training(seed):
    net = random_network(seed)
    inputs, function = inputs_for(net, seed), functools.partial(net.fused, recompute=seed % 5 < 2)
    with cpu_calls() as calls:
        actual = recorded_and_replayed(lambda: outcome(function, net, inputs))
    expected = exact(net, inputs)
    assert_matches(actual, expected)
    assert "convolve" in calls or "convolve_with_stats" in calls
    outputs = [name for name in actual if name.startswith("output")]
    assert [actual[name].requires_grad for name in outputs] == [
        expected[name].requires_grad for name in outputs
    ]


@SEEDS
def test_inference_frozen_and_reference(seed):
    net = random_network(seed, CONSTANT)
    inputs, frozen = inputs_for(net, seed), pickle.loads(pickle.dumps(FrozenPlan(net.plan, net.params())))
    with torch.no_grad():
        expected = dict(enumerate(net.plain([x.double() for x in inputs], _doubled(net.state))))
        for outputs in (recorded_and_replayed(lambda: net.fused(inputs)), frozen(inputs)):
            assert_matches(dict(enumerate(outputs)), expected)
            assert all(x.is_contiguous(memory_format=torch.channels_last) for x in outputs)
            assert len({x.untyped_storage().data_ptr() for x in outputs + inputs}) == len(outputs + inputs)
        assert_matches(dict(enumerate(evaluate(frozen.plan, frozen.params, inputs))), expected)


def _doubled(state):
    return {name: x.double() for name, x in state.items()}


@SEEDS
def test_a_gradient_penalty(seed):
    """It differentiates twice, and the running statistics must still move only once."""
    net = random_network(seed, size=9)
    inputs = [x.requires_grad_() for x in inputs_for(net, seed)]

    def penalized(function):
        def run(inputs, state):
            outputs = function(inputs, state)
            leaves = [x for x in (*inputs, *state.values()) if x.requires_grad]
            total = sum(x.sin().sum() for x in outputs)
            found = torch.autograd.grad(total, leaves, create_graph=True, allow_unused=True)
            return [total, sum(x.square().sum() for x in found if x is not None)]

        return run

    fused = functools.partial(net.fused, recompute=seed % 5 < 2)
    actual, expected = (
        outcome(penalized(function), net, inputs, dtype, loss=sum)
        for function, dtype in ((fused, None), (net.plain, torch.float64))
    )
    assert_matches(actual, expected, 2e-3)


@SEEDS
def test_outputs_and_inputs_may_be_changed_wherever_pytorch_allows_it(seed):
    net = random_network(seed, size=7)
    inputs = inputs_for(net, seed + 1)
    for place in range(len(net.output_nodes) + len(inputs)):

        def changing(function, inputs, state, place=place):
            inputs = [x.clone() for x in inputs]
            outputs = function(inputs, state)
            loss = sum(x.sin().sum() for x in [y.clone() for y in outputs])
            (outputs + inputs)[place].detach().add_(1)
            return [loss]

        try:
            expected = outcome(functools.partial(changing, net.plain), net, inputs, torch.float64)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert_matches(outcome(functools.partial(changing, net.fused), net, inputs), expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_every_back_end_trains(layer_device, recompute):
    net = pyramid()
    inputs = net.inputs(requires_grad=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = outcome(functools.partial(net.fused, recompute=recompute), net, inputs, device=layer_device)
    assert_matches(actual, exact(net, inputs))


def test_every_back_end_infers(layer_device):
    net = pyramid(norm="eval", bias=True)
    inputs = net.inputs()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches(outcome(net.fused, net, inputs, device=layer_device), exact(net, inputs))
