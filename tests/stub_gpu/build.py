"""Builds the stub's libcudart and libcuda, once for each version of their sources."""

import fcntl
import hashlib
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
RUNTIME, DRIVER = "libcudart.so.13", "libcuda.so.1"

# Calls that may succeed without doing anything. Any other call that the sources lack is an error.
_HARMLESS = re.compile(
    r"__cuda(Unr|R)egister\w+|cuda(FuncSet|Profiler|DeviceSet|UserObject|HostRegister|HostUnregister)\w*"
    r"|cuda(StreamDestroy|GraphDestroy|GraphUpload|GraphRetainUserObject)"
    r"|cu(Init|CtxGetLimit|CtxSet\w+|FuncSet\w+|ModuleUnload|MemMap|MemSetAccess|MemAddressFree|PointerGetAttributes)"
)
_DRIVER_CALL = re.compile(r"\bcu[A-Z]\w+(?=\()")


def _installed(pattern):
    return [path for folder in sys.path for path in Path(folder).glob(pattern)]


def is_available():
    """The stub needs x86-64 Linux, and torch's wheels for CUDA 13 with their Triton."""
    wheels = _installed(f"nvidia/cu13/lib/{RUNTIME}") and _installed("triton/backends/nvidia")
    return bool(wheels) and sys.implementation._multiarch == "x86_64-linux-gnu"


def symbols(library, *options):
    """The functions that a binary defines, and their offsets."""
    listing = subprocess.check_output(["nm", "--defined-only", *options, library], text=True)
    return {name: int(offset, 16) for offset, name in re.findall(r"^(\w+) [Tt] (\w+)(?:@|$)", listing, re.M)}


def _link(folder, source, soname, wanted, fallback, *options):
    """Makes a library of `source`, which also defines each of the `wanted` functions that it lacks."""
    # The runtime's wheel lacks the compiler's own headers, of which Triton has a copy.
    headers = _installed("nvidia/cu13/include") + _installed("triton/backends/nvidia/include")
    compiled, rest = folder / f"{source}.o", folder / f"{source}_rest.c"
    flags = ["-std=gnu++17", "-O1", "-fPIC", "-Wall", *(f"-isystem{path}" for path in headers)]
    subprocess.run(["c++", *flags, "-c", HERE / f"native/{source}.cpp", "-o", compiled], check=True)
    lines = [
        f"int {name}() {{ return {0 if _HARMLESS.fullmatch(name) else fallback.format(name)}; }}"
        for name in sorted(set(wanted) - set(symbols(compiled)))
    ]
    rest.write_text("\n".join(["int stub_unsupported(const char*);", *lines]))
    link = ["c++", "-shared", "-fPIC", "-xc", rest, "-xnone", compiled, f"-Wl,-soname,{soname}", *options]
    subprocess.run([*link, "-o", folder / soname], check=True)


def build():
    """The folder that holds both libraries."""
    sources = b"".join(path.read_bytes() for path in sorted([Path(__file__), *HERE.glob("native/*")]))
    folder = HERE.parents[1] / "build" / f"stub-gpu-{hashlib.sha256(sources).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so").exists():
            unsupported = 'stub_unsupported("{}")'
            real = symbols(_installed(f"nvidia/cu13/lib/{RUNTIME}")[0], "--dynamic")
            (folder / "versions").write_text(f"{RUNTIME} {{ global: *; }};")
            _link(folder, "runtime", RUNTIME, real, unsupported, f"-Wl,--version-script={folder}/versions")
            header = _installed("triton/backends/nvidia/include/cuda.h")[0].read_text()
            calls = set(_DRIVER_CALL.findall(header)) - {"cuGetProcAddress"}
            _link(folder, "driver", DRIVER, calls, "801", folder / RUNTIME)  # CUDA_ERROR_NOT_SUPPORTED
            (folder / "libcuda.so").symlink_to(DRIVER)
    return folder
