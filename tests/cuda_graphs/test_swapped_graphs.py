"""Under `accelerate`, upstream's model replays its training steps where nothing could tell."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.support.twins import TWO_LEVELS, Twins, assert_agree, batch
from yolo_kernels.bench import upstream
from yolo_kernels.families.yolov5.swaps import model as swap
from yolo_kernels.families.yolov5.swaps import verdicts


@pytest.fixture
def model(graphs, monkeypatch):
    """Upstream's model or, on a machine that lacks it, ours in its place."""
    module = upstream.load("models.yolo") if upstream.is_installed() else yk.models.model
    model = module.DetectionModel(copy.deepcopy(TWO_LEVELS)).to(graphs.device)
    model.hyp = yk.models.build(TWO_LEVELS).hyp
    for kind in {getattr(module, "BaseModel", type(model)), type(model)}:
        monkeypatch.setattr(kind, "forward", kind.forward)  # so that the swap is undone
    monkeypatch.setattr(verdicts, "_told", set())
    swap.install(module)
    return model


@pytest.fixture
def scripts(model, monkeypatch):
    """Twins that call the model and the loss in turn, as a script does. One has graphs turned off."""
    twins = Twins(model)

    def forward(learner, switch):
        def call(images, targets):
            monkeypatch.setenv("YOLO_KERNELS_GRAPHS", switch)
            return learner.loss(learner.model(images), targets)

        call.obstacle = None
        return call

    twins.graphed.forward, twins.eager.forward = forward(twins.graphed, "1"), forward(twins.eager, "0")
    return twins


def test_multi_scale_training_with_accumulation(scripts, graphs, capsys):
    for index, side in enumerate([64, 32, 48] * 3):
        scripts.steps(1, side=side, rows=40 * index, update=index % 2, precision=torch.bfloat16)
    assert (graphs.captures, graphs.replays) == (6, 12)
    assert capsys.readouterr().err.splitlines() == [
        "yolo_kernels: model: swapped 11 Conv, 1 C3, 1 Bottleneck, 1 SPPF, 1 Concat, 1 Detect; left nothing",
        "yolo_kernels: CUDA graphs: replaying the model's forward and backward passes",
    ]


@pytest.mark.filterwarnings("ignore")
def test_what_a_script_does_between_steps(scripts, graphs):
    scripts.steps(2)
    model, (images, _) = scripts.graphed.model, batch(graphs.device)
    average = copy.deepcopy(model).eval()
    average(images)
    torch.save(model, saved := io.BytesIO())
    assert b"yolo_kernels." not in saved.getvalue()
    for learner in scripts.both:
        traced = torch.jit.trace(learner.model, images, strict=False, check_trace=False)  # TensorBoard
        assert "aten::_convolution" in str(traced.inlined_graph)
        for _ in range(3):  # autobatch
            sum(level.sum() for level in learner.model(images.clone().requires_grad_())).backward()
        learner.optimizer.zero_grad()
    scripts.steps(1)
    assert (graphs.captures, graphs.replays) == (2, 4)


def test_a_layer_of_unknown_code_keeps_running(scripts, graphs, capsys):
    calls = []

    class Counting(nn.SiLU):
        def forward(self, x):
            calls.append(None)
            return super().forward(x)

    for learner in scripts.both:
        learner.model.model[1].act = Counting()
    scripts.steps(3)
    assert (len(calls), graphs.captures) == (6, 0)
    assert "CUDA graphs: not used, since" in capsys.readouterr().err


@pytest.mark.parametrize("make_loss", [yk.ComputeLoss, lambda model: yk.ComputeLoss(model).__call__])
def test_graphed_and_the_fused_head_take_precedence(model, graphs, make_loss):
    twins = Twins(model, make_loss=make_loss)
    assert twins.steps(4)[-2:] == [True, True]
    # The eager twin's model graphs itself, unless its head is to score the targets.
    assert graphs.captures == (2 if make_loss is yk.ComputeLoss else 4)


def test_the_graphs_end_with_the_model(model, graphs):
    model, (images, _) = copy.deepcopy(model), batch(graphs.device)
    results = []
    for _ in range(3):
        results.append(model(images))
        sum(level.sum() for level in results[-1]).backward()
    assert_agree(results[0], results[2])
    assert graphs.replays == 4
    pool = weakref.ref(vars(model)[swap._GRAPHS].graphs.recordings._pool)
    del model
    assert pool() is None


def test_a_scripts_own_loss_may_view_the_logits(model, graphs):
    for _ in range(3):
        levels = model(torch.rand(2, 3, 32, 32, device=graphs.device))
        assert all(level.is_contiguous() for level in levels)
        sum(level.view(2, -1).sum() for level in levels).backward()
    assert graphs.replays
