import pytest
import torch
import torch.nn.functional as F

from tests.support.backends import threads
from tests.support.tensors import (
    DTYPES,
    LAYOUTS,
    ODD_LAYOUTS,
    arrange,
    assert_rounded,
    assert_same_bits,
    exact,
    far_apart,
)
from yolo_kernels import ops
from yolo_kernels.kernels import devices
from yolo_kernels.reference.batch_norm_act import ACTIVATIONS
from yolo_kernels.reference.batch_norm_act import batch_norm_act as reference
from yolo_kernels.runtime.torch_compat import RELEASE


def statistics_and_affine(channels, device, dtype=torch.float32):
    values = [
        torch.randn(channels),
        torch.rand(channels) + 0.5,
        torch.randn(channels) * 2,
        torch.randn(channels),
    ]
    return [tensor.to(device, dtype).requires_grad_(index >= 2) for index, tensor in enumerate(values)]


def check(x, training=True, act="silu", residual=None, state=None, gradient_layout="planar", slack=4e-6):
    """Compare the output, the running statistics and every gradient with float64."""
    state = statistics_and_affine(x.shape[1], x.device) if state is None else state
    tensors = [x, *state, residual]
    wide = [exact(tensor if tensor is None else tensor.contiguous()) for tensor in tensors]
    out = ops.batch_norm_act(*tensors[:5], training, 0.03, 1e-3, act, residual=residual)
    expected = reference(*wide[:5], training, 0.03, 1e-3, act, residual=wide[5])
    assert out.dtype == x.dtype
    assert_rounded(out, expected, slack)

    incoming = arrange(torch.randn(out.shape).to(out), gradient_layout)
    out.backward(incoming)
    expected.backward(exact(incoming.contiguous()))
    for tensor, oracle in zip(tensors, wide, strict=True):
        if tensor is not None:
            assert_rounded(tensor, oracle)
            if tensor.requires_grad:
                assert_rounded(tensor.grad, oracle.grad, slack)
    return out


def feature_map(shape, device, dtype=torch.float32, layout="planar"):
    return arrange((torch.randn(shape) * 2 + 1).to(device, dtype), layout).requires_grad_()


@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_layouts_and_modes(layer_device, dtype, layout, training):
    x, residual = (feature_map((3, 20, 7, 9), layer_device, dtype, layout) for _ in range(2))
    out = check(x, training, residual=residual, gradient_layout=layout)
    assert out.stride() == x.stride()


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_activations(layer_device, act):
    check(feature_map((2, 5, 6, 7), layer_device), act=act)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_kinks_and_tails(layer_device, act):
    values = torch.tensor([-1e4, -100, -88, -20, -3, -0.0, 0, 3, 20, 88, 100, 1e4]).view(1, 1, 3, 4)
    wide, x = values.double().requires_grad_(), values.to(layer_device).requires_grad_()
    zero, one = torch.zeros(1), torch.ones(1)
    out = ops.batch_norm_act(x, zero.to(layer_device), one.to(layer_device), eps=1e-30, act=act)
    expected = reference(wide, zero.double(), one.double(), None, None, False, 0.1, 1e-30, act)
    for result in (out, expected):
        result.sum().backward()
    torch.testing.assert_close(out.cpu(), expected.float(), rtol=2e-6, atol=1e-30)
    if act == "hardswish" and RELEASE < (2, 8):  # it takes the other side's slope at exactly -3 and 3
        wide.grad[values == -3], wide.grad[values == 3] = 0, 1
    assert_rounded(x.grad, wide.grad)


@pytest.mark.parametrize(
    "shape",
    [(4, 1, 3, 3), (5, 3, 1, 1), (1, 24, 5, 1), (2, 67, 3, 4), (1, 2, 70, 61), (40, 3, 10, 11)],
    ids=str,
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shapes(layer_device, layout, shape):
    check(feature_map(shape, layer_device, layout=layout))


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_strided_inputs_residuals_and_gradients(layer_device, layout):
    x, residual = (feature_map((2, 8, 4, 6), layer_device, layout=layout) for _ in range(2))
    check(x, residual=residual, gradient_layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dense_input_beside_slices(layer_device, layout):
    x, residual = (feature_map((2, 8, 4, 6), layer_device, layout=own) for own in (layout, f"{layout}_slice"))
    check(x, residual=residual, gradient_layout=f"{layout}_slice")


@pytest.mark.parametrize(
    ("layout", "shape"), [("planar", (17, 3, 11, 13)), ("channels_last", (3, 64, 19, 21))]
)
def test_more_tiles_than_a_small_gpu_has_programs(layer_device, monkeypatch, layout, shape):
    monkeypatch.setattr(devices, "multiprocessors", lambda device: 1)
    check(feature_map(shape, layer_device, layout=layout))


def test_expanded_input_and_residual_in_another_layout(layer_device):
    x = torch.randn(1, 6, 5, 4, device=layer_device).expand(3, -1, -1, -1).requires_grad_()
    check(x, residual=feature_map(x.shape, layer_device, layout="channels_last"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_offsets_past_int32(layer_device, layout):
    shape = (3, 8, 4, 5) if layout == "planar" else (40, 8, 1, 1)
    check(far_apart(torch.randn(shape).to(layer_device, torch.bfloat16), 0).requires_grad_())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "mean", "deviation", "slack"),
    # At 1e4 the float32 mean is itself rounded by up to 5e-4 of the deviation.
    [(torch.bfloat16, 5, 0.1, 2e-5), (torch.float32, 1e4, 1, 1e-3)],
)
def test_mean_far_above_the_spread(layer_device, layout, dtype, mean, deviation, slack):
    x = arrange((torch.randn(4, 3, 30, 30) * deviation + mean).to(layer_device, dtype), layout)
    check(x.requires_grad_(), slack=slack)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outlier_in_the_first_pixel(layer_device, layout):
    x = torch.randn(2, 3, 64, 64)
    x[0, :, 0, 0] = 300
    check(arrange(x.to(layer_device), layout).requires_grad_(), slack=2e-5)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_precision_parameters(layer_device, dtype):
    check(feature_map((2, 5, 6, 7), layer_device, dtype), state=statistics_and_affine(5, layer_device, dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_outputs_round_to_nearest_even(layer_device, dtype):
    x = torch.arange(-(2**15), 2**15, 7).short().view(dtype)[:9216].view(1, 2, 48, 96).to(layer_device)
    scale, zero = torch.tensor([1.5, 0.3], device=layer_device), torch.zeros(2, device=layer_device)
    out = ops.batch_norm_act(x, zero, zero + 1, scale, eps=0.0, act="none")
    assert_same_bits(out, (x.float() * scale[:, None, None]).to(dtype))


@pytest.mark.parametrize("absent", [(0, 1), (2,), (3,), (0, 1, 2, 3)], ids=str)
def test_optional_tensors(layer_device, absent):
    state = [
        None if i in absent else tensor for i, tensor in enumerate(statistics_and_affine(5, layer_device))
    ]
    check(feature_map((2, 5, 6, 7), layer_device), state=state)


@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize("frozen", ["input", "parameters"])
def test_frozen_tensors(layer_device, frozen, training):
    x, state = feature_map((2, 5, 6, 7), layer_device), statistics_and_affine(5, layer_device)
    for tensor in [x] if frozen == "input" else state:
        tensor.requires_grad_(False)
    check(x, training, state=state)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("act", ["silu", "relu", "hardswish"])
def test_overflow_reaches_the_gradients_of_its_own_channel(layer_device, act, value):
    x, state = torch.randn(2, 3, 5, 5).to(layer_device, torch.float16), statistics_and_affine(3, layer_device)
    x[1, 1, 2, 2] = value
    out = ops.batch_norm_act(x.requires_grad_(), *state, True, act=act)
    out.backward(torch.ones_like(out))
    for result in (out.isfinite().all((0, 2, 3)), x.grad.isfinite().all((0, 2, 3)), state[2].grad.isfinite()):
        assert result.tolist() == [True, False, True]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backward_twice_and_any_thread_count_give_the_same_bits(layer_device, layout):
    x, state = (
        feature_map((3, 9, 40, 40), layer_device, layout=layout),
        statistics_and_affine(9, layer_device),
    )
    incoming, runs = torch.randn_like(x), []
    for count in (1, 3):
        with threads(count):
            out = ops.batch_norm_act(x, *state, True)
            runs += [
                (out, *torch.autograd.grad(out, (x, *state[2:]), incoming, retain_graph=True))
                for _ in range(2)
            ]
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


def test_training_counts_the_batch_and_tells_autograd(layer_device):
    state, counter = statistics_and_affine(9, layer_device), torch.tensor(6, device=layer_device)
    x = feature_map((2, 9, 3, 3), layer_device)
    ops.batch_norm_act(x, *state, False, num_batches_tracked=counter)
    stale = (state[0] * state[2]).sum()
    ops.batch_norm_act(x, *state, True, num_batches_tracked=counter)
    assert counter.item() == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_evaluation_gradient_uses_the_statistics_of_its_own_call(layer_device):
    x, state = feature_map((2, 4, 3, 3), layer_device), statistics_and_affine(4, layer_device)
    out = ops.batch_norm_act(x, *state)
    before = torch.autograd.grad(out.sum(), x, retain_graph=True)
    ops.batch_norm_act(x, *state, True, 0.9)
    assert_same_bits(torch.autograd.grad(out.sum(), x), before)


def test_one_value_per_channel(layer_device):
    x, state = feature_map((1, 4, 1, 1), layer_device), statistics_and_affine(4, layer_device)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel when training"):
        ops.batch_norm_act(x, *state, True)
    check(x, training=False)


@pytest.mark.parametrize("mode", ["training", "evaluation", "folded"])
@pytest.mark.parametrize("grad", [True, False], ids=["grad", "no_grad"])
def test_whole_block(layer_device, mode, grad):
    x = feature_map((2, 4, 9, 8), layer_device, layout="channels_last")
    kernel = torch.randn(6, 2, 3, 3, device=layer_device, requires_grad=True)
    state, residual = statistics_and_affine(6, layer_device), feature_map((2, 6, 5, 4), layer_device)
    state = [None, None, None, state[3]] if mode == "folded" else state
    tensors = [x, kernel, *state, residual]
    wide = [exact(tensor) for tensor in tensors]
    with torch.set_grad_enabled(grad), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        out = ops.conv_bn_act(*tensors[:6], mode == "training", stride=2, groups=2, residual=residual)
        convolved = F.conv2d(*wide[:2], None, 2, 1, 1, 2)
        expected = reference(convolved, *wide[2:6], mode == "training", 0.1, 1e-5, "silu", residual=wide[6])
        assert_rounded(out, expected)
        if grad:
            (out.square().sum() + expected.square().sum().to(layer_device)).backward()
    for tensor, oracle in zip(tensors, wide, strict=True):
        if tensor is not None:
            assert_rounded(tensor, oracle)
            if grad and tensor.requires_grad:
                assert_rounded(tensor.grad, oracle.grad, 2e-5)


@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast(layer_device, residual_dtype):
    x, state = feature_map((2, 4, 6, 6), layer_device), statistics_and_affine(4, layer_device)
    kernel = torch.randn(4, 4, 1, 1, device=layer_device, requires_grad=True)
    with torch.autocast(layer_device.type, torch.bfloat16):
        out = ops.conv_bn_act(x, kernel, *state, True, residual=x.to(residual_dtype))
        expected = reference(
            F.conv2d(x, kernel), *state, True, 0.1, 1e-5, "silu", residual=x.to(residual_dtype)
        )
    torch.testing.assert_close(out, expected, rtol=2**-6, atol=2**-6)
    out.sum().backward()
    assert kernel.grad.dtype == state[2].grad.dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.rand(2, 3, 4)}, ValueError, "batch, channels"),
        ({"weight": torch.rand(4)}, ValueError, r"weight must have the shape \(3,\)"),
        ({"bias": torch.ones(3).long()}, TypeError, "bias must have a floating-point dtype"),
        ({"running_var": torch.ones(3, device="meta")}, ValueError, "running_var is on meta"),
        ({"running_var": None}, ValueError, "together"),
        ({"running_mean": None, "running_var": None, "training": False}, ValueError, "are needed"),
        ({"residual": torch.rand(2, 3, 4, 5)}, ValueError, "residual must have the shape"),
        ({"num_batches_tracked": torch.zeros(1)}, ValueError, "one int64"),
        ({"act": "swish"}, ValueError, "act must be one of"),
        ({"eps": -1.0}, ValueError, "eps"),
    ],
)
def test_bad_arguments_change_nothing(change, error, message):
    mean = torch.zeros(3)
    good = {"x": torch.rand(2, 3, 4, 4), "running_mean": mean, "running_var": torch.ones(3), "training": True}
    with pytest.raises(error, match=message):
        ops.batch_norm_act(**good | change)
    assert not mean.any()


@pytest.mark.parametrize(
    ("side", "dtype", "eps", "is_fused"),
    [
        (64, torch.float32, 1e-3, True),
        (4, torch.float32, 1e-3, False),
        (4, torch.bfloat16, 1e-3, True),
        (4, torch.float32, 0, True),
    ],
)
def test_only_a_tiny_map_that_pytorch_takes_alike_is_left_to_it(side, dtype, eps, is_fused):
    weight = torch.ones(4, dtype=dtype, requires_grad=True)
    out = ops.batch_norm_act(torch.randn(2, 4, side, side), None, None, weight, training=True, eps=eps)
    assert ("BatchNormAct" in out.grad_fn.name()) == is_fused
