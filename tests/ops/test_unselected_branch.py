"""A NaN in the branch that `where` didn't select reaches no derivative. One that was selected does."""

from functools import partial

import numpy as np
import pytest
from extras import optional
from harness import all_modes, assert_close, compiled_modes, derivatives, elementwise_derivatives, leaf, normal, on_hits

import stagejit as sj
from stagejit.testing.gradients import repeated_gradients

mpmath = optional("mpmath")


def log_ratio(x):
    return np.where(abs(x) < 1e-4, 1 - x / 2 + x * x / 3 - x**3 / 4, np.log1p(x) / x)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@all_modes
def test_a_series_in_place_of_a_singularity(jit):
    x = leaf(0.0)
    assert derivatives(jit(log_ratio)(x), x, 3) == pytest.approx([-1 / 2, 2 / 3, -3 / 2], rel=1e-14)


@compiled_modes
def test_inner_gradients_are_masked_too(jit):
    found = jit(lambda x: elementwise_derivatives(log_ratio(x), x, 3))(leaf([0.0, 0.5]))
    for order, (derivative, at_zero) in enumerate(zip(found, [-1 / 2, 2 / 3, -3 / 2]), 1):
        assert_close(derivative, [at_zero, float(mpmath.diff(lambda x: mpmath.log1p(x) / x, 0.5, order))], 1e-11)


@all_modes
def test_a_loss_of_the_value_and_its_slope(jit):
    x = leaf([0.0])
    y = jit(log_ratio)(x)
    (slope,) = sj.grad(y.sum(), [x], create_graph=True)
    # y y' is -1/2 + 11/12 x - 5/4 x**2 + ...
    assert_close(np.concatenate(elementwise_derivatives(y * slope, x, 2)), [11 / 12, -5 / 2])


def unit_vectors(d):
    r = np.sqrt((d * d).sum(1))
    return np.where(r[:, None] > 0, d / r[:, None], 0.0)


def through_movements(d):
    logs = np.concatenate([np.log(d[:1]), np.sqrt(d[1:])]).T[[1, 0]]
    return np.where(np.array([False, True]), logs, 1.0).T


def through_a_reduction(d):
    return np.where(np.array([False, True]), np.log(d).prod(1) + np.max(1 / d, axis=1), 0.0)


def nested(d):
    return np.where(d > 0, np.where(d > 3.5, np.log(d), np.sqrt(d)), 2 * d)


def overwritten(d):
    y = np.log(d)
    y[0] = 0.0
    return y


def missing_data(d):
    target = np.array([[np.nan, np.nan], [1.0, 2.0]])
    return np.where(np.isnan(target), 0.0, (d - target) ** 4)


@all_modes
@pytest.mark.parametrize(
    "fn", [unit_vectors, through_movements, through_a_reduction, nested, overwritten, missing_data]
)
def test_a_singular_row_changes_nothing_for_the_others(fn, jit):
    def gradients(fn, first_row):
        def loss(found):
            return (np.sin(found[-1][0]) * (np.array([1.0, 2.0]) if found[1:] else 1)).sum()

        d = leaf([first_row, [3.0, 4.0]])
        return np.array([g.numpy() for (g,) in repeated_gradients([fn(d)], [d], 3, loss)])

    singular, regular = gradients(jit(fn), [0.0, 0.0]), gradients(fn, [0.7, 0.2])
    assert np.isfinite(singular).all()
    assert_close(singular[:, 1], regular[:, 1], 1e-10)


@all_modes
def test_a_selected_nan_is_never_taken_for_zero(jit):
    x = leaf([0.0, 0.0])
    (g,) = sj.grad(jit(lambda x: np.where(np.array([True, False]), 0 * np.sqrt(x), x))(x).sum(), [x])
    assert np.isnan(g[0].item()) and g[1].item() == 1


@all_modes
def test_a_use_outside_the_branch_is_not_masked(jit):
    def fn(x):
        root = np.sqrt(x)
        return np.where(x > 2, root, 0.0) + 3 * root + np.where(x > 2, 0.0, root * root)

    x = leaf([1.0, 4.0])
    first, second = elementwise_derivatives(jit(fn)(x), x, 2)
    assert_close(first, [2.5, 1.0])
    assert_close(second, [-0.75, -0.125])


@compiled_modes
def test_an_unused_result_leaves_the_mask_in_force(jit):
    x = leaf(0.0)
    masked, _ = jit(lambda x: (np.where(x > 0, root := np.sqrt(x), x), root))(x)
    assert derivatives(masked, x, 1) == [1]


@all_modes
def test_a_branch_that_is_never_selected(jit):
    def fn(x):
        positive = x > 0
        return np.where(positive, np.where(positive, x**3, np.log(x)), x)

    x = leaf(0.0)
    assert derivatives(jit(fn)(x), x, 2) == [1, 0]


def test_verify_gives_the_fix_where_a_mask_stops():
    def fn(x):
        return np.where(x[:, :1] > 0, np.log(x) @ np.ones((2, 2)), 0)

    with pytest.raises(sj.VerificationError, match=r"made by div, reached from .*test_unselected.*f\(np.where\(ok"):
        sj.verify(fn, (leaf([[0.0, 0.0], [1.0, 2.0]]),))


SELECTIONS = [
    lambda where, c, a, b: where(c, a, b),
    lambda where, c, a, b: where(c, 0.3, a * b),
    lambda where, c, a, b: where(c, np.exp(0.2 * a[0]), np.tanh(b)),
]
OTHER_STEPS = [
    lambda a, b: np.sin(a) * b.T,
    lambda a, b: a[[2, 0, 0]] / (2 + b * b),
    lambda a, b: a * np.sin(b).prod(1, keepdims=True),
    lambda a, b: np.concatenate([a[1:], b[:1]]) * b.detach(),
    lambda a, b: np.linalg.cholesky(a @ a.T + np.eye(3)) + np.cumprod(np.sin(b), 1),
]


@pytest.mark.parametrize(("seed", "backend"), [(0, "numpy"), (1, "numpy"), (2, "cpu")])
def test_masks_clear_no_gradient_at_regular_points(seed, backend):
    """Random programs, whose results feed each other, against the same with arithmetic in place of `where`."""
    draws = np.random.default_rng(seed).integers(1000, size=(4, 5)).tolist()

    def pick(items, draw):
        return items[draw % len(items)]

    def program(where, x):
        values, conditions = [x, np.cos(x)], [x > 0, x[0] > 0, np.array([[True], [False], [True]])]
        for step, operand, selection, condition, other in draws:
            values.append(pick(OTHER_STEPS, step)(values[-1], pick(values, operand)))
            branches = values[-1], pick(values, other)
            values.append(pick(SELECTIONS, selection)(where, pick(conditions, condition), *branches))
        return values[-1], values[2 + seed]

    def gradients(fn):
        x = leaf(normal(3, 3))
        results = list(fn(x))

        def loss(found):
            return (np.sin(found[-1][-1]) * results[(len(found) - 1) % 2]).sum()

        return np.stack(results + [g for (g,) in repeated_gradients(results, [x], 3, loss)])

    expected = gradients(lambda x: program(lambda c, a, b: c * a + ~c * b, x))
    selecting = partial(program, np.where)
    for fn in (selecting, on_hits(selecting, backend)):
        assert_close(gradients(fn), expected, 1e-9)
