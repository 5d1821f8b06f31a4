"""Points at which a derivative rule is easy to get wrong."""

import math

import numpy as np
import pytest
from harness import all_modes, assert_close, derivatives, leaf

import stagejit as sj


def hessian(y, x):
    (slope,) = sj.grad(y, x, create_graph=True)
    return np.array([sj.grad(entry, x, retain_graph=True)[0].numpy() for entry in slope])


def standardised(t):
    v = np.stack([t, 1.0, 3.0])
    return (v[0] - v.mean()) / v.std()


SERIES = {
    "power at zero": (lambda x: np.sum(x ** np.array([0.0, 1, 2, 3])), 0, [1, 2, 6, 0]),
    "softplus at its kink": (lambda x: np.logaddexp(0, x), 0, [0.5, 0.25, 0]),
    "statistics": (standardised, 0, [0.22908106449636376, 0.19635519813974036, 0.18232982684404462]),
    "abs at zero": (abs, 0, [0, 0]),
    "tie in maximum": (lambda x: np.maximum(x, 1), 1, [0.5, 0]),
    "clip at its bound": (lambda x: np.clip(x, 0, 1), 1, [1, 0]),
    "negative base": (lambda x: x**7.0, -1, [7, -42, 210]),
}


@all_modes
@pytest.mark.parametrize(("fn", "point", "expected"), SERIES.values(), ids=SERIES)
def test_derivatives_at_an_awkward_point(fn, point, expected, jit):
    x = leaf(point)
    assert_close(derivatives(jit(fn)(x), x, len(expected)), expected)


@all_modes
@pytest.mark.parametrize(("point", "expected"), [(-900, 0), (45, 2.8625185805493936e-20), (900, 0)])
def test_saturated_softplus_keeps_its_curvature(point, expected, jit):
    x = leaf(point)
    assert derivatives(jit(lambda x: np.logaddexp(0, x))(x), x, 2)[1] == pytest.approx(expected, rel=1e-12, abs=0)


@all_modes
def test_hessian_of_a_power_with_exponent_zero(jit):
    v = leaf([2.0, 0.0])
    assert_close(hessian(jit(lambda v: v[0] ** v[1])(v), v), [[0, 0.5], [0.5, math.log(2) ** 2]])


@all_modes
def test_hessian_of_a_product_with_zeros(jit):
    x = leaf([0.0, 5.0, 0.0])
    assert_close(hessian(jit(np.prod)(x), x), [[0, 0, 5], [0, 0, 0], [5, 0, 0]])


@all_modes
def test_only_the_last_duplicate_write_has_a_gradient(jit):
    def fn(v):
        z = np.zeros_like(v)
        z[[1, 1]] = v
        return np.sum(z**2)

    v = leaf([3.0, 5.0])
    assert_close(sj.grad(jit(fn)(v), v)[0], [0, 10])


@all_modes
def test_ties_share_the_gradient(jit):
    x = leaf([2.0, 2.0, 1.0])
    assert_close(sj.grad(jit(np.max)(x), x)[0], [0.5, 0.5, 0])
