"""A stand-in for CuPy with two devices, whose kernels run on the host. `install` puts it in place.

It offers only the calls that stagejit makes, with CuPy's signatures, and is stricter than CuPy: it refuses
memory of another device, arguments of the wrong width, and writes beside an allocation. New memory is garbage.
"""

import ctypes
import importlib.util
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import toolchain

EVENTS = Counter()  # of launches, products, uploads and downloads
SOURCES = []  # of every module that was compiled
_MARGIN = 256
_QUICKLY = "-arch=compute_80", "--Ofast-compile=max", "--minimal"
_spoiled = []


class _State(threading.local):
    device = 0
    linalg = "ignore"


_STATE = _State()


class Device:
    compute_capability = "shim"

    def __init__(self, device=None):
        self.id = _STATE.device if device is None else int(device)

    def __enter__(self):
        assert self.id in (0, 1), "invalid device ordinal"
        self._before, _STATE.device = _STATE.device, self.id
        return self

    def __exit__(self, *_):
        _STATE.device = self._before

    def synchronize(self):
        pass


class _Memory:
    def __init__(self, size):
        self.size, self.device_id = size, _STATE.device
        self.bytes = np.full(size + 2 * _MARGIN, 0xFF, np.uint8)
        self.ptr = self.bytes.ctypes.data + _MARGIN

    def is_intact(self):
        return self.bytes[:_MARGIN].tobytes() == self.bytes[-_MARGIN:].tobytes() == b"\xff" * _MARGIN

    def __del__(self, spoiled=_spoiled):
        if not self.is_intact():
            spoiled.append(self.size)


class MemoryPointer:
    def __init__(self, mem, offset):
        assert type(offset) is int and 0 <= offset <= mem.size, "a pointer outside its allocation"
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def alloc(size):
    return MemoryPointer(_Memory(size), 0)


def _on_current_device(pointer):
    assert pointer.device_id == _STATE.device, "memory of another device"
    return pointer


def _lifted(function):
    """NumPy's `function`, on arrays of the current device only."""

    def down(x):
        if isinstance(x, np.ndarray):
            raise TypeError(f"Unsupported type {type(x)}")
        if isinstance(x, ndarray):
            _on_current_device(x.data)
            return x._host
        return type(x)(map(down, x)) if type(x) in (list, tuple) else x

    def up(x):
        return tuple(map(up, x)) if isinstance(x, tuple) else _filled(x)

    def call(*args, **kwargs):
        with np.errstate(all="ignore"):
            return up(function(*down(args), **kwargs))

    return call


def _filled(values):
    array = ndarray(np.shape(values), values.dtype)
    array._host[...] = values
    return array


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        assert memptr is not None or strides is None, "memptr is required if strides is given"
        self.data = memptr or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        memory, start = self.data.mem, self.data.ptr - self.data.mem.ptr
        self._host = host = np.ndarray(shape, dtype, memory.bytes[_MARGIN:-_MARGIN].data, start, strides)
        self.shape, self.dtype, self.strides = host.shape, host.dtype, host.strides
        self.size, self.ndim, self.nbytes = host.size, host.ndim, host.nbytes

    device = property(lambda self: Device(self.data.device_id))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def get(self):
        assert self.data.mem.is_intact() and not (_spoiled and _spoiled.pop()), "a kernel wrote beside an allocation"
        EVENTS["downloads"] += 1
        return self._host.copy()

    def tobytes(self):
        return self.get().tobytes()

    def __getitem__(self, key):
        view = self._host[key if Ellipsis in (key if type(key) is tuple else (key,)) else (*np.index_exp[key], ...)]
        assert view.base is not None, "only basic indexing is modelled"
        offset = view.ctypes.data - self._host.ctypes.data if view.size else 0
        return ndarray(view.shape, view.dtype, self.data + offset, view.strides)

    def __setitem__(self, key, value):
        _lifted(lambda target, source: np.copyto(target, source, "unsafe") or target)(self[key], value)

    def __bool__(self):
        return bool(self.get())

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return SimpleNamespace(array=self)  # a capsule that only `from_dlpack` below can open

    def __reduce__(self):
        return asarray, (self.get(),)

    copy, astype = _lifted(np.ndarray.copy), _lifted(np.ndarray.astype)


for _name in ("add", "sub", "mul", "truediv", "neg", "abs", "eq", "gt", "ge"):
    setattr(ndarray, f"__{_name}__", _lifted(getattr(np.ndarray, f"__{_name}__")))


def asarray(a, dtype=None, order=None, *, blocking=False):
    if isinstance(a, ndarray):
        return a
    EVENTS["uploads"] += 1
    return _filled(np.asarray(a, dtype))


def compile_using_nvrtc(source, options=()):
    SOURCES.append(source)
    if toolchain.nvrtc():
        toolchain.compile_for_device(source, (*options, *_QUICKLY))
    return toolchain.compile_for_host(source), None


class Module:
    def load(self, cubin):
        self._run, self._library, self._device = toolchain.grid_runner(), toolchain.load(cubin), _STATE.device

    def get_function(self, name):
        needs_fibers, *types = ctypes.c_char_p.in_dll(self._library, f"about_{name}").value.decode().split()
        entry = ctypes.cast(getattr(self._library, f"enter_{name}"), ctypes.c_void_p)
        return partial(self._launch, entry, needs_fibers == "1", types)

    def _launch(self, entry, needs_fibers, types, grid, block, args):
        assert self._device == _STATE.device, "a kernel of another device"
        assert type(grid) is type(block) is tuple and min(*grid, *block) > 0
        assert grid[0] < 2**31 and grid[1] < 2**16 and block[0] * block[1] <= 256
        words = b"".join(_word(*pair).ljust(8, b"\0") for pair in zip(types, args, strict=True))
        values = ctypes.create_string_buffer(words)
        places = (ctypes.c_void_p * len(args))(*range(start := ctypes.addressof(values), start + len(words), 8))
        EVENTS["launches"] += 1
        fault = self._run(entry, places, needs_fibers, *grid, *block)
        assert fault is None, fault.decode()


def _word(c_type, value):
    if c_type.endswith("*"):
        return _on_current_device(value).ptr.to_bytes(8, sys.byteorder)
    assert isinstance(value, np.generic), f"{type(value)} for a parameter of type {c_type}"
    assert c_type == ("bool" if value.dtype.kind == "b" else f"{value.dtype.kind}{8 * value.itemsize}")
    return value.tobytes()


def _gemm_batched(dtype, handle, transa, transb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, count):
    """Column-major, with the checks that cuBLAS makes."""

    def stack(address, rows, columns, leading, stride, transposed=False, count=count):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert rows <= leading < 2**31 and stride >= 0, "CUBLAS_STATUS_INVALID_VALUE"
        first = np.ctypeslib.as_array((np.ctypeslib.as_ctypes_type(dtype) * 1).from_address(address))
        strides = [step * first.itemsize for step in (stride, 1, leading)]
        matrices = np.lib.stride_tricks.as_strided(first, (count, rows, columns), strides)
        return matrices.mT if transposed else matrices

    assert handle == _STATE.device + 1
    EVENTS["products"] += 1
    alpha, beta = (stack(x, 1, 1, 1, 0, count=1).item() for x in (alpha, beta))
    out = stack(c, m, n, ldc, sc)
    with np.errstate(all="ignore"):
        product = alpha * (stack(a, m, k, lda, sa, transa) @ stack(b, k, n, ldb, sb, transb))
        out[...] = product + beta * out if beta else product


def _gemm(dtype, handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    _gemm_batched(dtype, handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1)


class Event:
    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass


@contextmanager
def errstate(*, linalg):
    before, _STATE.linalg = _STATE.linalg, linalg
    try:
        yield
    finally:
        _STATE.linalg = before


def _quiet_unless_asked(function):
    def call(*matrices):
        try:
            return function(*matrices)
        except np.linalg.LinAlgError:
            if _STATE.linalg == "raise":
                raise np.linalg.LinAlgError("Error reported in cuSOLVER") from None
            return np.zeros_like(matrices[-1])

    return _lifted(call)


def modules():
    """`cupy` and `cupyx`."""
    names = "zeros arange eye concatenate stack broadcast_to swapaxes where argmax take_along_axis triu cumsum cumprod"
    cublas = {f"{x}gemm": partial(_gemm, dtype) for x, dtype in zip("sd", "fd")}
    cublas |= {f"{x}gemmStridedBatched": partial(_gemm_batched, dtype) for x, dtype in zip("sd", "fd")}
    cuda = SimpleNamespace(
        **{x.__name__: x for x in (Device, Event, Module, alloc)},
        get_device_id=lambda: _STATE.device,
        get_cublas_handle=lambda: _STATE.device + 1,
        get_elapsed_time=lambda start, end: 1e3 * (end.time - start.time),
        compiler=SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc),
        cublas=SimpleNamespace(CUBLAS_OP_N=0, CUBLAS_OP_T=1, **cublas),
        nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
        runtime=SimpleNamespace(
            CUDARuntimeError=RuntimeError, getDeviceCount=lambda: 2, getDeviceProperties=lambda _: {"name": b"shim"}
        ),
    )
    solvers = ("solve", "cholesky", "det", "slogdet", "eigh", "eigvalsh")
    cupy, cupyx = ModuleType("cupy"), ModuleType("cupyx")
    vars(cupy).update(
        {name: _lifted(getattr(np, name)) for name in names.split()},
        __spec__=ModuleSpec("cupy", None),
        __version__="shim",
        ndarray=ndarray,
        asarray=asarray,
        argsort=_lifted(partial(np.argsort, kind="stable")),
        from_dlpack=lambda source: source.__dlpack__(stream=1).array,
        linalg=SimpleNamespace(**{name: _quiet_unless_asked(getattr(np.linalg, name)) for name in solvers}),
        cuda=cuda,
    )
    vars(cupyx).update(errstate=errstate, __spec__=ModuleSpec("cupyx", None))
    return {"cupy": cupy, "cupyx": cupyx}


def install():
    """Stands in for CuPy unless that is installed. Gives the reason why the back end can't run, or None."""
    if "cupy" not in sys.modules and importlib.util.find_spec("cupy") is None:
        if reason := toolchain.missing_for_host():
            return reason
        sys.modules.update(modules())
    try:
        importlib.import_module("stagejit.backends.cupy.runtime")
    except RuntimeError as error:
        return str(error)
    return None


def is_installed():
    return getattr(sys.modules.get("cupy"), "ndarray", None) is ndarray


def needed():
    """CuPy or its stand-in, for a test module that is skipped without both."""
    if reason := install():
        pytest.skip(reason, allow_module_level=True)
    return sys.modules["cupy"]


@contextmanager
def counting(**expected):
    """On the shim, the block must cause exactly these `EVENTS`. A real device isn't watched."""
    before = EVENTS.copy()
    yield
    if is_installed():
        assert {name: EVENTS[name] - before[name] for name in expected} == expected
