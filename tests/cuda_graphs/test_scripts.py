"""Models that a script calls itself: in training under `accelerate`, and patched or frozen in inference."""

import copy
import io

import pytest
import torch

import yolo_kernels as yk
from tests import stub_gpu
from tests.support.twins import Twins, assert_agree, batch, small_detector
from yolo_kernels.capture import entry


@pytest.fixture
def scripts(graphs):
    """Twins that call the model and the loss in turn. One has training graphs on, as `accelerate` sets."""
    twins = Twins(small_detector(graphs.device))

    def forward(learner):
        def call(images, targets):
            with entry.using(graphs_training=learner is twins.graphed):
                levels = learner.model(images)
            assert all(level.is_contiguous() for level in levels)
            return learner.loss(levels, targets)

        call.obstacle = None
        return call

    for learner in twins.both:
        learner.forward = forward(learner)
    return twins


def test_multi_scale_training_with_accumulation(scripts, graphs):
    for index, side in enumerate([64, 32, 48] * 3):
        scripts.steps(1, side=side, rows=40 * index, update=index % 2, precision=torch.bfloat16)
    assert (graphs.captures, graphs.replays) == (6, 6 + 12)


@pytest.mark.filterwarnings("ignore")
def test_what_a_script_does_between_steps(scripts, graphs):
    scripts.steps(2)
    model, (images, _) = scripts.graphed.model, batch(graphs.device)
    copy.deepcopy(model).eval()(images)
    torch.save(model, saved := io.BytesIO())
    assert b"yolo_kernels.c" not in saved.getvalue()
    for learner in scripts.both:
        traced = torch.jit.trace(learner.model, images, strict=False, check_trace=False)  # TensorBoard
        assert "aten::_convolution" in str(traced.inlined_graph)
    replays = graphs.replays
    scripts.steps(1)
    assert (graphs.captures, graphs.replays) == (2, replays + 2)


def without_graphs(monkeypatch, function):
    with monkeypatch.context() as patch:
        patch.setenv("YOLO_KERNELS_GRAPHS", "0")
        return function()


@torch.no_grad()
def test_a_patched_models_inference_follows_its_weights(graphs, monkeypatch):
    model = small_detector(graphs.device).eval()
    for _ in range(6):
        images, _ = batch(graphs.device)
        model.model[0].bn.running_mean.add_(0.1)
        model.model[1].conv.weight.data.mul_(1.5)
        assert_agree(model(images), without_graphs(monkeypatch, lambda images=images: model(images)))
    assert graphs.captures == 1 and graphs.replays >= 4


@pytest.mark.stub_gpu
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_frozen_model_goes_from_image_to_boxes_in_one_replay_unless_it_has_hooks(is_hooked):
    model, calls = yk.models.build("yolov5n").cuda().half(), []
    if is_hooked:
        model.model[9].register_forward_hook(lambda *args: calls.append(args[2].sum().item()))
    frozen, images = yk.freeze(model), torch.empty(1, 3, 64, 64, device="cuda").half()
    with yk.ops.use_convolutions("cudnn"):
        for _ in range(6):
            frozen.detect(images)
        calls.clear()
        with stub_gpu.counting() as counts:
            frozen.detect(images)
    assert (counts.replays, len(calls), counts.waits) == (1 + is_hooked, is_hooked, 1 + is_hooked)
    assert counts.launches < (20 if is_hooked else 8)
