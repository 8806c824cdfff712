"""What `bind` refuses, and the reasons that it gives."""

import pytest
import torch

from tests.plan.networks import Network, pyramid
from yolo_kernels.plan.bind import BoundPlan, Refusal, bind
from yolo_kernels.plan.builder import Builder
from yolo_kernels.runtime.dispatch import reference_only


@pytest.mark.parametrize(
    ("name", "value", "reason", "is_invalid"),
    [
        ("input", torch.rand(2, 3, 10, 12), "do not line up", True),
        ("input", torch.rand(2, 4, 8, 12), "must have 3 channels, not 4", True),
        ("input", torch.rand(1, 3, 4, 4), "more than 1 value per channel", True),
        ("input", torch.rand(0, 3, 8, 12), "not empty", False),
        ("input", torch.rand(2, 3, 8, 12).double(), "no kernels", False),
        ("input", torch.rand(2, 3, 8, 12).half(), "dtypes", False),
        ("1.kernel", torch.rand(8, 7, 1, 1), "does not fit", True),
        ("1.kernel", torch.rand(9, 8, 1, 1), "does not fit", True),
        ("1.kernel", torch.rand(8, 8, 1, 1, device="meta"), "several devices", False),
        ("1.weight", torch.rand(3), r"weight must have the shape (8,)", True),
        ("1.weight", torch.rand(16)[::2], "strided", False),
        ("1.offset", torch.rand(3), r"bias must have the shape (8,)", True),
    ],
)
def test_a_change_after_a_good_call_is_noticed(name, value, reason, is_invalid):
    net = pyramid()
    assert isinstance(bind(net.plan, net.params(), net.inputs()), BoundPlan)
    refusal = bind(
        net.plan, net.params(net.state | {name: value}), [value] if name == "input" else net.inputs()
    )
    assert isinstance(refusal, Refusal)
    assert reason in refusal.reason and refusal.is_invalid == is_invalid


def test_it_refuses_without_kernels():
    net = Network()
    net.finish(net.pool(net.input(8), (17,)))
    assert "no kernel for max-pools" in bind(net.plan, [], net.inputs()).reason
    with reference_only():
        assert "no kernels" in bind(net.plan, [], net.inputs()).reason


def test_calls_of_one_signature_share_their_schedule():
    net = pyramid()
    first, second, other = (bind(net.plan, net.params(), net.inputs(images)) for images in (2, 2, 3))
    assert first.schedule is second.schedule is not other.schedule


def test_the_builder_checks_channels():
    builder = Builder()
    x = builder.input(8)
    with pytest.raises(ValueError, match="no range within 8"):
        builder.channels(x, 4, 9)
    with pytest.raises(ValueError, match="cannot add 8 channels to 4"):
        builder.add(x, builder.channels(x, 0, 4))
