"""A plan inside autograd: all that works with PyTorch's own operators must work with it."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from tests.plan.networks import Network, assert_matches, c2f, c3, loss_of, outcome, pyramid
from tests.support.backends import cpu_calls
from tests.support.tensors import assert_same_bits

RECOMPUTE = pytest.mark.parametrize("recompute", [False, True])


def compare(net, use, tolerance=1e-4, recompute=False):
    """`use(function, inputs, state)` must give the same outputs, gradients and state either way."""
    inputs = net.inputs(requires_grad=True)
    actual = outcome(lambda *own: use(lambda *args: net.fused(*args, recompute), *own), net, inputs)
    assert_matches(actual, outcome(lambda *own: use(net.plain, *own), net, inputs, torch.float64), tolerance)


def weights_of(state):
    return [x for x in state.values() if x.requires_grad]


@RECOMPUTE
def test_backward_twice_and_in_part(recompute):
    net = pyramid()
    outputs, weights = net.fused(net.inputs(), recompute=recompute), weights_of(net.state)
    loss = loss_of(outputs)
    (late,) = grad(loss, weights[-1], retain_graph=True)
    shallow = grad(outputs[0].sum(), weights, retain_graph=True, allow_unused=True)
    first = grad(loss, weights, retain_graph=True)
    assert_same_bits(grad(loss, weights), first)
    assert_same_bits(late, first[-1])
    assert shallow[0].any() and shallow[-1] is None
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_two_forward_passes_before_one_backward():
    compare(pyramid(), lambda function, x, state: function(x, state) + function([x[0].flip(3) / 2], state))


def test_running_statistics_that_move_between_an_evaluation_and_its_backward():
    net = pyramid(norm="eval")
    inputs, weights = net.inputs(), weights_of(net.state)
    expected, loss = grad(loss_of(net.fused(inputs)), weights), loss_of(net.fused(inputs))
    for name, x in net.state.items():
        if "running" in name:
            x.add_(1)
    for create_graph in (True, False):
        torch.testing.assert_close(
            grad(loss, weights, create_graph=create_graph), expected, rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_weight_that_changes_before_backward_is_refused(create_graph):
    net = pyramid()
    outputs = net.fused(net.inputs())
    net.state["0.weight"].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(loss_of(outputs), weights_of(net.state), create_graph=create_graph)


def test_a_weight_that_is_replaced_before_a_replayed_backward_is_refused():
    net = pyramid()
    for _ in range(4):
        loss_of(net.fused(net.inputs())).backward()
    outputs = net.fused(net.inputs())
    net.state["1.weight"].data = torch.ones(3)
    with pytest.raises(RuntimeError, match="replaced between forward and backward"):
        loss_of(outputs).backward()


@RECOMPUTE
def test_a_hook_that_hands_saved_tensors_back_in_another_layout(recompute):
    def scattered(x):
        return torch.stack([x, x], -1)[..., 0]

    net = pyramid()
    for change in (torch.clone, torch.clone, torch.clone, torch.clone, scattered):  # so it is replayed first

        def use(function, inputs, state, change=change):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: change(x.detach()), lambda x: x):
                return function(inputs, state)

        compare(net, use, recompute=recompute)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    def use(function, inputs, state):
        return checkpoint(lambda x: tuple(function([x], state)), inputs[0], use_reentrant=use_reentrant)

    compare(pyramid(norm="eval"), use)


def test_a_second_derivative_under_checkpointing():
    def use(function, inputs, state):
        outputs = checkpoint(lambda x: tuple(function([x], state)), inputs[0], use_reentrant=False)
        return grad(loss_of(outputs), inputs, create_graph=True)

    compare(pyramid(norm="eval"), use, 1e-3)


@pytest.mark.parametrize("norm", ["train", "eval"])
def test_batched_gradients(norm):
    def use(function, inputs, state):
        picked, leaves = function(inputs, state)[1][0, :3, 0, 0], [*inputs, *weights_of(state)]
        rows = torch.eye(3, dtype=picked.dtype)
        legacy = grad(picked, leaves, rows, retain_graph=True, is_grads_batched=True)
        mapped = torch.vmap(lambda row: grad(picked, leaves, row, retain_graph=True))(rows)
        return [torch.cat([x.flatten(1) for x in own], 1) for own in (legacy, mapped)]

    compare(pyramid(norm=norm), use)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_gradients_have_the_layouts_of_their_tensors(layout, autocast, create_graph):
    net = pyramid()
    leaves = [*net.inputs(requires_grad=True), *weights_of(net.state)]
    for x in leaves:
        x.data = x.to(memory_format=layout) if x.dim() == 4 else x.data
    with torch.autocast("cpu", enabled=autocast):
        outputs = net.fused(leaves[:1])
    for x, gradient in zip(leaves, grad(loss_of(outputs), leaves, create_graph=create_graph), strict=True):
        assert gradient.dtype == x.dtype
        assert gradient.is_contiguous(memory_format=layout if x.dim() == 4 else torch.contiguous_format)
        assert create_graph or gradient.stride() == x.stride()


def test_inputs_and_outputs_may_change_their_layout_before_backward():
    def use(function, inputs, state):
        x = inputs[0].contiguous(memory_format=torch.channels_last)
        x.register_hook(lambda gradient: gradient.view(-1).view(x.shape))
        outputs = function([x], state)
        for own in (x, *outputs):
            own.data = own.contiguous()
        return outputs

    net = pyramid()
    for _ in range(4):
        net.fused([net.inputs()[0].contiguous(memory_format=torch.channels_last).requires_grad_()])[
            1
        ].sum().backward()
    inputs = net.inputs(requires_grad=True)
    actual = outcome(lambda *own: use(net.fused, *own), net, inputs)
    assert_matches(actual, outcome(net.plain, net, inputs, torch.float64))


def two_heads(shares_input):
    net = Network()
    first = net.input(8)
    second = first if shares_input else net.input(8)
    return net.finish(c3(net, net.conv(first, 8), 8), c3(net, net.conv(second, 8), 8))


@pytest.mark.parametrize("shares_input", [False, True])
def test_each_head_runs_backward_on_its_own(shares_input):
    """Then an optimiser changes the first head's weights, which the second does not depend on."""

    def use(function, inputs, state):
        first, second = function(inputs if shares_input else [x.exp() for x in inputs], state)
        loss_of([first]).backward()
        used = [x for x in weights_of(state) if x.grad is not None]
        assert len(used) == len(weights_of(state)) / 2
        for x in used:
            x.detach().mul_(2)
        return [second]

    compare(two_heads(shares_input), use)


def test_gradients_arrive_while_backward_is_still_running():
    net, progress = pyramid(), []
    with cpu_calls() as calls:
        weights_of(net.state)[-1].register_hook(lambda _: progress.append(len(calls)))
        loss = loss_of(net.fused(net.inputs()))
        calls.clear()
        loss.backward()
    assert progress[0] < len(calls) / 2


def test_statistics_move_without_gradients():
    net = pyramid(bias=True)
    with torch.no_grad():
        compare(net, lambda function, inputs, state: function(inputs, state))


@pytest.mark.parametrize("create_graph", [False, True])
def test_activations_are_freed_without_the_garbage_collector(create_graph):
    net, kept = pyramid(), []

    def pack(tensor):
        kept.append(weakref.ref(alias := tensor.detach()))
        return alias

    gc.disable()
    try:
        for _ in range(4):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda alias: alias):
                loss = net.fused(net.inputs())[0].sum()
            grad(loss, net.state["0.kernel"], retain_graph=True, create_graph=create_graph)
            del loss
            assert kept and all(reference() is None for reference in kept)
    finally:
        gc.enable()


def test_half_precision_is_as_accurate_as_pytorch(layer_device):
    net = pyramid(bias=True)
    inputs = net.inputs()
    expected, errors = outcome(net.plain, net, inputs, torch.float64), []
    names = [name for name, x in expected.items() if x is not None and x.abs().max() > 1e-6]
    for function in (net.fused, net.plain):
        with torch.autocast(layer_device.type, torch.float16):
            actual = outcome(function, net, inputs, device=layer_device)
        assert actual["output 0"].dtype == torch.float16
        errors.append(
            max(
                (actual[name].cpu() - expected[name]).double().norm() / expected[name].double().norm()
                for name in names
            )
        )
    assert errors[0] < 2 * errors[1]


def test_a_trunk_that_two_heads_share_runs_backward_only_once():
    net = pyramid()
    fine, coarse = net.fused(net.inputs())
    fine.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        coarse.sum().backward()


def test_a_branch_that_is_sliced_away_gets_zeros_and_one_that_is_never_read_gets_none():
    net = Network()
    x = net.input(8)
    kept, sliced, _ = (net.conv(x, 8) for _ in range(3))
    compare(net.finish(net.slice(net.cat(kept, sliced), 0, 8)), lambda function, *own: function(*own))


def test_the_input_of_a_frozen_convolution_may_be_changed_before_backward():
    def use(function, inputs, state):
        x = inputs[0].detach().contiguous(memory_format=torch.channels_last)
        outputs = function([x], state)
        x.zero_()
        return outputs

    net = Network()
    net.finish(net.conv(net.input(8), 8)).state["0.kernel"].requires_grad_(False)
    compare(net, use)


def test_sync_batch_norm_takes_one_collective_for_each_layer_and_direction(tmp_path, monkeypatch):
    """With one rank it equals BatchNorm. Slicing a layer must not change the collectives."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "rendezvous").as_uri(), world_size=1, rank=0)
    try:
        net = Network()
        net.finish(net.normalize(c2f(net, net.input(8), 16, bias=True))).process_group = dist.group.WORLD
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            for _ in range(4):
                compare(net, lambda function, *own: function(*own))
        assert all_reduce.call_count == 4 * 5 * 2
    finally:
        dist.destroy_process_group()
