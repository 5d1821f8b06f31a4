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
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import toolchain

EVENTS = Counter()  # of launches, products, graphs, allocations, uploads and downloads
SOURCES = []  # of every module that was compiled
_MARGIN = 256
_MOST_GARBAGE = 128 << 20  # the rest of a larger allocation takes no memory until it is used
_QUICKLY = "-arch=compute_80", "--Ofast-compile=max", "--minimal"
_spoiled = []


class _State(threading.local):
    device = 0
    linalg = "ignore"
    stream = None
    entered = (None,)  # the streams of the open `with` blocks


_STATE = _State()


class Device:
    compute_capability = "shim"
    # Few multiprocessors, so that each block takes several tiles even of a small input.
    attributes = MappingProxyType({"MultiProcessorCount": 3, "MaxSharedMemoryPerBlockOptin": 163 << 10})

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
        self.bytes = np.empty(size + 2 * _MARGIN, np.uint8)
        self.bytes[:_MOST_GARBAGE] = self.bytes[-_MARGIN:] = 0xFF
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

    def memset_async(self, value, size):
        ctypes.memset(self.ptr, value, size)


def alloc(size):
    EVENTS["allocations"] += 1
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

    def _part(self, at):
        """A view of the real or the imaginary parts."""
        dtype = self._host.real.dtype
        return ndarray(self.shape, dtype, self.data + at * dtype.itemsize, self.strides)

    real = property(lambda self: self._part(0), lambda self, value: self._part(0).__setitem__(..., value))
    imag = property(lambda self: self._part(1), lambda self, value: self._part(1).__setitem__(..., value))

    def __bool__(self):
        return bool(self.get())

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy:
            raise BufferError("CuPy only copies to another device")
        return SimpleNamespace(array=self)  # a capsule that only `from_dlpack` below can open

    def __reduce__(self):
        return asarray, (self.get(),)

    copy, astype = _lifted(np.ndarray.copy), _lifted(np.ndarray.astype)
    swapaxes, diagonal, all = _lifted(np.ndarray.swapaxes), _lifted(np.ndarray.diagonal), _lifted(np.ndarray.all)


for _name in ("add", "sub", "mul", "truediv", "neg", "abs", "eq", "gt", "ge"):
    setattr(ndarray, f"__{_name}__", _lifted(getattr(np.ndarray, f"__{_name}__")))


def asarray(a, dtype=None, order=None, *, blocking=False):
    if isinstance(a, ndarray):
        return a
    EVENTS["uploads"] += 1
    values = np.asarray(a, dtype)
    return _filled(values if values.ndim or values else np.zeros_like(values))  # CuPy's `fill` clears a zero's bytes


def compile_using_nvrtc(source, options=()):
    SOURCES.append(source)
    if toolchain.nvrtc():
        toolchain.compile_for_device(source, (*options, *_QUICKLY))
    return toolchain.compile_for_host(source), None


class Module:
    def load(self, cubin):
        self._library = toolchain.load(cubin) if toolchain.grid_runner() else None

    def get_function(self, name):
        return Function(self._library, name)


class Function:
    def __init__(self, library, name):
        needs_fibers, *self._types = ctypes.c_char_p.in_dll(library, f"about_{name}").value.decode().split()
        self._entry = ctypes.cast(getattr(library, f"enter_{name}"), ctypes.c_void_p)
        self._needs_fibers, self._device, self.most_shared_bytes = needs_fibers == "1", _STATE.device, 48 << 10

    ptr = property(lambda self: self)

    def __call__(self, grid, block, args, shared_mem=0):
        assert self._device == _STATE.device, "a kernel of another device"
        assert type(grid) is type(block) is tuple and min(*grid, *block) > 0
        assert grid[0] < 2**31 and grid[1] < 2**16 and block[0] * block[1] <= 1024
        assert shared_mem <= self.most_shared_bytes and len(args) <= 512, "CUDA_ERROR_INVALID_VALUE"
        words = b"".join(_word(*pair).ljust(8, b"\0") for pair in zip(self._types, args, strict=True))
        _queue("launches", partial(self._run, words, (*grid, *block, shared_mem)))

    def _run(self, words, geometry):
        values = ctypes.create_string_buffer(words)
        start = ctypes.addressof(values)
        places = (ctypes.c_void_p * len(self._types))(*range(start, start + len(words), 8))
        fault = toolchain.grid_runner()(self._entry, places, self._needs_fibers, *geometry)
        assert fault is None, fault.decode()


def _set_attribute(function, attribute, value):
    assert attribute == 8 and value <= Device.attributes["MaxSharedMemoryPerBlockOptin"]
    function.most_shared_bytes = value


class Stream:
    """Work runs at once, unless it is being captured. Then it is noted, with the work that it must wait for."""

    def __init__(self, non_blocking=False):
        self.ptr, self.graph, self.waits_for = id(self), None, frozenset()

    def __enter__(self):
        _STATE.entered += (self,)
        return self.use()

    def __exit__(self, *_):
        """As in CuPy, this forgets a stream that `use` made current before the block."""
        _STATE.entered = _STATE.entered[:-1]
        _STATE.stream = _STATE.entered[-1]

    def use(self):
        _STATE.stream = self
        return self

    def begin_capture(self):
        self.graph = Graph()

    def record(self):
        return self.graph, self.waits_for

    def wait_event(self, event):
        self.graph, self.waits_for = event[0], self.waits_for | event[1]

    def end_capture(self):
        needed = {at for _, waits_for in self.graph.nodes for at in waits_for} | self.waits_for
        assert len(needed) == len(self.graph.nodes), "cudaErrorStreamCaptureUnjoined"
        return self.graph


_DEFAULT_STREAM = Stream()


def get_current_stream():
    return _STATE.stream or _DEFAULT_STREAM


class Graph:
    def __init__(self):
        self.nodes = []

    def launch(self):
        """The latest work that is ready goes first, so that a missing dependency spoils the result."""
        EVENTS["graphs"] += 1
        done = set()
        while waiting := [at for at in range(len(self.nodes)) if at not in done]:
            at = max(at for at in waiting if self.nodes[at][1] <= done)
            self.nodes[at][0]()
            done.add(at)


def _queue(kind, work):
    stream = get_current_stream()
    if stream.graph is None:
        EVENTS[kind] += 1
        return work()
    stream.graph.nodes.append((work, stream.waits_for))
    stream.waits_for = frozenset([len(stream.graph.nodes) - 1])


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

    def multiply():
        out = stack(c, m, n, ldc, sc)
        with np.errstate(all="ignore"):
            product = alpha * (stack(a, m, k, lda, sa, transa) @ stack(b, k, n, ldb, sb, transb))
            out[...] = product + beta * out if beta else product

    assert handle == _STATE.device + 1
    alpha, beta = (stack(x, 1, 1, 1, 0, count=1).item() for x in (alpha, beta))
    _queue("products", multiply)


def _gemm(dtype, handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    _gemm_batched(dtype, handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1)


class _CublasFunction:
    """As ctypes gives it."""

    def __init__(self, name):
        self._name = name

    def __call__(self, *args):
        for kind, value in zip(self.argtypes, args, strict=True):
            assert (kind(value).value or 0) == value, "an argument doesn't fit its C type"
        if self._name == "cublasCreate_v2":
            ctypes.c_void_p.from_address(*args).value = _STATE.device + 1
        if "gemm" in self._name:
            (_gemm_batched if "Batched" in self._name else _gemm)("f" if self._name[6] == "S" else "d", *args)


class _Cublas:
    __getitem__ = staticmethod(_CublasFunction)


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


def _solve_one_triangle(a, b, trans=0, lower=False):
    assert a.ndim == 2, "expected square matrix"
    return scipy.linalg.solve_triangular(a, b, trans, lower, check_finite=False)


def modules():
    """`cupy` and `cupyx`."""
    names = "zeros arange eye concatenate stack broadcast_to swapaxes where argmax take_along_axis triu cumsum cumprod"
    cuda = SimpleNamespace(
        **{x.__name__: x for x in (Device, Event, Module, Stream, alloc, get_current_stream)},
        get_device_id=lambda: _STATE.device,
        get_elapsed_time=lambda start, end: 1e3 * (end.time - start.time),
        compiler=SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc),
        cublas=None,
        driver=SimpleNamespace(funcSetAttribute=_set_attribute),
        nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
        runtime=SimpleNamespace(
            CUDARuntimeError=RuntimeError, getDeviceCount=lambda: 2, getDeviceProperties=lambda _: {"name": b"shim"}
        ),
    )
    solvers = ("solve", "cholesky", "det", "slogdet", "eigh", "eigvalsh", "qr", "svd")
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
        empty=ndarray,
        fft=SimpleNamespace(**{name: _lifted(getattr(np.fft, name)) for name in ("fft", "rfft", "irfft")}),
        cuda=cuda,
    )
    vars(cupyx).update(errstate=errstate, __spec__=ModuleSpec("cupyx", None))
    triangular = ModuleType("cupyx.scipy.linalg")
    vars(triangular).update(
        solve_triangular=_lifted(_solve_one_triangle), __spec__=ModuleSpec(triangular.__name__, None)
    )
    return {"cupy": cupy, "cupyx": cupyx, triangular.__name__: triangular}


def install():
    """Stands in for CuPy unless that is installed. Gives the reason why the back end can't run, or None."""
    if "cupy" not in sys.modules and importlib.util.find_spec("cupy") is None:
        if reason := toolchain.missing_for_host():
            return reason
        sys.modules.update(modules())
        importlib.import_module("stagejit.backends.cupy.cublas")._library = _Cublas
        # A trace must take these modules for CuPy, and not for a user's code that starts processes.
        pure = importlib.import_module("stagejit.closure.captured.libraries")._PURE
        pure.update({name: name for name in ("cupy", "cupyx", __name__, toolchain.__name__)})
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
