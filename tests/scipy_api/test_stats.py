"""`stagejit.scipy.stats` against SciPy for values, and against differences and mpmath for derivatives."""

import io
from contextlib import suppress

import numpy as np
import pytest
import scipy.stats
from extras import optional
from harness import (
    array,
    assert_close,
    assert_gradients_match_differences,
    backends,
    derivatives,
    elementwise_derivatives,
    hit,
    leaf,
    normal,
    on_hits,
)

import stagejit as sj
from stagejit.errors import UnsupportedError
from stagejit.scipy import stats

mp = optional("mpmath")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The shape parameters. The first set is also used for derivatives, and the last of several is invalid.
SHAPES = {
    **{name: [()] for name in ("norm", "cauchy", "laplace", "logistic", "uniform", "expon", "gumbel_l", "gumbel_r")},
    **{name: [()] for name in ("halfnorm", "halfcauchy")},
    **{name: [(2.5,), (0.5,), (1,), (40,), (-1,)] for name in ("gamma", "chi2", "invgamma", "pareto", "lognorm")},
    **{name: [(2.5,), (0.5,), (1,), (0,)] for name in ("gennorm", "weibull_min")},
    "t": [(2.5,), (0.5,), (1e6,), (np.inf,), (0,)],
    "beta": [(2.5, 1.5), (0.5, 1), (1, 30), (0, 1)],
    "truncnorm": [(-1, 2), (-np.inf, 0.5), (1, np.inf), (2.25, 30), (1, 1)],
    "vonmises": [(2.5,), (0,), (900,), (-1,)],
    "wrapcauchy": [(0.3,), (1,)],
    "bernoulli": [(0.3,), (0,), (1,), (1.5,)],
    "binom": [(5, 0.3), (5, 0), (5, 1), (0, 0.5), (2.5, 0.5)],
    "betabinom": [(5, 0.5, 2), (5, 0, 2)],
    "nbinom": [(2.5, 0.3), (3, 1), (0, 0.5)],
    "geom": [(0.3,), (1,), (0,)],
    "poisson": [(2.5,), (0,), (300,), (-1,)],
}
COUNTS = {"binom", "betabinom"}  # whose first parameter must stay an integer
X = np.array([-np.inf, -9, -1, 0, 0.5, 0.75, 1, 1.25, 2, 2.5, 3, 5, 6, 12, np.inf, np.nan])
Q = np.array([-0.1, 0, 1e-12, 0.1, 0.5, 0.6, 0.9, 1 - 1e-6, 1, 1.1, np.nan])
METHODS = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf")


def placement(name):
    return (0.5, 2.0) if hasattr(getattr(stats, name), "pdf") else (1.0,)


def methods(name):
    for method in METHODS:
        with suppress(AttributeError, UnsupportedError):
            getattr(getattr(stats, name), method)(0.5, *SHAPES[name][0])
            yield method


def test_every_distribution_and_method_of_jax_is_there():
    theirs = pytest.importorskip("jax.scipy.stats")
    assert set(stats.__all__) - set(SHAPES) == {"dirichlet", "gaussian_kde", "multinomial", "multivariate_normal"}
    assert {x for x in dir(theirs) if x[0] != "_"} - set(stats.__all__) == {"mode", "rankdata", "sem"}
    for name in set(SHAPES) & set(dir(theirs)):
        assert set(METHODS) & set(dir(getattr(theirs, name))) <= set(methods(name)), name


@pytest.mark.parametrize("name", SHAPES)
def test_values_are_scipys(name):
    parameters = [*np.array(SHAPES[name], float).T[..., None], *placement(name)]
    for method in methods(name):
        ours, theirs = (getattr(getattr(module, name), method) for module in (stats, scipy.stats))
        x = Q if method in ("ppf", "isf") else X[abs(X) != np.inf] if method[-3:] in ("pdf", "pmf") else X
        expected = theirs(x, *parameters)
        if SHAPES[name][1:]:
            expected[-1] = np.nan  # for invalid parameters, SciPy's `logcdf` of a large count is 0
        results = ours(sj.tensor(x), *map(sj.tensor, parameters)), ours(x, *parameters)
        assert [type(each) for each in results] == [sj.Tensor, np.ndarray]
        # SciPy takes the logarithms of some tails that have underflowed, or have rounded to 1.
        kept = ~((expected == -np.inf) & (array(results[0]) < -700)) | (array(results[0]) == expected)
        for result in results:
            np.testing.assert_allclose(array(result)[kept], expected[kept], rtol=2e-9, atol=1e-15, err_msg=method)


@pytest.mark.parametrize("name", SHAPES)
def test_derivatives_match_differences(name):
    dist, fixed = getattr(stats, name), SHAPES[name][0][: name in COUNTS]
    moving = [np.array(each, float) for each in SHAPES[name][0][len(fixed) :]]
    chosen = [method for method in methods(name) if method in ("logpdf", "logpmf", "logsf", "ppf")]
    if hasattr(dist, "pmf"):
        k = np.array([1.0, 3])[: 1 if name == "bernoulli" else 2] - (name == "bernoulli")
        assert_gradients_match_differences(
            lambda *xs: [getattr(dist, m)(k, *fixed, *xs) for m in chosen[:2]], moving, 2
        )
        return
    x = np.array([2.7, 3.3] if name == "pareto" else [0.7, 1.9])

    def fn(point):
        parameters = [each + point[1] * (at + 1) for at, each in enumerate([*moving, *placement(name)])]
        return [getattr(dist, m)(x / 4 + point[0] if m == "ppf" else x + point[0], *parameters) for m in chosen]

    assert_gradients_match_differences(fn, [np.zeros(2)], 2)


@pytest.mark.parametrize(
    ("ours", "exact", "points"),
    [
        (lambda x: stats.norm.logsf(x), lambda x: mp.log(mp.ncdf(-x)), [-5, 0, 300]),
        (lambda x: stats.logistic.cdf(x), lambda x: 1 / (1 + mp.exp(-x)), [-50, 0.5, 50]),
        (lambda x: stats.cauchy.logcdf(x), lambda x: mp.log(mp.atan2(1, -x) / mp.pi), [-1e12, 0, 1e6]),
        (lambda x: stats.t.cdf(x, 2), lambda x: (1 + x / mp.sqrt(2 + x * x)) / 2, [-1e5, 0, 0.4, 0.6, 30]),
        (lambda x: stats.gennorm.cdf(x, 2), lambda x: mp.erfc(-x) / 2, [-9, 0, 0.4, 0.5]),
        (lambda x: stats.gennorm.logpdf(x, 2), lambda x: -x * x - mp.log(mp.pi) / 2, [0]),
        (lambda x: stats.gumbel_r.logsf(x), lambda x: mp.log(-mp.expm1(-mp.exp(-x))), [-3, 0.5, 800]),
        (lambda a: stats.gamma.logsf(60, a), lambda a: mp.log(mp.gammainc(a, 60, regularized=True)), [0.5, 70.5]),
        (lambda k: stats.vonmises.logpdf(0, k), lambda k: k - mp.log(2 * mp.pi * mp.besseli(0, k)), [0.5, 1e4]),
        (
            lambda a: stats.truncnorm.logpdf(50, a, np.inf),
            lambda a: mp.log(mp.npdf(50) / mp.ncdf(-a)),
            [-2, 0, 45],
        ),
    ],
)
def test_tails_and_centres_match_mpmath_to_third_order(ours, exact, points):
    x = leaf(points)
    with mp.workdps(50):
        expected = np.array([list(mp.diffs(exact, mp.mpf(point), 3)) for point in points], float).T
    y = ours(x)
    np.testing.assert_allclose([array(each) for each in [y, *elementwise_derivatives(y, x, 3)]], expected, 1e-10, 1e-45)


@pytest.mark.parametrize("name", [name for name in SHAPES if len(placement(name)) == 2 and name != "vonmises"])
def test_points_without_mass_leave_the_gradients_finite(name):
    scale, shapes = leaf(2.0), [leaf(each) for each in SHAPES[name][0]]
    low = getattr(scipy.stats, name).support(*SHAPES[name][0], 0, 2)[0]
    for method in {"pdf", "cdf"} & set(methods(name)):
        total = getattr(getattr(stats, name), method)(np.array([-np.inf, low - 1, np.inf]), *shapes, 0, scale).sum()
        assert not np.any([array(each) for each in sj.grad(total, [scale, *shapes])])


def test_von_mises_is_smooth_where_it_becomes_uniform():
    kappa = leaf(0.0)
    assert_close(derivatives(stats.vonmises.logpdf(1, kappa), kappa, 3), [np.cos(1), -0.5, 0])


def test_arguments_follow_scipys_signatures():
    expected = scipy.stats.gamma.logpdf(1.5, 2, 0.5, 3)
    for result in (stats.gamma(2, scale=3, loc=0.5).logpdf(1.5), stats.gamma.logpdf(x=1.5, a=2, loc=0.5, scale=3)):
        assert type(result) is np.float64 and result == pytest.approx(expected)
    assert_close(stats.norm.logpdf([leaf(1.0), 2], scale=[1, 0]).numpy(), scipy.stats.norm.logpdf([1, 2], 0, [1, 0]))
    assert stats.t.logpdf(sj.tensor(1, np.float32), 3).dtype == stats.norm.cdf(sj.tensor(1, np.float32)).dtype == "f"
    for call in (lambda: stats.gamma.pdf(1), lambda: stats.poisson.pmf(1, 2, scale=3), lambda: stats.norm(1, 2, 3)):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(NotImplementedError, match="gamma has no ppf"):
        stats.gamma.isf(0.5, 2)


ROOT, POINTS, WEIGHTS = normal(3, 3), normal(4, 3), np.array([0.2, 0.3, 0.5])


def of_vectors(module, root, points, weights):
    shares, cov = weights / weights.sum(), root @ root.T + np.eye(3)
    kde = module.gaussian_kde(points.T[:2], "silverman")
    return [
        module.multivariate_normal.logpdf(points, weights, cov),
        module.multivariate_normal(cov=cov).pdf(points[0]),
        module.multivariate_normal.logpdf(points[None], weights, weights),
        module.multivariate_normal.logpdf(weights, 1, 2),
        module.dirichlet.logpdf(shares, root[0] ** 2),
        module.dirichlet(weights).pdf(np.stack([shares, shares[::-1]], 1)[:2]),
        module.multinomial.logpmf([[1, 0, 3], [2, 1, 1]], 4, shares),
        module.multinomial(4, shares).pmf([[1, 1, 1], [1, 1, 2]]),
        kde.logpdf(root[:2]),
        kde(weights[:2]),
        module.gaussian_kde(root[0], 0.5, weights).integrate_box_1d(-np.inf, 0.3),
    ]


def test_distributions_of_vectors_are_scipys():
    expected = of_vectors(scipy.stats, ROOT, POINTS, WEIGHTS)
    for convert in (leaf, np.array):
        for pair in zip(of_vectors(stats, *map(convert, (ROOT, POINTS, WEIGHTS))), expected, strict=True):
            assert_close(*pair)
    assert_gradients_match_differences(lambda *xs: of_vectors(stats, *xs), [ROOT, POINTS, WEIGHTS], 2)


def test_bad_vectors_are_refused():
    assert np.isnan(stats.dirichlet.logpdf(leaf([0.5, 0.6]), [1, 2]).item())
    assert np.isnan(stats.multinomial.logpmf([1, 1], 2, leaf([0.5, 0.6])).item())
    for error, call in [
        (ValueError, lambda: stats.dirichlet.logpdf([0.5, 0.6], leaf([1, 2]))),
        (ValueError, lambda: stats.multivariate_normal.logpdf(leaf([1, 2]), WEIGHTS)),
        (np.linalg.LinAlgError, lambda: stats.multivariate_normal.logpdf([1, 2], cov=leaf(np.ones((2, 2))))),
        (NotImplementedError, lambda: stats.multivariate_normal.logpdf(leaf(1), allow_singular=True)),
    ]:
        with pytest.raises(error):
            call()


def log_posterior(t):
    counts, scale = np.array([0, 3, 1]), np.exp(t)
    prior = stats.halfcauchy.logpdf(scale) + stats.t(4, 0, 2).logpdf(t) + stats.beta.logpdf(0.3, scale, 2)
    vector = stats.multivariate_normal.logpdf(POINTS, WEIGHTS * t, scale * (ROOT @ ROOT.T)).sum()
    return prior + vector + stats.poisson.logpmf(counts, scale).sum()


@backends
def test_a_model_compiles_and_maps(backend):
    t = leaf(0.3)
    assert_close(derivatives(on_hits(log_posterior, backend)(t), t, 2), derivatives(log_posterior(t), t, 2), 1e-10)
    assert_close(sj.func.vmap(log_posterior)(np.stack([t, -t])), np.stack([log_posterior(t), log_posterior(-t)]))


def test_a_model_survives_saving():
    t, file = leaf(0.3), io.BytesIO()
    compiled = sj.compile(log_posterior, backend="numpy")
    compiled(t)
    sj.save(compiled, file)
    loaded = sj.load(io.BytesIO(file.getvalue()))
    assert_close(derivatives(loaded(t), t, 2), derivatives(log_posterior(t), t, 2), 1e-10)


@pytest.mark.parametrize(
    "made", [lambda m: stats.norm(m[0], 2), lambda m: stats.norm(scale=m), lambda m: stats.gaussian_kde(m)]
)
@pytest.mark.parametrize("is_method", [False, True])
def test_a_compiled_function_follows_a_captured_distribution(made, is_method):
    held, x = {}, sj.tensor([0.5, 1.0])
    fn = (lambda x: held["it"](x).sum()) if is_method else (lambda x: held["it"].logpdf(x).sum())
    compiled = sj.compile(fn, backend="numpy")
    for values in ([1.0, 2], [3.0, 7]):
        dist = made(parameter := leaf(values))
        held["it"] = dist.logpdf if is_method else dist
        expected = sj.grad(fn(x), parameter, retain_graph=True)[0]
        compiled(x)
        with hit(compiled):
            assert_close(sj.grad(compiled(x), parameter)[0], expected)


def test_a_compiled_function_sees_a_write_to_a_frozen_parameter():
    loc = np.zeros(2)
    dist = stats.norm(loc)
    compiled = sj.compile(lambda x: dist.logpdf(x), backend="numpy")
    for _ in range(2):
        loc += 1
        assert_close(compiled(sj.tensor(0.5)), scipy.stats.norm.logpdf(0.5, loc))
