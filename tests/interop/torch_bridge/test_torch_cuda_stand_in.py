"""The bridge's route for CUDA tensors, without a GPU: CPU tensors pose as the device's, under CuPy's stand-in."""

import ctypes
import threading
from contextlib import contextmanager

import fake_cupy
import numpy as np
import pytest
import torch
from bridge_harness import agree, assert_matches, compiled, leaf, native
from torch import nn

cupy = fake_cupy.needed()
if not fake_cupy.is_installed():
    pytest.skip("test_torch_cuda.py covers a real device", allow_module_level=True)


class UnownedMemory:
    """The stand-in's arrays expect margins around their memory, which they never touch."""

    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self.owner, self.device_id = ptr, size, owner, 0
        whole = ctypes.c_uint8 * (size + 2 * fake_cupy._MARGIN)
        self.bytes = np.ctypeslib.as_array(whole.from_address(ptr - fake_cupy._MARGIN) if ptr else whole())

    def is_intact(self):
        return True


@pytest.fixture(autouse=True)
def cpu_as_cuda(monkeypatch):
    from stagejit.interop.torch import device_code

    state, usual = threading.local(), fake_cupy.alloc

    @contextmanager
    def using_allocator(allocator):
        state.allocator = allocator
        try:
            yield
        finally:
            del state.allocator

    def alloc(size):
        return getattr(state, "allocator", usual)(size)

    added = {"UnownedMemory": UnownedMemory, "MemoryPointer": fake_cupy.MemoryPointer, "alloc": alloc}
    added |= {"using_allocator": using_allocator, "ExternalStream": lambda handle: fake_cupy._DEFAULT_STREAM}
    for name, value in added.items():
        monkeypatch.setattr(cupy.cuda, name, value, raising=False)
    monkeypatch.setattr(fake_cupy, "alloc", alloc)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(device_code, "_OnCpu", lambda: device_code._OnCuda(torch.device("cpu")))


ON_CUPY = {"options": {"backend": "cupy"}}


def test_second_derivatives_match_without_a_transfer():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    with fake_cupy.counting(downloads=0):
        agree(model, leaf(7, 9)[2:6, 1::3], **ON_CUPY)


def test_results_may_be_scalars_empty_or_made_from_nothing():
    agree(lambda x: ((x * x).sum(), x[:0] * 2, x > 0), leaf(3), **ON_CUPY)
    agree(lambda: torch.arange(5) * 2.0, **ON_CUPY)


def test_batched_cotangents_run_row_by_row():
    x = leaf(3)
    with native():
        actual = torch.autograd.functional.jacobian(compiled(lambda x: x * x, **ON_CUPY), x, vectorize=True)
    assert_matches(actual, torch.diag(2 * x.detach()))
