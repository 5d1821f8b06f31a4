"""`np.linalg` on tensors: values against NumPy, and derivatives against differences and exact formulas."""

import itertools
import math

import numpy as np
import pytest
from harness import (
    all_modes,
    array,
    as_tensors,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    assert_towers_close,
    compiled_modes,
    derivatives,
    eagerly,
    gradient_tower,
    hit,
    leaf,
    normal,
    on_hits,
    operations,
)
from numpy import linalg as la
from numpy.polynomial import Polynomial

import stagejit as sj

VECTOR_ORDERS = (None, 0, 1, 2, 3, 4, 0.5, 1.5, -1, -2, np.inf, -np.inf)
MATRIX_ORDERS = (None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)


def positive(*shape):
    """Positive definite in either triangle, but not symmetric."""
    return 0.2 * normal(*shape) + np.diag(np.arange(2.0, 2 + shape[-1]))


def decompositions(a):
    return [
        la.inv(a),
        la.det(a),
        *la.slogdet(a),
        la.cholesky(a),
        la.cholesky(a, upper=True),
        la.eigvalsh(a),
        la.eigvalsh(a, "U"),
        la.eigh(a).eigenvalues,
        la.eigh(a, UPLO="U").eigenvectors ** 2,
        la.eigh(a).eigenvectors,
    ]


def check_values(jit, fn, arrays):
    with np.errstate(divide="ignore"):
        expected = fn(*arrays)
    assert_same(jit(fn)(*map(sj.tensor, arrays)), expected)


@all_modes
def test_decompositions_match_numpy(jit):
    stacks = [positive(*shape) for shape in [(1, 1), (2, 3, 4, 4), (0, 3, 3), (2, 0, 0), (12, 12)]]
    stacks += [positive(2, 3, 3).astype(np.float32), np.array([[3, 1], [1, 2]], np.int8), np.eye(2, dtype=bool)]
    check_values(jit, lambda *each: [decompositions(a) for a in each], stacks)
    check_values(jit, lambda a: [decompositions(x) for x in (a[::-1, ::2, ::2], a[1], a.mT)], [positive(2, 5, 5)])


@all_modes
def test_solve_broadcasts_and_promotes(jit):
    shapes = [((3, 3), (3,)), ((3, 3), (2, 4, 3, 2)), ((3, 3, 3), (3,)), ((3, 3, 3), (3, 3)), ((2, 1, 3, 3), (4, 3, 1))]
    arrays = [x for a, b in [*shapes, ((3, 3), (3, 0))] for x in (normal(*a), normal(*b, seed=1))]
    single = positive(2, 2).astype(np.float32)
    arrays += [single, single[0], single, np.array([1, 2], np.int8), single, normal(2)]
    check_values(jit, lambda *xs: [la.solve(a, b) for a, b in zip(xs[::2], xs[1::2])], arrays)
    check_values(jit, lambda a: [la.solve(a, [1.0, 2.0]), la.solve(single, a)], [normal(2, 2)])


@all_modes
def test_norms_match_numpy(jit):
    def norms(x, v, single, empty, whole):
        return [
            [la.norm(x, order, axis=1) for order in VECTOR_ORDERS],
            [la.norm(v, order, keepdims=True) for order in VECTOR_ORDERS],
            [la.norm(x, order, axis=(2, 0), keepdims=order == 2) for order in MATRIX_ORDERS],
            [la.matrix_norm(single, ord=order) for order in MATRIX_ORDERS],
            [la.vector_norm(x, axis=(0, 2), ord=3, keepdims=True), la.vector_norm(single), la.norm(x), la.norm(v[0])],
            [la.norm(empty, axis=0), la.norm(whole), la.svdvals(x)],
        ]

    single = normal(3, 2).astype(np.float32)
    check_values(jit, norms, [normal(2, 3, 4), np.array([3.0, 0, -4]), single, np.zeros((0, 2)), np.arange(3)])


def test_the_least_singular_value_keeps_its_digits():
    turn = la.qr(normal(3, 3))[0]
    assert la.norm(sj.tensor(turn * [1, 1e-3, 1e-10] @ turn), -2).item() == pytest.approx(1e-10, rel=1e-4)
    assert la.norm(sj.tensor(np.zeros((0, 3))), 2).item() == la.norm(sj.tensor(np.zeros(0)), np.inf).item() == 0


@all_modes
def test_compositions_match_numpy(jit):
    def compositions(a, v, whole):
        return [
            [la.matrix_power(x, n) for x in (a, whole) for n in (0, 1, 5, -2)],
            [la.multi_dot(each) for each in ([v, a[0], a[1], v], [a[0, :2], a[1], v], [v, a[0]], [a[0], a[1], a[0]])],
            [la.outer(v, v), la.cross(a, v), la.matmul(a, v), la.trace(a, offset=1), la.diagonal(a)],
            [la.vecdot(a, v), la.tensordot(a, v, axes=1), la.matrix_transpose(a)],
        ]

    check_values(jit, compositions, [positive(2, 3, 3), normal(3), np.array([[1, 1], [1, 0]])])


BAD_CALLS = [
    lambda x: la.inv(x),
    lambda x: la.det(x[0]),
    lambda x: la.solve(x[:, :2], x[0]),
    lambda x: la.solve(x[:, :2], x[0, 0]),
    lambda x: la.eigh(x[:, :2], "X"),
    lambda x: la.norm(x, 3),
    lambda x: la.norm(x[0], "fro"),
    lambda x: la.norm(x[None], 2),
    lambda x: la.norm(x, axis=(0, -2)),
    lambda x: la.norm(x, axis=2),
    lambda x: la.norm(x, axis=[0]),
    lambda x: la.matrix_power(x[:, :2], 1.5),
    lambda x: la.multi_dot([x, x[0], x]),
    lambda x: la.outer(x, x),
    lambda x: la.cross(x, x, axis=0),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_bad_calls_raise_as_in_numpy(call):
    with pytest.raises((ValueError, TypeError)) as expected:
        call(normal(2, 3))
    with pytest.raises(expected.type):
        call(sj.tensor(normal(2, 3)))


@all_modes
@pytest.mark.parametrize(("function", "message"), [(la.inv, "Singular"), (la.cholesky, "not positive definite")])
def test_one_bad_matrix_raises_on_a_hit_too(jit, function, message):
    fn, stack = jit(lambda a: function(a).sum()), positive(3, 2, 2)
    assert_close(fn(sj.tensor(stack)), function(stack).sum())
    stack[1] = [[1, 2], [2, 4]]
    with pytest.raises(la.LinAlgError, match=message):
        fn(sj.tensor(stack))


@all_modes
def test_determinants_of_singular_and_extreme_matrices(jit):
    stack = np.array([np.ones((3, 3)), np.diag([1e200, 1e200, -1e-300]), np.eye(3)[::-1], np.full((3, 3), np.nan)])
    with np.errstate(invalid="ignore"):
        check_values(jit, lambda a: [la.det(a), la.slogdet(a).logabsdet, la.slogdet(a[:3]).sign], [stack])


def everything(a, b):
    vectors = la.eigh(a).eigenvectors
    norms = [la.norm(b, order, axis=0) for order in (2, 3, -1.5)] + [la.norm(b, order) for order in (2, "nuc")]
    return [*decompositions(a)[:-1], vectors * vectors[..., :1, :], la.solve(a, b), la.solve(a[0, 0], b[None]), *norms]


def test_derivatives_match_differences_to_third_order():
    assert_gradients_match_differences(everything, [positive(2, 1, 3, 3), normal(3, 2)])


@compiled_modes
def test_compiled_derivatives_match_eager(jit):
    arrays = [positive(2, 1, 3, 3), normal(3, 2)]
    assert_towers_close(*(gradient_tower(fn, as_tensors(arrays), 3) for fn in (jit(everything), everything)))


def test_the_triangle_that_is_not_read_has_no_gradient():
    def fn(a):
        return la.cholesky(a).sum() + (la.eigh(a).eigenvectors ** 3 * la.eigvalsh(a)).sum() ** 2

    a = leaf(positive(3, 3))
    assert not np.triu(sj.grad(fn(a), [a])[0].numpy(), 1).any()
    sj.verify(fn, (a,))


def exact_determinant_along(a, direction):
    """Leibniz's formula for `det(a + t * direction)`, as a polynomial in t."""
    total = Polynomial([0])
    for columns in itertools.permutations(range(len(a))):
        sign = (-1) ** sum(i > j for i, j in itertools.combinations(columns, 2))
        total += sign * math.prod(Polynomial([a[at], direction[at]]) for at in enumerate(columns))
    return total


@all_modes
def test_derivatives_of_det_are_right_at_every_rank(jit):
    stack = [normal(4, rank) @ normal(rank, 4) for rank in range(5)]  # singular only to within rounding
    stack += [np.eye(4, k=1), np.diag([0.0, 2, 0, 3]), np.ones((4, 4)), np.arange(16.0).reshape(4, 4), np.eye(4)[::-1]]
    direction, det = normal(4, 4, seed=3), jit(la.det)
    t = leaf(np.zeros((len(stack), 1, 1)))
    y = det(np.array(stack) + t * direction)
    for order in range(1, 5):
        (y,) = sj.grad(y.sum(), [t], create_graph=True)
        assert_close(y.ravel(), [exact_determinant_along(a, direction).deriv(order)(0) for a in stack], 1e-10)


@all_modes
def test_the_gradient_of_det_survives_bad_scaling(jit):
    a = leaf([np.diag([1e-200, 1e-200, 1e100]), np.diag([1e-20, 0, 1e20])])
    (gradient,) = sj.grad(jit(la.det)(a).sum(), [a])
    np.testing.assert_allclose(gradient.numpy(), [np.diag([1e-100, 1e-100, 0]), np.diag([0, 1, 0])], rtol=1e-13)


@all_modes
def test_the_gradient_of_slogdet_is_refused_at_a_singular_matrix(jit):
    a = leaf(np.ones((2, 2)))
    sign, logarithm = jit(la.slogdet)(a)
    assert not sign.requires_grad
    with pytest.raises(la.LinAlgError):
        logarithm.backward()


@all_modes
@pytest.mark.parametrize("turn", [np.eye(3), la.qr(normal(3, 3))[0]], ids=["exactly", "to rounding"])
def test_repeated_eigenvalues(jit, turn):
    a = leaf(turn * [1.0, 1, 3] @ turn.T)
    values, vectors = jit(la.eigh)(a)
    (gradient,) = sj.grad(((values - 1) ** 2).sum(), [a], create_graph=True)
    shifted = array(a) - np.eye(3)
    assert_close(gradient, 4 * np.tril(shifted, -1) + 2 * np.diag(np.diag(shifted)))
    # Both of these exist, but no rule can find them from the cotangents, which are all zero.
    assert np.isnan(sj.grad(gradient[1, 0], [a], retain_graph=True)[0].numpy()).any()
    assert np.isnan(sj.grad((vectors * np.log(values) @ vectors.T)[1, 0], [a])[0].numpy()).any()


@all_modes
def test_every_derivative_of_a_norm_is_zero_at_zero(jit):
    def norms(x):
        return sum(la.norm(x[0], order) for order in VECTOR_ORDERS) + la.norm(x) + la.norm(x[:1], 2)

    t = leaf(0.0)
    assert derivatives(jit(norms)(t * normal(2, 3)), t, 3) == [0, 0, 0]


def test_a_zero_element_does_not_disturb_an_even_norm():
    t = leaf(0.0)
    vector = np.array([1.0, 0]) + t * np.array([0, 1.0])
    assert derivatives(la.norm(vector), t, 4) == pytest.approx([0, 1, 0, -3])
    assert derivatives(la.norm(vector, 4), t, 4) == pytest.approx([0, 0, 0, 6])


def test_a_gaussian_likelihood_is_one_native_call_for_any_batch():
    def likelihood(covariance, y):
        factor = la.cholesky(covariance)
        return (la.solve(factor, y[..., None]) ** 2).sum() + la.slogdet(factor).logabsdet.sum()

    compiled = sj.compile(likelihood)
    for batch in (5, 6):
        compiled(positive(batch, 3, 3), normal(batch, 3))
    for batch in (7, 40, 3000):
        arrays, before = (positive(batch, 3, 3), normal(batch, 3)), sj.counters().native_calls
        with hit(compiled):
            assert_close(compiled(*arrays), likelihood(*arrays))
        assert sj.counters().native_calls == before + 1


def test_large_and_triangular_matrices():
    def fn(a):
        nearly_lower = np.tril(a) + np.eye(150, k=149)
        solutions = [la.solve(each, a[:, :2]) for each in (np.tril(a), np.triu(a), nearly_lower, nearly_lower.T)]
        return [la.inv(a), la.cholesky(a), la.eigh(a).eigenvalues, la.slogdet(a).logabsdet, *solutions]

    a = positive(150, 150)
    for pair in zip(on_hits(fn, "cpu")(a), fn(a)):
        assert_close(*pair, 1e-10)
    with pytest.raises(la.LinAlgError, match="Singular"):
        on_hits(la.inv, "cpu")(np.triu(a, 1))


def test_listings_and_profiles_show_each_routine():
    compiled, a = sj.compile(lambda a: np.cumsum(la.det(a))), leaf(positive(4, 3, 3))
    assert {"det", "cofactor", "cumsum"} <= set(operations(compiled.graph_for(a)))
    rows = {row.name: row for row in compiled.profile(a).kernels}
    assert rows["det 4x3x3"].flops == 4 * 2 * 3**3 // 3
    assert rows["det 4x3x3"].bytes >= 4 * 10 * 8
    assert rows["cofactor 4x3x3"].seconds > 0 and rows["cumsum 4"].launches == 1


def test_a_repeated_matrix_is_factored_once():
    def fn(a, b):
        return la.solve(np.broadcast_to(a, (4, 3, 3)), b)

    compiled, arrays = on_hits(fn, "cpu"), [positive(3, 3), normal(4, 3, 2)]
    assert_towers_close(*(gradient_tower(each, as_tensors(arrays), 2) for each in (compiled, fn)))
    assert "solve 3x8" in [row.name for row in compiled.compiled.profile(*arrays).kernels]


def test_small_matrices_are_singular_exactly_where_numpy_finds_them_so():
    inverse, det = on_hits(la.inv, "cpu"), on_hits(la.det, "cpu")
    stack = np.random.default_rng(0).integers(-2, 3, (300, 3, 3)) / 3
    for a in stack:
        if la.det(a) == 0:
            with pytest.raises(la.LinAlgError):
                inverse(a)
        else:
            np.testing.assert_allclose(inverse(a), la.inv(a), rtol=1e-12, atol=1e-12)
    assert 10 < (la.det(stack) == 0).sum() < 100
    np.testing.assert_allclose(det(stack), la.det(stack), rtol=1e-12)


CONES = {
    "norm": la.norm,
    "matrix": lambda x: la.norm(x[None], "fro"),
    "std": np.std,
    "hypot": lambda x: np.hypot(*x),
}


@all_modes
@pytest.mark.parametrize("cone", CONES.values(), ids=CONES)
def test_the_curvature_of_a_squared_norm_at_zero_is_never_taken_for_zero(jit, cone):
    fn, direction = jit(cone), np.array([1.0, 3.0])
    t = leaf(0.0)
    first, second = derivatives(fn(t * direction) ** 2, t, 2)
    assert first == 0 and np.isnan(second)
    # Here the second pass meets the tip with a cotangent of zero, and only the third with another.
    (slope,) = sj.grad(fn(t * direction) ** 2, [t], create_graph=True)
    first, second = derivatives(slope**2, t, 2)
    assert first == 0 and np.isnan(second)
    assert derivatives(fn(t * direction), t, 3) == [0, 0, 0]

    def along(f):
        return lambda x: sj.func.jvp(f, (x,), (direction,))[1]

    for outer in (along, sj.func.grad):
        assert np.isnan(outer(along(lambda x: fn(x) ** 2))(np.zeros(2))).any()


@all_modes
def test_distances_that_stay_zero_leave_every_order_finite(jit):
    def kernel(x, scale):
        return np.exp(-(la.norm((x[:, None] - x) / scale, axis=-1) ** 2))

    def smooth(x, scale):
        return np.exp(-(((x[:, None] - x) / scale) ** 2).sum(-1))

    arrays = [normal(3, 2), np.array(1.5)]
    assert_towers_close(*(gradient_tower(fn, as_tensors(arrays), 3) for fn in (jit(kernel), smooth)))
    if jit is eagerly:
        sj.verify(kernel, as_tensors(arrays))


@all_modes
def test_least_squares_match_numpy(jit):
    def fits(a, b, stack, single):
        solutions = [la.lstsq(*each) for each in ((a, b), (a, b[:, 0]), (a.T, b[:3]), (single, single[:, 0] ** 2))]
        inverses = [la.pinv(x) for x in (stack, stack.mT, single, a[:0], a > 0)]
        polynomials = np.polyfit(a[:, 0], b, 2), np.polyfit([1, 2, 3, 5, 8], b[:, 0], 1, w=a[:, 1])
        return [x for solution, residuals, _, values in solutions for x in (solution, residuals, values)] + [
            *inverses,
            *polynomials,
        ]

    arrays = [normal(5, 3), normal(5, 2), normal(2, 2, 4), normal(3, 2).astype(np.float32)]
    for found, expected in zip(jit(fits)(*map(sj.tensor, arrays)), fits(*arrays), strict=True):
        assert found.dtype == expected.dtype
        assert_close(found, expected, 1000 * np.finfo(expected.dtype).eps)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_least_squares_lose_no_more_digits_than_the_condition_number(scale):
    a = la.qr(normal(20, 4))[0] * np.logspace(0, -12, 4) @ la.qr(normal(4, 4))[0] * scale
    assert_close(la.pinv(sj.tensor(a)) @ a, np.eye(4), 1e-3)


@all_modes
def test_least_squares_follow_a_change_of_rank(jit):
    fn = jit(lambda a: la.lstsq(a, np.arange(5.0)))
    for a in (normal(5, 3), normal(5, 2) @ normal(2, 3), np.zeros((5, 3)), np.ones((5, 3))):
        for pair in zip(getattr(fn, "compiled", fn)(sj.tensor(a)), la.lstsq(a, np.arange(5.0)), strict=True):
            assert_close(*pair)
