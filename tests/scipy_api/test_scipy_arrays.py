"""Distances, convolutions, integrals of samples and sparse products, against SciPy and JAX."""

import numpy as np
import pytest
import scipy
from harness import assert_close, assert_gradients_match_differences, assert_same, hit, leaf, normal
from oracles import assert_derivatives_match_jax, assert_matches_in_every_mode, assert_values, table

import stagejit as sj
import stagejit.numpy
from stagejit.errors import UnsupportedError
from stagejit.func import grad
from stagejit.scipy import sparse
from stagejit.scipy.spatial.distance import cdist, pdist

PARAMETERS, ARRAYS = "a, b, w, x", [normal(5, 3), normal(2, 3), 1 + normal(3) ** 2, np.cumsum(1 + normal(6) ** 2)]
DENSE = normal(4, 5) * (normal(4, 5, seed=1) > 0)
MODES = ("full", "same", "valid")


def tables(expressions, *packages):
    def names(package):
        modules = {name: getattr(package, name) for name in ("signal", "integrate", "sparse")}
        return {**modules, "distance": package.spatial.distance, "np": np, "dense": DENSE}

    return [table(expressions, names(package), PARAMETERS) for package in packages]


METRICS = ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation", "canberra", "braycurtis"]
DISTANCES = [
    *(f"distance.cdist(a, b, {name!r}{more})" for name in [*METRICS, "minkowski"] for more in ("", ", w=w")),
    *(f"distance.pdist(a, {name!r})" for name in ("euclidean", "seuclidean", "mahalanobis")),
    "distance.cdist(a, b, 'minkowski', p=3, w=w)",
    "distance.cdist(a, b, 'seuclidean', V=w)",
    "distance.cdist(a, np.ones((2, 3), int), 'mahalanobis', VI=np.diag(w))",
    "distance.cdist(a > 0, b > 0, 'hamming', w=w)",
    "distance.cdist(a, b, lambda u, v, k: np.sum(k * u * v), k=2)",
    "distance.pdist(a, lambda u, v: np.sum(u - v**2))",
    "distance.squareform(distance.pdist(a))",
    "distance.squareform(a @ a.T, checks=False)",
]
CONVOLUTIONS = [
    *(
        f"signal.{name}({pair}, {mode!r})"
        for name in ("convolve", "correlate")
        for mode in MODES
        for pair in ("a, b", "w, x")
    ),
    *(f"signal.{name}2d(a, b[:, :2], {mode!r})" for name in ("convolve", "correlate") for mode in MODES),
]
BEYOND_JAX = [
    "signal.convolve(a, a.T, 'same')",
    "signal.correlate(b[:, :2], a, 'same')",
    "signal.correlate(a[:, :, None] * w, np.ones((2, 2, 2)))",
    "signal.convolve(np.tile(a, (3, 3)), np.tile(a, (2, 2)), 'same')",
    "signal.convolve2d(a, b, 'same', 'wrap')",
    "signal.correlate2d(a, b, 'full', 'symm')",
    "signal.convolve2d(dense, b, 'same', fillvalue=w[0])",
]
INTEGRALS = [
    *(f"integrate.simpson(np.sin(x[:{n}]), {step})" for n in (1, 2, 3, 6) for step in (f"x=x[:{n}]", "dx=w[0]")),
    "integrate.simpson(a, x=np.cumsum(a**2, 0), axis=0)",
    "integrate.simpson(dense.T, x=np.sort(np.concatenate([w, w[:1]])))",
    "integrate.trapezoid(dense, dx=w[0])",
    "integrate.trapezoid(a, w)",
    "integrate.cumulative_trapezoid(a, x[:5], axis=0, initial=0)",
    "integrate.cumulative_trapezoid(a, dx=0.5)",
]
FORMATS = ("csr_array", "csc_matrix", "coo_array", "dia_matrix", "lil_array", "bsr_array", "dok_array")
PRODUCTS = [
    *(form.format(f"sparse.{kind}(dense)") for kind in FORMATS for form in ("{} @ a", "x[:4] @ {}", "{}.dot(x[:5])")),
    "sparse.csr_matrix(dense) * x[:5]",
    "a.T * sparse.csr_matrix(dense.T)",
    "sparse.coo_array(dense[0]) @ a",
    "sparse.coo_array(([1, 2], ([0, 0], [1, 1])), (2, 3)) @ w",
    "sparse.csr_array((2, 3)) @ w",
]


@pytest.mark.parametrize(
    "expressions", [DISTANCES, CONVOLUTIONS + BEYOND_JAX, INTEGRALS + PRODUCTS], ids=["distance", "signal", "others"]
)
def test_values_are_scipys(expressions):
    ours, theirs = tables(expressions, sj.scipy, scipy)
    assert_matches_in_every_mode(expressions, ours, theirs, ARRAYS)
    found = ours(*ARRAYS)
    assert not any(isinstance(x, sj.Tensor) for x in found)
    assert_values(expressions, found, theirs(*ARRAYS))


def test_derivatives_are_jaxs():
    jax = pytest.importorskip("jax")
    shared = [*CONVOLUTIONS[2:9:3], "signal.convolve2d(a, b, 'same')", "integrate.trapezoid(a, w)"]
    written_out = {
        "distance.cdist(a, b)": "np.sqrt(((a[:, None] - b) ** 2).sum(-1))",
        "distance.cdist(a, b, 'minkowski', p=3, w=w)": "(w * abs(a[:, None] - b) ** 3).sum(-1) ** (1 / 3)",
        "distance.cdist(a, b, 'cosine')": "1 - a @ b.T / np.sqrt(np.outer((a**2).sum(1), (b**2).sum(1)))",
        "sparse.csr_array(dense) @ a": "dense @ a",
        "x[:4] @ sparse.csc_array(dense)": "x[:4] @ dense",
    }
    names = {"np": jax.numpy, "signal": jax.scipy.signal, "integrate": jax.scipy.integrate, "dense": DENSE}
    theirs = table([*shared, *written_out.values()], names, PARAMETERS)
    assert_derivatives_match_jax(*tables([*shared, *written_out], sj.scipy), theirs, ARRAYS)


def test_third_derivatives_match_differences():
    expressions = [INTEGRALS[6], INTEGRALS[7], INTEGRALS[12], BEYOND_JAX[-1], "distance.pdist(a, 'correlation', w=w)"]
    assert_gradients_match_differences(*tables(expressions, sj.scipy), ARRAYS)


@pytest.mark.parametrize("metric", ["euclidean", "minkowski", "cityblock", "chebyshev", "seuclidean", "mahalanobis"])
def test_coincident_points_add_nothing_to_the_gradient(metric):
    expected = grad(lambda x: 2 * pdist(x, metric, **options).sum())
    options = {"seuclidean": {"V": ARRAYS[2]}, "mahalanobis": {"VI": np.diag(ARRAYS[2])}}.get(metric, {})
    assert_close(grad(lambda x: cdist(x, x, metric, **options).sum())(ARRAYS[0]), expected(ARRAYS[0]))


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("distance.cdist(a, b, 'yule')", UnsupportedError),
        ("distance.cdist(a, b, p=3)", TypeError),
        ("distance.cdist(a, b.T)", ValueError),
        ("distance.pdist(w)", ValueError),
        ("distance.pdist(a, w=-w)", ValueError),
        ("distance.squareform(x[:4])", ValueError),
        ("distance.squareform(a @ a.T)", ValueError),
        ("signal.convolve(a, w)", ValueError),
        ("signal.convolve(a, a.T, 'valid')", ValueError),
        ("signal.convolve2d(a, b, boundary='edge')", ValueError),
        ("integrate.simpson(a, x=x)", ValueError),
        ("integrate.cumulative_trapezoid(x, initial=1)", ValueError),
        ("sparse.csr_array(dense) @ x", ValueError),
        ("sparse.csr_array(dense) * w[0]", UnsupportedError),
        ("w[0] * sparse.csr_matrix(dense)", UnsupportedError),
        ("sparse.csr_array(dense) * x[:5]", TypeError),
        ("sparse.diags_array(w)", UnsupportedError),
    ],
)
def test_bad_input_raises(expression, error):
    with pytest.raises(error):
        tables([expression], sj.scipy)[0](*map(leaf, ARRAYS))


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_sparse_matrix_is_guarded(is_passed, tmp_path):
    matrix, x = sparse.csr_array(DENSE), normal(5)
    compiled = sj.compile((lambda x, a: a @ x) if is_passed else (lambda x, _: matrix @ x))
    for change in (
        "pass",
        "matrix.data *= 2",
        "matrix.indices[0] = 4 - matrix.indices[0]",
        "matrix.data = -matrix.data",
    ):
        exec(change)
        assert_close(compiled(x, matrix if is_passed else None), matrix.toarray() @ x)
        with hit(compiled):
            compiled(x, matrix if is_passed else None)
    if is_passed:
        assert_close(compiled(x, sparse.csr_array(DENSE)), DENSE @ x)
    else:
        sj.save(compiled, tmp_path / "product.sj")
        assert_close(sj.load(tmp_path / "product.sj")(x, None), matrix.toarray() @ x)


def test_a_large_operator_is_built_from_the_namespaces_arrays_and_is_never_dense():
    x = stagejit.numpy.linspace(0, 1, 200_001)
    ones, step = stagejit.numpy.ones(len(x)), x[1] - x[0]
    stencil = sparse.diags_array([ones[1:], -2 * ones, ones[1:]], offsets=[-1, 0, 1])
    assert_close(((stencil / step**2) @ x**2)[1:-1], 2 * ones[2:], 1e-4)
    for kind in (sparse.csr_array, sparse.csr_matrix):
        matrix = kind((ones[:2], (stagejit.numpy.arange(2), stagejit.numpy.arange(2))))
        assert_same([(step * matrix).toarray(), (matrix * step).toarray()], [np.eye(2) * step.item()] * 2)


@pytest.mark.parametrize("call", ["spatial.distance.cdist(a, b)", "signal.convolve(x, w)", "integrate.simpson(x)"])
def test_scipys_own_function_names_ours(call):
    with pytest.raises(TypeError, match=f"Use stagejit.scipy.{call.partition('(')[0]}, "):
        table([f"scipy.{call}"], {"scipy": scipy}, PARAMETERS)(*map(leaf, ARRAYS))
