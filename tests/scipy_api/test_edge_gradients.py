"""Gradients by arguments that are usually constants, and at points where the usual formula breaks down."""

import numpy as np
import pytest
import scipy
from harness import assert_close, leaf, normal, on_hits

import stagejit as sj
import stagejit.numpy

GRID, POINTS = np.linspace(0, 1, 3), normal(3, 4)
# Each is compared at `t = 2` with a difference from above, since some are not defined below.
CASES = """
    np.linalg.norm(t * POINTS[0], t); np.linalg.norm(t * GRID, t - 1); np.linalg.vector_norm(t * POINTS, ord=-t)
    np.linalg.norm(t + 1j * GRID, t); sp.spatial.distance.pdist(POINTS, "minkowski", p=t)
    np.fft.fftfreq(3, t)[1]; np.fft.rfftfreq(4, d=t); np.ones(2) * [t, 3]; abs([t, 1j] - np.ones(2))
    st.gamma.pdf(GRID, t + 0.5, scale=t); st.chi2.pdf(GRID, 2 * t, scale=t); st.weibull_min.pdf(GRID, t, scale=t)
    st.beta.pdf(GRID, t, t * t); st.beta.pdf(GRID, 300 * t, 300 * t); st.poisson.pmf([1, 2], t - 2)
    st.binom.pmf([1, 2], 3, t - 2); st.binom.pmf(2, 3, 3 - t); st.nbinom.pmf(1, 2, 3 - t); st.geom.pmf(2, 3 - t)
"""


@pytest.mark.parametrize("case", [case.strip() for line in CASES.strip().splitlines() for case in line.split(";")])
def test_the_gradient_matches_differences_of_scipys_values(case):
    ours, theirs = (
        eval(f"lambda t: np.sum({case})", globals() | {"np": namespace, "sp": sp, "st": sp.stats})
        for namespace, sp in ((stagejit.numpy, sj.scipy), (np, scipy))
    )
    t, values = leaf(2.0), [theirs(2 + k * 1e-5) for k in range(3)]
    assert_close(ours(t), values[0], 1e-10)
    assert_close(sj.grad(ours(t), [t])[0], np.dot([-1.5, 2, -0.5], values) / 1e-5, 1e-5)


def test_an_eigenvalue_of_a_jordan_block_has_no_gradient():
    slopes = sj.func.grad(lambda a: (np.linalg.eigvals(a) ** 2).real.sum())  # of the trace of `a @ a`
    jordan, diagonalisable = np.array([[1.0, 1, 0], [0, 1, 1], [0, 0, 2]]), np.eye(3) + 1
    for fn in (slopes, on_hits(slopes, "numpy")):
        first, second = fn(sj.tensor([jordan, diagonalisable]))
        assert np.isnan(first).all()
        assert_close(second, 2 * diagonalisable)
    largest = sj.func.grad(lambda a: np.linalg.eigvals(a).real.max())
    assert_close(largest(jordan), np.outer([0, 0, 1], [1, 1, 1]))


def test_a_complex_determinant_gives_no_derivatives_that_are_only_rounding_errors():
    u, v, *rows = np.random.default_rng(0).normal(size=(5, 3, 2)) @ [1, 1j]
    regular = np.array(rows)

    def determinant(s, base):
        return np.linalg.det(base + s * regular).real

    third = sj.func.grad(sj.func.grad(sj.func.grad(determinant)))
    value, slope = sj.func.value_and_grad(determinant)(0.0, np.outer(u, v))
    assert abs(value) < 1e-25
    assert np.isnan([slope, third(0.0, np.outer(u, v))]).all()
    graded = regular * [[1], [1e-20], [1e-30]]
    assert third(1.0, graded) == pytest.approx(6 * np.linalg.det(regular).real)
    assert np.isfinite(sj.func.grad(determinant)(0.0, graded))
