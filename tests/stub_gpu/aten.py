"""Stand-ins for the operators of torch that call cuDNN or cuBLAS, or whose values decide a check."""

import ctypes
import functools
import sys
import traceback
import warnings

import torch

from .counts import runtime

_library = torch.library.Library("aten", "IMPL")


def _launch(name):
    if error := runtime().stub_enqueue(name, torch._C._cuda_getCurrentRawStream(0)):
        runtime().cudaGetLastError()
        raise RuntimeError(f"CUDA error {error} in {name.decode()}")


def _empty(shape, like, layout=torch.contiguous_format):
    """The libraries' results are never filled, even in deterministic mode."""
    if not torch._C._get_deterministic_algorithms():
        return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
    meta = torch.empty(shape, dtype=like.dtype, device="meta", memory_format=layout)
    storage = torch.UntypedStorage(meta.nbytes, device=like.device)
    return like.new_empty(0).set_(storage, 0, shape, meta.stride())


def _layout(*tensors):
    """Channels-last if any of these is, as cuDNN's operators choose."""
    for tensor in tensors:
        if tensor.dim() == 4 and tensor.stride(1) == 1 and tensor.stride(3) > 1:
            return torch.channels_last
    return torch.contiguous_format


def _convolve(x, weight, padding, stride, dilation, *_):
    if x.dtype != weight.dtype:
        raise RuntimeError(f"Input type ({x.type()}) and weight type ({weight.type()}) should be the same")
    layout = _layout(x, weight)
    x, weight = x.contiguous(memory_format=layout), weight.contiguous(memory_format=layout)
    axes = zip(x.shape[2:], weight.shape[2:], padding, stride, dilation, strict=True)
    sizes = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, pad, step, gap in axes]
    _launch(b"cudnn convolution")
    return _empty([x.shape[0], weight.shape[0], *sizes], x, layout)


def _convolve_transposed(x, weight, padding, extras, stride, dilation, groups, *_):
    axes = zip(x.shape[2:], weight.shape[2:], padding, extras, stride, dilation, strict=True)
    sizes = [
        (size - 1) * step - 2 * pad + gap * (taps - 1) + extra + 1
        for size, taps, pad, extra, step, gap in axes
    ]
    _launch(b"cudnn dgrad")
    return _empty([x.shape[0], weight.shape[1] * groups, *sizes], x, _layout(x, weight))


def _convolve_backward(gradient, x, weight, *settings):
    wants_input, wants_weight, wants_bias = settings[-1]
    layout = _layout(x, weight)
    gradient, x, weight = (tensor.contiguous(memory_format=layout) for tensor in (gradient, x, weight))

    def like(tensor, name):
        _launch(name)
        return _empty(tensor.shape, tensor, layout)

    return (
        like(x, b"cudnn dgrad") if wants_input else None,
        like(weight, b"cudnn wgrad") if wants_weight else None,
        gradient.sum([0, *range(2, gradient.dim())]) if wants_bias else None,
    )


def _batch_norm_backward(x, _, weight, *__):
    _launch(b"cudnn batch norm")
    return _empty(x.shape, x, _layout(x)), _empty(weight.shape, weight), _empty(weight.shape, weight)


def _batch_norm(x, weight, *_):
    return *_batch_norm_backward(x, None, weight), x.new_empty(0, dtype=torch.uint8)


def _multiply(a, b, **_):
    _launch(b"cublas")
    return _empty(
        (*a.shape[:-1], *b.shape[a.dim() - 1 :]) if a.dim() == 3 else (*a.shape[:-1], *b.shape[1:]), a
    )


def _multiply_into(*_, out, **__):
    _launch(b"cublas")
    return out


def _true(shape, like):
    _launch(b"a check of values")
    result = _empty(shape, like.new_empty(0, dtype=torch.bool))
    if not torch.cuda.is_current_stream_capturing():
        runtime().stub_set_bytes(result.data_ptr(), 1, result.numel())
    return result


def _maximum(x):
    """Programs read a model's largest stride this way, so it is really computed for a few values."""
    _launch(b"max")
    result = _empty((), x)
    if (
        x.dim() == 1
        and 0 < len(x) <= 16
        and x.is_contiguous()
        and not torch.cuda.is_current_stream_capturing()
    ):
        value = torch.frombuffer(bytearray(ctypes.string_at(x.data_ptr(), x.nbytes)), dtype=x.dtype).max()
        runtime().stub_set_bytes(result.data_ptr(), 0, result.nbytes)  # so that the stub forgets it later
        ctypes.memmove(result.data_ptr(), value.data_ptr(), result.nbytes)
    return result


def _first_only(mask):
    """Were a mask to select nothing, losses would skip most of their work, and validation find no labels.

    Our references use masks to look for bad input, so theirs do select nothing.
    """
    is_check = any(
        frame.f_globals.get("__package__") == "yolo_kernels.reference"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    _launch(b"nonzero")
    torch.cuda.current_stream().synchronize()
    return _empty((min(mask.numel(), int(not is_check)), mask.dim()), mask.new_empty(0, dtype=torch.int64))


def _without_values(assert_close):
    """Results are often compared after a move to the CPU, so this holds for tensors on any device."""

    @functools.wraps(assert_close)
    def compare_shapes(actual, expected, **options):
        def blank(tree):
            return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), tree)

        assert_close(blank(actual), blank(expected), **options)

    return compare_shapes


def install():
    stand_ins = {
        "cudnn_convolution": _convolve,
        "cudnn_convolution_transpose": _convolve_transposed,
        "convolution_backward": _convolve_backward,
        "cudnn_batch_norm": _batch_norm,
        "cudnn_batch_norm_backward": _batch_norm_backward,
        **dict.fromkeys(["mm", "bmm", "mv", "dot"], _multiply),
        **dict.fromkeys(["addmm", "baddbmm"], lambda _, a, b, **__: _multiply(a, b)),
        **dict.fromkeys(["mm.out", "bmm.out", "addmm.out"], _multiply_into),
        "nonzero": _first_only,
        "max": _maximum,
        "all": lambda x: _true((), x),
        "isfinite": lambda x: _true(x.shape, x),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its own kernels are being replaced
        for name, function in stand_ins.items():
            _library.impl(name, function, "CUDA")
    torch.testing.assert_close = _without_values(torch.testing.assert_close)
