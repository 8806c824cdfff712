import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.families.copies import edited, load
from tests.support.backends import cpu_calls
from tests.support.tensors import TINY_MODEL, random_targets
from yolo_kernels.capture.lowering import Schedule
from yolo_kernels.families import fingerprints
from yolo_kernels.families.yolov5 import head as heads

ANCHORS = [[10, 13, 16, 30], [30, 61, 62, 45]]


def upstream_head(kind, **options):
    head = kind(3, ANCHORS, ch=[4, 6], **options)
    head.stride = torch.tensor([8.0, 16.0])
    return head.eval()


@pytest.fixture(params=["ours", "classic", "upstream"])
def head(request):
    if request.param == "upstream":
        return upstream_head(request.getfixturevalue("upstream")("models.yolo").Detect)
    return yk.models.Detect(3, ANCHORS, [4, 6], [8, 16], classic=request.param == "classic").eval()


def features(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [4 * torch.randn(2, *shape, generator=generator).to(dtype) for shape in ((4, 6, 10), (6, 3, 5))]


def check_same_result(stock, decodes):
    """Returns why the patched copy runs as written, or None."""
    patched = yk.patch(copy.deepcopy(stock))
    with cpu_calls() as calls, torch.no_grad():
        result = patched(features())
    torch.testing.assert_close(result, stock(features()))
    assert calls.count("predict") == decodes
    return heads.obstacle(patched)


@pytest.mark.parametrize("export", [False, True])
def test_a_patched_head_decodes_in_one_kernel(head, export):
    head.export = export
    assert check_same_result(head, decodes=1) is None


def test_edited_anchors_take_effect_when_they_do_in_the_stock_head(head):
    """Upstream's keeps the old ones until the size of a level changes."""
    patched = yk.patch(copy.deepcopy(head))
    for size in (3, 3, 2):
        with cpu_calls() as calls, torch.no_grad():
            results = [module([x[:, :, :size] for x in features()]) for module in (patched, head)]
            for module in (patched, head):
                module.anchors.data *= 2
        torch.testing.assert_close(*results)
        assert calls.count("predict") == 1


@pytest.mark.parametrize("cache", ["grid", "anchor_grid"])
def test_an_edited_cache_keeps_its_effect(upstream, cache):
    head = upstream_head(upstream("models.yolo").Detect)
    head(features())
    check_same_result(head, decodes=1)
    getattr(head, cache)[0] = getattr(head, cache)[0] + torch.rand(head.grid[0].shape)
    check_same_result(head, decodes=0)


@pytest.mark.parametrize("training", [False, True])
def test_the_list_of_features_is_treated_as_the_stock_head_treats_it(head, training):
    given = [features(), features()]
    modules = yk.patch(copy.deepcopy(head.train(training))), head
    results = [module(own) for module, own in zip(modules, given, strict=True)]
    logits = [result if training else result[1] for result in results]
    torch.testing.assert_close(*given)
    assert (logits[0] is given[0]) == (logits[1] is given[1])
    assert all(level.is_contiguous() for level in logits[0])


def test_gradients_through_the_decoded_rows_and_the_logits(head):
    results = []
    for module in (head, yk.patch(copy.deepcopy(head))):
        inputs = [x.requires_grad_() for x in features()]
        with cpu_calls() as calls:
            decoded, logits = module(list(inputs))
        loss = decoded.sum() / 100 + sum(level.view(-1).square().mean() for level in logits)
        results.append(torch.autograd.grad(loss, [*inputs, *module.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert calls == ["decode"]


def test_dtypes_follow_the_stock_head(head):
    patched = yk.patch(copy.deepcopy(head))
    with torch.autocast("cpu"):
        assert patched(features())[0].dtype == head(features())[0].dtype == torch.float32
    for size in (None, 2):  # upstream's keeps its float32 grids until the size changes
        halves = [x[:, :, :size] for x in features(torch.float16)]
        assert patched.half()(list(halves))[0].dtype == head.half()(list(halves))[0].dtype
    assert patched(halves)[0].dtype == torch.float16


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_training_logits_and_their_gradients_are_stocks(head, layout):
    targets, results = random_targets(5, 2, 3), []
    for module in (head.train(), yk.patch(copy.deepcopy(head))):
        inputs = [x.contiguous(memory_format=layout).requires_grad_() for x in features()]
        levels = module(list(inputs))
        levels[0].retain_grad()
        levels[1].register_hook(lambda gradient: 2 * gradient.view(-1).view_as(gradient))
        yk.ops.detection_loss(levels, targets, head.anchors)[0].backward()
        results.append([levels, [tensor.grad for tensor in (levels[0], *inputs, *module.parameters())]])
    torch.testing.assert_close(*results, check_stride=True)


@pytest.mark.parametrize("loss", ["detection", "dense", "cancelling", "none", "second order"])
def test_the_sparse_backward_pass_is_right_for_any_loss(loss):
    stock = yk.models.Detect(3, ANCHORS[:1], [32], [8])
    x = torch.randn(2, 32, 64, 80).contiguous(memory_format=torch.channels_last).requires_grad_()
    targets, results = random_targets(9, 2, 3), []
    for module in (stock, yk.patch(copy.deepcopy(stock))):
        with cpu_calls() as calls:
            (logits,) = module([x])
        value = {
            "detection": lambda y: yk.ops.detection_loss([y], targets, stock.anchors * 20)[0],
            "cancelling": lambda y: y[1, 0, 2, 3, 5] - y[1, 0, 2, 3, 6] - y[0, 1, 4, 4, 0],
            "none": lambda y: 0 * y.sum(),
        }.get(loss, lambda y: y.square().mean())(logits)
        inputs = [x, *module.parameters()]
        if loss == "second order":
            value = sum(part.square().sum() for part in torch.autograd.grad(value, inputs, create_graph=True))
        results.append([logits, torch.autograd.grad(value, inputs)])
    assert calls and "SparseBackward" in logits.grad_fn.name()
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("mode", ["train", "eval", "from_images"])
@pytest.mark.parametrize("kind", ["ours", "upstream"])
def test_an_unedited_model_is_one_stretch_and_hashes_nothing_twice(upstream, monkeypatch, kind, mode):
    model = yk.models.build(TINY_MODEL)
    if kind == "upstream":
        hyp, model = model.hyp, upstream("models.yolo").Model(copy.deepcopy(TINY_MODEL))
        model.hyp = hyp
    criterion, images = yk.ComputeLoss(yk.patch(model.train(mode != "eval"))), torch.rand(2, 3, 16, 24)
    stretches, run = [], Schedule.run
    monkeypatch.setattr(Schedule, "run", lambda *given: stretches.append(1) or run(*given))
    for _ in range(2):
        criterion.from_images(model, images, random_targets(5, 2, 2)) if mode == "from_images" else model(
            images
        )
        monkeypatch.setattr(fingerprints, "syntax_of", None)
    assert len(stretches) == 2


def test_a_whole_head_is_one_deferred_call(head, monkeypatch):
    calls, deferred_call = [], heads.deferred_call
    monkeypatch.setattr(heads, "deferred_call", lambda *given: calls.append(given) or deferred_call(*given))
    for training in (True, False):
        with torch.autocast("cpu"):
            output = yk.patch(head.train(training))(features())
        tensors = output if training else [output[0], *output[1]]
        assert [(tuple(shape), dtype) for shape, dtype in calls.pop()[-1]] == [
            (x.shape, x.dtype) for x in tensors
        ]
        assert not calls


def test_hooks_and_unpatch_make_it_run_as_written(head):
    with cpu_calls() as calls:
        yk.unpatch(yk.patch(head))(features())
    assert not calls
    for module in (head.m[0], head):
        with module.register_forward_hook(lambda _, __, out: out[:2]):
            assert "hooks" in check_same_result(head, decodes=0)
    nn.utils.parametrize.register_parametrization(head.m[0], "weight", nn.Tanh())
    check_same_result(head, decodes=0)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.Conv2d, "forward"),
        (nn.Conv2d, "_conv_forward"),
        (nn.functional, "conv2d"),
        (torch.Tensor, "sigmoid"),
    ],
)
def test_a_patch_of_torch_keeps_its_effect(head, monkeypatch, owner, name):
    check_same_result(head, decodes=1)
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: stock(*arguments) / 2)
    check_same_result(head, decodes=0)


@pytest.mark.parametrize(
    "record",
    [
        lambda head: torch.jit.trace(head, (features(),), check_trace=False),
        lambda head: torch.export.export(head, (features(),)).module(),
        lambda head: torch.compile(head, backend="eager", fullgraph=True),
    ],
    ids=["jit.trace", "export", "compile"],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_tracing_and_export_take_the_stock_path(head, record):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = head

        def forward(self, x):
            return self.head(list(x))[0]

    other = [x.flip(0) for x in features()]
    expected = Wrapper()(other)
    with cpu_calls() as calls:
        torch.testing.assert_close(record(yk.patch(Wrapper()))(other), expected)
    assert not calls


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda head: setattr(head.m, "0", nn.Conv2d(16, 40, 1)), "14 outputs"),
        (lambda head: setattr(head.m[0], "bias", nn.Parameter(torch.zeros(7))), "14 outputs"),
        (lambda head: setattr(head, "anchors", head.anchors.repeat(1, 3, 1)), "2 widths and heights"),
    ],
    ids=["convolution", "bias", "anchors"],
)
def test_a_head_whose_parts_disagree_is_not_described(change, cause):
    head = yk.models.build(TINY_MODEL).head
    assert heads.describe(head).weights[0] is head.m[0].weight
    change(head)
    assert cause in heads.obstacle(head) and heads.describe(head) is None


def test_the_last_head_can_be_redirected():
    model = yk.models.build(TINY_MODEL)
    with heads.redirected(heads.last_head(model), len):
        assert model(torch.rand(2, 3, 16, 16)) == model.head.nl
    assert type(model(torch.rand(2, 3, 16, 16))) is list
    with model.register_forward_hook(lambda *_: None):
        assert heads.last_head(model) is None
    model.model.append(nn.Identity())
    assert heads.last_head(model) is None


@pytest.mark.parametrize(
    ("old", "new", "decodes"),
    [
        ("** 2", "** 2.000001", 0),
        ("** 2", "** (2 if nx < 99 else 1)", 0),
        ("- 0.5", "+ 0.5", 0),
        ("z = []", "z: list = [\n]  # rows", 1),
    ],
)
def test_an_edited_upstream_head_keeps_its_own_result(copies, tmp_path, old, new, decodes):
    module = load(tmp_path, "models.yolo", edited("models.yolo", old, new))
    check_same_result(upstream_head(module.Detect), decodes)


def test_an_edited_copy_of_our_head_keeps_its_own_result(tmp_path):
    path, scope = tmp_path / "head.py", dict(vars(inspect.getmodule(yk.models.Detect)))
    path.write_text(inspect.getsource(yk.models.Detect).replace("self.stride,", "self.stride * 2,"))
    exec(compile(path.read_text(), path, "exec"), scope)
    head = scope["Detect"](3, ANCHORS, [4, 6], [8, 16]).eval()
    assert check_same_result(head, decodes=0) == "its forward is not a known version"


@pytest.mark.parametrize("training", [False, True])
def test_a_segment_head_keeps_its_own_result(upstream, training):
    yolo = upstream("models.yolo")
    yk.patch(upstream_head(yolo.Detect))
    check_same_result(upstream_head(yolo.Segment, nm=4, npr=4).train(training), decodes=0)


def test_a_segment_head_still_pickles_once_a_detect_is_patched(copies):
    yolo, _ = copies("models.yolo")
    segment = yolo.Segment(1, [[4, 4]], ch=[2])
    yk.patch(yolo.Detect(1, [[4, 4]], [2]))
    assert pickle.loads(pickle.dumps(segment)).detect is yolo.Detect.forward
