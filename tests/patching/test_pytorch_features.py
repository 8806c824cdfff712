"""A patched model under the PyTorch features that training scripts use."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # if first imported after the group is made, it keeps gloo alive until exit
from torch.utils.checkpoint import checkpoint

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.tensors import TINY_MODEL, assert_same_bits, random_targets
from yolo_kernels.runtime.torch_compat import COMPILES_FUNCTION_MODES

EVERY_KERNEL = {f"{op}_{way}" for op in ("pool", "loss") for way in ("forward", "backward")}


@pytest.fixture(params=["ours", "upstream"])
def model(request):
    if request.param == "ours":
        return yk.patch(yk.models.build(TINY_MODEL))
    model = request.getfixturevalue("upstream")("models.yolo").Model(copy.deepcopy(TINY_MODEL))
    model.hyp = yk.models.build(TINY_MODEL).hyp
    return yk.patch(model)


def step(model, wrap=lambda function: function, network=None, fuses_layers=True):
    """The loss, the gradients and the buffers after one step of a copy of the model."""
    torch.manual_seed(1)
    model, images, targets = copy.deepcopy(model), torch.rand(2, 3, 16, 24), random_targets(5, 2, 2)
    criterion, forward = yk.ComputeLoss(model), network(model) if network else model
    with cpu_calls() as calls:
        loss = wrap(lambda images, targets: criterion(forward(images), targets)[0])(images, targets)
        loss.backward()
    if fuses_layers:
        assert set(calls) >= EVERY_KERNEL and {"batch_norm_forward", "convolve_with_stats"} & set(calls)
    assert "loss_backward" in calls
    return loss, [parameter.grad for parameter in model.parameters()], list(model.buffers())


def test_compile_with_fullgraph(model):
    torch.compiler.reset()
    backend = "inductor" if isinstance(model, yk.models.DetectionModel) else "aot_eager"
    compiler = torch.compile(backend=backend, fullgraph=True)
    compiled = step(model, compiler, fuses_layers=COMPILES_FUNCTION_MODES)
    torch.testing.assert_close(compiled, step(model), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("folded", [False, True])
def test_compiled_inference(model, folded):
    torch.compiler.reset()
    model, images = (model.fuse() if folded else model).eval(), torch.rand(1, 3, 16, 24)
    with torch.inference_mode(), cpu_calls() as calls:
        result = torch.compile(model, backend="aot_eager", fullgraph=True)(images)
        assert calls.count("pool_forward") == COMPILES_FUNCTION_MODES
        torch.testing.assert_close(result, model(images))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_standard_operators_only(strict):
    model, images = yk.patch(yk.models.build(TINY_MODEL)).eval(), torch.rand(1, 3, 16, 24)
    program = torch.export.export(model, (images,), strict=strict)
    assert not [node for node in program.graph.nodes if "yolo_kernels" in str(node.target)]
    torch.testing.assert_close(program.module()(images), model(images))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, reentrant):
    def checkpointed(network):
        return lambda x: list(
            checkpoint(lambda y: tuple(network(y)), x.requires_grad_(), use_reentrant=reentrant)
        )

    torch.testing.assert_close(step(model, network=checkpointed)[:2], step(model)[:2])


@pytest.mark.parametrize(("scale", "is_skipped"), [(2.0**4, False), (2.0**40, True)])
def test_grad_scaler_skips_a_step_that_overflows(model, scale, is_skipped):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale)
    before = copy.deepcopy(list(model.parameters()))
    with torch.autocast("cpu", torch.float16), cpu_calls() as calls:
        loss, _ = yk.ComputeLoss(model)(model(torch.rand(2, 3, 16, 24)), random_targets(5, 2, 2))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert set(calls) >= EVERY_KERNEL
    assert all(map(torch.equal, model.parameters(), before)) == is_skipped
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_deterministic_algorithms_which_fill_new_tensors_with_nan(model):
    expected = step(model)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_bits(step(model), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_frozen_layers_keep_updating_their_statistics(model):
    model.model[0].requires_grad_(False)
    _, gradients, buffers = step(model)
    assert gradients[0] is None
    assert gradients[3].any()
    assert not torch.equal(buffers[0], next(model.buffers()))


def test_distributed_data_parallel_with_a_static_graph(model, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "rendezvous").as_uri(), world_size=1, rank=0)
    try:
        results = step(
            model,
            network=lambda network: torch.nn.parallel.DistributedDataParallel(network, static_graph=True),
        )
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(results, step(model))
