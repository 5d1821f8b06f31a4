"""Kernels for one triangular solve or Cholesky factorisation.

BLAS reads a matrix in C order as its transpose. These kernels ask it for the transposed problem, so they copy nothing
but the right-hand side, unless they must widen float32.
"""

from stagejit.backends.cpu.assembly import BOOL, F64, Function, Reg, Variable
from stagejit.backends.cpu.lapack_calls import SMALL, call, copy, elements, fails
from stagejit.backends.cpu.sequence_kernels import Dense, counting

_SMALL_SOLVE = 400  # up to this many times the rows of the matrix times the elements of the right-hand side


def _substitute(x: Dense, a: Dense, b: Dense, lower: bool, transposed: bool, right: bool) -> None:
    fn, n, (rows, columns) = a.start.fn, a.shape[0], b.shape
    is_flipped = transposed != right  # a solve from the right is that of the transposed system, row by row
    ascends = lower != is_flipped
    with elements(n, rows if right else columns) as (step, j):
        k = step if ascends else n - 1 - step

        def place(i: Reg) -> Reg:
            return j * columns + i if right else i * columns + j

        rest = Variable(b[place(k)].to(F64))
        with counting(fn.integer(0) if ascends else k + 1, k if ascends else n) as i:
            rest.set(rest.get() - a[i * n + k if is_flipped else k * n + i].to(F64) * x[place(i)])
        x[place(k)] = rest.get() / a[k * n + k].to(F64)


def solve(fn: Function, out: Dense, a: Dense, b: Dense, work: Dense, lower: bool, transposed: bool, right: bool) -> Reg:
    n, (rows, columns), is_narrow = a.shape[0], b.shape, out.ty != F64
    x, wide = (work.after(n * n), work) if is_narrow else (out, a)
    is_singular, is_small = Variable(fn.const(BOOL, 0)), n * rows * columns <= _SMALL_SOLVE
    with counting(0, n) as k:
        is_singular.set(is_singular.get() | a[k * n + k].eq(0))
    with fn.when(is_small):
        _substitute(x, a, b, lower, transposed, right)
    with fn.when(~is_small):
        if is_narrow:
            copy(wide, a, n * n)
        copy(x, b, rows * columns)
        half, is_vector = "U" if lower else "L", (rows if right else columns).eq(1)
        with fn.when(is_vector):
            call(fn, "dtrsv", half, "T" if transposed == right else "N", "N", n, wide, n, x, 1)
        with fn.when(~is_vector):
            side, form = "L" if right else "R", "T" if transposed else "N"
            call(fn, "dtrsm", side, half, form, "N", columns, rows, 1.0, wide, n, x, columns)
    if is_narrow:
        copy(out, x, rows * columns)
    return is_singular.get()


def cholesky(fn: Function, out: Dense, a: Dense, work: Dense) -> Reg:
    n, low, failed = a.shape[0], out if out.ty == F64 else work, Variable(fn.const(BOOL, 0))
    with elements(n, n) as (i, j):
        low[i * n + j] = (j <= i).select(a[i * n + j], 0)
    with fn.when(n <= SMALL), counting(0, n) as i, counting(0, i + 1) as j:
        rest = Variable(low[i * n + j])
        with counting(0, j) as k:
            rest.set(rest.get() - low[i * n + k] * low[j * n + k])
        with fn.when(j < i):
            low[i * n + j] = rest.get() * (1 / low[j * n + j])  # LAPACK too multiplies by the reciprocal
        with fn.when(j.eq(i)):
            failed.set(failed.get() | (rest.get() <= 0))
            low[i * n + i] = rest.get().intrinsic("sqrt")
    with fn.when(n > SMALL):
        failed.set(fails(fn, "dpotrf", "U", n, low, n))
    if low is not out:
        copy(out, low, n * n)
    return failed.get()
