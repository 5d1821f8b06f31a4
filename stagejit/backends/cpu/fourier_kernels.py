"""The kernel for Fourier transforms, which calls NumPy's own pocketfft through the inner loops of its ufuncs.

pocketfft keeps the two parts of a number side by side, so complex rows pass through the workspace. It makes a plan on
each call, and puts several rows in one vector, so each call is given many rows.
"""

import ctypes
import math
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np

from stagejit.backends.cpu.assembly import BOOL, I64, PTR, Function, Reg, Ty, Variable
from stagejit.backends.cpu.calls import Call, Extent
from stagejit.backends.cpu.sequence_kernels import Dense, counting
from stagejit.errors import UnsupportedError
from stagejit.fuse.loop_ir import Routine

ROUTINES = {"fft": (2, 2), "rfft": (2, 1), "irfft": (1, 2)}  # the number of results and of arguments
_ROWS_PER_CALL = 32
_LANES = 8
_UNWRITTEN = 0x7FF5A5A5  # the bits of a float that no transform is expected to give, twice over


class _UfuncFields(ctypes.Structure):
    """What follows the header of a `PyUFuncObject`, which is part of NumPy's public C interface."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        *((name, ctypes.POINTER(ctypes.c_size_t)) for name in ("functions", "data")),
        ("ntypes", ctypes.c_int),
    )


@cache
def _inner_loop(name: str, types: str) -> tuple[int, int]:
    """The address of the loop of one of pocketfft's ufuncs, and the `data` that it takes as its last argument."""
    ufunc = getattr(import_module("numpy.fft._pocketfft_umath"), name, None)
    if isinstance(ufunc, np.ufunc) and types in ufunc.types:
        fields = _UfuncFields.from_address(id(ufunc) + object.__basicsize__)
        if (fields.nin, fields.nout, fields.nargs, fields.ntypes) == (2, 1, 3, ufunc.ntypes):
            at = ufunc.types.index(types)
            return fields.functions[at], fields.data[at] if fields.data else 0
    raise UnsupportedError(f'the cpu back end can\'t call {name} of this NumPy; compile with backend="numpy"')


def operations(length: int, *_others: int) -> float:
    return 8 * length * length.bit_length() + 500


def words(length: int, *_others: int) -> int:
    """The workspace for one row, which holds its complex argument and its complex result."""
    return 4 * length


def _move(pairs: Dense, real: Dense, imag: Dense, count: Reg, interleaves: bool) -> None:
    """Interleaves `count` numbers of the two parts into `pairs`, or else splits those into the parts."""
    whole, vector = count & -_LANES, pairs.ty.times(_LANES)
    with counting(0, whole, _LANES) as at:
        separate = real.after(at).start, imag.after(at).start
        paired = pairs.after(2 * at).start, pairs.after(2 * at + _LANES).start
        first, second = (x.load(vector) for x in (separate if interleaves else paired))
        zipped = [lane + _LANES * part for lane in range(_LANES) for part in (0, 1)]
        order = zipped if interleaves else [*range(0, 2 * _LANES, 2), *range(1, 2 * _LANES, 2)]
        for target, lanes in zip(paired if interleaves else separate, (order[:_LANES], order[_LANES:])):
            target.store(first.shuffle(second, lanes))
    with counting(whole, count) as at:
        if interleaves:
            pairs[2 * at], pairs[2 * at + 1] = real[at], imag[at]
        else:
            real[at], imag[at] = pairs[2 * at], pairs[2 * at + 1]


def _table(fn: Function, *items: int | Reg) -> Reg:
    table = fn.allocate(f"[{len(items)} x i64]")
    for at, item in enumerate(items):
        table.offset(at, 8).store(fn.integer(item))
    return table


def render(fn: Function, results: list[Dense], arguments: list[Dense], work: Dense, rows: Reg) -> Reg:
    """Transforms some rows. Gives whether that failed."""
    ty, (given,), (made,) = work.ty, arguments[0].shape, results[0].shape
    source = work if arguments[1:] else arguments[0]
    target = work.after(2 * rows * given if arguments[1:] else 0) if results[1:] else results[0]
    if arguments[1:]:
        _move(source, arguments[0], arguments[1], rows * given, interleaves=True)
    scale = fn.allocate(str(ty))
    scale.store(fn.const(ty, 1))
    # A loop catches its C++ exceptions, and reports them only to Python. It throws when it is out of memory, which is
    # before it writes anything, so a mark in the result tells.
    mark = fn.const(Ty("i", ty.bits), _UNWRITTEN * (2**32 + 1))
    target.start.store(mark)
    size_in, size_out = (ty.itemsize * len(parts) for parts in (arguments, results))
    steps = _table(fn, given * size_in, 0, made * size_out, size_in, size_out)
    # The inverse real loop uses vectors only if its argument is as long as its result, though it reads just half.
    declared = given if results[1:] else made
    pointers, sizes = _table(fn, source.start, scale, target.start), _table(fn, rows, declared, made)
    fn.call(fn.parameters[1].word(0, PTR), None, pointers, sizes, steps, fn.parameters[1].word(1, PTR))
    if results[1:]:
        _move(target, results[0], results[1], rows * made, interleaves=False)
    return target.start.load(mark.ty).eq(mark)


class _FourierSpec(NamedTuple):
    """Its extents are the batch size, and the lengths of a row of the result and of the argument."""

    name: str
    ty: Ty

    def render(self) -> Function:
        fn, (results, arguments) = Function(PTR, PTR), ROUTINES[self.name]
        dynamic, count = fn.parameters[0], results + arguments
        *starts, work = (dynamic.word(at, PTR) for at in range(count + 1))
        batch, made, given = (dynamic.word(count + at) for at in (1, 2, 3))
        failed = Variable(fn.const(BOOL, 0))
        with fn.loop(0, batch, _ROWS_PER_CALL) as row:
            lengths = [made] * results + [given] * arguments
            arrays = [Dense(start, self.ty, (n,)).after(row * n) for start, n in zip(starts, lengths)]
            rows = (batch - row).min(_ROWS_PER_CALL)
            failed.set(failed.get() | render(fn, arrays[:results], arrays[results:], Dense(work, self.ty), rows))
        return fn.finish(failed.get().to(I64))


def schedule(routine: Routine, batch: Extent) -> Call:
    dtype, made, given = routine.operands[0].buffer.dtype, math.prod(routine.cores[0]), math.prod(routine.cores[-1])
    real, pair = dtype.char, dtype.char.upper()
    name, types = {
        "fft": ("fft", f"{pair}{real}->{pair}"),
        "rfft": ("rfft_n_odd" if given % 2 else "rfft_n_even", f"{real}{real}->{pair}"),
        "irfft": ("irfft", f"{pair}{real}->{real}"),
    }[routine.name]
    spec = _FourierSpec(routine.name, Ty.of(dtype))
    return Call(spec, (batch, Extent(made), Extent(given)), _inner_loop(name, types))
