"""Makes Triton's interpreter (3.6 and 3.8) fail where a GPU could go wrong. Import it before any launch.

It rounds to bfloat16 properly and poisons masked loads that have no `other`. It rejects bfloat16 arithmetic,
int32 overflow, an access outside the tensors passed in, a race between programs, and a race within one
program that no barrier orders.
"""

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

NOBODY, SEVERAL = -1, -2


class Memory:
    """Every element of a launch's tensors, by address, with who last read and wrote it and when."""

    def __init__(self, tensors):
        self.addresses = np.unique(np.concatenate([[-1], *map(self._addresses, tensors)]))
        self.reader, self.writer, self.read_at, self.written_at, self.read_as = (
            np.full(len(self.addresses), NOBODY) for _ in range(5)
        )
        self.barriers = 0

    @staticmethod
    def _addresses(tensor):
        offsets = np.zeros(1, np.int64)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
        return tensor.data_ptr() + offsets * tensor.element_size()

    def access(self, builder, pointers, mask, is_store):
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses, lanes = pointers.data[active].astype(np.int64), np.flatnonzero(active)
        at = np.searchsorted(self.addresses, addresses).clip(max=len(self.addresses) - 1)
        assert (self.addresses[at] == addresses).all(), "out-of-bounds access"
        program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
        assert np.isin(self.writer[at], (NOBODY, program)).all(), "race: another program wrote this"
        is_fresh = (self.writer[at] == program) & (self.written_at[at] == self.barriers)
        assert not is_fresh.any(), "race: written since the last barrier"
        is_private = np.isin(self.reader[at], (NOBODY, program))
        was_read = (self.reader[at] != NOBODY) & (self.read_at[at] == self.barriers)
        if is_store:
            assert is_private.all(), "race: another program read this"
            assert (self.read_as[at] == lanes)[was_read].all(), (
                "race: another lane read this since the barrier"
            )
            self.writer[at], self.written_at[at] = program, self.barriers
        else:
            self.read_as[at] = np.where(was_read & (self.read_as[at] != lanes), SEVERAL, lanes)
            self.reader[at], self.read_at[at] = np.where(is_private, program, SEVERAL), self.barriers


memory = Memory([])
_patched_modules = set()


def _around(owner, name):
    def install(replacement):
        stock = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(stock, *args, **kwargs))

    return install


@_around(GridExecutor, "_init_args_hst")
def _start_launch(stock, executor, args, kwargs):
    global memory
    _patched_modules.clear()
    args, kwargs = stock(executor, args, kwargs)
    memory = Memory([value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)])
    return args, kwargs


@_around(GridExecutor, "_restore_args_dev")
def _end_launch(*_):
    """Nothing was copied to the host, and copying back would touch every byte of each storage."""


@_around(interpreter, "_patch_lang")
def _patch_once(stock, function):
    """Patching the language again for each call of a helper took a third of the time."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        return stock(function)


@_around(interpreter, "_patch_lang_tensor")
def _allow_runtime_ranges(stock, tensor, scope):
    stock(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@_around(InterpreterBuilder, "cast_impl")
def _cast(stock, builder, source, target):
    if source.dtype == tl.bfloat16:
        source = TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if target.scalar != tl.bfloat16:
        return stock(builder, source, target)
    return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


for _name in ("create_fp_ext", "create_fp_trunc"):
    setattr(InterpreterBuilder, _name, lambda builder, source, target: builder.cast_impl(source, target))


@_around(InterpreterBuilder, "create_dot")
def _dot(stock, builder, left, right, *args):
    """The stock one multiplies bfloat16's bits as integers, and ignores that TF32 cuts 13 bits off."""
    left, right = (builder.cast_impl(factor, tl.float32) for factor in (left, right))
    if args[1].name == "TF32":
        left, right = (
            TensorHandle((factor.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)
            for factor in (left, right)
        )
    return stock(builder, left, right, *args)


@_around(InterpreterBuilder, "binary_op")
def _arithmetic(stock, builder, left, right, operation):
    assert left.dtype != tl.bfloat16, "bfloat16 arithmetic: widen first"
    with np.errstate(all="ignore"):
        result = stock(builder, left, right, operation)
    if left.dtype == tl.int32 and operation in (np.add, np.subtract, np.multiply):
        assert (operation(left.data.astype(np.int64), right.data) == result.data).all(), "int32 overflow"
    return result


@_around(InterpreterBuilder, "create_barrier")
def _barrier(*_):
    memory.barriers += 1


@_around(InterpreterBuilder, "create_masked_load")
def _load(stock, builder, pointers, mask, other, *args, **kwargs):
    memory.access(builder, pointers, mask, is_store=False)
    dtype = pointers.get_element_ty()
    if other is None:
        poison = 0x7FC0 if dtype == tl.bfloat16 else np.nan if dtype.is_floating() else 0x55
        other = TensorHandle(np.full(pointers.data.shape, poison, interpreter._get_np_dtype(dtype)), dtype)
    return stock(builder, pointers, mask, other, *args, **kwargs)


@_around(InterpreterBuilder, "create_masked_store")
def _store(stock, builder, pointers, values, mask, *args):
    memory.access(builder, pointers, mask, is_store=True)
    return stock(builder, pointers, values, mask, *args)
