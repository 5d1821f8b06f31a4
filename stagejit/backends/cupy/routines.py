"""Library calls, by CuPy's own scans, sorting and linear algebra."""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cupy.loop_schedule import flat_geometry
from stagejit.backends.cupy.runtime import cupy
from stagejit.backends.cupy.source import Kernel, KernelBuilder, element
from stagejit.backends.cupy.steps import KernelStep
from stagejit.errors import UnsupportedError
from stagejit.fuse.loop_ir import Access, Routine
from stagejit.ir.primitive import PRIMITIVES
from stagejit.ir.types import FLOAT64, INT64
from stagejit.ops import fourier
from stagejit.ops.linalg import cofactors_by_elimination


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *matrices, **attrs: function(*[x.astype(FLOAT64, copy=False) for x in matrices], **attrs)


def _raising(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a CuPy routine raise for a singular matrix, and not return nonsense. The check waits for the device."""

    def call(*matrices: Any, **attrs: Any) -> Any:
        with import_module("cupyx").errstate(linalg="raise"):
            return function(*matrices, **attrs)

    return call


def _triangular_solve(a: Any, b: Any, lower: bool, transposed: bool, right: bool) -> Any:
    if right:
        return _triangular_solve(a, b.swapaxes(-1, -2), lower, not transposed, False).swapaxes(-1, -2)
    if not a.diagonal(0, -2, -1).all():
        raise np.linalg.LinAlgError("singular matrix")
    if a.ndim == 2:
        return import_module("cupyx.scipy.linalg").solve_triangular(a, b, trans=int(transposed), lower=lower)
    # Not every supported CuPy takes a stack of triangles. An LU factorisation leaves an upper triangle as it is.
    order = slice(None, None, -1 if lower != transposed else 1)
    upper = cupy.triu((a.swapaxes(-1, -2) if transposed else a)[..., order, order])
    return cupy.linalg.solve(upper, b[..., order, :])[..., order, :]


def _qr(a: Any, full: bool) -> Any:
    q, r = cupy.linalg.qr(a, "complete" if full else "reduced")
    return q, r[..., : a.shape[-1], :]


def _on_host(name: str) -> Callable[..., Any]:
    """Copies the operands to the host and the results back, for a routine that CuPy lacks for stacks or altogether."""

    def call(*operands: Any, **attrs: Any) -> Any:
        found = PRIMITIVES[name].evaluate(*[x.get() for x in operands], **attrs)
        return tuple(map(cupy.asarray, found)) if isinstance(found, tuple) else cupy.asarray(found)

    return call


# CuPy scans narrow integers in 64 bits. Storing the result narrows it again, which wraps just as NumPy's scan does.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cumsum": lambda x: cupy.cumsum(x, axis=-1),
    "cumprod": lambda x: cupy.cumprod(x, axis=-1),
    "argsort": lambda x: cupy.argsort(x, axis=-1),  # always stable
    "solve": _in_float64(_raising(cupy.linalg.solve)),
    "cholesky": _in_float64(_raising(cupy.linalg.cholesky)),
    "det": _in_float64(cupy.linalg.det),
    "slogdet": _in_float64(cupy.linalg.slogdet),
    "cofactor": _in_float64(lambda a: cofactors_by_elimination(cupy, a)),
    "eigh": _in_float64(cupy.linalg.eigh),
    "eigh_upper": _in_float64(lambda a: cupy.linalg.eigh(a, "U")),
    "eigvalsh": _in_float64(cupy.linalg.eigvalsh),
    "triangular_solve": _in_float64(_triangular_solve),
    "qr": _in_float64(_qr),
    "svd": _in_float64(_raising(lambda a, full: cupy.linalg.svd(a, full))),
    "svdvals": _in_float64(_raising(lambda a: cupy.linalg.svd(a, False, False))),
    **{name: _on_host(name) for name in ("lu", "pivot_order", "eig", "expm", "sqrtm", "sylvester", "banded_solve")},
    "fft": partial(fourier.transform, cupy),
    "rfft": partial(fourier.real_transform, cupy),
    "irfft": partial(fourier.inverse_real_transform, cupy),
}


class RoutineStep(NamedTuple):
    routine: Routine

    @property
    def operands(self) -> tuple[Access, ...]:
        return self.routine.operands

    def bind(self) -> Callable[..., None]:
        routine, function = self.routine, _FUNCTIONS[self.routine.name]
        batch = routine.shape if routine.points > 1 else ()  # CuPy's batched routines suit only small matrices
        types = [((*batch, *core), access.buffer.dtype) for core, access in zip(routine.cores, routine.operands)]

        def call(*pointers: Any) -> None:
            arrays = [cupy.ndarray(*each, pointer) for each, pointer in zip(types, pointers)]
            returned = function(*arrays[len(routine.stores) :], **routine.attrs)
            for out, result in zip(arrays, returned if len(routine.stores) > 1 else [returned]):
                out[...] = result

        return call


@cache
def _search_kernel(dtype: np.dtype, right: bool) -> Kernel:
    """A kernel for `searchsorted`. CuPy's own takes one table, whereas a batch has a table for each row of keys."""
    fn = KernelBuilder()
    places, tables, keys = fn.operand(INT64, "*"), fn.operand(dtype, "const*"), fn.operand(dtype, "const*")
    total, width, length = (fn.number(name, INT64) for name in ("total", "width", "length"))
    with fn.grid_loop(total) as position:
        key, start = fn.let(dtype, element(keys, position)), fn.let(INT64, f"{position} / {width} * {length}")
        low, high = fn.let(INT64, 0), fn.let(INT64, length)
        with fn.block(f"while ({low} < {high})"):
            middle = fn.let(INT64, f"({low} + {high}) / 2")
            entry = fn.let(dtype, element(tables, f"{start} + {middle}"))
            a, b = (key, entry) if right else (entry, key)
            is_less = f"({a} < {b} || ({b} != {b} && {a} == {a}))"
            fn.emit(f"if ({'!' * right}{is_less}) {low} = {middle} + 1; else {high} = {middle};")
        fn.assign(element(places, position), low)
    return fn.finish()


def schedule_routine(routine: Routine) -> KernelStep | RoutineStep:
    if routine.name == "searchsorted":
        _, (length,), (width,) = routine.cores
        kernel = _search_kernel(routine.operands[1].buffer.dtype, routine.attrs["right"])
        total = math.prod([*routine.shape, width])
        numbers = tuple(map(np.int64, (total, width, length)))
        return KernelStep(routine.operands, routine.written, kernel, *flat_geometry(total), numbers)
    if routine.name not in _FUNCTIONS:
        raise UnsupportedError(f"the cupy back end has no routine {routine.name!r}")
    return RoutineStep(routine)
