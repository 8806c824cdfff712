"""`graphed` against eager training, on the stand-in for CUDA graphs and on a GPU."""

import copy
import pickle

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.support.twins import TWO_LEVELS, Twins, assert_agree, batch, small_detector


@pytest.fixture
def twins(graphs):
    return Twins(small_detector(graphs.device))


@pytest.fixture
def warm(twins):
    assert twins.steps(2) == [False, True]
    return twins


def test_training_equals_eager_from_the_first_step(graphs):
    model = small_detector(graphs.device)
    model.model[1].act = nn.Sequential(nn.SiLU(), nn.Dropout(0.2))
    twins = Twins(model, make_loss=lambda model: yk.ComputeLoss(model, autobalance=True))
    assert twins.steps(8) == [False] + [True] * 7
    assert graphs.replays == 8 * graphs.captures > 0


def test_shapes_share_a_pool_and_take_turns(twins):
    for side in (32, 64, 48):
        assert twins.steps(2, side=side) == [False, True]
    assert all(twins.step(side=side) for side in (32, 64, 48, 32))


def test_gradients_accumulate(warm):
    assert all(warm.step(update=index % 3 == 2) for index in range(5))


def test_without_graphs_it_is_the_eager_step():
    twins = Twins(small_detector("cpu"))
    assert twins.steps(3) == [False] * 3
    assert "GPU" in twins.graphed.forward.obstacle


def test_mixed_precision_skips_the_steps_that_overflow(twins):
    for learner in twins.both:
        learner.scaler = torch.amp.GradScaler(twins.device.type, 2.0**40, backoff_factor=2.0**-12)
    before = twins.graphed.model.model[0].conv.weight.clone()
    assert twins.steps(2, precision=torch.float16) == [False, True]
    assert torch.equal(before, twins.graphed.model.model[0].conv.weight)
    assert all(twins.steps(3, precision=torch.float16))
    assert not torch.equal(before, twins.graphed.model.model[0].conv.weight)
    assert twins.steps(2, precision=torch.bfloat16) + twins.steps(2) == [False, True] * 2


def test_autograd_grad_leaves_the_accumulated_gradients_alone(warm):
    warm.step(update=False)
    inputs, results = batch(warm.device), []
    for learner in warm.both:
        parameters = list(learner.model.parameters())
        taken = torch.autograd.grad(learner.forward(*inputs)[0], parameters)
        learner.forward(*inputs)[0].backward(inputs=parameters[:2])
        results.append((taken, [parameter.grad for parameter in parameters]))
    assert warm.graphed.forward.obstacle is None
    assert_agree(*results)


def test_no_target_is_dropped_or_left_over(warm):
    replayed = [warm.step(rows=rows) for rows in (64, 0, 1, 65, 128, 3, 700, 701)]
    assert replayed == [True, True, True, False, True, True, False, True]


def replace_weight(learner):
    conv = learner.model.model[1].conv
    conv.weight = nn.Parameter(conv.weight.detach() * 0.5)


CHANGES = {
    "gain": lambda learner: learner.model.hyp.update(box=0.2),
    "smoothing": lambda learner: learner.model.hyp.update(label_smoothing=0.1),
    "balance": lambda learner: learner.loss.balance.reverse(),
    "ratio": lambda learner: setattr(learner.loss, "gr", 0.5),
    "frozen statistics": lambda learner: learner.model.model[1].bn.eval(),
    "momentum": lambda learner: setattr(learner.model.model[1].bn, "momentum", 0.5),
    "frozen weights": lambda learner: learner.model.model[0].requires_grad_(False),
    "replaced weight": replace_weight,
    "moved weights": lambda learner: learner.model.half().float(),
    "replaced anchors": lambda learner: setattr(learner.model.head, "anchors", learner.loss.anchors * 0.6),
    "replaced layer": lambda learner: setattr(learner.model.model[1], "act", nn.ReLU()),
    "recompute": lambda learner: yk.patch(learner.model, recompute=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_graph_baked_in_is_noticed(warm, change):
    for learner in warm.both:
        CHANGES[change](learner)
    assert warm.steps(2) == [False, True]


def test_values_changed_in_place_and_validation_keep_the_graphs(warm):
    other, inputs = small_detector(warm.device).state_dict(), batch(warm.device)
    results = []
    for learner in warm.both:
        learner.model.load_state_dict(other)
        learner.model.head.anchors *= 0.7
        learner.model.eval()
        with torch.no_grad():
            results.append(learner.forward(*inputs))
        learner.model.train()
    assert_agree(*results)
    assert warm.step()


def test_hooks_on_modules_are_called(warm):
    calls = []
    hooks = [
        learner.model.model[2].register_forward_hook(lambda *args: calls.append(0) or args[2].tanh())
        for learner in warm.both
    ]
    assert warm.steps(3)[-1]
    assert len(calls) == 6
    for hook in hooks:
        hook.remove()
    assert warm.steps(2)[-1]


def test_batch_norm_without_momentum_averages_all_steps(graphs):
    model = small_detector(graphs.device)
    model.model[0].bn.momentum = None
    Twins(model).steps(4)


def test_any_other_loss_runs_after_the_graphs(graphs):
    def make_loss(_):
        return lambda levels, targets: (
            levels[0].mean() * len(targets) + levels[1].std(),
            targets.sum().item(),
        )

    twins = Twins(small_detector(graphs.device), make_loss=make_loss)
    assert [twins.step(rows=rows) for rows in (3, 4, 90)] == [False, True, True]


def test_a_loss_that_leaves_a_level_out_gives_its_weights_no_gradient(graphs):
    twins = Twins(small_detector(graphs.device), make_loss=lambda _: lambda levels, _: (levels[0].mean(), 0))
    assert twins.steps(3) == [False, True, True]
    assert any(gradient is None for gradient in twins.graphed.step(*batch(twins.device))[2])


def test_a_learnt_tensor_that_the_model_does_not_list(graphs):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.ones(1, device=graphs.device, requires_grad=True)

        def forward(self, x):
            return x * self.gain

    model = small_detector(graphs.device)
    model.model[1].act = Scale()
    twins = Twins(model)
    assert twins.steps(3) == [False, True, True]
    assert_agree(*(learner.model.model[1].act.gain.grad for learner in twins.both))


def test_an_unused_parameter_gets_no_gradient(graphs):
    head = copy.deepcopy(TWO_LEVELS["head"])
    head.insert(-1, [-1, 1, "Conv", [8, 1]])  # which nothing reads
    model = yk.patch(yk.models.build(TWO_LEVELS | {"head": head}).to(graphs.device))
    model.spare = nn.Parameter(torch.ones(3, device=graphs.device))
    assert Twins(model).steps(3) == [False, True, True]


def test_images_that_need_a_gradient(warm):
    (images, targets), gradients = batch(warm.device), []
    for learner in warm.both:
        gradients += torch.autograd.grad(learner.forward(images.requires_grad_(), targets)[0], images)
    assert_agree(*gradients)


@pytest.mark.parametrize("order", [1, -1])
def test_two_forwards_before_a_backward(warm, order):
    batches = batch(warm.device), batch(warm.device)
    for learner in warm.both:
        for loss in [learner.forward(*inputs)[0] for inputs in batches][::order]:
            loss.backward()
    assert "awaits its backward" in warm.graphed.forward.obstacle
    assert warm.step()


def twice(learner, inputs):
    loss, _ = learner.forward(*inputs)
    loss.backward(retain_graph=True)
    loss.backward()


def gradient_penalty(learner, inputs):
    weight = learner.model.model[0].conv.weight
    (gradient,) = torch.autograd.grad(learner.forward(*inputs)[0], weight, create_graph=True)
    gradient.square().sum().backward()


def batched_gradients(learner, inputs):
    (loss, _), weight = learner.forward(*inputs), learner.model.model[0].conv.weight
    scales = torch.tensor([[1.0], [-2.0]], device=loss.device)
    weight.grad = torch.autograd.grad(loss, weight, scales, is_grads_batched=True)[0].prod(0)


@pytest.mark.parametrize("action", [twice, gradient_penalty, batched_gradients])
def test_backward_passes_that_a_replay_cannot_serve(graphs, action):
    twins = Twins(
        small_detector(graphs.device), make_loss=lambda model: yk.ComputeLoss(model, autobalance=True)
    )
    twins.steps(2)
    inputs, results = batch(twins.device), []
    for learner in twins.both:
        action(learner, inputs)
        gradients = [x.grad.flatten() for x in learner.model.parameters() if x.grad is not None]
        results.append(torch.cat(gradients))
        learner.optimizer.zero_grad()
    assert twins.graphed.forward.obstacle is None
    assert (results[0] - results[1]).norm() < 1e-3 * results[1].norm()
    assert twins.step()


def test_bad_targets_raise_by_the_next_call(warm):
    step, (images, targets) = warm.graphed.forward, batch(warm.device)
    bad = targets.clone()
    bad[4, 1] = 3
    step(images, bad)[0].backward()
    torch.get_device_module(warm.device).synchronize()
    with pytest.raises(ValueError, match=r"row 4 of an earlier call.*class"):
        step(images, targets)
    assert step(images, targets)[0].isfinite() and step.obstacle is None
    with pytest.raises(ValueError, match=r"must be \(rows, 6\)"):
        step(images, targets[:, :5])


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be"):
        yk.graphed(None, print)
    with pytest.raises(TypeError, match="loss must be"):
        yk.graphed(nn.Identity(), None)


def test_copies_of_a_step(warm):
    step = warm.graphed.forward
    for twin in (copy.deepcopy(step), pickle.loads(pickle.dumps(step))):
        twin(*batch(warm.device))[0].backward()
        assert twin.model.model[0].conv.weight.grad is not None
    assert warm.step()


@pytest.mark.gpu
def test_a_replayed_step_never_waits_and_follows_the_stream():
    twins = Twins(small_detector("cuda"))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        twins.steps(2)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert twins.step()
        torch.cuda.current_stream().wait_stream(side)
        inputs = batch("cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            twins.graphed.step(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert twins.graphed.forward.obstacle is None
