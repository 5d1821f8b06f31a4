"""Compiling a helper changes no gradient: the masks of `where` and of eigenpairs go into a closure and come out."""

import numpy as np
import pytest
from harness import assert_close, backends, compiled_modes, elementwise_derivatives, hit, leaf, normal, on_hits

import stagejit as sj
from stagejit.testing.gradients import repeated_gradients

# The first three derivatives of sqrt at 4, after those of the constant branch.
ROOT_DERIVATIVES = [[0, 1 / 4], [0, -1 / 32], [0, 3 / 256]]


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def root(x):
    return np.sqrt(x)


def positive_part(x, y):
    return np.where(x > 0, y, 0)


@compiled_modes
@pytest.mark.parametrize("compiled", ["root", "where", "both"])
def test_a_mask_crosses_the_boundary_at_every_order(jit, compiled):
    f = root if compiled == "where" else jit(root)
    select = positive_part if compiled == "root" else jit(positive_part)
    x = leaf([-1.0, 4.0])
    assert_close(np.stack(elementwise_derivatives(select(x, f(x)), x, 3)), ROOT_DERIVATIVES)
    assert_close(sj.grad(select(x, f(x)).sum(), [x])[0], ROOT_DERIVATIVES[0])


@compiled_modes
def test_a_mask_that_starts_at_a_gradient_reaches_the_saved_values(jit):
    x = leaf([-1.0, 4.0])
    (slope,) = sj.grad(jit(root)(x).sum(), [x], create_graph=True)
    assert_close(np.stack(elementwise_derivatives(positive_part(x, slope), x, 2)), ROOT_DERIVATIVES[1:])


@compiled_modes
def test_a_selected_nan_stays(jit):
    x = leaf([-1.0, 4.0])
    y = jit(root)(x)
    assert_close(sj.grad((positive_part(x, y) + y).sum(), [x])[0], [np.nan, 0.5])


@compiled_modes
def test_each_result_has_a_mask_of_its_own(jit):
    x = leaf([-1.0, 4.0])
    above, below = jit(lambda x: (np.sqrt(x), np.sqrt(-x)))(x)
    assert_close(sj.grad(np.where(x > 0, above, below).sum(), [x])[0], [-0.5, 0.25])


@backends
def test_a_mask_that_broadcasts_serves_every_size(backend):
    f = on_hits(root, backend)
    for rows in (2, 3, 5, 1, 0):
        x = leaf(np.tile([-1.0, 4.0], (rows, 1)))
        (gradient,) = sj.grad(np.where(np.array([False, True]), f(x), 0).sum(), [x])
        assert_close(gradient, np.tile([0, 0.25], (rows, 1)))


@backends
def test_masks_cross_under_vmap(backend):
    f, x = sj.compile(root, backend=backend), leaf([-1.0, 4.0])
    sj.func.vmap(f)(x)
    with hit(f, 2):
        inside = sj.func.vmap(sj.func.grad(sj.func.grad(lambda x: positive_part(x, f(x)))))(x)
        outside = elementwise_derivatives(positive_part(x, sj.func.vmap(f)(x)), x, 3)
    assert_close(inside, ROOT_DERIVATIVES[1])
    assert_close(np.stack(outside), ROOT_DERIVATIVES)


@compiled_modes
@pytest.mark.parametrize("compiled", ["eigh", "selection", "both"])
def test_an_eigenpair_may_be_selected_on_the_other_side(jit, compiled):
    """Perturbation theory gives the top pair of diag(5, 1, 1), although the other eigenvalue is repeated."""

    def eigh(a):
        return tuple(np.linalg.eigh(a))

    def top(values, vectors):
        return values[-1], vectors[1, -1] ** 2

    eigh, top = eigh if compiled == "selection" else jit(eigh), top if compiled == "eigh" else jit(top)
    t = leaf(0.0)
    value, weight = top(*eigh(np.diag([5.0, 1, 1]) + t * np.array([[1.0, 1, 2], [1, 0, 0], [2, 0, 0]])))
    assert_close(np.stack(elementwise_derivatives(value, t, 2)), [1, 2.5])
    assert_close(np.stack(elementwise_derivatives(weight, t, 2)), [0, 1 / 8])


STEPS = [
    lambda a, b: np.sqrt(a) * np.cos(b),
    lambda a, b: np.log(a) + np.sin(b).T,
    lambda a, b: np.where(a > 0.2, a, np.tanh(b)),
    lambda a, b: np.where(a == a, a, 0.5) * np.where(b == b, b, 0.25),
    lambda a, b: a[[2, 0, 0]] / (2 + b * b),
    lambda a, b: np.concatenate([a[1:], b[:1]]),
    lambda a, b: np.maximum(a, 0.1) * np.sin(b).sum(1, keepdims=True),
]


@pytest.mark.parametrize("seed", range(24))
def test_any_steps_of_a_program_may_be_compiled(seed):
    """Wherever the eager tape gives a number, so does the same program with some steps compiled."""
    draws = np.random.default_rng(seed).integers(1000, size=(5, 3)).tolist()

    def gradients(jit):
        x = leaf(normal(3, 3, seed=seed) + 0.8)
        values = [x]
        for step, other, is_compiled in draws:
            fn = STEPS[step % len(STEPS)]
            values.append((jit(fn) if is_compiled % 3 else fn)(values[-1], values[other % len(values)]))

        def loss(found):
            return np.sin(np.where(np.isfinite(found[-1][0]), found[-1][0], 0)).sum()

        return np.stack([g.numpy() for (g,) in repeated_gradients(values[-1:], [x], 3, loss)])

    expected, actual = gradients(lambda fn: fn), gradients(lambda fn: on_hits(fn, "numpy"))
    for order in range(3):
        is_number = np.isfinite(expected[order])
        assert_close(actual[order][is_number], expected[order][is_number], 1e-8)
        if not np.array_equal(np.isfinite(actual[order]), is_number):
            pytest.fail(f"the NaNs of order {order + 1} differ")
