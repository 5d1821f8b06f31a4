"""Kernels that factor one matrix, which needn't be square. They give LAPACK what NumPy does, so the signs agree."""

from stagejit.backends.cpu.assembly import BOOL, F64, I64, Function, Reg, Variable
from stagejit.backends.cpu.lapack_calls import BLOCK, copy, elements, fails, if_finite, integers, transpose
from stagejit.backends.cpu.sequence_kernels import Dense, counting
from stagejit.ops.singular import shorter


def lu(fn: Function, packed: Dense, swaps: Dense, a: Dense, work: Dense) -> None:
    m, n = a.shape
    pivots = integers(work.after(m * n))
    transpose(work, a, m, n)
    fails(fn, "dgetrf", m, n, work, m, pivots)  # a zero pivot is left for a solve to report
    transpose(packed, work, n, m)
    with counting(0, m) as k:
        swaps[k] = (k < n).select(pivots[k.min(n - 1)].to(I64) - 1, k)


def pivot_order(fn: Function, order: Dense, swaps: Dense) -> Reg:
    (n,), failed = swaps.shape, Variable(fn.const(BOOL, 0))
    with counting(0, n) as k:
        order[k] = k
    with counting(0, n) as k:
        given = swaps[k].to(I64)
        other = given.max(0).min(n - 1)
        failed.set(failed.get() | other.ne(given))
        order[k], order[other] = order[other], order[k]
    return failed.get()


def qr_words(m: int, n: int, full: bool) -> int:
    return (m + 1 + BLOCK) * (m if full else n)


def qr(fn: Function, q: Dense, r: Dense, a: Dense, work: Dense, full: bool) -> None:
    m, n = a.shape
    columns = m if full else n
    scales, spare = work.after(m * columns), (work.after((m + 1) * columns), BLOCK * columns)
    transpose(work, a, m, n)
    fails(fn, "dgeqrf", m, n, work, m, scales, *spare)
    with elements(n, n) as (i, j):
        r[i * n + j] = (j >= i).select(work[j * m + i], 0)
    fails(fn, "dorgqr", m, columns, n, work, m, scales, *spare)
    transpose(q, work, columns, m)


def svd_words(m: int, n: int, full: bool = False) -> int:
    """The matrix, the values, both sets of vectors, and LAPACK's integer and float work arrays."""
    k = shorter((m, n))
    return m * n + 9 * k + (m * m + n * n if full else (m + n) * k) + 4 * k * k + BLOCK * (m + n + k)


def _decomposed(fn: Function, out: Dense, a: Dense, work: Dense, job: str, *vectors: Dense) -> Reg:
    m, n = a.shape
    k = m.min(n)
    columns, rows = (m, n) if job == "A" else (k, k)
    values = work.after(m * n)
    indices, u = values.after(k), values.after(9 * k)
    vt = u.after(m * columns)
    spare = vt.after(rows * n), 4 * k * k + BLOCK * (m + n + k)
    with if_finite(a) as failed:
        transpose(work, a, m, n)
        failed.set(fails(fn, "dgesdd", job, m, n, work, m, values, u, m, vt, rows, *spare, indices))
        copy(out, values, k)
        if vectors:
            transpose(vectors[0], u, columns, m)
            transpose(vectors[1], vt, n, rows)
    return failed.get()


def svd(fn: Function, u: Dense, values: Dense, vt: Dense, a: Dense, work: Dense, full: bool) -> Reg:
    return _decomposed(fn, values, a, work, "A" if full else "S", u, vt)


def svdvals(fn: Function, values: Dense, a: Dense, work: Dense) -> Reg:
    return _decomposed(fn, values, a, work, "N")


def eig_words(n: int) -> int:
    return 2 * n * n + 2 * n + 2 * BLOCK * (n + BLOCK)


def eig(fn: Function, real: Dense, imaginary: Dense, v_real: Dense, v_imaginary: Dense, a: Dense, work: Dense) -> Reg:
    n = a.shape[0]
    packed, x, y = work.after(n * n), work.after(2 * n * n), work.after(2 * n * n + n)
    with if_finite(a) as failed:
        transpose(work, a, n, n)
        failed.set(
            fails(fn, "dgeev", "N", "V", n, work, n, x, y, packed, 1, packed, n, y.after(n), 2 * BLOCK * (n + BLOCK))
        )
        copy(real, x, n)
        copy(imaginary, y, n)
    # For a conjugate pair, LAPACK gives the real part of the first vector, and then its imaginary part.
    with fn.when(~failed.get()), elements(n, n) as (i, j):
        first = (y[j] < 0).select(j - 1, j)
        second = packed[(first + 1).min(n - 1) * n + i]
        v_real[i * n + j] = packed[first * n + i]
        v_imaginary[i * n + j] = y[j].eq(0).select(0, (y[j] < 0).select(-second, second))
    return failed.get()


def banded_words(count: int, n: int, _rows: int, columns: int) -> int:
    return n * (2 * count + 1 + columns)


def banded_solve(fn: Function, out: Dense, bands: Dense, b: Dense, work: Dense, below: int, transposed: bool) -> Reg:
    count, (n, columns) = bands.shape[0], b.shape
    height, above, failed = count + below, count - 1 - below, Variable(fn.const(BOOL, 0))
    x, pivots = work.after(n * height), integers(work.after(n * (height + columns)))
    transpose(x, b, n, columns)
    is_tridiagonal = count.eq(3) & above.eq(1)
    with fn.when(is_tridiagonal):
        copy(work, bands, 3 * n)
        sides = [work.after(2 * n), work.after(1)][:: -1 if transposed else 1]
        failed.set(fails(fn, "dgtsv", n, columns, sides[0], work.after(n), sides[1], x, n))
    with fn.when(~is_tridiagonal):
        with elements(n, height) as (j, i):  # pivoting fills the first `below` rows
            work[j * height + i] = (i < below).select(0, bands[(i - below).max(0) * n + j].to(F64))
        failed.set(fails(fn, "dgbtrf", n, n, below, above, work, height, pivots))
        fails(fn, "dgbtrs", "T" if transposed else "N", n, below, above, columns, work, height, pivots, x, n)
    transpose(out, x, columns, n)
    return failed.get()
