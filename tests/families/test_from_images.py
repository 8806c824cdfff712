import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import yolo_kernels as yk
from tests.support.tensors import TINY_MODEL, random_targets


@pytest.fixture
def fused(monkeypatch):
    """Lists the calls of the op."""
    calls, op = [], yk.ops.head_loss
    monkeypatch.setattr(yk.ops, "head_loss", lambda *arguments: calls.append(1) or op(*arguments))
    return calls


def batch(seed=0):
    torch.manual_seed(seed)
    return torch.rand(2, 3, 16, 24), random_targets(12, 2, 2)


def results(model, loss, parts):
    return loss, parts, torch.autograd.grad(loss, list(model.parameters()))


def check(model, stock):
    images, targets = batch()
    logits = stock(images) if stock.training else stock(images)[1]
    expected = results(stock, *yk.ComputeLoss(stock)(logits, targets))
    actual = results(model, *yk.ComputeLoss(model).from_images(model, images, targets))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["ours", "classic", "upstream"])
def test_it_equals_the_two_steps(request, fused, kind, training):
    stock = yk.models.build(TINY_MODEL)
    stock.head.classic = kind == "classic"
    if kind == "upstream":
        hyp, stock = (
            stock.hyp,
            request.getfixturevalue("upstream")("models.yolo").Model(copy.deepcopy(TINY_MODEL)),
        )
        stock.hyp = hyp
    model = yk.patch(copy.deepcopy(stock.train(training)))
    check(model, stock)
    assert len(fused) == 1
    assert type(model(batch()[0])) is (list if training else tuple)


def doubled(_, __, output):
    return [2 * level for level in output] if isinstance(output, list) else 2 * output


class Doubling(yk.models.DetectionModel):
    def forward(self, x):
        return [2 * level for level in self._forward_once(x)]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.register_forward_hook(doubled),
        lambda model: model.head.register_forward_hook(doubled),
        lambda model: model.head.m[0].register_forward_hook(doubled),
        lambda model: nn.utils.parametrize.register_parametrization(model.head.m[0], "weight", nn.Tanh()),
        lambda model: setattr(model.head.m[0], "bias", None),
        lambda model: torch.manual_seed(1) and setattr(model.head.m, "0", nn.Conv2d(16, 14, 3, padding=1)),
        lambda model: setattr(model, "__class__", Doubling),
        yk.unpatch,
    ],
    ids=[
        "model hook",
        "head hook",
        "conv hook",
        "parametrised",
        "no bias",
        "3 x 3",
        "forward",
        "unpatched",
    ],
)
def test_whatever_could_see_the_logits_gets_them(fused, change):
    stock = yk.models.build(TINY_MODEL)
    model = yk.patch(copy.deepcopy(stock))
    change(stock), change(model)
    check(model, stock)
    assert not fused


def test_a_call_of_ones_own_gets_the_logits(fused, monkeypatch):
    def penalised(self, p, targets, stock=yk.ComputeLoss.__call__):
        loss, parts = stock(self, p, targets)
        return loss + p[0].square().mean(), parts

    model, (images, targets) = yk.patch(yk.models.build(TINY_MODEL)), batch()
    subclass = type("Mine", (yk.ComputeLoss,), {"__call__": penalised})(model)
    expected = subclass(model(images), targets)
    torch.testing.assert_close(subclass.from_images(model, images, targets), expected)
    monkeypatch.setattr(yk.ComputeLoss, "__call__", penalised)
    torch.testing.assert_close(yk.ComputeLoss(model).from_images(model, images, targets), expected)
    assert not fused


@pytest.mark.parametrize("setting", ["balance", "box"])
def test_a_learnable_setting_gets_its_gradient(setting):
    model, (images, targets) = yk.patch(yk.models.build(TINY_MODEL)), batch()
    criterion = yk.ComputeLoss(model)
    holder = vars(criterion) if setting == "balance" else model.hyp
    holder[setting] = weight = nn.Parameter(torch.tensor(holder[setting]))
    losses = criterion.from_images(model, images, targets)[0], criterion(model(images), targets)[0]
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in losses))


def test_it_compiles():
    model = yk.patch(yk.models.build(TINY_MODEL))
    criterion = yk.ComputeLoss(model)
    torch.compiler.reset()
    compiled = torch.compile(criterion.from_images, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(model, *batch()), criterion.from_images(model, *batch()))


def test_an_error_leaves_the_model_returning_logits():
    model, (images, targets) = yk.patch(yk.models.build(TINY_MODEL)), batch()
    with pytest.raises(ValueError, match=r"row 0 .* image index"):
        yk.ComputeLoss(model).from_images(model, images, targets + 5)
    with pytest.raises(ValueError, match="3 classes, but the logits have 7 channels"):
        yk.ComputeLoss(yk.models.build(TINY_MODEL, nc=3)).from_images(model, images, targets)
    assert model(images)[0].dim() == 5


def _train_as_one_of_two(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for options in ({}, {"static_graph": True}, {"find_unused_parameters": True}):
        torch.manual_seed(0)
        stock = yk.models.build(TINY_MODEL)
        model, outputs = yk.patch(copy.deepcopy(stock)), []
        shared, criterion = nn.parallel.DistributedDataParallel(model, **options), yk.ComputeLoss(model)
        shared.forward = lambda x, run=shared.forward, seen=outputs: seen.append(run(x)) or seen[-1]
        for step in range(3):
            model.zero_grad(), stock.zero_grad()
            loss, _ = criterion.from_images(shared, *batch(2 * step + rank))
            loss *= 2
            loss.backward()
            for images, targets in (batch(2 * step), batch(2 * step + 1)):
                criterion(stock(images), targets)[0].backward()
            gradients = ([parameter.grad for parameter in each.parameters()] for each in (model, stock))
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
        assert [output[0].shape for output in outputs] == [(1,)] * 3
    dist.destroy_process_group()


def test_gradients_are_averaged_through_distributed_data_parallel(tmp_path):
    torch.multiprocessing.spawn(_train_as_one_of_two, (tmp_path / "store",), nprocs=2)
