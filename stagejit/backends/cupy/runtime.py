"""Compiles and loads kernels. Importing this raises unless CuPy is there, and has a device to work on."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu import disk_cache
from stagejit.backends.cupy.instructions import PRELUDE
from stagejit.backends.cupy.source import Kernel
from stagejit.backends.cupy.tiling import Card
from stagejit.errors import DeviceError
from stagejit.locks import Lock

# Without contraction a value has the same bits in every kernel that computes it, which the mask of `max` relies on.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")
_MOST_DYNAMIC_SHARED_BYTES = 8  # the driver's number for this attribute of a kernel

_loaded: dict[tuple[int, str], Any] = {}
_lock = Lock()


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            "CUDA needs CuPy (the extra stagejit[cuda]), which could not be imported: "
            "pip install cupy-cuda12x, or cupy-cuda13x for CUDA 13"
        ) from error
    try:
        problem = "" if cupy.cuda.runtime.getDeviceCount() else "no device"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        problem = str(error)
    if problem:
        raise DeviceError(
            f"CuPy finds no GPU to use ({problem}): install an NVIDIA driver for CuPy's version of CUDA, "
            "and check CUDA_VISIBLE_DEVICES"
        )
    try:
        cupy.cuda.nvrtc.getVersion(), cupy.cuda.cublas  # CuPy's wheels have neither, and load each on first use
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"CuPy can't load NVRTC or cuBLAS ({error}): install the CUDA Toolkit, "
            'or with CuPy 14, pip install "cupy-cuda12x[ctk]" or "cupy-cuda13x[ctk]"'
        ) from error
    return cupy


cupy = _import_cupy()


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """Makes `stream` current in a block. CuPy's `with stream` would not restore a stream that was chosen by `use()`."""
    before = cupy.cuda.get_current_stream()
    try:
        stream.use()
        yield
    finally:
        before.use()


@cache
def card_of(device: int) -> Card:
    attributes = cupy.cuda.Device(device).attributes
    return Card(attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"])


def load_kernels(kernels: Iterable[Kernel]) -> dict[Kernel, Any]:
    """Loads the kernels on the current device, and gives their functions. New ones are compiled in one batch."""
    cuda, distinct = cupy.cuda, dict.fromkeys(kernels)
    device = cuda.get_device_id()
    with _lock:
        if new := {kernel.name: kernel for kernel in distinct if (device, kernel.name) not in _loaded}:
            module = cuda.Module()
            module.load(_machine_code(list(new.values())))
            for name, kernel in new.items():
                function = module.get_function(name)
                if kernel.callees:  # a kernel has to ask for more than 48 KiB of shared memory
                    cuda.driver.funcSetAttribute(function.ptr, _MOST_DYNAMIC_SHARED_BYTES, card_of(device).shared_bytes)
                _loaded[device, name] = function
    return {kernel: _loaded[device, kernel.name] for kernel in distinct}


def module_source(kernels: Sequence[Kernel]) -> str:
    callees = dict.fromkeys(callee for kernel in kernels for callee in kernel.callees)
    return "\n".join([PRELUDE, *callees, *(kernel.source for kernel in kernels)])


def _machine_code(kernels: list[Kernel]) -> bytes:
    cuda, source = cupy.cuda, module_source(kernels)
    target = cuda.Device().compute_capability, cuda.nvrtc.getVersion(), OPTIONS
    key = hashlib.sha256(f"{target}{source}".encode()).hexdigest()
    if (code := disk_cache.read(key)) is None:
        # `RawModule` would add --ftz=true, and flush to zero the subnormal numbers that NumPy keeps.
        code, _ = cuda.compiler.compile_using_nvrtc(source, OPTIONS)
        TOTALS.kernels_compiled += len(kernels)
        disk_cache.write(key, code)
    return code
