"""What the kernels that call LAPACK share: the call itself, and copies to and from Fortran order."""

from collections.abc import Iterator
from contextlib import contextmanager

from stagejit.backends.cpu.assembly import BOOL, F64, PTR, Function, Reg, Variable
from stagejit.backends.cpu.lapack_library import FUNCTIONS, library
from stagejit.backends.cpu.sequence_kernels import Dense, counting

SMALL = 8  # for a matrix of up to this many rows, generated code is quicker than a call of LAPACK
BLOCK = 70  # words of workspace for each row, enough for LAPACK's blocked algorithms

Argument = Dense | Reg | str | float


def integers(work: Dense) -> Dense:
    """The same memory, as LAPACK's integers."""
    return Dense(work.start, library().integer)


def scalar(fn: Function, value: Reg) -> Dense:
    """One number on the stack."""
    slot = Dense(fn.allocate(str(value.ty)), value.ty)
    slot[0] = value
    return slot


def call(fn: Function, name: str, *arguments: Argument) -> None:
    """Calls a routine of BLAS or LAPACK, with every argument by reference."""

    def reference(argument: Argument) -> Reg:
        if isinstance(argument, str | int):
            argument = fn.integer(ord(argument) if isinstance(argument, str) else argument)
        if isinstance(argument, float):
            argument = scalar(fn, fn.const(F64, argument))
        return (scalar(fn, argument.to(library().integer)) if isinstance(argument, Reg) else argument).start

    fn.call(fn.parameters[1].word(FUNCTIONS.index(name), PTR), None, *map(reference, arguments))


def fails(fn: Function, name: str, *arguments: Argument) -> Reg:
    """Calls a LAPACK routine, and gives whether its `info` reports a failure."""
    info = scalar(fn, fn.const(library().integer, 0))
    call(fn, name, *arguments, info)
    return info[0].ne(0)


@contextmanager
def elements(rows: Reg, columns: Reg) -> Iterator[tuple[Reg, Reg]]:
    with counting(0, rows) as i, counting(0, columns) as j:
        yield i, j


def copy(target: Dense, source: Dense, count: Reg) -> None:
    with counting(0, count) as at:
        target[at] = source[at]


def transpose(target: Dense, source: Dense, rows: Reg, columns: Reg) -> None:
    with elements(rows, columns) as (i, j):
        target[j * rows + i] = source[i * columns + j]


@contextmanager
def if_finite(*matrices: Dense) -> Iterator[Variable]:
    """Skips its block at an infinity or a NaN, on which an iteration may never end. Yields a flag for failure."""
    fn = matrices[0].start.fn
    failed = Variable(fn.const(BOOL, 0))
    for x in matrices:
        with counting(0, x.shape[0] * x.shape[1]) as at:
            failed.set(failed.get() | (x[at] - x[at]).ne(0))
    with fn.when(~failed.get()):
        yield failed
