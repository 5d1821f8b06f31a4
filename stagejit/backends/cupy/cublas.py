"""Calls cuBLAS directly, since CuPy's own bindings refuse to run while a CUDA graph is being captured."""

import ctypes
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from stagejit.backends.cupy.runtime import cupy
from stagejit.errors import DeviceError

WORKSPACE_BYTES = 16 << 20  # cuBLAS chooses its kernels by this, so every call gets the same, and the same bits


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


def handle(workspace: Any) -> int:
    """This thread's handle, set to the current stream. CuPy sets the stream again, and so drops the workspace."""
    own = cupy.cuda.get_cublas_handle()
    _function("cublasSetStream_v2", c_void_p)(own, cupy.cuda.get_current_stream().ptr)
    _function("cublasSetWorkspace_v2", c_void_p, c_size_t)(own, workspace.ptr, WORKSPACE_BYTES)
    return own
