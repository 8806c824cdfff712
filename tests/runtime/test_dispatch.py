import subprocess
import sys
import types
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.backends import DETECTION_BACKENDS, Spy, cpu_calls, running_on
from yolo_kernels import ops
from yolo_kernels.kernels import loading
from yolo_kernels.runtime import dispatch

CPU = torch.device("cpu")
POOL = dispatch.Op.registry["pool"]


def block(x):
    return ops.sppf_pool(ops.batch_norm_act(x, None, None, training=True))


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: torch.jit.trace(block, x, check_trace=False),
        lambda x: make_fx(block)(x),
        lambda x: lambda y: torch.vmap(block)(y[None])[0],
        lambda x: lambda y: block(y.double()).float(),
    ],
    ids=["jit.trace", "make_fx", "vmap", "float64"],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_what_cannot_see_a_kernel_gets_the_reference(transform):
    example, x = torch.randn(2, 2, 3, 5, 5)
    with cpu_calls() as calls:
        result = transform(example)(x)
    assert not calls
    torch.testing.assert_close(result, block(x))


class DoublingPools(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is torch.nn.functional.max_pool2d else result


class DoublingAtenPools(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return (2 * result[0], result[1]) if "max_pool2d" in function.name() else result


@pytest.mark.parametrize("mode", [DoublingPools, DoublingAtenPools])
def test_a_users_mode_keeps_its_effect_and_ours_keeps_the_kernels(mode):
    x = torch.ones(1, 1, 2, 2)
    with mode(), torch.device("cpu"):
        assert ops.sppf_pool(x)[0, :, 0, 0].tolist() == [1, 2, 4, 8]
    with cpu_calls() as calls, type("Ours", (mode, dispatch.TransparentMode), {})(), torch.device("cpu"):
        ops.sppf_pool(x)
    assert calls == ["pool_forward"]


def test_fake_and_meta_tensors():
    with FakeTensorMode():
        assert block(torch.empty(2, 3, 5, 5)).shape == (2, 12, 5, 5)
    assert block(torch.empty(2, 3, 5, 5, device="meta")).shape == (2, 12, 5, 5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode_keeps_its_tangent():
    x = torch.randn(1, 2, 4, 4)
    with torch.autograd.forward_ad.dual_level():
        out = ops.sppf_pool(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        assert torch.autograd.forward_ad.unpack_dual(out).tangent.eq(1).all()


@pytest.mark.parametrize("name", dispatch.Op.registry)
@pytest.mark.parametrize("backend", [DETECTION_BACKENDS[-1], "stand-in"])
def test_gpu_kernels_pass_their_first_use_check_in_any_context(name, backend):
    op = dispatch.Op.registry[name]
    if backend == "stand-in":
        backend = "interpreted" if op.load_gpu is loading.triton else "emulated"
    state = torch.get_rng_state()
    with running_on(backend) as device, torch.inference_mode(), torch.autocast(device.type):
        assert op.verified(dispatch.override(), device).problem == ""
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("pool_forward", "cause"),
    [(lambda x, out, *_: out.zero_(), "not close"), (lambda *_: 1 / 0, "division by zero")],
)
def test_a_faulty_kernel_gives_way_to_the_reference_with_one_warning(monkeypatch, pool_forward, cause):
    faulty = Spy(types.SimpleNamespace(pool_forward=pool_forward, pool_backward=lambda *_: None))
    monkeypatch.setitem(POOL._chosen, CPU, POOL.verified(loading.Backend("faulty", faulty), CPU))
    x = torch.randn(1, 2, 4, 4)
    with pytest.raises(RuntimeError, match=cause):
        ops.sppf_pool(x)
    monkeypatch.delenv("YOLO_KERNELS_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [ops.sppf_pool(x) for _ in range(2)]
    assert [cause in str(warning.message) for warning in caught] == [True]
    torch.testing.assert_close(results[1], ops.sppf_pool(x.double()).float())


def test_without_the_extension_or_triton_it_runs_and_says_so_once():
    program = """
import os, sys
del os.environ["YOLO_KERNELS_STRICT"]
sys.modules["yolo_kernels._C"] = sys.modules["triton"] = None
import torch, yolo_kernels as yk, yolo_kernels.kernels.loading
model = yk.patch(yk.models.build("yolov5n"))
loss, _ = yk.ComputeLoss(model)(model(torch.rand(2, 3, 64, 64)), torch.zeros(0, 6))
loss.backward()
print(loss.isfinite().item(), yk.kernels.loading.triton().problem)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("True Triton did not load")
    assert result.stderr.count("the native extension did not load") == 1
    assert "pip install" in result.stderr
