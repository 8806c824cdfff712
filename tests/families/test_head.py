import copy
import inspect
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import yolo_kernels as yk
from tests.support.backends import cpu_calls
from tests.support.tensors import TINY_MODEL, random_targets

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
    """Returns the patched copy's row of the explanation."""
    patched = yk.patch(copy.deepcopy(stock))
    with cpu_calls() as calls, torch.no_grad():
        result = patched(features())
    torch.testing.assert_close(result, stock(features()))
    assert calls.count("decode") == decodes
    return yk.explain(patched)[0]


@pytest.mark.parametrize("export", [False, True])
def test_a_patched_head_decodes_in_one_kernel(head, export):
    head.export = export
    assert check_same_result(head, decodes=1).kernel.startswith("decode: C++")


def test_it_returns_contiguous_logits_and_reads_the_current_anchors(head):
    with torch.no_grad():
        before, logits = yk.patch(head)(features())
        head.anchors *= 2
        torch.testing.assert_close(head(features())[0][..., 2:4], 2 * before[..., 2:4])
    assert all(level.is_contiguous() for level in logits)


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
    assert patched.half()(features(torch.float16))[0].dtype == torch.float16


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_in_training_neither_the_logits_nor_their_gradient_is_copied(head, layout):
    addresses = []

    def watch(_, __, out):
        addresses.append(out.data_ptr())
        out.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))

    head.m[1].register_forward_hook(watch)
    levels = yk.patch(head.train())([x.contiguous(memory_format=layout) for x in features()])
    levels[1].register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    yk.ops.detection_loss(levels, random_targets(5, 2, 3), head.anchors)[0].backward()
    assert addresses == [levels[1].data_ptr(), addresses[1], addresses[1]]


def test_upstreams_loss_takes_the_views(upstream):
    stock = yk.models.build(TINY_MODEL)
    images, targets, results = torch.rand(2, 3, 16, 24), random_targets(5, 2, 2), []
    for model in (yk.patch(copy.deepcopy(stock)), stock):
        levels = model(images)
        assert levels[0].is_contiguous() == (model is stock)
        loss, _ = upstream("utils.loss").ComputeLoss(model)(levels, targets)
        results.append((loss, torch.autograd.grad(loss, list(model.head.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_training_hooks_and_unpatch_do_not_decode_in_the_kernel(head):
    assert "evaluation" in check_same_result(head.train(), decodes=0).reason
    with cpu_calls() as calls:
        yk.unpatch(yk.patch(head.eval()))(features())
    assert not calls
    head.m[0].register_forward_hook(lambda _, __, out: out * 2)
    check_same_result(head, decodes=1)
    head.register_forward_hook(lambda _, __, out: out[0] * 2)
    assert "hooks" in check_same_result(head, decodes=0).reason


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
def test_a_head_whose_parts_disagree_is_neither_fused_nor_frozen(change, cause):
    model = yk.patch(yk.models.build(TINY_MODEL)).eval()
    change(model.head)
    assert cause in yk.explain(model.head)[0].reason
    with pytest.raises(ValueError, match=cause):
        yk.freeze(model)


def edited(kind, method, old, new):
    """A subclass of the same name, with one method's source changed."""
    source, scope = textwrap.dedent(inspect.getsource(getattr(kind, method))), {}
    assert old in source
    exec(source.replace(old, new), vars(inspect.getmodule(kind)).copy(), scope)
    return type(kind.__name__, (kind,), {method: scope[method], "__module__": kind.__module__})


@pytest.mark.parametrize(
    ("method", "old", "new", "decodes"),
    [
        ("forward", "** 2", "** 2.0", 1),
        ("forward", "** 2", "** 3", 0),
        ("forward", "** 2", "** 2.000001", 0),
        ("forward", "** 2", "** (2 if nx < 5 * 2 else 1)", 0),
        ("forward", "** 2", "** (2 if self.export else 1)", 0),
        ("forward", ".sigmoid()", ".sigmoid().clamp(max=0.99)", 0),
        ("forward", "self.m[i](x[i])", "self.m[i](x[i] + x[i])", 0),
        ("_make_grid", "- 0.5", "+ 0.5", 0),
    ],
)
def test_an_edited_upstream_head_keeps_its_own_result(upstream, method, old, new, decodes):
    kind = upstream("models.yolo").Detect
    yk.patch(upstream_head(kind))
    check_same_result(upstream_head(edited(kind, method, old, new)), decodes)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.stride,", "self.stride * 2,"),
        ("(decoded, levels)", "(decoded, levels[::-1])"),
        ("return levels", "return levels[::-1]"),
    ],
)
def test_an_edit_of_our_head_keeps_its_own_result(old, new):
    head = edited(yk.models.Detect, "forward", old, new)(3, ANCHORS, [4, 6], [8, 16]).eval()
    assert check_same_result(head, decodes=0).reason == "its forward has no fused form"


@pytest.mark.parametrize("training", [False, True])
def test_a_segment_head_keeps_its_own_result(upstream, training):
    yolo = upstream("models.yolo")
    yk.patch(upstream_head(yolo.Detect))
    check_same_result(upstream_head(yolo.Segment, nm=4, npr=4).train(training), decodes=0)


@pytest.mark.usefixtures("upstream")
def test_a_segment_head_still_pickles_once_a_detect_is_patched():
    program = """
import pickle, yolo_kernels as yk
from yolo_kernels.bench import upstream
yolo = upstream.load("models.yolo")
segment = yolo.Segment(1, [[4, 4]], ch=[2])
yk.patch(yolo.Detect(1, [[4, 4]], [2]))
print(pickle.loads(pickle.dumps(segment)).detect is yolo.Detect.forward)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("True\n")
