"""`stagejit.scipy.linalg` and NumPy's decompositions: values against SciPy, and derivatives against mpmath."""

import itertools
import warnings
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
import scipy.linalg
from harness import all_modes, array, assert_close, derivatives, leaf, normal, on_hits, operations

import stagejit as sj
from stagejit.errors import UnsupportedError
from stagejit.scipy import linalg

la = np.linalg


def expressions(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


def leaves(result):
    return [y for x in result for y in leaves(x)] if isinstance(result, tuple | list) else [result]


# `a` is square, `p` positive definite in either triangle, `t` tall, `b` has two columns and `v` is a vector.
VALUES = expressions("""
    sl.cholesky(p); sl.cholesky(p, lower=True); sl.cho_solve(sl.cho_factor(p), b)
    sl.cho_solve(sl.cho_factor(p, True), v); sl.solve(p, v, True, assume_a="sym")
    sl.solve_triangular(p, v); sl.solve_triangular(p, b, "T", True); sl.solve_triangular(a, b, 1, unit_diagonal=True)
    sl.lu_factor(a); sl.lu_factor(t); sl.lu_factor(t.T); sl.lu(t); sl.lu(t.T, permute_l=True); sl.lu(t, p_indices=True)
    sl.lu_solve(sl.lu_factor(a), v); sl.lu_solve(sl.lu_factor(a), b, trans=1); sl.expm(a); sl.expm(9 * (a - a.T))
    sl.sqrtm(p + a / 9); sl.solve_sylvester(p, p[:2, :2], b); sl.solve_continuous_lyapunov(p, a); sl.det(a); sl.inv(a)
    sl.solve_banded((1, 1), a[:3] + 2, b); sl.solve_banded((2, 0), a[:3] + 3, v); sl.solve_banded((1, 2), a[:4] + 1, b)
    sl.solve(a, v); sl.solve(a, b, transposed=True); sl.solve(p, b, assume_a="pos")
    sl.solve(p, v, assume_a="diagonal"); sl.solve(p, b, assume_a="tridiagonal"); sl.inv(p, assume_a="lower triangular")
    sl.block_diag(t, v, 2, np.ones((1, 2), int)); sl.toeplitz(v); sl.toeplitz(v, [1, 2]); sl.hankel(v); sl.circulant(v)
    sl.eigvalsh(a, lower=False); sl.eigh(a, p, subset_by_index=(1, 2))[1] ** 2; sl.eigh(a, p, type=3)[1] ** 2
    sl.svdvals(t); sl.svd(t, False); sl.qr(t); sl.qr(t, mode="r"); sl.qr(t.T, mode="economic"); sl.norm(t, "nuc")
    sl.pinv(t, atol=1.5, return_rank=True); sl.pinvh(p); sl.lstsq(t, t[:, 0] ** 2); sl.lstsq(t.T, b, 0.4)
    la.svd(t); la.svd(t.T); la.svd(a, hermitian=True).S; la.qr(t, "complete"); la.qr(t.T); la.qr(a, "r"); la.cond(t)
    la.cond(a, 1); la.cond(a, -2); la.matrix_rank(b @ b.T); la.matrix_rank(t, 1.5); la.pinv(a, 0.3, hermitian=True)
    la.lstsq(b @ b.T, v, 1e-5); la.svd(t[:0]); la.qr(t[:, :0], "complete"); sl.lu_factor(a[:0, :0]); la.matrix_rank(v)
    sl.solve_triangular(np.stack([p, p.T]), v); sl.cho_solve((p, True), np.stack([b, -b])); sl.expm(np.stack([a, p]))
    sl.lu_solve(sl.lu_factor(np.stack([a, p])), b); sl.solve_banded((0, 1), p[:2] + 3, np.stack([b, b * b]))
    la.eig(a); sl.eigvals(a)
""")


def operands(size, dtype=np.float64):
    positive = 0.2 * normal(size, size) + np.diag(np.linspace(2, 5, size))
    arrays = normal(size, size, seed=1), positive, normal(size + 2, size), normal(size, 2), normal(size)
    return [x.astype(dtype) for x in arrays]


def evaluate_all(module):
    return eval(
        f"lambda a, p, t, b, v: [{', '.join(VALUES)}]", {"sl": module, "la": la, "np": np, "__name__": __name__}
    )


@pytest.mark.parametrize(
    ("backend", "size", "dtype"), [(None, 4, np.float32), (None, 5, np.float64), ("cpu", 21, np.float64)]
)
def test_values_match_scipy(backend, size, dtype):
    arrays, fn = operands(size, dtype), evaluate_all(linalg)
    results = (on_hits(fn, backend) if backend else fn)(*map(sj.tensor, arrays))
    for case, result, expected in zip(VALUES, results, evaluate_all(scipy.linalg)(*arrays)):
        for got, wanted in zip(leaves(result), map(np.asarray, leaves(expected)), strict=True):
            assert got.shape == wanted.shape and got.dtype.kind == wanted.dtype.kind, case
            assert got.dtype == wanted.dtype or wanted.dtype.kind == "i" or "block_diag" in case, case
            tolerance = (1e-9 if dtype is np.float64 else 2e-4) * (1 + abs(wanted).max(initial=0))
            np.testing.assert_allclose(array(got), wanted, rtol=0, atol=tolerance, err_msg=case)


def test_plain_arrays_get_scipys_own_result_and_mix_with_tensors():
    _, p, _, b, _ = operands(3)
    assert type(linalg.expm(p)) is np.ndarray
    assert_close(linalg.lu_solve(linalg.lu_factor(p), sj.tensor(b)), la.solve(p, b))
    assert_close(linalg.solve(a=p.tolist(), b=sj.tensor(b)), la.solve(p, b))


@pytest.mark.parametrize("size", [3, 37])  # the larger has a whole panel of right-hand sides, and part of another
def test_every_form_of_triangular_solve(size):
    """Transposes of either operand become attributes of the solve, so they cost no copy."""

    def solutions(a, b, module=linalg):
        forms = itertools.product([a, a.T], [b, b.T, b[0]], [0, 1], [False, True])
        return [module.solve_triangular(x, y, trans, lower, check_finite=False) for x, y, trans, lower in forms]

    compiled = on_hits(solutions, "cpu")
    for dtype, tolerance in ((np.float32, 1e-5), (np.float64, 1e-12)):
        b, a = operands(size, dtype)[:2]
        for pair in zip(compiled(a, b), solutions(a, b, scipy.linalg), strict=True):
            assert_close(*pair, tolerance)


def test_mapped_right_hand_sides_share_one_solve():
    p, rows = operands(3)[1], normal(7, 3)
    compiled = on_hits(sj.func.vmap(lambda v, p: linalg.solve_triangular(p, v), (0, None)), "cpu")
    assert_close(compiled(rows, p), scipy.linalg.solve_triangular(p, rows.T).T)
    assert "float64[7, 3] = triangular_solve" in str(compiled.compiled.graph_for(rows, p))


def test_a_stack_of_large_products_and_solves():
    """These take the paths on which each product is packed by itself, and on which threads share the panels."""

    def fn(a, stack):
        mapped = sj.func.vmap(lambda x: a @ x + a.T @ x.T)(stack)
        return mapped, linalg.solve_triangular(stack / 50 + np.eye(200), mapped)

    a, stack = normal(200, 200), normal(3, 200, 200)
    expected = a @ stack + a.T @ stack.mT
    for pair in zip(on_hits(fn, "cpu")(a, stack), [expected, la.solve(np.triu(stack / 50 + np.eye(200)), expected)]):
        assert_close(*pair, 1e-10)


def test_the_gradient_of_cholesky_needs_no_general_solve():
    used = operations(sj.compile(la.cholesky).graph_for(leaf(operands(3)[1])))
    assert "triangular_solve" in used and "solve" not in used


def dense(function):
    """An mpmath function of matrices, on arrays of mpmath's numbers."""

    def apply(*arrays):
        found = function(*[mpmath.matrix(x.tolist()) for x in arrays])
        return [np.array(x.tolist()) for x in found] if isinstance(found, tuple) else np.array(found.tolist())

    return apply


INVERSE, CHOLESKY = dense(mpmath.inverse), dense(mpmath.cholesky)


def precise_svd(a):
    u, values, vt = dense(mpmath.svd_r)(a)
    return u, values[:, 0], vt


def precise_pinv(a, rank):
    u, values, vt = precise_svd(a)
    return vt[:rank].T / values[:rank] @ u[:, :rank].T


def precise_qr(a):
    return dense(lambda x: mpmath.qr(x, "full"))(a)


def precise_lu(a):
    """Elimination in the order of SciPy's pivots."""
    rest, size = scipy.linalg.lu(a.astype(float))[0].T.astype(int) @ a, min(a.shape)
    for k in range(size):
        rest[k + 1 :, k] /= rest[k, k]
        rest[k + 1 :, k + 1 :] -= np.outer(rest[k + 1 :, k], rest[k, k + 1 :])
    return rest


def precise_eig(a):
    """The parts of the eigenvalue that lies highest in the plane, and of its vector, scaled as LAPACK does."""
    values, vectors = mpmath.eig(mpmath.matrix(a.tolist()))
    at = max(range(len(a)), key=lambda k: values[k].imag)
    vector = vectors[:, at] / mpmath.norm(vectors[:, at]) / mpmath.sign(max(vectors[:, at], key=abs))
    first = la.eig(a.astype(float)).eigenvectors[:, np.argmax(la.eigvals(a.astype(float)).imag)]
    vector *= np.sign(max(first, key=abs).real)
    return np.array([[x.real, x.imag] for x in [values[at], *vector]]).T


def leading_eigenpair(a):
    values, vectors = la.eig(a)
    at = np.argmax(values.imag)
    pair = np.concatenate([values[at][None], vectors[:, at]])
    return np.stack([pair.real, pair.imag])


def from_bands(bands, above):
    size = bands.shape[1]
    return sum(np.eye(size, k=above - row, dtype=int) * band for row, band in enumerate(bands))


def symmetric(a):
    return a + a.T


def triple(svd, at):
    """One singular value with its vectors, whose signs cancel."""
    u, values, vt = svd
    return u[:, at, None] * values[at] ** 2 * vt[at]


def of_rank_two(a):
    """Its two singular values are equal at `REPEATED`."""
    return a[:, :2] @ a[:3, 1:].T


SQUARE, POSITIVE, TALL, COLUMNS, _ = operands(3)
TURNING = np.array([[1, -2, 0.3], [1.5, 0.5, 0.1], [0.2, 0.7, 3]])
REPEATED = np.array([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]])
BESIDE_REPEATS = np.eye(5, 4) * [3, 1, 1, 0]
PRECISE = SimpleNamespace(expm=dense(mpmath.expm), sqrtm=dense(mpmath.sqrtm))

# A point, our function, and the same function in mpmath's arithmetic.
SMOOTH = {
    "cholesky": (POSITIVE, lambda a: linalg.cholesky(symmetric(a)), lambda a: CHOLESKY(symmetric(a)).T),
    "cho_solve": (POSITIVE, lambda a: linalg.cho_solve(linalg.cho_factor(a @ a.T), a), lambda a: INVERSE(a.T)),
    "triangular": (POSITIVE, lambda a: linalg.solve_triangular(a, a, 1), lambda a: INVERSE(np.triu(a).T) @ a),
    "lu_solve": (SQUARE, lambda a: linalg.lu_solve(linalg.lu_factor(a), a * a, 1), lambda a: INVERSE(a.T) @ (a * a)),
    "tall lu": (TALL, lambda a: linalg.lu_factor(a)[0], precise_lu),
    "wide lu": (TALL.T, lambda a: linalg.lu_factor(a)[0], precise_lu),
    "expm": (3 * SQUARE, linalg.expm, PRECISE.expm),
    "sqrtm": (TURNING, linalg.sqrtm, PRECISE.sqrtm),
    "sqrtm of repeats": (4 * np.eye(3), linalg.sqrtm, PRECISE.sqrtm),
    "banded": (
        normal(4, 4) + 1,
        lambda a: linalg.solve_banded((1, 2), a, a[:, :2]),
        lambda a: INVERSE(from_bands(a, 2)) @ a[:, :2],
    ),
    "tridiagonal": (TALL.T, lambda a: linalg.solve_banded((1, 1), a, a[0]), lambda a: INVERSE(from_bands(a, 1)) @ a[0]),
    "complete qr": (TALL, lambda a: np.hstack(linalg.qr(a)), lambda a: np.hstack(precise_qr(a))),
    "svd": (TALL, lambda a: triple(la.svd(a), 1), lambda a: triple(precise_svd(a), 1)),
    "svd beside repeats": (BESIDE_REPEATS, lambda a: triple(la.svd(a), 0), lambda a: triple(precise_svd(a), 0)),
    "null vector": (REPEATED.T, lambda a: np.outer(*[la.svd(a).Vh[-1]] * 2), lambda a: -precise_pinv(a, 3) @ a),
    "cond": (TALL, la.cond, lambda a: precise_svd(a)[1][0] / precise_svd(a)[1][-1]),
    "deficient pinv": (normal(4, 3), lambda a: la.pinv(of_rank_two(a)), lambda a: precise_pinv(of_rank_two(a), 2)),
    "pinv of repeats": (
        REPEATED,
        lambda a: la.pinv(a[:, :2] @ a[:3, :2].T, 1e-8),
        lambda a: precise_pinv(a[:, :2] @ a[:3, :2].T, 2),
    ),
    "truncated pinv": (np.eye(3, 4) * [3, 2, 1, 0], lambda a: la.pinv(a, 0.5), lambda a: precise_pinv(a, 2)),
    "lstsq": (
        normal(4, 3),
        lambda a: la.lstsq(of_rank_two(a).T, a[0])[0],
        lambda a: precise_pinv(of_rank_two(a).T, 2) @ a[0],
    ),
    "eig": (TURNING, leading_eigenpair, precise_eig),
}


def along_a_line(point, function):
    def scalar(t):
        result = function(point + t * normal(*point.shape, seed=5))
        return np.sum(result * normal(*np.shape(result), seed=6))

    return scalar


@pytest.fixture(scope="module")
def expected_derivatives():
    """The first three, by differences in 60 digits."""
    found = {}
    with mpmath.workdps(60):
        for name, (point, _, function) in SMOOTH.items():
            step = mpmath.mpf(10) ** -12
            f = [along_a_line(point.astype(object), function)(k * step) for k in (-3, -1, 1, 3)]
            orders = (f[2] - f[1]) / 2 / step, (f[0] + f[3] - f[1] - f[2]) / 8 / step**2
            found[name] = [float(x.real) for x in (*orders, (f[3] - 3 * f[2] + 3 * f[1] - f[0]) / 8 / step**3)]
    return found


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives_match_mpmath_to_third_order(name, expected_derivatives):
    fn, t = along_a_line(*SMOOTH[name][:2]), leaf(0.0)
    expected = pytest.approx(expected_derivatives[name], rel=1e-8, abs=1e-9)
    assert derivatives(fn(t), t, 3) == expected

    def forward(f):
        return lambda t: sj.func.jvp(f, (t,), (np.array(1.0),))[1]

    assert forward(forward(fn))(np.array(0.0)).item() == pytest.approx(expected_derivatives[name][1], 1e-8, 1e-9)


@pytest.mark.parametrize("name", ["banded", "tridiagonal", "svd beside repeats", "null vector", "pinv of repeats"])
def test_compiled_derivatives_match_mpmath(name, expected_derivatives):
    """The tests that are generated from each primitive cover the other cases."""
    fn, t = on_hits(along_a_line(*SMOOTH[name][:2]), "cpu"), leaf(0.0)
    assert derivatives(fn(t), t, 2) == pytest.approx(expected_derivatives[name][:2], rel=1e-8, abs=1e-9)


@all_modes
def test_eig_of_a_stack_matches_numpy(jit):
    stack = np.stack([normal(12, 12), symmetric(normal(12, 12))])
    for pair in zip(jit(la.eig)(sj.tensor(stack)), la.eig(stack), strict=True):
        assert_close(*pair, 1e-10)


UNDETERMINED = {
    "a vector of a repeated singular value": (BESIDE_REPEATS, lambda a: la.svd(a).U[:, 1]),
    "a vector of a zero singular value": (BESIDE_REPEATS, lambda a: la.svd(a).Vh[3]),
    "one of two null vectors": (TALL, lambda a: la.svd(a).U[:, -1]),
    "a vector of a repeated eigenvalue": (np.eye(2), lambda a: la.eig(a).eigenvectors.real),
}


@pytest.mark.parametrize("name", UNDETERMINED)
def test_a_derivative_that_does_not_exist_is_nan(name):
    t = leaf(0.0)
    assert np.isnan(derivatives(along_a_line(*UNDETERMINED[name])(t), t, 1)).all()


def test_a_fit_serves_any_number_of_points():
    def fit(a):
        return la.lstsq(a, a[:, 0] ** 2)[0].sum() + (la.svd(a, full_matrices=False).U[:, 0] ** 4).sum()

    compiled = sj.compile(fit)
    for rows in (5, 6, 7, 8):
        a = leaf(normal(rows, 3))
        assert_close(*(sj.grad(each(a), [a])[0] for each in (compiled, fit)), 1e-10)
    assert compiled.hits == 2


def test_a_large_cotangent_costs_expm_no_accuracy():
    a = leaf(SQUARE)
    (gradient,) = sj.grad((linalg.expm(a) * POSITIVE * 1e120).sum(), [a])
    assert_close(gradient / 1e120, scipy.linalg.expm_frechet(SQUARE.T, POSITIVE)[1])


@all_modes
def test_hard_cases_of_expm_and_sqrtm(jit):
    stack = np.array([[[1, 1e8], [0, -1]], [[-49, 24], [-64, 31]], [[0, 0], [0, 0]], [[-1e200, 1], [0, -1e200]]])
    expected = [PRECISE.expm(x).astype(float) for x in stack[:3]]
    np.testing.assert_allclose(array(jit(linalg.expm)(sj.tensor(stack[:3]))), expected, rtol=1e-11)
    semidefinite = np.stack([(x := normal(5, 2, seed=seed)) @ x.T for seed in range(4)] + [np.diag([0.0, 0, 1, 0, 4])])
    root = jit(linalg.sqrtm)(sj.tensor(semidefinite))
    assert_close(root @ root, semidefinite)


def test_a_banded_gradient_takes_linear_memory():
    size = 100_000  # the dense matrix would take 80 GB
    bands, b = leaf(np.array([[-1.0], [4], [-1]]).repeat(size, 1)), np.ones(size)
    (gradient,) = sj.grad(linalg.solve_banded((1, 1), bands, b).sum(), [bands])
    assert_close(gradient[:, size // 2], [-0.25] * 3)


SINGULAR, INFINITE, NILPOTENT = np.array([[1.0, 0], [0, 0]]), np.array([[1, 0], [np.inf, 1]]), np.eye(2, k=1)
FAILURES = [
    (lambda a: linalg.solve_triangular(a, a), SINGULAR, la.LinAlgError, "failed at diagonal 1"),
    (lambda a: linalg.solve_triangular(k := np.kron(np.eye(6), a), k), SINGULAR, la.LinAlgError, "singular"),
    (lambda a: linalg.cho_factor(a)[0], SINGULAR, la.LinAlgError, "positive definite"),
    (lambda a: linalg.solve_banded((1, 0), a, a), SINGULAR, la.LinAlgError, "singular"),
    (lambda a: linalg.solve_sylvester(a, a, a), SINGULAR, la.LinAlgError, "add up to zero"),
    (linalg.sqrtm, -SINGULAR, la.LinAlgError, "negative eigenvalue"),
    (linalg.sqrtm, NILPOTENT, la.LinAlgError, "no square root"),
    (linalg.cholesky, INFINITE, ValueError, "infs or NaNs"),
    (la.eigvals, INFINITE, la.LinAlgError, "infs or NaNs"),
    (lambda a: linalg.lu_solve((a, (a[0] * 0 + a[1, 0]).astype(int)), a), 2 - SINGULAR, IndexError, "pivot"),
]


@pytest.mark.parametrize(("fn", "bad", "error", "message"), FAILURES)
def test_a_bad_matrix_raises_on_a_hit_too(fn, bad, error, message):
    compiled = on_hits(fn, "cpu")
    compiled(sj.tensor([[2.0, 1], [1, 3]]))
    for each in (fn, compiled.compiled):
        with pytest.raises(error, match=message):
            each(sj.tensor(bad))


def test_a_singular_matrix_is_reported_as_scipy_and_numpy_do():
    a = sj.tensor(SINGULAR)
    with pytest.warns(linalg.LinAlgWarning, match="Singular"):
        linalg.lu_factor(a)
    assert la.cond(a).item() == la.cond(a, 1).item() == np.inf
    assert np.isnan(array(linalg.solve_triangular(sj.tensor(INFINITE), [0, 1], lower=True, check_finite=False))).any()
    with pytest.warns(np.exceptions.RankWarning):
        fit = np.polyfit(sj.tensor([1.0, 2]), [3, 5], 2)
    with warnings.catch_warnings(action="ignore"):
        assert_close(fit, np.polyfit([1.0, 2], [3, 5], 2))


BAD_CALLS = """
    sl.solve_triangular(t, v); sl.solve_triangular(a, t); sl.cholesky(t); sl.cho_solve((t, True), v); sl.expm(t)
    sl.solve_banded((1, 2), a, v); sl.solve_banded((1, 1), a, t); sl.solve(a, v, assume_a="round"); sl.qr(a, mode="q")
    sl.lu_solve(sl.lu_factor(a), t); sl.eigh(a, p, type=4); sl.eigh(a, subset_by_index=(1, 3)); sl.pinv(a, rtol=-1)
    la.qr(a, "q"); la.svd(v); la.matrix_rank(a, 1, rtol=1); la.cond(t, 1); la.cond(a[:0]); sl.lstsq(t, v)
"""
REFUSED = """
    sl.qr(a, pivoting=True); sl.qr(a, mode="raw"); la.qr(a, "raw"); sl.eigh(a, subset_by_value=(0, 1)); sl.eig(a, p)
    sl.eig(a, left=True); sl.svd(a, lapack_driver="gesvd"); sl.lstsq(a, v, lapack_driver="gelsy")
    sl.eigh(a, driver="ev")
"""


def test_bad_and_unsupported_arguments_raise():
    arrays = dict(zip("aptbv", operands(3)))
    tensors = {name: sj.tensor(x) for name, x in arrays.items()}
    for case in expressions(BAD_CALLS):
        for module, given in ((scipy.linalg, arrays), (linalg, tensors)):
            with pytest.raises(ValueError):
                pytest.fail(f"{case} gave {eval(case, {'sl': module, 'la': la, **given})}")
    for case in expressions(REFUSED):
        with pytest.raises(UnsupportedError):
            eval(case, {"sl": linalg, "la": la, **tensors})
