"""A tensor that stands for a result which has not been computed, or not in stock's layout."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ..runtime import torch_compat as compat
from .bytecode import class_reads
from .spec import Spec


def _tensor_functions(names: str) -> frozenset[Any]:
    """Methods and properties, as `__torch_function__` gets them."""
    members = (getattr(Tensor, name) for name in names.split())
    return frozenset(member if callable(member) else member.__get__ for member in members)


SIZE_QUERIES = _tensor_functions("shape size numel nelement stride is_contiguous __len__") | {torch.numel}
"""The functions whose answers depend on the size or the layout of the model's input."""

METADATA = SIZE_QUERIES.union(
    _tensor_functions("ndim dim dtype element_size is_floating_point requires_grad device get_device"),
    _tensor_functions("layout is_cuda is_cpu is_meta is_sparse is_quantized is_nested"),
    {torch.is_floating_point},
)
"""All those that a deferred tensor answers by itself."""


class Owner(Protocol):
    def realize(self, tensors: "list[Deferred]") -> None:
        """Compute these, and call `become_real` on each."""


class View(NamedTuple):
    """Says that a deferred tensor shares the memory of another, from `offset` elements after its start."""

    base: Tensor
    offset: int


class Pending:
    """Our record of one deferred tensor."""

    __slots__ = ("owner", "slot", "spec", "value", "view", "views")

    def __init__(self, owner: Owner, slot: int, spec: Spec) -> None:
        self.owner, self.slot, self.spec = owner, slot, spec
        self.value: Tensor | None = None
        """Once it has been computed: the result, in whichever layout the kernels left it."""
        self.view: View | None = None
        self.views: tuple[weakref.ref[Any], ...] = ()


class _HidesTensor(type(Tensor)):  # type: ignore[misc]
    """Leaves `Tensor` out of a subclass's ancestors, so that `isinstance(x, Tensor)` must ask `x.__class__`.

    PyTorch's C++ makes that very test before it takes a tensor out of a Python object. So a deferred tensor
    hears of all native code that is about to use it, however that code was reached.
    """

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)  # PyTorch checks the ancestors here
        for name in vars(Tensor).keys() - vars(cls).keys() - {"__weakref__"}:
            setattr(cls, name, vars(Tensor)[name])
        cls._is_hiding, cls.__name__ = True, "Tensor"
        cls.__bases__ = (Tensor,)  # Python calls `mro` again

    def mro(cls) -> list[type]:
        return [kind for kind in super().mro() if kind is not Tensor or "_is_hiding" not in vars(cls)]


class _Realized(Tensor):
    """The answer of a tensor that became real when asked. `isinstance` ignores one that equals its type."""


_set_class = vars(object)["__class__"].__set__


def _only_reads_class(caller: FrameType) -> bool:
    """Whether this frame has asked for a tensor's class itself, rather than by calling native code."""
    code, is_ours = caller.f_code, caller.f_globals.get("__package__") == __package__
    return is_ours or code.co_name == "__instancecheck__" or caller.f_lasti in class_reads(code)


class Deferred(Tensor, metaclass=_HidesTensor):
    """It has stock's shape, strides and dtype, but no memory. Where its values are needed, the same Python
    object turns into an ordinary tensor, so whoever holds it by then holds the real one."""

    pending: Pending

    @property  # type: ignore[misc]
    def __class__(self) -> type[Tensor]:  # type: ignore[override]
        if not hasattr(self, "pending") or _only_reads_class(sys._getframe(1)):
            return Tensor
        _realize_all(self)
        return _Realized

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only where the recorder is not listening, as on another thread."""
        if function in METADATA:
            with compat.without_subclass_function():
                return function(*args, **(kwargs or {}))
        _realize_all((args, kwargs))
        return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only from C++ code that takes an object for a tensor untested."""
        with torch.overrides.enable_reentrant_dispatch():  # autograd has been passed by now
            tensors = _realize_all((args, kwargs))
        is_attached = torch.is_grad_enabled() and operator is not torch.ops.aten.detach.default
        if is_attached and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(
                f"native code ran {operator} on a tensor that yolo_kernels had not computed yet, and its "
                "gradient would be lost. Call `.detach()` or `.clone()` on the tensor first"
            )
        return operator(*args, **(kwargs or {}))

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        _realize_all(self)
        return vars(self)

    def as_subclass(self, kind: Any) -> Any:
        """PyTorch does not announce this method to `__torch_function__`."""
        _realize_all(self)
        return self.as_subclass(kind)


def _realize_all(nested: Any) -> list[Deferred]:
    tensors = [leaf for leaf in compat.tree_leaves(nested) if type(leaf) is Deferred]
    for tensor in tensors:
        if pending := getattr(tensor, "pending", None):  # its base or another thread may have made it real
            pending.owner.realize([tensor])
    return tensors


def new_deferred(owner: Owner, slot: int, spec: Spec) -> Deferred:
    shape, strides, dtype, device, requires_grad, _ = spec
    tensor: Any = compat.make_wrapper(
        Deferred, shape, strides, None, None, dtype, torch.strided, device, False, requires_grad
    )
    compat.forbid_data_pointer(tensor)
    tensor.pending = Pending(owner, slot, spec)
    return tensor


def live_views(tensor: Deferred) -> list[Deferred]:
    return [view for reference in tensor.pending.views if type(view := reference()) is Deferred]


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return (
        tensor
        if tensor.stride() == strides
        else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    )


def _restriding(strides: tuple[int, ...]) -> Callable[[Tensor | None], Tensor | None]:
    def hook(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout != torch.strided:
            return gradient
        if compat.is_batched_gradient(gradient) or compat.are_transforms_active():
            return gradient
        return _with_strides(gradient, strides)

    return unserializable_hook(hook)


def become_real(tensor: Deferred) -> None:
    """Turn a computed tensor into an ordinary one with stock's strides, and its base and views with it."""
    while tensor.pending.view is not None:
        tensor = tensor.pending.view.base  # type: ignore[assignment]
    _become(tensor, _with_strides(_value_of(tensor).detach(), tensor.pending.spec.strides), None)


def _value_of(tensor: Deferred) -> Tensor:
    if tensor.pending.value is None:
        raise RuntimeError("this tensor was never computed, because its model's forward pass failed")
    return tensor.pending.value


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.new_empty(0)


def _twin(value: Tensor) -> Tensor:
    """A new tensor with the same memory and the same place in autograd's graph, as an unpacked one has."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        saver = _Save.apply(value)
    return saver.grad_fn.saved_tensors[0]


def _become(tensor: Deferred, memory: Tensor, stand_in: Tensor | None) -> None:
    """The value keeps its place in autograd's graph, where later steps may have read it, and changes only its
    memory. So a hook or `autograd.grad` on it sees its whole gradient.

    A view whose base could not keep its value gets a `stand_in`, which is a view of the new base.
    """
    pending, views, value = tensor.pending, live_views(tensor), _value_of(tensor)
    has_moved = memory.data_ptr() != value.data_ptr() or memory.stride() != value.stride()
    if stand_in is None and not value.requires_grad:
        stand_in = memory.detach()
    if stand_in is None:
        if has_moved:
            value.data = memory
        try:
            compat.swap_tensors(tensor, value)
        except RuntimeError:  # `torch.profiler` holds weak references to the tensors whose shapes it records
            stand_in = _twin(value)
    if stand_in is not None:
        compat.swap_tensors(tensor, stand_in)
    _set_class(tensor, Tensor)
    del tensor.pending
    if stand_in is None:
        compat.swap_tensors(value, tensor.view_as(tensor))  # a backward pass may still refer to this object
    if has_moved and tensor.requires_grad:
        tensor.register_hook(_restriding(pending.spec.dense(pending.spec.shape).strides))
    for view in views:
        assert view.pending.view is not None
        spec = view.pending.spec
        place = spec.shape, spec.strides, tensor.storage_offset() + view.pending.view.offset
        _become(
            view, tensor.detach().as_strided(*place), None if stand_in is None else tensor.as_strided(*place)
        )
