"""What each kind of step costs: which kernels it calls, and which copies it spares."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.plan.networks import Network, assert_matches, c2f, c3, outcome, pyramid
from tests.support.backends import cpu_calls
from yolo_kernels.conv.arenas import Workspace
from yolo_kernels.conv.backends import conv_backends
from yolo_kernels.kernels import loading
from yolo_kernels.plan.frozen.frozen_plan import FrozenPlan
from yolo_kernels.plan.fusion import fuse_residuals
from yolo_kernels.plan.steps import Add, Convolve
from yolo_kernels.runtime.dispatch import TransparentMode, reference_only


class Passes(TorchDispatchMode, TransparentMode):
    """Counts PyTorch's operators that write a whole feature map of two images."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) else result
        if not function.is_view and first is not None and first.dim() == 4 and len(first) == 2:
            self.counts[function.overloadpacket.__name__] += 1
        return result


def work(net, dtype=torch.float32):
    """The kernels and operators of a forward pass, and of a backward pass if grad mode is on."""
    inputs = [x.to(dtype, memory_format=torch.channels_last) for x in net.inputs()]
    state = {name: x.to(dtype) if x.is_floating_point() else x for name, x in net.state.items()}
    with cpu_calls() as calls, Passes() as passes:
        outputs = net.fused(inputs, state)
        if torch.is_grad_enabled():
            torch.autograd.backward(outputs, [x.detach() for x in outputs])
    return (
        Counter(
            name for name in calls if "pack" not in name and name not in ("choose_algorithm", "bind_hash")
        )
        + passes.counts
    )


def single(build, channels=16):
    net = Network()
    return net.finish(build(net, net.input(channels)))


def test_a_c3_is_four_convolutions_and_no_copy():
    net = single(lambda net, x: c3(net, x, 16, norm="eval"))
    assert [len(step.outputs) for step in net.plan.steps if isinstance(step, Convolve)] == [2, 1, 1, 1]
    assert not [step for step in fuse_residuals(net.plan).steps if isinstance(step, Add)]
    with torch.no_grad():
        assert work(net) == {"convolve": 4}


def test_the_halves_of_a_c2f_cost_nothing():
    with torch.no_grad():
        assert work(single(lambda net, x: c2f(net, x, 16, norm="eval"))) == {"convolve": 4}
    # In training, the residual sum takes two passes in each direction, and the output one.
    assert work(single(lambda net, x: c2f(net, x, 16))) == {
        "convolve_with_stats": 4,
        "batch_norm_forward": 3,
        "convolution_gradients": 4,
        "batch_norm_backward": 2,
        "add": 1,
    }


def test_a_bare_convolution_takes_no_extra_pass():
    bare, biased = (single(lambda net, x, b=b: net.conv(x, 8, norm=None, act="none", bias=b)) for b in (0, 1))
    assert work(bare) == {"convolve_with_stats": 1, "convolution_gradients": 1}
    assert work(biased) == {"convolve": 1, "batch_norm_backward": 1, "convolution_gradients": 1}
    assert work(bare, torch.float16) == {"convolution": 1}
    with torch.no_grad():
        assert work(bare, torch.float16) == {"convolution": 1}


def test_a_depthwise_convolution_has_kernels_of_its_own():
    counts = work(single(lambda net, x: net.conv(net.conv(x, 16), 16, 5, groups=16)))
    assert counts["convolve_with_stats"] == counts["convolution_gradients"] == 2


def test_the_back_ends_are_listed_in_the_order_that_they_are_tried():
    assert conv_backends(loading.cpu()) == ["C++", "PyTorch's"]


def ghost(net, x):
    cheap = net.conv(x, 8, norm="eval")
    return net.add(x, net.cat(cheap, net.conv(cheap, 8, 5, groups=8, norm="eval")))


FROZEN = {
    "every kind": lambda: pyramid(norm="eval", bias=True),
    "ghost": lambda: single(ghost),
    "grouped": lambda: single(lambda net, x: net.add(x, net.conv(x, 16, 3, groups=2, norm="eval"))),
    "sliced depthwise": lambda: single(
        lambda net, x: net.slice(net.conv(x, 16, 3, groups=16, norm="eval"), 3, 9)
    ),
    "no convolution": lambda: single(lambda net, x: net.add(x, net.normalize(x, "eval"))),
    "upsampled": lambda: single(lambda net, x: net.upsample(net.conv(net.pool(x), 8, 3, 2, norm=None)), 3),
}


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_plan_is_one_native_call(name):
    net = FROZEN[name]()
    frozen, inputs, memory = FrozenPlan(net.plan, net.params()), net.inputs(), Workspace()
    with torch.no_grad():
        expected = outcome(net.plain, net, inputs, torch.float64)
        for x in net.state.values():
            x.zero_()  # it has its own copy
    with cpu_calls() as calls:
        frozen(inputs, memory)
        assert calls.count("bind_network") == 1
        calls.clear()
        outputs = frozen(inputs, memory)
    assert not calls
    actual = {f"output {index}": x for index, x in enumerate(outputs)}
    assert_matches(actual, {name: expected[name] for name in actual})


def test_a_frozen_step_without_a_kernel_leaves_the_others_theirs():
    net = single(lambda net, x: net.conv(net.conv(x, 8, 3, dilation=2, norm="eval"), 8, 3, norm="eval"))
    frozen, inputs = FrozenPlan(net.plan, net.params()), net.inputs()
    with cpu_calls() as calls:
        frozen(inputs)
        calls.clear()
        torch.testing.assert_close(frozen(inputs), net.plain(inputs))
    assert "convolve" in calls and "pack_weight" not in calls


def test_a_frozen_plan_runs_whatever_the_kernels_refuse():
    net = pyramid(norm="eval")
    frozen, inputs = FrozenPlan(net.plan, net.params()), net.inputs()
    assert frozen(net.inputs(images=0))[0].shape == (0, 16, 4, 6)
    with reference_only():
        torch.testing.assert_close(frozen(inputs), net.plain(inputs), rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="multiples of the model's stride"):
        frozen(net.inputs(height=10))


def test_a_frozen_batch_norm_without_running_statistics_takes_each_batch_its_own():
    net = pyramid(bias=True)
    net.state = {name: x for name, x in net.state.items() if "running" not in name}
    inputs = net.inputs()
    torch.testing.assert_close(
        FrozenPlan(net.plan, net.params())(inputs), net.plain(inputs), rtol=1e-4, atol=1e-4
    )
