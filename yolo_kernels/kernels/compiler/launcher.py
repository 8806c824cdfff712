"""Calls a compiled kernel's C launcher directly. Triton's Python around it takes as long as the launch."""

from collections.abc import Callable
from typing import Any

from triton.backends.nvidia.driver import CudaLauncher

from .release import installed_release

Runner = Callable[..., None]
"""Takes a raw stream and then the addresses, nested as the kernel's pointers are."""

_NO_HOOKS = None, None, None  # the description and the two hooks for Triton's own profiler
_NO_SCRATCH = None, None


def bind(compiled: Any, grid: tuple[int, ...], scalars: tuple[Any, ...]) -> Runner:
    """Loads the kernel on the current device. It needs one of the checked releases of Triton."""
    launcher = compiled.run  # reading this loads the module, and so sets `function`
    (x, y, z), function = grid, compiled.function
    launch, metadata = launcher, compiled.metadata
    settings: tuple[Any, ...] = (compiled.packed_metadata, *_NO_HOOKS)
    is_plain = type(launcher) is CudaLauncher and not (
        metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode
    )
    if is_plain and installed_release() == "3.8":
        launch, flags = launcher.launch, (metadata.launch_cooperative_grid, metadata.launch_pdl)
        settings = (*flags, *settings, *_NO_SCRATCH, launcher.arg_annotations, launcher.kernel_signature)
        return lambda stream, *addresses: launch(x, y, z, stream, function, *settings, addresses + scalars)
    if is_plain and installed_release() == "3.6":
        launch, flags = launcher.launch, (metadata.launch_cooperative_grid, metadata.launch_pdl)
        settings = (*flags, *_NO_SCRATCH, *settings)
    return lambda stream, *addresses: launch(x, y, z, stream, function, *settings, *addresses, *scalars)
