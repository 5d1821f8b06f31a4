"""Runs the inner loop of one of NumPy's ufuncs on the thread pool, as a program of one step (`driver.py`).

The arithmetic is NumPy's own machine code, which its C API exposes. All that is generated is one kernel that calls such
a loop, so no shape or operation compiles anything more.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu import driver, jit
from stagejit.backends.cpu.assembly import I32, I64, PTR, Function
from stagejit.backends.cpu.threads import POOL, entry_points

OUTER_AXES = 2  # how many axes the kernel loops over, around NumPy's loop
_OPERANDS = 3  # a loop with two is given its last one again, and ignores it
_GET_ERRORS, _GIVE_ERRORS = 28, 46  # `PyUFunc_getfperr` and `PyUFunc_GiveFloatingpointErrors` in the C API's table
_KNOWN_MAJOR_RELEASE = "2"  # NumPy keeps that table and the fields of a ufunc in place only within a major release

_UNUSED = np.zeros(1, np.int64)  # stands for the arena and the constants


class _Ufunc(ctypes.Structure):
    """The first fields of a `PyUFuncObject`, after the header that every object has."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        *((name, ctypes.POINTER(ctypes.c_size_t)) for name in ("functions", "data")),
        ("ntypes", ctypes.c_int),
    )


@cache
def inner_loop(ufunc: np.ufunc, dtypes: tuple[np.dtype, ...]) -> tuple[int, int] | None:
    """The address and the last argument of the loop for these dtypes of operands and result, if it can run anywhere.

    NumPy's loops over floats never call Python. Those over integers may, to raise an error, and so may SciPy's.
    """
    if np.__version__.partition(".")[0] != _KNOWN_MAJOR_RELEASE:
        return None
    *given, result = (dtype.char for dtype in dtypes)
    signature = f"{''.join(given)}->{result}"
    if getattr(np, ufunc.__name__, None) is not ufunc or set(given) - set("fd") or signature not in ufunc.types:
        return None
    fields, index = _Ufunc.from_address(id(ufunc) + object.__basicsize__), ufunc.types.index(signature)
    if (fields.nin, fields.nout, fields.nargs, fields.ntypes) != (len(given), 1, len(dtypes), ufunc.ntypes):
        return None  # the structure is laid out in some other way, so its pointers must not be followed
    if not fields.functions or not fields.functions[index]:
        return None
    return fields.functions[index], fields.data[index] if fields.data else 0


def _kernel() -> Function:
    """Generates the kernel, whose status is the floating-point errors that NumPy's loop has flagged on this thread."""
    fn = Function(PTR, PTR)
    dynamic, static = fn.parameters
    loop, data, get_and_clear_errors = (static.word(index, PTR) for index in range(3))
    outer_strides, steps = static.offset(3, 8), static.offset(3 + OUTER_AXES * _OPERANDS, 8)
    pointers = fn.allocate(f"[{_OPERANDS} x i64]")
    fn.call(get_and_clear_errors, I32)
    with fn.loop(0, dynamic.word(_OPERANDS)) as i, fn.loop(0, dynamic.word(_OPERANDS + 1)) as j:
        for at in range(_OPERANDS):
            offset = i * outer_strides.word(at) + j * outer_strides.word(_OPERANDS + at)
            pointers.offset(at, 8).store(dynamic.word(at) + offset)
        fn.call(loop, None, pointers, dynamic.offset(_OPERANDS + OUTER_AXES, 8), steps, data)
    return fn.finish(fn.call(get_and_clear_errors, I32).to(I64))


class _Native(NamedTuple):
    run: Callable[..., int]
    header: list[int]  # of every program
    kernel: int
    get_errors: int
    give_errors: Callable[[bytes, int], int]


@cache
def _native() -> _Native:
    opened = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    api = opened(jit.python_api("PyCapsule_GetPointer"))(np._core._multiarray_umath._UFUNC_API, None)  # type: ignore[attr-defined]
    give_errors = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)(api[_GIVE_ERRORS])
    python = map(jit.python_api, driver.PYTHON_FUNCTIONS)
    counted = TOTALS.kernels_compiled
    header = [0, POOL.table.ctypes.data, entry_points()[0], *python, 0, driver.ENDLESS]
    native = _Native(driver.interpreter(None), header, jit.load(_kernel()), api[_GET_ERRORS], give_errors)
    TOTALS.kernels_compiled = counted  # the counters tell a user about compiled functions, and eager code is none
    return native


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in bytes, for each operand and then for the result


class Division(NamedTuple):
    """How threads share the work. Each of the `parts` takes a range of one axis, a tile at a time."""

    axis: int
    parts: int
    unit: int  # a range is a multiple of this, and the axis has at least one unit for each part
    tile: int
    part_strides: tuple[int, ...] = (0,) * _OPERANDS  # from one part's array to the next, where each has its own


class LoopCall:
    """A ufunc's loop, ready to run on any arrays that have the strides in `axes`.

    The first `OUTER_AXES` of the axes go around the loop, and the others are its dimensions. `steps` are the strides as
    the loop takes them.
    """

    def __init__(
        self, name: str, loop: tuple[int, int], axes: Sequence[Axis], steps: Sequence[int], division: Division
    ) -> None:
        native, divided = _native(), axes[division.axis]
        result = len(divided.strides) - 1
        operands = [min(at, result) for at in range(_OPERANDS)]
        step = [native.kernel, _OPERANDS, len(axes)]
        for at in operands:
            step += [driver.ARGUMENTS + at, 0, divided.strides[at], division.part_strides[at]]
        for index, axis in enumerate(axes):
            step += [0, 1, 0] if index == division.axis else [axis.size, 0, 0]
        step += [*loop, native.get_errors, *(axis.strides[at] for axis in axes[:OUTER_AXES] for at in operands), *steps]
        task = [driver.part_address(), division.parts, driver.TASK_HEADER, divided.size, division.tile, division.unit]
        words: list[int] = []
        for header in (step, task, native.header):  # each record holds the one before, and starts with its own length
            words = [1 + len(header) + len(words), *header, *words]
        self._table = np.array(words, np.int64)
        self._run, self._name, self._workers = native.run, name.encode(), division.parts - 1

    def run(self, *arrays: np.ndarray) -> int:
        """Takes the operands and the result, and gives the floating-point errors, for `report`."""
        if self._workers > POOL.workers:
            POOL.start_workers(self._workers)
        return self._run(self._table, _UNUSED, _UNUSED, *arrays)

    def report(self, errors: int) -> None:
        """Warns or raises as NumPy would, under the present `np.errstate`."""
        _native().give_errors(self._name, errors)
