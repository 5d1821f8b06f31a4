"""Runs a stage on PyTorch's CUDA tensors, through the "cupy" back end and on PyTorch's current stream.

All the memory that a stage takes comes from PyTorch's allocator and none from CuPy's pool. So its results are
ordinary tensors, for which `record_stream` works, and which the autograd engine can hand to another stream safely.
"""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from stagejit.backends.cupy.runtime import cupy, on_stream
from stagejit.closure.compiled_stage import CompiledStage
from stagejit.interop.torch.operators.table import DTYPES, TORCH_DTYPES


@cache
def _cupy_stream(handle: int) -> Any:
    """CuPy 14 deprecates `ExternalStream` in favour of `Stream.from_external`, which CuPy 13 lacks."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return cupy.cuda.ExternalStream(handle)


def _pointer_into(storage: torch.UntypedStorage, offset: int, owner: torch.Tensor, device: torch.device) -> Any:
    memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), owner, device.index)
    return cupy.cuda.MemoryPointer(memory, offset)


def _as_array(x: torch.Tensor | np.ndarray, device: torch.device) -> Any:
    """A CuPy array that shares the tensor's memory.

    Like `Tensor.numpy`, this raises for a tensor whose memory doesn't simply hold its values.
    """
    if isinstance(x, np.ndarray):
        return x
    if x.device != device:  # such as a scalar on the CPU, which the back end passes to its kernels by value
        return x.numpy()
    if x.is_neg() or x._is_zerotensor():
        raise TypeError("a tensor is lazily negated or zero")
    dtype = DTYPES[x.dtype]
    offset = x.storage_offset() * dtype.itemsize if x.numel() else 0
    strides = tuple([stride * dtype.itemsize for stride in x.stride()])
    return cupy.ndarray(tuple(x.shape), dtype, _pointer_into(x.untyped_storage(), offset, x, device), strides)


class _Allocator:
    """Serves CuPy's allocations from PyTorch's allocator during one stage, and finds the tensor behind each result."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # by address

    def __call__(self, size: int) -> Any:
        block = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._blocks[block.data_ptr()] = block
        return _pointer_into(block.untyped_storage(), 0, block, self._device)

    def tensor_of(self, array: Any) -> torch.Tensor:
        if isinstance(array, np.ndarray):  # the back end returns host arrays if all of its inputs were on the host
            return torch.tensor(array, device=self._device)
        dtype = TORCH_DTYPES[array.dtype]
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device=self._device)
        start = array.data.mem.ptr
        storage, offset = self._blocks[start].untyped_storage(), (array.data.ptr - start) // array.dtype.itemsize
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, offset, array.shape)


def run_stage(compiled: CompiledStage, device: torch.device, sizes: tuple[int, ...], *inputs: Any) -> Sequence[Any]:
    """The inputs are tensors that autograd doesn't track, or ndarrays. The results are such tensors on `device`."""
    arrays, allocator = [_as_array(x, device) for x in inputs], _Allocator(device)
    stream = _cupy_stream(torch._C._cuda_getCurrentRawStream(device.index))
    with cupy.cuda.Device(device.index), on_stream(stream), cupy.cuda.using_allocator(allocator):
        results = compiled.run(*arrays, sizes=sizes)
    return [allocator.tensor_of(x) for x in results]
