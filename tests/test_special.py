"""`sj.special` against SciPy. test_derivative_accuracy.py has the elementwise functions' derivatives."""

import numpy as np
import pytest
import scipy.special
from extras import optional
from harness import (
    all_modes,
    array,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    derivatives,
    leaf,
    normal,
)

import stagejit as sj

mpmath = optional("mpmath")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UFUNCS = [x for name in sj.special.__all__ if isinstance(x := getattr(sj.special, name), np.ufunc)]
SIZES = [0, 1e-30, 1e-9, 0.3, 0.5, 0.500001, 0.9, 1, 1.001, 2, 2.25, 3, 8.4, 8.6, 45.5, 900, 1e30, np.inf, np.nan]
POINTS = np.array([*SIZES, *(-size for size in SIZES)])
A, B = normal(3, 4) * 3, normal(4)
EDGES = np.array([[0, -np.inf, 1], [-np.inf] * 3, [np.inf, 0, np.inf], [np.nan, 0, 1], [1000, 1000, -1000]])


@all_modes
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_are_scipys(dtype, jit):
    def fn(x):
        return [ufunc(*[x, x[:, None]][: ufunc.nin]) for ufunc in UFUNCS]

    assert_same(jit(fn)(sj.tensor(POINTS, dtype)), fn(POINTS.astype(dtype)))


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda x: x.__name__)
def test_dtypes_are_scipys(ufunc):
    for code in "?bhlf":
        x = np.array([0, 1, 3], code)
        for other in [2, 0.5, x, x.astype(float)]:
            assert_same(ufunc(*[sj.tensor(x), other][: ufunc.nin]), ufunc(*[x, other][: ufunc.nin]))
    x = np.float32([0.25, 0.5])
    assert_same(ufunc(*[sj.tensor(x)] * ufunc.nin, dtype=float), ufunc(*[x] * ufunc.nin, dtype=float))


@all_modes
def test_gammaln_and_polygamma_match_mpmath(jit):
    orders, x = (
        (0, 1, 2, 5, 20),
        np.array([1e-9, 0.3, 1 - 1e-9, 2 + 1e-9, 8.4, 20, 1e9, -1e-9, -0.7, 1e-9 - 3, -7.5, -30.01]),
    )
    results = jit(lambda x: [sj.special.gammaln(x), *(sj.special.polygamma(n, x) for n in orders)])(sj.tensor(x))
    with mpmath.workdps(60):
        expected = [[mpmath.loggamma(each).real for each in x], *([mpmath.psi(n, each) for each in x] for n in orders)]
    np.testing.assert_allclose(array(results[0]), np.array(expected[0], float), rtol=3e-14, atol=1e-15)
    np.testing.assert_allclose([array(each) for each in results[1:]], np.array(expected[1:], float), rtol=3e-14)


def test_polygamma_has_scipys_poles_and_refuses_a_bad_order():
    x = np.array([0, -0.0, -1, -2, np.inf, np.nan])
    for n in range(3):
        assert_same(sj.special.polygamma(n, sj.tensor(x)), scipy.special.polygamma(n, x))
    for n, error in [(-1, ValueError), (0.5, TypeError), ([1, 2], NotImplementedError)]:
        with pytest.raises(error):
            sj.special.polygamma(n, sj.tensor(1.0))


def sums(lib, a, b, edges):
    return [
        *(f(x, axis) for f in (lib.logsumexp, lib.softmax, lib.log_softmax) for x, axis in [(a, None), (edges, -1)]),
        lib.logsumexp(a.astype(np.float32), (0, 1), keepdims=True),
        lib.logsumexp(a.astype(int), 0),
        lib.logsumexp(a[0, 0]),
        lib.logsumexp(a[:0], 0),
        lib.logsumexp([a[0], b], 0),
        lib.softmax([b[0], 1.0]),
        lib.logsumexp(a, 1, b),
        lib.logsumexp(A, 1, b, keepdims=True, return_sign=True),
        lib.logsumexp(a[0, 0], b=2),
        lib.logsumexp(edges, 1, return_sign=True),
        lib.logsumexp(edges, 1, np.array([0, 1, 0]), return_sign=True),
    ]


@all_modes
def test_sums_of_exponentials_are_scipys(jit):
    actual = jit(lambda *xs: sums(sj.special, *xs))(leaf(A), leaf(B), leaf(EDGES))
    assert_same(actual, sums(scipy.special, A, B, EDGES))


def test_ndarrays_give_ndarrays():
    for result in (
        sj.special.logsumexp(A, 0),
        sj.special.softmax(A),
        sj.special.log_softmax(A),
        sj.special.polygamma(1, A),
    ):
        assert type(result) is np.ndarray


def test_sums_of_exponentials_match_differences():
    def fn(a, b):
        special = sj.special
        return special.logsumexp(a, 1), special.logsumexp(a, 0, b * b), special.softmax(a), special.log_softmax(a, 0)

    assert_gradients_match_differences(fn, [A / 3, B])


@all_modes
def test_logsumexp_at_its_awkward_points(jit):
    fn = jit(lambda t, rest: sj.special.logsumexp(np.concatenate([t[None], rest])))
    cases = [
        (0, [0, -np.inf], [1 / 2, 1 / 4, 0, -1 / 8]),
        (0, [0, 0], [1 / 3, 2 / 9, 2 / 27, -2 / 27]),
        (45, [0, -np.inf], [1, np.exp(-45), -np.exp(-45), np.exp(-45)]),
        (-np.inf, [0, 1], [0, 0, 0, 0]),
        (-np.inf, [-np.inf, -np.inf], [1 / 3, 2 / 9, 2 / 27, -2 / 27]),
    ]
    for point, rest, expected in cases:
        t = leaf(point)
        np.testing.assert_allclose(derivatives(fn(t, np.array(rest, float)), t, 4), expected, rtol=1e-13, atol=1e-40)


@all_modes
def test_a_weight_of_zero_has_its_slope(jit):
    b = leaf([0.0, 2.0])
    assert_close(sj.grad(jit(lambda b: sj.special.logsumexp([3.0, 1.0], b=b))(b), b)[0], [np.exp(2) / 2, 0.5])


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
def test_scipys_own_functions_point_to_ours(name):
    theirs = getattr(scipy.special, name)
    for fn in (theirs, sj.compile(lambda x: theirs(x))):
        with pytest.raises(TypeError, match=r"sj\.special"):
            fn(leaf(B))
