"""Plans under autocast on the CPU, against stock PyTorch under autocast and against float64."""

import copy

import pytest
import torch

import yolo_kernels as yk
from tests.plan.networks import Network, c3, loss_of, outcome, pyramid
from tests.support.backends import cpu_calls
from tests.support.tensors import assert_same_bits, random_targets
from yolo_kernels.bench.edited_models import edited
from yolo_kernels.bench.memory import saved_bytes
from yolo_kernels.conv.cpu import takes_dtype
from yolo_kernels.kernels import loading

pytestmark = pytest.mark.skipif(
    not takes_dtype(loading.cpu().cpu_conv, torch.bfloat16),
    reason="this processor's bfloat16 convolutions are left to oneDNN",
)
autocast = torch.autocast("cpu", cache_enabled=False)


def relative_errors(actual, expected):
    names = [name for name, x in expected.items() if x is not None and x.is_floating_point()]
    return torch.stack([(actual[name] - expected[name]).norm() / expected[name].norm() for name in names])


@pytest.mark.parametrize("norm", ["train", "eval"])
def test_a_step_is_as_accurate_as_stocks(norm):
    net = pyramid(norm=norm)
    inputs = net.inputs(4, 32, 48)
    with cpu_calls() as calls:
        ours = outcome(autocast(net.fused), net, inputs)
    stock, exact = outcome(autocast(net.plain), net, inputs), outcome(net.plain, net, inputs, torch.float64)
    assert {"convolve_with_stats", "convolution_gradients"} <= set(calls)
    assert all(x is None or x.dtype == stock[name].dtype for name, x in ours.items())
    own, stocks = relative_errors(ours, exact), relative_errors(stock, exact)
    assert own.median() < stocks.median() and (own < 3 * stocks.maximum(stocks.median())).all()


def test_with_amx_the_wide_layers_go_to_onednn(monkeypatch):
    monkeypatch.setattr(loading.cpu().kernels, "has_amx", lambda: True)
    net = Network()
    net.finish(c3(net, net.conv(net.input(3), 64, 6, 2), 64))
    inputs = net.inputs(2, 16, 24)
    with cpu_calls() as calls:
        ours = outcome(autocast(net.fused), net, inputs)
    # Of five convolutions, only the 3 x 3 is deep enough.
    assert calls.count("convolve_with_stats") == calls.count("convolution_gradients") == 4
    assert relative_errors(ours, outcome(net.plain, net, inputs, torch.float64)).max() < 0.05


def test_half_as_much_is_saved():
    net = pyramid()
    inputs, nothing = net.inputs(4, 64, 96), torch.nn.Module()
    whole, half = (
        saved_bytes(lambda own=own: own(inputs), nothing) for own in (net.fused, autocast(net.fused))
    )
    assert half < 0.51 * whole


def test_weights_and_inputs_may_change_before_the_backward_pass():
    """Stock autocast saves their casts."""
    net = pyramid(norm=None)
    inputs = net.inputs()

    def changing(inputs, state):
        outputs = autocast(net.fused)(inputs, state)
        for x in (*inputs, *(x for x in state.values() if x.dim() == 4)):
            x.detach().zero_()
        return outputs

    assert_same_bits(outcome(changing, net, inputs), outcome(autocast(net.fused), net, inputs))


@torch.no_grad()
def test_inference_sees_each_change_of_a_weight():
    net = pyramid(norm="eval")
    inputs, weights = net.inputs(2, 16, 24), [x for x in net.state.values() if x.dim() == 4]
    for call in range(8):
        weights[call].data.neg_()
        with cpu_calls() as calls:
            outputs = autocast(net.fused)(inputs)
        assert "convolve" in calls and all(x.dtype == torch.bfloat16 for x in outputs)
        assert relative_errors(dict(enumerate(outputs)), dict(enumerate(net.plain(inputs)))).max() < 0.03


@pytest.mark.parametrize("loss", ["detection", "dense", "second order"])
def test_the_heads_sparse_backward_pass(loss):
    head = yk.models.Detect(3, [[10, 13, 16, 30, 33, 23]], [32], [8])
    x = torch.randn(2, 32, 64, 80).contiguous(memory_format=torch.channels_last).requires_grad_()
    targets, results = random_targets(9, 2, 3), []
    for module in (head, yk.patch(copy.deepcopy(head))):
        with torch.autocast("cpu", enabled=module is not head):
            (logits,) = module([x])
        inputs = [x, *module.parameters()]
        if loss == "detection":
            value = yk.ops.detection_loss([logits], targets, head.anchors)[0]
        else:
            value = loss_of([logits.square()])
        if loss == "second order":
            value = sum(own.square().sum() for own in torch.autograd.grad(value, inputs, create_graph=True))
        results.append(dict(enumerate([logits, *torch.autograd.grad(value, inputs)])))
    assert logits.dtype == torch.bfloat16 and "SparseBackward" in logits.grad_fn.name()
    assert relative_errors(results[1], results[0]).max() < 0.03


@pytest.mark.parametrize("edit", ["unedited", "CBAM in C3"])
@torch.no_grad()
def test_a_patched_model_in_evaluation_sees_each_change_of_a_weight(edit):
    stock, images = edited(yk.models.build("yolov5n"), edit).eval(), torch.rand(1, 3, 64, 96)
    model = yk.patch(copy.deepcopy(stock))
    for call in range(4):
        for own in (stock, model):
            own.model[23].cv3.bn.bias.data.add_(call % 2)
        with cpu_calls() as calls:
            decoded, logits = autocast(model)(images)
        precise = stock(images)
        assert "bind_network" in calls or call
        assert (decoded.dtype, logits[0].dtype) == (torch.float32, torch.bfloat16)
        assert relative_errors(dict(enumerate(logits)), dict(enumerate(precise[1]))).max() < 0.01
    torch.testing.assert_close(model(images), precise, rtol=1e-4, atol=1e-4)
