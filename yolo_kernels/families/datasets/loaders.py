"""Connects a family's fused data set to `dataset[i]` and to torch's `DataLoader`.

A loader calls `dataset[i]` for each index and then stacks the images. Where both the data set and the collate
function are known, each image is drawn straight into the batch instead. That is done in the loader's fetcher,
which sees both. A `__getitems__` would not do: a wrapper that forwards attributes would be skipped by it.
"""

import contextlib
import functools
import inspect
import operator
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from ...capture.wrapping import Function, original, wrap
from ...runtime.dispatch import has_user_modes
from ...runtime.torch_compat import START_LOADER, BatchFetcher, has_function_modes
from ..fingerprints import Role
from ..swapping import Declined, StandIn, require, stand_in
from ..verdicts import tell
from .pictures import Allocate, new_bytes, new_image, require_kernel
from .sending import Sender

_NO_IMAGE = torch.empty(0, dtype=torch.uint8, device="cpu")


class Sampler(Protocol):
    """Makes a data set's samples, for as long as one batch takes. Its constructor checks the code."""

    verdict: str

    def sample(self, index: Any, allocate: Allocate) -> Any:
        """What `dataset[index]` gives. If it raises `Declined`, only the state of `random` has changed.

        So it must decline before it draws from NumPy's generator, whose state is too slow to save.
        """


class Adapter(NamedTuple):
    """One family's data set."""

    sampler: Callable[[Any, Any], Sampler]
    """Takes the data set and its `__getitem__`, and raises `Declined` if they must run as written."""
    collate: Role[Any]
    image_key: int | str
    """Where the image is, in a sample and in a batch."""
    start_worker: Callable[[str], None]
    """Installs the swap in a worker that was not forked. It takes the name of the data set's module."""
    swapped_pieces: Callable[[Any, Any], list[str]] = lambda *_: []
    """Takes the data set and its swapped base class, and names the functions that are swapped one by one."""
    is_on: Callable[[], bool] = lambda: True


_adapters: weakref.WeakKeyDictionary[type, Adapter] = weakref.WeakKeyDictionary()
_senders: weakref.WeakKeyDictionary[Any, Sender] = weakref.WeakKeyDictionary()  # by fetcher


def swap_dataset(kind: Any, adapter: Adapter) -> None:
    if not isinstance(kind, type) or kind in _adapters:
        return
    _adapters[kind] = adapter
    stand_in(kind, "__getitem__", None, functools.partial(_get_item, adapter))
    wrap(BatchFetcher, "fetch", _fetch, is_on=lambda _: True)
    wrap(DataLoader, START_LOADER, _start_loader, is_on=lambda _: True)


def _sampler(adapter: Adapter, dataset: Any, stock: Any) -> Sampler:
    require_kernel()
    require(
        torch.get_default_dtype() == torch.float32 and not has_function_modes() and not has_user_modes(),
        "a function mode, a default device or a default dtype is set",
    )
    try:
        return adapter.sampler(dataset, stock)
    except (AttributeError, LookupError, TypeError) as error:
        raise Declined(f"its settings are not the usual ones ({type(error).__name__}: {error})") from None


def _sample(sampler: Sampler, stock: Any, dataset: Any, index: Any, allocate: Allocate) -> Any:
    """A picture or a label may turn out to be unusual halfway. Then the same draws are made as written."""
    state = random.getstate()
    try:
        return sampler.sample(index, allocate)
    except Declined as reason:
        random.setstate(state)
        if (worker := get_worker_info()) is None or worker.id == 0:
            tell(f"some samples of the {_part(dataset)}", f"left as written, since {reason}")
    return stock(dataset, index)


def _get_item(adapter: Adapter, stock: Any, dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not adapter.is_on():
        return stock(dataset, *args, **kwargs)
    (index,) = args
    try:
        sampler: Sampler | Declined = _sampler(adapter, dataset, stock)
    except Declined as reason:
        sampler = reason
    _tell(adapter, dataset, sampler)
    if isinstance(sampler, Declined):
        return stock(dataset, index)
    return _sample(sampler, stock, dataset, index, new_image)


def _part(dataset: Any) -> str:
    return "training data" if getattr(dataset, "augment", False) else "validation data"


def _tell(adapter: Adapter, dataset: Any, outcome: Sampler | Declined) -> None:
    """Workers say nothing, since the process that starts them has said it."""
    if get_worker_info() is not None or (base := _swapped_base(dataset)) is None:
        return
    if _own_get_item(dataset) is None:
        cause: Any = "its `__getitem__` was replaced"
        pieces = ["`__getitem__`"] * (not isinstance(outcome, Declined))
    elif isinstance(outcome, Declined):
        cause, pieces = outcome, []
    else:
        return tell(_part(dataset), outcome.verdict)
    pieces += [f"`{name}`" for name in adapter.swapped_pieces(dataset, base)]
    rest = f". Any call of the original {' or '.join(pieces)} is swapped" if pieces else ""
    tell(_part(dataset), f"left as written, since {cause}{rest}")


def _own_get_item(dataset: Any) -> Any:
    """The function that we stand in for, if `dataset[i]` reaches it with nothing in between."""
    method = getattr(type(dataset), "__getitem__", None)
    return method.__wrapped__ if type(method) is StandIn else None


def _swapped_base(dataset: Any) -> type | None:
    """The swapped class that this is an instance of, while its family is switched on."""
    kinds = (kind for kind in type(dataset).__mro__ if kind in _adapters and _adapters[kind].is_on())
    return next(kinds, None)


class _Slots:
    """Hands out the images of one batch. The first one decides its shape."""

    def __init__(self, count: int, new_batch: Callable[..., Tensor]) -> None:
        self._count, self._new_batch, self.batch = count, new_batch, _NO_IMAGE
        self._images: tuple[Tensor, ...] = ()

    def at(self, place: int, height: int, width: int) -> Tensor:
        if not self._images:
            self.batch = self._new_batch(self._count, 3, height, width)
            self._images, self._size = self.batch.unbind(), (height, width)
        return self._images[place] if self._size == (height, width) else new_image(height, width)

    def hold(self, images: list[Any]) -> bool:
        return bool(self._images) and all(map(operator.is_, images, self._images))


def _fetch(fetch: Function, fetcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dataset, collate = fetcher.dataset, fetcher.collate_fn
    stock, base, sampler = _own_get_item(dataset), _swapped_base(dataset), None
    is_torchs = (
        original(type(fetcher).fetch) is fetch and fetch.__globals__["__name__"] == BatchFetcher.__module__
    )
    if (
        stock
        and base
        and is_torchs
        and fetcher.auto_collation
        and args
        and not hasattr(dataset, "__getitems__")
    ):
        adapter = _adapters[base]
        with contextlib.suppress(Declined):
            sampler = _sampler(adapter, dataset, stock) if adapter.collate.match(collate) else None
    if sampler is None:
        return fetch(fetcher, *args, **kwargs)

    _tell(adapter, dataset, sampler)
    indices, key, worker = list(args[0]), adapter.image_key, get_worker_info()
    sender = _senders.setdefault(fetcher, Sender()) if worker and worker.dataset is dataset else None
    slots = _Slots(len(indices), sender.new_batch if sender else new_bytes)
    samples = [
        _sample(sampler, stock, dataset, index, functools.partial(slots.at, place))
        for place, index in enumerate(indices)
    ]
    if not slots.hold([sample[key] for sample in samples]):
        return collate(samples)
    batch = _replaced(collate([_replaced(sample, key, _NO_IMAGE) for sample in samples]), key, slots.batch)
    if sender is None:
        return batch
    if isinstance(batch, dict):
        return {name: sender.packed(value, slots.batch) for name, value in batch.items()}
    return tuple(sender.packed(value, slots.batch) for value in batch)


def _replaced(record: Any, key: Any, value: Tensor) -> Any:
    return record | {key: value} if isinstance(record, dict) else (*record[:key], value, *record[key + 1 :])


def _inner_datasets(dataset: Any, seen: set[int]) -> Iterator[Any]:
    """The data set, and those inside it if it is the likes of a `Subset` or a `ConcatDataset`."""
    if id(dataset) not in seen:
        seen.add(id(dataset))
        yield dataset
        attributes = getattr(dataset, "__dict__", {})
        several = attributes.get("datasets")
        for inner in (attributes.get("dataset"), *(several if isinstance(several, list | tuple) else ())):
            yield from _inner_datasets(inner, seen)


def _start_loader(start: Function, loader: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives the verdict for all the workers. Forked ones also inherit the fingerprints that this takes."""
    installs = set()
    for dataset in _inner_datasets(loader.dataset, set()):
        if kind := _swapped_base(dataset):
            adapter = _adapters[kind]
            installs.add((adapter.start_worker, kind.__module__))
            adapter.collate.match(loader.collate_fn)
            stock = getattr(inspect.getattr_static(kind, "__getitem__"), "__wrapped__", None)
            try:
                _tell(adapter, dataset, _sampler(adapter, dataset, stock))
            except Declined as reason:
                _tell(adapter, dataset, reason)
    if not installs:
        return start(loader, *args, **kwargs)
    own = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_start_worker, installs, own)
    try:
        return start(loader, *args, **kwargs)
    finally:
        loader.worker_init_fn = own


def _start_worker(installs: set[tuple[Callable[[str], None], str]], own: Any, worker: int) -> None:
    """A worker that was spawned has imported the data set's module again, without our import hook."""
    for install, module in installs:
        install(module)
    if own is not None:
        own(worker)
