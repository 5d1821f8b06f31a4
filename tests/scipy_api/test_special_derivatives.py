"""The special functions and their first three derivatives, against mpmath."""

from functools import cache

import numpy as np
import pytest
from harness import array, assert_close, derivatives, elementwise_derivatives, leaf, on_hits
from special_cases import CASES, mp

import stagejit as sj
from stagejit.scipy import special

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# A power series and a quadrature. The tests that are generated for the primitives compile the other kinds.
COMPILED = ["i1e", "exp1"]
TOLERANCES = {np.float64: [1e-12, 1e-11, 3e-11, 3e-10], np.float32: [2e-5, 2e-5, 1e-4, 1e-4]}  # for each order
SLOPES = np.array([1, -0.75, 0.5])


def lines(name):
    """Points, and directions that move all of the arguments, so that the derivatives along them are mixed."""
    points = np.array(CASES[name][2], float).reshape(len(CASES[name][2]), -1)
    points = np.where(abs(points) > 1e-30, points.astype(np.float32), points)  # the same in both dtypes
    sizes = np.where((points == 0) | (points.shape[1] == 1), 1, np.minimum(abs(points), 1))
    return points, sizes * SLOPES[: points.shape[1]]


@cache
def exact(name):
    """By differences of five values, at so many digits that enough are left."""
    rows = []
    with mp.workdps(90):
        for point, direction in zip(*lines(name)):
            step = mp.mpf(1e-18) * (min(point[0], 1) if name == "ndtri" else 1)
            moved = [[mp.mpf(x) + k * step * mp.mpf(d) for x, d in zip(point, direction)] for k in range(-2, 3)]
            a, b, c, d, e = (CASES[name][1](*each) for each in moved)
            slope, third = (a - 8 * b + 8 * d - e) / 12 / step, (e - 2 * d + 2 * b - a) / 2 / step**3
            rows.append([c, slope, (b - 2 * c + d) / step**2, third])
    return np.array(rows, float).T


def check(name, dtype, jit):
    points, directions = (x.astype(dtype) for x in lines(name))
    t = leaf(np.zeros(len(points)), dtype)
    y = jit(lambda t: CASES[name][0](special, *(x + t * d for x, d in zip(points.T, directions.T))))(t)
    actual, expected = np.array([array(x) for x in [y, *elementwise_derivatives(y, t, 3)]]), exact(name)
    assert actual.dtype == dtype
    fits = (abs(expected) < np.finfo(dtype).max / 1e3).all(0) & (points == lines(name)[0]).all(1)
    # A derivative that is exactly 0 can only be held to the size of the others.
    is_zero = (abs(expected) < 1e-14) & ((points[:, 0] == 0) | (abs(expected) < 1e-25 * abs(expected).max(0)))
    sizes = np.where(is_zero, np.maximum(abs(expected).max(0), points[:, 0] == 0), abs(expected))
    errors = abs(actual - expected) / np.maximum(sizes, max(np.finfo(dtype).tiny * 1e8, 1e-290))
    assert (TOLERANCES[dtype] >= errors[:, fits].T).all(), f"{points.T}\n{errors}"


@pytest.mark.parametrize("name", CASES)
def test_derivatives_match_mpmath(name):
    check(name, np.float64, lambda fn: fn)
    check(name, np.float32, lambda fn: fn)


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_derivatives_match_mpmath(name):
    check(name, np.float64, lambda fn: on_hits(fn, "cpu"))


@pytest.mark.parametrize(
    ("fn", "point", "expected"),
    [
        (lambda x: special.gammainc(1, x), 0, [1, -1, 1]),  # 1 - exp(-x)
        (lambda x: special.gammaincc(2, x), 0, [0, -1, 2]),  # (1 + x) * exp(-x)
        (lambda x: special.gammainc(40, x), 0, [0, 0, 0]),
        (lambda x: special.gammainc(2.5, x), np.inf, [0, 0, 0]),
        (lambda a: special.gammainc(a, 0.0), 1.5, [0, 0, 0]),
        (lambda x: special.betainc(2, 2, x), 0, [0, 6, -12]),  # 3 * x**2 - 2 * x**3
        (lambda x: special.betainc(2, 2, x), 1, [0, -6, -12]),
        (lambda x: special.expn(5, x), 0, [-1 / 3, 1 / 2, -1]),
        (lambda z: special.poch(z, 2), -2, [-3, 2, 0]),  # z * (z + 1)
        (lambda y: special.rel_entr(0.0, y), 2, [0, 0, 0]),
        (special.log_ndtr, np.inf, [0, 0, 0]),
    ],
)
def test_derivatives_at_the_ends_of_the_domain(fn, point, expected):
    x = leaf(point)
    assert_close(derivatives(fn(x), x, 3), expected, 1e-12)


def test_forward_mode_and_vmap_agree_with_the_tape():
    def fn(x):
        return special.betainc(x, 2 * x, 0.3) + special.gammaincc(x, 2.0) * special.k0(x) + special.jv(2, x)

    x = leaf([0.5, 1.5, 12])
    second = sj.func.vmap(sj.func.jacfwd(sj.func.jacfwd(fn)))(x)
    assert_close(second, elementwise_derivatives(fn(x), x, 2)[1])
