"""The private names of PyTorch that this package uses: the one file to check against a new release.

Most are plain aliases, which cost no extra call and which Dynamo traces as it does the originals. The few
that launching and allocating need are in kernels/devices.py, since kernels/ does not import runtime/.

The oldest release that is supported is 2.6. What it lacks has a stand-in here.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils import _device, _pytree
from torch.utils.data._utils import fetch

Function = TypeVar("Function", bound=Callable[..., Any])

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))

# Modes and transforms.
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
DefaultDeviceMode = _device.DeviceContext  # what `with torch.device(...)` and `set_default_device` enter
has_function_modes = torch._C._is_torch_function_mode_enabled
function_mode_count = torch._C._len_torch_function_stack
function_mode_at = torch._C._get_function_stack_at
dispatch_mode_count = torch._C._len_torch_dispatch_stack
dispatch_mode_at = torch._C._get_dispatch_stack_at
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # as `is_grads_batched=True` makes them


def is_transforming() -> bool:
    """Whether `torch.jit.trace`, `make_fx`, a `torch.func` transform or forward-mode autograd is active."""
    return (
        torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(_PROXY_MODE) is not None
        or forward_ad._current_level >= 0
    )


# Under a function mode, torch 2.6's compiler turns `x.split(...)` and its like into code that does not run.
COMPILES_FUNCTION_MODES = RELEASE >= (2, 11)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Whether the compiler is tracing for an export.

    It is called rather than traced, since torch 2.11's compiler takes `is_exporting()` to be always true.
    """
    if hasattr(torch.compiler, "is_exporting"):
        return torch.compiler.is_exporting()
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export


# Autograd.
increment_versions = torch._C._increment_version  # takes a list of tensors
version_of = operator.attrgetter("_version")
tensor_hooks = operator.attrgetter("_backward_hooks")
current_backward_id = torch._C._current_graph_task_id
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
backward_reaches_all_leaves = torch.autograd._is_checkpoint_valid  # false in `grad` and `backward(inputs=)`
call_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class _SavedTensorHooks(threading.local):
    """A copy of this thread's stack of saved-tensor hooks, which Python cannot read before torch 2.8."""

    def __init__(self) -> None:
        self.stack: list[tuple[Any, Any]] = []


def _follow_saved_tensor_hooks(autograd: Any) -> Callable[[bool], Any]:
    """Wraps the two functions that change the stack, and returns one that gives its top."""
    push, pop = autograd._push_saved_tensors_default_hooks, autograd._pop_saved_tensors_default_hooks
    hooks = _SavedTensorHooks()

    def noted_push(pack: Any, unpack: Any) -> None:
        push(pack, unpack)
        hooks.stack.append((pack, unpack))

    def noted_pop() -> None:
        pop()
        del hooks.stack[-1:]  # it is empty if the hooks were pushed before this module was imported

    autograd._push_saved_tensors_default_hooks = noted_push
    autograd._pop_saved_tensors_default_hooks = noted_pop
    return lambda _: hooks.stack[-1] if hooks.stack else None


top_saved_tensor_hooks = getattr(
    torch._C._autograd, "_top_saved_tensors_default_hooks", None
) or _follow_saved_tensor_hooks(torch._C._autograd)
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def has_saved_tensor_hooks() -> bool:
    return bool(top_saved_tensor_hooks(True))


def is_checkpointing() -> bool:
    """Whether this is the first run or the recomputation of a non-reentrant `torch.utils.checkpoint`."""
    hooks = top_saved_tensor_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


# Operators on lists of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_zero_ = torch._foreach_zero_

# Nested containers.
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten

# The tables of a module. Reading them is several times faster than `nn.Module.__getattr__`.
own_buffers = operator.attrgetter("_buffers")
own_modules = operator.attrgetter("_modules")
own_parameters = operator.attrgetter("_parameters")
hook_tables = operator.attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
call_module = nn.Module._call_impl

# Data loaders.
BatchFetcher = fetch._MapDatasetFetcher  # `fetch(indices)` reads `dataset` and calls `collate_fn`
START_LOADER = "_get_iterator"  # the method of DataLoader that starts its workers

# CUDA.
spin_gpu = torch.cuda._sleep  # takes a number of clock cycles


# Whether float32 products may use TF32. Once a program uses the newer setting, reading the older one raises.
def matmul_precision() -> str | bool:
    settings = torch.backends.cuda.matmul
    return settings.fp32_precision if RELEASE >= (2, 9) else settings.allow_tf32


def cudnn_precision() -> str | bool:
    settings: Any = torch.backends.cudnn
    return settings.conv.fp32_precision if RELEASE >= (2, 9) else settings.allow_tf32


def cudnn_uses_tf32() -> bool:
    return cudnn_precision() in ("tf32", True)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """A context in which convolutions keep all of float32's bits. It changes no other setting."""
    cudnn: Any = torch.backends.cudnn
    setting = (cudnn.conv, "fp32_precision", "ieee") if RELEASE >= (2, 9) else (cudnn, "allow_tf32", False)
    previous = cudnn_precision()
    setattr(*setting)
    try:
        yield
    finally:
        setattr(*setting[:2], previous)


# CUDA's caching allocator, for cuda_graphs/. A build without CUDA lacks these, so they are looked up late.
SUPPORTS_GRAPHS = RELEASE >= (2, 11)  # our graphs rely on how it behaves, which is checked from 2.11 on
native: Any = torch._C
DEVICE_WIDE_CALLS = (  # names in `native` of what no thread may call during a capture
    "_cuda_synchronize",
    "_cuda_emptyCache",
    "_accelerator_synchronizeDevice",
    "_accelerator_emptyCache",
)
storage_at = torch._C._construct_storage_from_data_pointer  # takes an address, a device and a size in bytes
post_accumulate_hooks = operator.attrgetter("_post_accumulate_grad_hooks")


def raw_allocator() -> tuple[Callable[[int, int], int], Callable[[int], None]]:
    """`allocate(size, stream) -> address` on the current device, and `free(address)`."""
    return native._cuda_cudaCachingAllocator_raw_alloc, native._cuda_cudaCachingAllocator_raw_delete


def device_frees(index: int) -> int:
    """How often the caching allocator has given memory back to the device."""
    return native._cuda_memoryStats(index)["num_device_free"]


def route_to_pool_only_current_stream(index: int, pool: tuple[int, int]) -> None:
    """Replace the rule by which a capture that has begun sends allocations to its pool."""
    native._cuda_endAllocateToPool(index, pool)
    native._cuda_beginAllocateCurrentStreamToPool(index, pool)
    native._cuda_releasePool(index, pool)  # beginning took a second reference


# Recording a pass for replay.
enable_torch_functions = torch._C._EnableTorchFunction
raw_allocators = {  # as `devices.allocate`, on the current device
    "cpu": torch._C._dynamo.guards._empty_strided_cpu,  # type: ignore[attr-defined]
    "cuda": torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
}

# Deferred tensors.
make_wrapper = torch.Tensor._make_wrapper_subclass
swap_tensors = torch._C._swap_tensor_impl  # exchanges what two Python objects hold, autograd history included
forbid_data_pointer = torch._C._set_throw_on_mutable_data_ptr
storage_id = torch._C._storage_id  # type: ignore[attr-defined]
has_storage = torch._C._has_storage


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """How many tensors and Python objects own it."""
    return torch._C._storage_Use_Count(storage._cdata)


without_torch_function = torch._C.DisableTorchFunction
without_subclass_function = torch._C.DisableTorchFunctionSubclass
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled  # false inside the `forward` of an autograd.Function
are_transforms_active = torch._C._are_functorch_transforms_active
ScriptFunction = torch._C.ScriptFunction
native_layers = torch._C._nn  # what the functions of torch.nn.functional call
operator_names = frozenset(dir(torch._C._VariableFunctions))  # those of `torch.cat` and its like
BatchNorm = nn.modules.batchnorm._BatchNorm
make_dual = torch._make_dual


def is_below_autograd() -> bool:
    """Whether this code was called by PyTorch's dispatcher, after an operator had passed autograd."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)
