import pytest
import torch

from tests.support.backends import cpu_calls
from tests.support.tensors import LAYOUTS, arrange, assert_same_bits, random_targets
from yolo_kernels import ops
from yolo_kernels.ops import registered
from yolo_kernels.runtime.dispatch import Op

ANCHORS = torch.tensor([[[1.25, 1.625], [4.125, 2.875]]])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("layout", [*LAYOUTS, "cropped"])
def test_pool(device, layout):
    x = arrange(torch.randn(2, 5, 6, 7, device=device), layout).nan_to_num_().requires_grad_()
    torch.library.opcheck(registered.pool, (x, [3, 3], True))
    out, positions = registered.pool(x.detach(), [3, 3], True)
    torch.library.opcheck(registered.pool_backward, (out, positions, False, [3, 3], True))


@pytest.mark.parametrize(("layout", "training"), [("planar", True), ("channels_last", False)])
def test_batch_norm_act(device, layout, training):
    x, residual = (arrange(torch.randn(2, 5, 6, 7, device=device), layout) for _ in range(2))
    weight, bias, mean, variance = (torch.rand(5, device=device) for _ in range(4))
    settings = 1e-3, 1, 0.0, training
    torch.library.opcheck(
        registered.batch_norm_act_backward, (x, residual, weight, bias, mean, variance, *settings)
    )
    leaves = [tensor.requires_grad_() for tensor in (x, residual, weight, bias)]
    statistics = (None, None) if training else (mean, variance)
    torch.library.opcheck(registered.batch_norm_act, (*leaves, *statistics, *settings))


def test_targets_and_loss(device):
    logits, targets, anchors = (
        torch.randn(2, 2, 5, 6, 8, device=device),
        random_targets(9, 2, 3, device),
        ANCHORS.to(device),
    )
    torch.library.opcheck(registered.build_targets, (targets, anchors, [5], [6], 2, 3, 4.0, False))
    settings, one = ops.LossOptions(), torch.ones(1, device=device)
    terms = list(Op.registry["detection_loss"].kernels(logits).loss_workspace_terms())
    workspace = registered.detection_loss([logits], targets, anchors, one, terms, *settings)[2]
    torch.library.opcheck(
        registered.detection_loss_backward, (one, workspace, [logits], targets, anchors, *settings)
    )
    torch.library.opcheck(
        registered.detection_loss, ([logits.requires_grad_()], targets, anchors, one, terms, *settings)
    )


def test_compiled_calls_run_the_kernels_for_any_number_of_targets():
    def both(logits, targets, balance):
        loss = ops.detection_loss(
            logits, targets, ANCHORS.expand(2, 2, 2), ops.LossOptions(autobalance_level=1), balance
        )
        return *loss, *ops.build_targets(targets, ANCHORS, [(5, 6)], 2, 3)

    torch.compiler.reset()
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    logits, balances = [torch.randn(2, 2, side, 6, 8) for side in (5, 3)], [torch.ones(2), torch.ones(2)]
    for rows in (5, 0, *range(6, 20)):  # more shapes than the compiler would specialise on
        targets = random_targets(rows, 2, 3)
        with cpu_calls() as calls:
            results = compiled(logits, targets, balances[0])
        assert {"loss_forward", "build_targets"} <= set(calls)
        assert_same_bits((results, balances[0]), (both(logits, targets, balances[1]), balances[1]))
    with pytest.raises(ValueError, match="row 0"):
        compiled(logits, targets + 7, balances[0])
