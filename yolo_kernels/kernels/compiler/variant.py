"""One specialisation of a Triton kernel, in a form that another process can compile.

This file and launcher.py use Triton's internals. This one follows `JITFunction.run` and `triton.compile` of
3.6 and 3.8. If it gets a cache key wrong, the process that launches the kernel compiles it a second time.
"""

import contextlib
import functools
import hashlib
import importlib
from dataclasses import dataclass, field
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.nvidia import driver as nvidia
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import get_cache_key, get_cache_manager
from triton.runtime.jit import compute_cache_key


@dataclass(frozen=True)
class Variant:
    """Two are equal if they compile to the same code."""

    module: str
    name: str
    target: Any
    key: str
    signature: dict[str, Any] = field(compare=False)
    constants: dict[Any, Any] = field(compare=False)
    attributes: dict[Any, Any] = field(compare=False)
    options: Any = field(compare=False)
    cache_folder: str = field(compare=False)

    @classmethod
    def unless_loaded(
        cls, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> "Variant | None":
        """What this launch would have to load on the current device, if anything."""
        loaded, keys, target, backend, bind = kernel.device_caches[
            triton.runtime.driver.active.get_current_device()
        ]
        options = dict(
            options,
            debug=kernel.debug or triton.knobs.runtime.debug,
            instrumentation_mode=triton.knobs.compilation.instrumentation_mode,
        )
        bound, specialization, rest = bind(*arguments, **options)
        if (key := compute_cache_key(keys, specialization, rest)) in loaded:
            return None
        parsed, signature, constants, attributes = kernel._pack_args(
            backend, options, bound, specialization, rest
        )
        names = kernel.fn.__module__, kernel.fn.__name__
        return cls(*names, target, key, signature, constants, attributes, parsed, triton.knobs.cache.dir)

    def _source(self) -> ASTSource:
        kernel = getattr(importlib.import_module(self.module), self.name)
        return ASTSource(kernel, self.signature, self.constants, self.attributes)

    def _cache_key(self) -> str:
        environment = get_cache_invalidating_env_vars()
        return get_cache_key(self._source(), make_backend(self.target), self.options, environment)

    @functools.cached_property
    def digest(self) -> str:
        """Names the variant in Triton's cache."""
        return hashlib.sha256(self._cache_key().encode()).hexdigest()

    def warm_up(self) -> None:
        """Imports the kernel and hashes Triton's own files, which a forked worker then need not repeat."""
        self._cache_key()

    def is_cached(self) -> bool:
        return bool(get_cache_manager(self.digest).get_group(f"{self.name}.json"))

    def compile(self) -> None:
        """Fills the cache. DDP's ranks ask for the same kernels, so one compiles each and the rest wait."""
        import fcntl  # only the compiler's processes need it, and Windows has none

        triton.knobs.cache.dir = self.cache_folder
        with open(get_cache_manager(self.digest).lock_path, "a") as lock:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            source = self._source()
            compiled = triton.compile(source, self.target, vars(self.options))
            if hasattr(nvidia, "make_launcher"):  # Triton 3.6 also builds a C module for each signature
                nvidia.CudaLauncher(source, compiled.metadata)
