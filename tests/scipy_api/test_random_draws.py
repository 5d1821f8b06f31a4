"""The gamma, beta, Poisson and multivariate normal draws of `sj.random`."""

import numpy as np
import pytest
import scipy.stats
from harness import all_modes, assert_close, assert_gradients_match_differences, assert_same, derivatives, leaf, on_hits

import stagejit as sj

MEAN, COV = np.array([1.0, -2, 0.5]), np.array([[2, 0.5, 0], [0.5, 1, -0.25], [0, -0.25, 3]])


def draws(rng, scale, mean, cov):
    return [
        rng.gamma([0.5, 3], 2, (4, 2)),
        rng.gamma(2, scale),
        rng.beta(0.5, [1, 2]),
        rng.poisson([0.1, 50], (3, 2)),
        rng.poisson(),
        rng.multivariate_normal(MEAN, COV),
        rng.multivariate_normal(mean, COV, (2, 4), method="eigh"),
        rng.multivariate_normal(mean, cov, 2, method="cholesky"),
    ]


@all_modes
def test_draws_equal_numpys_on_every_call(jit):
    ours, numpys, arrays = sj.random.default_rng(5), np.random.default_rng(5), (np.array([1.5, 2]), MEAN, COV)
    fn = jit(lambda *tensors: draws(ours, *tensors))
    for _ in range(2):
        assert_same(fn(*map(leaf, arrays)), draws(numpys, *arrays))


@all_modes
@pytest.mark.parametrize("index", range(8))
def test_each_example_under_vmap_takes_the_next_draw(jit, index):
    def only(rng, scale, mean, cov):
        class Deferred:
            def __getattr__(self, name):
                return lambda *args, **kwargs: lambda: getattr(rng, name)(*args, **kwargs)

        return draws(Deferred(), scale, mean, cov)[index]()

    ours, numpys = sj.random.default_rng(1), np.random.default_rng(1)
    batch = np.array([[1.5, 2], [1, 3]]), np.stack([MEAN, -MEAN]), np.stack([COV, 2 * COV])
    mapped = sj.func.vmap(lambda *tensors: only(ours, *tensors), randomness="different")
    assert_close(jit(mapped)(*map(sj.tensor, batch)), np.stack([only(numpys, *each) for each in zip(*batch)]))


def test_draws_are_differentiable_by_scale_mean_and_covariance():
    def fn(scale, mean, root):
        rng = sj.random.default_rng(0)
        return rng.gamma(2, scale), rng.multivariate_normal(mean, root @ root.T, 2, method="cholesky")

    assert_gradients_match_differences(fn, [np.array([1.5, 2]), MEAN, COV], order=2)


@pytest.mark.parametrize(
    ("draw", "family"),
    [
        (lambda rng, t: rng.gamma([t, 0.3 * t], 2), lambda t: scipy.stats.gamma([t, 0.3 * t], scale=2)),
        (lambda rng, t: rng.beta(t, [1, t * t]), lambda t: scipy.stats.beta(t, [1, t * t])),
    ],
)
def test_a_draw_moves_with_its_shape_parameters_at_a_fixed_quantile(draw, family):
    sample, step, t = draw(np.random.default_rng(0), 2.0), 1e-3, leaf(2.0)
    below, at, above = (family(2 + k * step).ppf(family(2).cdf(sample)).sum() for k in (-1, 0, 1))
    assert_close(ours := draw(sj.random.default_rng(0), t), sample)
    assert_close(derivatives(ours.sum(), t, 2), [(above - below) / 2 / step, (above - 2 * at + below) / step**2], 1e-5)
    compiled = on_hits(sj.func.grad(lambda t: draw(sj.random.default_rng(0), t).sum()), "numpy")
    assert_close(compiled(sj.tensor(2.0)), (above - below) / 2 / step, 1e-5)


def test_a_list_of_tensors_keeps_its_gradients():
    def fn(t):
        rng, pair = sj.random.default_rng(0), [t, 2 * t]
        return rng.normal(pair), rng.uniform(0, pair), rng.exponential(pair), rng.gamma(2, pair), rng.permutation(pair)

    assert_gradients_match_differences(fn, [np.array(1.5)], order=1)


def test_a_covariance_without_a_derivative_is_refused_unless_it_is_constant():
    def draw(rng, t):
        return rng.multivariate_normal(MEAN, t * COV)

    with pytest.raises(NotImplementedError, match="no derivative by"):
        draw(sj.random.default_rng(0), leaf(2.0))
    assert_same(draw(sj.random.default_rng(0), sj.tensor(2.0)), draw(np.random.default_rng(0), 2.0))


def test_a_covariance_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="matrix of its size"):
        sj.random.default_rng(0).multivariate_normal(MEAN, np.eye(2))
