"""Kernels for the exponential or the square root of one matrix, and for Sylvester's equation."""

import math
from typing import NamedTuple

from stagejit.backends.cpu.assembly import F64, I64, Function, Reg, Variable
from stagejit.backends.cpu.lapack_calls import (
    BLOCK,
    call,
    copy,
    elements,
    fails,
    if_finite,
    integers,
    scalar,
    transpose,
)
from stagejit.backends.cpu.sequence_kernels import Dense, counting
from stagejit.ops.matrix_functions import MOST_GROWTH, ROUNDING

# The numerator of the exponential's Padé approximant of degree 13, which is exact to rounding up to this norm.
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_PADE_NORM = 4.25
_MOST_SQUARINGS = 1100  # only an infinite norm needs more


def _multiply(out: Dense, x: Dense, y: Dense, m: Reg, n: Reg, k: Reg, forms: str = "NN") -> None:
    """In Fortran order, `x` is m by k and `y` k by n. A "T" in `forms` marks one that is stored transposed."""
    leading = k if forms[0] == "T" else m, n if forms[1] == "T" else k
    call(m.fn, "dgemm", *forms, m, n, k, 1.0, x, leading[0], y, leading[1], 0.0, out, m)


def _norm(x: Dense, n: Reg) -> Reg:
    """The largest sum of magnitudes in a column."""
    largest = Variable(n.fn.const(F64, 0))
    with counting(0, n) as j:
        total = Variable(n.fn.const(F64, 0))
        with counting(0, n) as i:
            total.set(total.get() + x[j * n + i].intrinsic("fabs"))
        largest.set(total.get().max(largest.get()))
    return largest.get()


def expm(fn: Function, out: Dense, a: Dense, work: Dense) -> None:
    """Scaling and squaring. As Al-Mohy and Higham (2009) advise, the norms of powers decide the number of squarings."""
    n = a.shape[0]
    first, second, fourth, sixth, odd, even, spare, pivots = (work.after(k * n * n) for k in range(8))

    def multiply(target: Dense, x: Dense, y: Dense) -> None:
        _multiply(target, x, y, n, n, n)

    def take_powers() -> None:
        multiply(second, first, first)
        multiply(fourth, second, second)
        multiply(sixth, fourth, second)

    def halvings(norm: Reg, power: int) -> Reg:
        needed = (fn.call("log", F64, norm) * (1 / power) - math.log(_PADE_NORM)) * (1 / math.log(2))
        return needed.max(0).min(_MOST_SQUARINGS).intrinsic("ceil")

    def half_of_the_terms(target: Dense, c: list[float]) -> None:
        """The sum of `c[k] * first ** (2 * k)`."""
        with counting(0, n * n) as at:
            spare[at] = c[6] * sixth[at] + c[5] * fourth[at] + c[4] * second[at]
        multiply(target, sixth, spare)
        with elements(n, n) as (j, i):
            at = j * n + i
            target[at] += c[3] * sixth[at] + c[2] * fourth[at] + c[1] * second[at] + c[0] * i.eq(j).to(F64)

    transpose(first, a, n, n)
    take_powers()
    norms = _norm(fourth, n), _norm(sixth, n)
    plain, by_powers = halvings(_norm(first, n), 1), halvings(norms[0], 4).max(halvings(norms[1], 6))
    squarings = (plain > 150).select(plain, by_powers.min(plain))  # beyond that, the powers may have overflowed
    with fn.when(squarings > 0):
        scale = fn.call("pow", F64, fn.const(F64, 0.5), squarings)
        with counting(0, n * n) as at:
            first[at] *= scale
        take_powers()
    half_of_the_terms(even, _PADE[1::2])
    multiply(odd, first, even)
    half_of_the_terms(even, _PADE[::2])
    with counting(0, n * n) as at:
        even[at], odd[at] = even[at] - odd[at], 2 * odd[at]
    fails(fn, "dgesv", n, n, even, n, integers(pivots), odd, n)  # near the identity, so only a NaN can upset it
    with counting(0, n) as k:
        odd[k * n + k] += 1
    with counting(0, squarings.to(I64)):
        multiply(spare, odd, odd)
        copy(odd, spare, n * n)
    transpose(out, odd, n, n)


class _Schur(NamedTuple):
    form: Dense
    basis: Dense
    failed: Reg
    rest: Dense  # of the workspace


def schur_words(n: int) -> int:
    return 2 * n * n + 2 * n + BLOCK * (n + BLOCK)


def _schur(fn: Function, a: Dense, work: Dense) -> _Schur:
    n = a.shape[0]
    basis, values, spare = work.after(n * n), work.after(2 * n * n), work.after(2 * n * n + 2 * n)
    transpose(work, a, n, n)
    unused, words = scalar(fn, fn.integer(0)), BLOCK * (n + BLOCK)  # the first stands for the arguments that sort
    arguments = n, work, n, unused, values, values.after(n), basis, n, spare, words, unused
    return _Schur(work, basis, fails(fn, "dgees", "V", "N", unused, *arguments), spare.after(words))


def _solve_quasi_triangular(m: Reg, n: Reg, a: Dense, lda: Reg, b: Dense, ldb: Reg, c: Dense) -> Reg:
    """Overwrites `c`, whose columns are `lda` apart as those of `a` are. Gives whether the equation is singular."""
    scale = scalar(m.fn, m.fn.const(F64, 1))
    is_singular = fails(m.fn, "dtrsyl", "N", "N", 1, m, n, a, lda, b, ldb, c, lda, scale)
    with elements(n, m) as (j, i):
        c[j * lda + i] /= scale[0]
    return is_singular


def sylvester_words(m: int, n: int, _columns: int) -> int:
    return schur_words(m) + schur_words(n) + 2 * m * n


def sylvester(fn: Function, out: Dense, a: Dense, b: Dense, c: Dense, work: Dense) -> Reg:
    m, n = c.shape
    with if_finite(a, b) as failed:
        left = _schur(fn, a, work)
        right = _schur(fn, b, left.rest)
        x, spare = right.rest, right.rest.after(m * n)
        transpose(x, c, m, n)
        _multiply(spare, left.basis, x, m, n, m, "TN")
        _multiply(x, spare, right.basis, m, n, n)
        failed.set(left.failed | right.failed | _solve_quasi_triangular(m, n, left.form, m, right.form, n, x))
        _multiply(spare, left.basis, x, m, n, m)
        _multiply(x, spare, right.basis, m, n, n, "NT")
        transpose(out, x, n, m)
    return failed.get()


def _largest(x: Dense, count: Reg) -> Reg:
    largest = Variable(count.fn.const(F64, 0))
    with counting(0, count) as at:
        largest.set(x[at].intrinsic("fabs").max(largest.get()))
    return largest.get()


def _root_of_pair(block: Dense, n: Reg) -> None:
    """The root of a block of two rows, whose eigenvalues are its diagonal plus and minus `imaginary`."""
    real, imaginary = (
        block[0],
        block[1].intrinsic("fabs").intrinsic("sqrt") * block[n].intrinsic("fabs").intrinsic("sqrt"),
    )
    ratio = real.intrinsic("fabs") / imaginary
    modulus = (ratio > 1e100).select(real.intrinsic("fabs"), imaginary * (ratio * ratio + 1).intrinsic("sqrt"))
    larger = ((modulus + real.intrinsic("fabs")) * 0.5).intrinsic("sqrt")
    root = (real >= 0).select(larger, imaginary / (2 * larger))
    block[0], block[n + 1], block[1], block[n] = root, root, block[1] / (2 * root), block[n] / (2 * root)


def sqrtm(fn: Function, out: Dense, a: Dense, work: Dense) -> Reg:
    """The steps of the evaluation in `ops/matrix_functions.py`."""
    n = a.shape[0]
    with if_finite(a) as failed:
        root, basis, diverged, spare = _schur(fn, a, work)
        largest, start = _largest(root, n * n), Variable(fn.integer(0))
        with fn.repeat() as again:
            k = start.get()
            block = root.after(k * n + k)
            is_pair = (k + 1 < n) & block[1].ne(0)
            with fn.when(is_pair):
                _root_of_pair(block, n)
            with fn.when(~is_pair):
                failed.set(failed.get() | (block[0] < -ROUNDING * n.to(F64) * largest))
                block[0] = block[0].intrinsic("fabs").intrinsic("sqrt")
            width = 1 + is_pair.to(I64)
            with fn.when(k > 0):
                _solve_quasi_triangular(k, width, root, n, block, n, root.after(k * n))
            start.set(k + width)
            again.set(start.get() < n)
        failed.set(failed.get() | diverged | (_largest(root, n * n) > MOST_GROWTH * largest.intrinsic("sqrt")))
        _multiply(spare, basis, root, n, n, n)
        _multiply(root, spare, basis, n, n, n, "NT")
        transpose(out, root, n, n)
    return failed.get()
