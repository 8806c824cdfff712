import copy

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from tests.support.backends import cpu_calls
from yolo_kernels import models
from yolo_kernels.capture.compiled import call_keeping_kernels
from yolo_kernels.runtime.torch_compat import COMPILES_FUNCTION_MODES

pytestmark = pytest.mark.skipif(not COMPILES_FUNCTION_MODES, reason="this torch compiles models as written")


class Block(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.bn, self.code = nn.BatchNorm2d(4), code

    def forward(self, x):
        return self.code(self.bn, 2 * x)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten.silu_backward(grad, *ctx.saved_tensors)


def residual_first(bn, x):
    z = bn(x)
    z += x
    return F.relu(z, True)


def aliases(bn, x):
    z = bn(x)
    early = z[:, :2]
    F.silu(z, inplace=True).mul_(3)
    return torch.cat([z, early], 1)


def shared(bn, x):
    first, second = bn(x), bn(x + 1)
    return F.silu(first) * F.leaky_relu(second, 0.2)


def edited_pool(bn, x):
    y = F.max_pool2d(x, 3, 1, 1).add_(1)
    return torch.cat([x, y], dim=1)


def graph_break(bn, x):
    z = bn(x)
    torch._dynamo.graph_break()
    return F.relu(bn(F.silu(z)))


CASES = {
    "sppf": (lambda: models.SPPF(4, 4), 2, 1),
    "spp": (lambda: models.SPP(4, 4, (3, 5)), 2, 1),
    "residual first": (lambda: Block(residual_first), 0, 0),
    "aliases": (lambda: Block(aliases), 1, 0),
    "shared": (lambda: Block(shared), 1, 0),
    "edited pool": (lambda: Block(edited_pool), 0, 0),
    "function": (lambda: Block(lambda bn, x: Swish.apply(bn(x))), 0, 0),
    "checkpoint": (
        lambda: Block(
            lambda bn, x: checkpoint(
                lambda y: F.silu(F.batch_norm(y, None, None, training=True)), x, use_reentrant=False
            )
        ),
        0,
        0,
    ),
    "graph break": (lambda: Block(graph_break), 1, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_a_training_step_equals_the_code_as_written(name):
    make, norms, pools = CASES[name]
    stock, x = make(), torch.randn(2, 4, 5, 6, requires_grad=True)
    ours, graphs = copy.deepcopy(stock), []

    def forward(x):
        return call_keeping_kernels(call_keeping_kernels, ours, x)

    def record(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    def step(function, module):
        out = function(x)
        gradients = torch.autograd.grad(out.sin().sum(), [x, *module.parameters()], allow_unused=True)
        return out, gradients, list(module.buffers())

    torch.compiler.reset()
    compiled = torch.compile(
        forward,
        backend=aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition),
        fullgraph=name != "graph break",
    )
    with cpu_calls() as calls:
        found = step(compiled, ours)
    torch.testing.assert_close(found, step(stock, stock), rtol=1e-4, atol=1e-4)
    assert (calls.count("batch_norm_forward"), calls.count("pool_forward")) == (norms, pools)
    if name in ("sppf", "spp", "aliases"):
        assert not [code for code in graphs if "native_batch_norm" in code or "max_pool" in code]
