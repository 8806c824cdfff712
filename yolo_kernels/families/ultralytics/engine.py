"""Follows a `YOLO` object's work into the networks and processes that it makes for it.

Its trainer builds a new network, its predictor copies one, and its last validation loads a checkpoint. So
the object's methods run in a `scope`, in which each of those is patched as it appears. Export runs outside
the scope, and nothing of ours is saved in a checkpoint.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import GeneratorType, ModuleType
from typing import Any

from torch import nn

from ... import files
from ...capture.entry import ATTRIBUTES
from ...capture.wrapping import Function, is_switched_on, wrap
from . import scope
from .recognition import base_named, is_model
from .swaps import dataset, loss, nms

_CHOICE = "_yolo_kernels_choice"  # on a `YOLO` object: its options for `patch`, or None after `unpatch`
_SCRIPT_START = f"""import sys
sys.path.append({str(Path(__file__).parents[3])!a})
import yolo_kernels
yolo_kernels.accelerate()
"""

_patch: Callable[..., nn.Module] | None = None  # `yolo_kernels.patch`, which lies above this package


def is_driver(model: Any) -> bool:
    """Whether this is a `YOLO` object or the like. It is an `nn.Module`, but calling it runs a predictor."""
    return base_named(model, "engine.model", "Model") is not None


def network_of(driver: Any) -> nn.Module:
    if not isinstance(driver.model, nn.Module):
        raise ValueError(
            f"this model runs the exported file {driver.model}. Load a .pt or .yaml file instead"
        )
    return driver.model


def _trainers_networks(trainer: Any) -> list[Any]:
    return [getattr(trainer, "model", None), getattr(getattr(trainer, "ema", None), "ema", None)]


def _networks(driver: Any) -> list[nn.Module]:
    """Its own, and those that its latest predictor and trainer hold."""
    backend = getattr(vars(driver).get("predictor"), "model", None)
    found = driver.model, getattr(backend, "model", None), *_trainers_networks(vars(driver).get("trainer"))
    return [network for network in found if isinstance(network, nn.Module)]


def follow(model: nn.Module, patch: Callable[..., nn.Module]) -> None:
    """`patch` calls this on every model. A `YOLO` object whose network is patched counts as patched too."""
    global _patch
    if (is_driver(model) or is_model(model)) and (module := sys.modules.get("ultralytics.engine.model")):
        _patch = patch
        install(module)


def switch_on(driver: Any, recompute: bool | None) -> list[nn.Module]:
    """Returns the networks to patch."""
    network_of(driver)
    earlier = vars(driver).get(_CHOICE) or {}
    vars(driver)[_CHOICE] = earlier if recompute is None else {"recompute": recompute}
    return _networks(driver)


def switch_off(driver: Any) -> list[nn.Module]:
    """Returns the networks to unpatch."""
    vars(driver)[_CHOICE] = None
    return _networks(driver)


def _scope_of(driver: Any) -> contextlib.AbstractContextManager[None]:
    if (options := vars(driver).get(_CHOICE, {})) is None:
        return scope.entered(False)
    is_patched = _CHOICE in vars(driver) or (is_model(driver.model) and is_switched_on(driver.model))
    if _patch is None or not is_patched:
        return scope.entered(scope.Scope.is_on)
    _install_all()
    return scope.entered(True, functools.partial(_patch, **options))


@functools.cache
def _install_all() -> None:
    for name in _WRAPPERS:
        install(importlib.import_module(name))
    loss.install(importlib.import_module("ultralytics.utils.loss"))
    nms.install(importlib.import_module("ultralytics.utils.nms"))
    dataset.install(importlib.import_module("ultralytics.data.dataset"))


def _patch_new(networks: list[Any]) -> None:
    if (patch := scope.current.patch) is not None:
        for network in networks:
            if is_model(network) and not is_switched_on(network):
                patch(network)


def _in_scope(method: Function, driver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _scope_of(driver):
        _patch_new(_networks(driver))
        result = method(driver, *args, **kwargs)
        _patch_new([driver.model])  # `train` ends by loading its best checkpoint
    return _stream(driver, result) if type(result) is GeneratorType else result


def _stream(driver: Any, results: Any) -> Iterator[Any]:
    """With `stream=True` the work is done as the results are read. The reader's own code is no part of it."""
    with contextlib.closing(results):
        while True:
            with _scope_of(driver):
                result = next(results, results)
            if result is results:
                return
            yield result


def _then_patch(method: Function, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a method that leaves a network in `owner.model`."""
    result = method(owner, *args, **kwargs)
    _patch_new([getattr(owner, "model", None)])
    return result


@contextlib.contextmanager
def _as_stock(networks: list[Any]) -> Iterator[None]:
    """Unpatches these for a while. They keep their recordings."""
    tables = [vars(module) for x in networks if isinstance(x, nn.Module) for module in x.modules()]
    removed = [{name: table.pop(name) for name in ATTRIBUTES if name in table} for table in tables]
    try:
        with scope.entered(False):
            yield
    finally:
        for table, attributes in zip(tables, removed, strict=True):
            table.update(attributes)


def _without_us(method: Function, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _as_stock([owner.model] if is_driver(owner) else _trainers_networks(owner)):
        return method(owner, *args, **kwargs)


def _accelerated_script(
    generate: Function, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """For several GPUs the package writes a script, which each new process runs."""
    script = Path(name := generate(trainer, *args, **kwargs))
    if scope.is_on():
        with files.writing(script, "w") as file:
            file.write(_SCRIPT_START + script.read_text(encoding="utf-8"))
    return name


# For each module: the class, or None for the module itself, and what each of its functions is wrapped in.
_WRAPPERS: dict[str, tuple[str | None, dict[str, Function]]] = {
    "ultralytics.engine.model": (
        "Model",
        dict.fromkeys(("train", "val", "predict"), _in_scope)
        | dict.fromkeys(("export", "save"), _without_us),
    ),
    "ultralytics.engine.trainer": ("BaseTrainer", {"setup_model": _then_patch, "save_model": _without_us}),
    "ultralytics.nn.autobackend": ("AutoBackend", {"__init__": _then_patch}),
    "ultralytics.utils.dist": (None, {"generate_ddp_file": _accelerated_script}),
}


def install(module: ModuleType) -> None:
    kind, wrappers = _WRAPPERS[module.__name__]
    owner: Any = module if kind is None else getattr(module, kind)
    for name, around in wrappers.items():
        if hasattr(owner, name):
            wrap(owner, name, around, is_on=lambda _: True)
