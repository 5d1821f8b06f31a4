"""Calls cuBLAS directly, since CuPy's own bindings refuse to run while a CUDA graph is being captured."""

import ctypes
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from stagejit.backends.cupy.runtime import cupy
from stagejit.errors import DeviceError
from stagejit.locks import Lock

WORKSPACE_BYTES = 16 << 20  # cuBLAS chooses kernels by the workspace's size, so a fixed size keeps results reproducible


@cache
def _library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def _check(status: int, function: Any, _arguments: Any) -> None:
    if status:
        raise DeviceError(f"{function.__name__} failed with cuBLAS's status {status}")


@cache
def _function(name: str, *parameters: Any) -> Any:
    function = _library()[name]
    function.argtypes, function.errcheck = (c_void_p, *parameters), _check
    return function


def gemm(dtype: np.dtype, batched: bool) -> Any:
    """`cublas<t>gemm` or `cublas<t>gemmStridedBatched`, which take their pointers as ints."""
    matrix = (c_void_p, c_int, c_longlong) if batched else (c_void_p, c_int)
    name = f"cublas{'S' if dtype.itemsize == 4 else 'D'}gemm{'StridedBatched' if batched else '_v2'}"
    return _function(name, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, *[c_int] * batched)


@cache
def _handle(device: int) -> tuple[int | None, Lock]:
    """A cuBLAS handle of our own, made on the current device, and its lock.

    CuPy's handle may belong to another release of cuBLAS than `_library`, as when CuPy was built for CUDA 12 and
    PyTorch has loaded CUDA 13.
    """
    handle = c_void_p()
    _function("cublasCreate_v2")(ctypes.addressof(handle))
    return handle.value, Lock()


def call(function: Any, workspace: Any, *arguments: Any) -> None:
    """Queues one of cuBLAS's functions on the current stream. `arguments` are those that follow the handle."""
    handle, lock = _handle(workspace.device_id)
    with lock:  # all threads share the handle
        _function("cublasSetStream_v2", c_void_p)(handle, cupy.cuda.get_current_stream().ptr)
        _function("cublasSetWorkspace_v2", c_void_p, c_size_t)(handle, workspace.ptr, WORKSPACE_BYTES)
        function(handle, *arguments)
