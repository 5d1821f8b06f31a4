"""Eigenvalues and eigenvectors: either triangle, and derivatives where some eigenvalues are repeated."""

import io
from contextlib import nullcontext

import numpy as np
import pytest
from extras import optional
from harness import all_modes, assert_close, backends, derivatives, hit, leaf, normal, on_hits
from numpy import linalg as la

import stagejit as sj

mp = optional("mpmath")

START, DIRECTION = np.diag([5.0, 1, 1]), np.array([[1.0, 1, 2], [1, 0, 0], [2, 0, 0]])
TURN = la.qr(normal(4, 4))[0]
# The middle two eigenvalues agree to within rounding. The line bends, so that no order vanishes.
CURVE = [TURN * [-1.0, 1, 1, 3] @ TURN.T, *(x + x.T for x in 0.3 * normal(2, 4, 4))]


def on_curve(t):
    return CURVE[0] + t * CURVE[1] + t * t * CURVE[2]


@all_modes
def test_a_simple_eigenpair_has_derivatives_beside_a_repeated_one(jit):
    t = leaf(0.0)
    assert derivatives(jit(lambda t: la.eigvalsh(START + t * DIRECTION)[-1])(t), t, 2) == pytest.approx([1, 2.5])
    assert derivatives(jit(lambda t: la.eigh(START + t * DIRECTION)[0][-1])(t), t, 2) == pytest.approx([1, 2.5])
    square = jit(lambda t: la.eigh(START + t * DIRECTION)[1][0, -1] ** 2)
    assert derivatives(square(t), t, 2) == pytest.approx([0, -0.625])


# Ways to use only the first and the last eigenpair. They run on mpmath's numbers too.
USES = {
    "slices": lambda w, v: w[-1] ** 2 * (v[:, 0] @ TURN[0]) ** 2 + (v.T[-1][:2] ** 4).sum() / w[0],
    "index arrays": lambda w, v: ((v[:, [0, 3]] * w[[3, 0]]) ** 2 * TURN[:, :2]).sum(),
    "extremes": lambda w, v: (w**3).max() * w.min() + (v * v)[1, abs(w).argmax()],
    "where": lambda w, v: np.where(abs(w - 1) > 1, w * (v**4).sum(0), 0).sum(),
}


def exact_derivatives(fn, order):
    """Of a function of mpmath's numbers at 0, by differences with a step far below float64's rounding."""
    with mp.workdps(40):
        return [float(x) for x in mp.diffs(fn, 0, order)][1:]


def exact_eigh(a):
    values, vectors = mp.eigsy(mp.matrix((np.tril(a) + np.tril(a, -1).T).tolist()))
    return np.array(list(values)), np.array(vectors.tolist())


def point_on_curve(t):
    return sum(x.astype(object) * t**power for power, x in enumerate(CURVE))


@all_modes
@pytest.mark.parametrize("name", USES)
def test_three_derivatives_of_simple_eigenpairs_match_mpmath(name, jit):
    expected = exact_derivatives(lambda t: USES[name](*exact_eigh(point_on_curve(t))), 3)
    t, triangle = leaf(0.0), "U" if name == "where" else "L"
    assert_close(derivatives(jit(lambda t: USES[name](*la.eigh(on_curve(t), triangle)))(t), t, 3), expected, 1e-10)


@all_modes
def test_a_function_may_also_return_all_of_its_eigenvalues(jit):
    def square_and_all(t):
        values = la.eigvalsh(on_curve(t))
        return values[-1] ** 2, values

    t, expected = leaf(0.0), exact_derivatives(lambda t: exact_eigh(point_on_curve(t))[0][-1] ** 2, 3)
    assert_close(derivatives(jit(square_and_all)(t)[0], t, 3), expected, 1e-10)


def test_the_fifth_derivative_matches_mpmath():
    expected = exact_derivatives(lambda t: USES["slices"](*exact_eigh(point_on_curve(t))), 5)
    t = leaf(0.0)
    assert_close(derivatives(USES["slices"](*la.eigh(on_curve(t))), t, 5), expected, 1e-9)


@all_modes
def test_transforms_and_batches_keep_the_used_eigenpairs_apart(jit):
    def square(t):
        return la.eigh(START + t * DIRECTION)[1][0, -1] ** 2

    def forward(fn):
        return lambda t: sj.func.jvp(fn, (t,), (np.ones(()),))[1]

    def curvatures(t):
        ways = sj.func.grad(sj.func.grad(square)), forward(forward(square)), sj.func.grad(forward(square))
        return [*(way(t[0]) for way in (*ways, sj.func.hessian(square))), sj.func.vmap(ways[0])(t)[0]]

    assert [x.item() for x in jit(curvatures)(sj.tensor([0.0, 0.1]))] == pytest.approx([-0.625] * 5)

    def of_stack(t):  # the repeated pair is the top one in the second matrix, and the third isn't used
        line = START + t * DIRECTION
        vectors = la.eigh(np.stack([line, -line, np.eye(3) + t * DIRECTION]))[1]
        return (vectors[[0, 1], 0, [2, 0]] ** 2).sum()

    t = leaf(0.0)
    assert derivatives(jit(of_stack)(t), t, 2) == pytest.approx([0, -1.25])


@backends
def test_a_saved_inner_gradient_keeps_its_derivatives(backend):
    compiled = sj.compile(sj.func.grad(lambda t: la.eigh(START + t * DIRECTION, "U")[1][0, -1] ** 2), backend=backend)
    compiled(t := leaf(0.0))
    sj.save(compiled, file := io.BytesIO())
    loaded = sj.load(io.BytesIO(file.getvalue()))
    with hit(loaded):
        slope = loaded(t)
    assert derivatives(slope, t, 1) == pytest.approx([-0.625])


@all_modes
def test_singular_values_are_smooth_beside_zeros_and_repeats(jit):
    """A column's one singular value is its length, and the largest of `START + t * DIRECTION` is its eigenvalue."""
    column, t = np.eye(4)[:, :2].T[..., None], leaf(0.0)

    def lengths(t):
        x = column[0] + t * column[1]
        return la.svdvals(x)[0] + la.norm(x, "nuc") + la.norm(x.T, -2)

    assert derivatives(jit(lengths)(t), t, 4) == pytest.approx([0, 3, 0, -9], abs=1e-10)
    largest = jit(lambda t: la.norm(START + t * DIRECTION, 2) + la.svdvals(START + t * DIRECTION)[0])
    assert derivatives(largest(t), t, 2) == pytest.approx([2, 5])


def logarithm(w, v):
    return v * np.log(w) @ v.T


# The order at which each first needs a repeated eigenpair's derivative. Some have a true value, which no rule can find.
UNDETERMINED = {
    "a repeated eigenvalue": (2, lambda w, v: w[0]),
    "the least, at a tie": (2, lambda w, v: w.min()),
    "all eigenvalues": (2, lambda w, v: np.log(w).sum()),
    "a slope of zero": (2, lambda w, v: ((w - 1) ** 2).sum()),
    "a vector of a repeated eigenvalue": (1, lambda w, v: v[1, 0] ** 2),
    "every cotangent zero": (1, lambda w, v: logarithm(w, v)[2, 1]),
}


@all_modes
@pytest.mark.parametrize("name", UNDETERMINED)
def test_a_repeated_eigenpair_that_is_used_gives_nan_and_never_a_wrong_number(name, jit):
    (order, use), t = UNDETERMINED[name], leaf(0.0)

    def fn(t):
        return use(*la.eigh(START + t * (1 - np.eye(3))))

    assert np.isnan(derivatives(jit(fn)(t), t, order)).tolist() == [False] * (order - 1) + [True]
    assert np.isnan(derivatives(sj.func.jvp(fn, (t,), (np.ones(()),))[1], t, 1)).all()


@all_modes
def test_functions_of_all_eigenvalues_have_a_first_derivative_in_both_modes(jit):
    def slopes(t):
        def logdet(t):
            return np.log(la.eigvalsh(START + t * np.ones((3, 3)))).sum()

        return sj.func.grad(logdet)(t), sj.func.jvp(logdet, (t,), (np.ones(()),))[1]

    assert [x.item() for x in jit(slopes)(sj.tensor(0.0))] == pytest.approx([1 / 5 + 1 + 1] * 2)


@pytest.mark.parametrize("backend", ["eager", "numpy", "cpu", "jax"])
def test_the_upper_triangle_gives_numpys_signs(backend):
    def fn(a):
        positive = a + 20 * np.eye(a.shape[-1])
        return [*la.eigh(a, "U"), *la.eigh(a, UPLO="u"), la.eigvalsh(a, "U"), la.cholesky(positive, upper=True)]

    for a in normal(100, 4, 4), normal(40, 40):
        with pytest.importorskip("jax").enable_x64(True) if backend == "jax" else nullcontext():
            results = (fn if backend == "eager" else on_hits(fn, backend))(leaf(a))
        for actual, expected in zip(results, fn(a), strict=True):
            assert_close(actual, expected, 1e-10)


@all_modes
def test_the_gradient_by_the_upper_triangle_is_zero_below_it(jit):
    def gradient(a, triangle):
        a = leaf(a)
        values, vectors = jit(lambda a: la.eigh(a, triangle))(a)
        return sj.grad((vectors**4 * values).sum(), [a])[0]

    assert_close(gradient(normal(3, 3), "U"), gradient(normal(3, 3).T, "L").T)
    assert not np.tril(gradient(normal(3, 3), "U").numpy(), -1).any()
