"""Kernels for one square matrix of a stack. Like NumPy, they call LAPACK in float64.

Each copies its matrix into the workspace in Fortran order. One that can fail returns a flag that says if it did.
"""

import math

from stagejit.backends.cpu.assembly import BOOL, F64, Function, Reg, Variable
from stagejit.backends.cpu.lapack_calls import BLOCK, SMALL, elements, fails, integers, transpose
from stagejit.backends.cpu.sequence_kernels import Dense, counting

_LEAST_PIVOT = 1e-7  # as a share of the largest element


def _load(work: Dense, *matrices: Dense) -> None:
    for matrix in matrices:
        rows, columns = matrix.shape
        transpose(work, matrix, rows, columns)
        work = work.after(rows * columns)


def _eliminated(work: Dense, n: Reg, columns: Reg, pivots: Dense) -> Reg:
    """Factors a small matrix as `dgetrf` does, along with any further `columns`. Gives whether every pivot was large.

    Calling LAPACK takes several times as long. But after a small pivot the caller must do so, since only LAPACK can say
    whether NumPy would find the matrix singular.
    """
    fn = n.fn
    sound, largest = Variable(fn.const(BOOL, 1)), Variable(fn.const(F64, 0))
    with counting(0, n * n) as at:
        largest.set(work[at].intrinsic("fabs").max(largest.get()))
    with counting(0, n) as k:
        column, best = work.after(k * n), Variable(k)
        with counting(k + 1, n) as i:
            best.set((column[i].intrinsic("fabs") > column[best.get()].intrinsic("fabs")).select(i, best.get()))
        pivots[k], pivot = best.get() + 1, column[best.get()]
        sound.set(sound.get() & (pivot.intrinsic("fabs") > _LEAST_PIVOT * largest.get()))
        with counting(0, columns) as j:
            work[j * n + k], work[j * n + best.get()] = work[j * n + best.get()], work[j * n + k]
        with counting(k + 1, n) as i:
            column[i] = factor = column[i] / pivot
            with counting(k + 1, columns) as j:
                work[j * n + i] -= factor * work[j * n + k]
    return sound.get()


def _substitute_back(solution: Dense, upper: Dense, n: Reg, columns: Reg) -> None:
    with elements(n, columns) as (step, j):
        k, x = n - 1 - step, solution.after(j * n)
        x[k] = found = x[k] / upper[k * n + k]
        with counting(0, k) as i:
            x[i] -= upper[k * n + i] * found


def solve(fn: Function, out: Dense, a: Dense, b: Dense, work: Dense) -> Reg:
    n, columns = b.shape
    solution, pivots = work.after(n * n), integers(work.after(n * (n + columns)))
    solved, failed = Variable(fn.const(BOOL, 0)), Variable(fn.const(BOOL, 0))
    with fn.when((n <= SMALL) & (columns <= SMALL)):
        _load(work, a, b)
        solved.set(_eliminated(work, n, n + columns, pivots))
        _substitute_back(solution, work, n, columns)
    with fn.when(~solved.get()):
        _load(work, a, b)
        is_upper, is_lower = _is_triangular(a, n), _is_triangular(work, n)
        with fn.when(is_upper | is_lower):  # such as a Cholesky factor
            half = is_upper.select(fn.integer(ord("U")), ord("L"))
            failed.set(fails(fn, "dtrtrs", half, "N", "N", n, columns, work, n, solution, n))
        with fn.when(~(is_upper | is_lower)):
            failed.set(fails(fn, "dgesv", n, columns, work, n.max(1), pivots, solution, n.max(1)))
    transpose(out, solution, columns, n)
    return failed.get()


def _is_triangular(x: Dense, n: Reg) -> Reg:
    """Whether `x` has over `SMALL` rows and, read in C order, is zero below the diagonal."""
    found = Variable(n > SMALL)
    with counting(1, n) as i, n.fn.when(found.get()), counting(0, i) as j:
        found.set(found.get() & x[i * n + j].eq(0))
    return found.get()


def _factored(fn: Function, a: Dense, work: Dense) -> tuple[Reg, Dense, Reg]:
    """Leaves the LU factors in `work`. Gives the size, the pivots' rows, and whether a pivot is zero."""
    n = a.shape[0]
    pivots = integers(work.after(n * n))
    factored, singular = Variable(fn.const(BOOL, 0)), Variable(fn.const(BOOL, 0))
    with fn.when(n <= SMALL):
        _load(work, a)
        factored.set(_eliminated(work, n, n, pivots))
    with fn.when(~factored.get()):
        _load(work, a)
        singular.set(fails(fn, "dgetrf", n, n, work, n.max(1), pivots))
    return n, pivots, singular.get()


def _sign_and_logarithm(fn: Function, a: Dense, work: Dense) -> tuple[Reg, Reg]:
    n, pivots, singular = _factored(fn, a, work)
    sign, total = Variable(fn.const(F64, 1)), Variable(fn.const(F64, 0))
    with counting(0, n) as k:
        pivot = work[k * n + k]
        sign.set(((pivot < 0) ^ pivots[k].to(k.ty).ne(k + 1)).select(-sign.get(), sign.get()))
        total.set(total.get() + fn.call("log", F64, pivot.intrinsic("fabs")))
    return singular.select(0, sign.get()), singular.select(-math.inf, total.get())


def slogdet(fn: Function, sign: Dense, logarithm: Dense, a: Dense, work: Dense) -> None:
    sign[0], logarithm[0] = _sign_and_logarithm(fn, a, work)


def det(fn: Function, out: Dense, a: Dense, work: Dense) -> None:
    sign, logarithm = _sign_and_logarithm(fn, a, work)
    out[0] = sign * fn.call("exp", F64, logarithm)


def cofactor(fn: Function, out: Dense, a: Dense, work: Dense) -> None:
    """The row operations of `ops.linalg.cofactors_by_elimination`, on the LU factors."""
    n, pivots, _ = _factored(fn, a, work)
    adjugate = work.after(n * n + n)
    with elements(n, n) as (i, j):
        adjugate[i * n + j] = i.eq(j).to(F64)
    with counting(0, n) as k:
        other = pivots[k].to(k.ty) - 1
        with fn.when(other.ne(k)), counting(0, n) as j:
            adjugate[k * n + j], adjugate[other * n + j] = adjugate[other * n + j], adjugate[k * n + j]
    sign = Variable(fn.const(F64, 1))
    with counting(0, n) as k:
        sign.set(pivots[k].to(k.ty).ne(k + 1).select(-sign.get(), sign.get()))
        with counting(k + 1, n) as i:
            _combine_rows(adjugate, n, i, fn.const(F64, 1), k, work[k * n + i])
    with elements(n, n) as (step, i):
        k = n - 1 - step
        with fn.when(i.ne(k)):
            _combine_rows(adjugate, n, i, work[k * n + k], k, (i < k).select(work[k * n + i], 0))
    with elements(n, n) as (i, j):
        out[j * n + i] = sign.get() * adjugate[i * n + j]


def _combine_rows(x: Dense, n: Reg, i: Reg, scale: Reg, k: Reg, factor: Reg) -> None:
    """`x[i] = scale * x[i] - factor * x[k]`."""
    row, other = x.after(i * n), x.after(k * n)
    with counting(0, n) as j:
        row[j] = scale * row[j] - factor * other[j]


def eigen_words(n: int) -> int:
    """The size of `dsyevd`'s workspace: the matrix, its eigenvalues, and LAPACK's integer and float work arrays."""
    return n * n + n + (5 * n + 3) + (2 * n * n + BLOCK * n + 1)


def _eigenvalues(fn: Function, out: Dense, a: Dense, work: Dense, triangle: str, vectors: bool) -> Reg:
    """Writes the eigenvalues to `out`. With `vectors`, it also leaves the eigenvectors in `work`."""
    n = a.shape[0]
    _load(work, a)
    values = work.after(n * n)
    indices, floats = values.after(n), values.after(6 * n + 3)
    spaces = floats, 2 * n * n + BLOCK * n + 1, indices, 5 * n + 3
    failed = fails(fn, "dsyevd", "V" if vectors else "N", triangle, n, work, n.max(1), values, *spaces)
    with counting(0, n) as k:
        out[k] = values[k]
    return failed


def eigvalsh(fn: Function, values: Dense, a: Dense, work: Dense) -> Reg:
    return _eigenvalues(fn, values, a, work, "L", vectors=False)


def eigh(triangle: str, fn: Function, values: Dense, vectors: Dense, a: Dense, work: Dense) -> Reg:
    failed = _eigenvalues(fn, values, a, work, triangle, vectors=True)
    transpose(vectors, work, *a.shape)
    return failed
