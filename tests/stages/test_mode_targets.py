"""Unusual targets and couplings of rows, where the graph's dependence on a target could differ from the tape's.

Forward mode is taken wherever it is valid here, whatever it costs. The eager tape is the oracle.
"""

import math

import numpy as np
import pytest
from harness import normal, on_hits

import stagejit as sj
from stagejit.stages.modes import choice, forward


@pytest.fixture(autouse=True, params=["all forward", "last in reverse"])
def forward_wherever_valid(request, monkeypatch):
    """The compiler has two candidates, which differ in how they take the gradient of a function of derivatives."""
    if request.param == "all forward":
        monkeypatch.setattr(forward._Formulator, "_holds_derivatives", lambda *_: False)
    monkeypatch.setattr(choice, "_WORTHWHILE", math.inf)
    monkeypatch.setattr(choice, "_BUDGET", 1e6)


def by(u, *targets):
    for target in targets:
        (u,) = sj.grad(u.sum(), [target], create_graph=True)
    return u


def assert_equals_eager(fn, points):
    def from_leaf(x):
        return fn(x.copy().requires_grad_())

    compiled, x = on_hits(from_leaf, "numpy"), sj.tensor(points)
    with np.errstate(all="ignore"):
        for found, expected in zip(compiled(x), from_leaf(x), strict=True):
            np.testing.assert_allclose(found.detach().numpy(), expected.detach().numpy(), 1e-9, 1e-11, equal_nan=False)


def closure_over_the_outer_argument(x):
    return [sj.func.grad(lambda x: (x * sj.func.grad(lambda y: np.sin(x * y + y).sum())(x)).sum())(x.detach())]


def two_leaves_of_one_value(x):
    a, b = (x.detach().requires_grad_() for _ in range(2))
    return [by(np.sin(a * b), a, a), by(np.sin(a) * b, a, b)]


def result_that_its_rule_reads(x):
    h = np.exp(x)
    u = np.sin(h) * np.cos(x)
    return [by(u, x, h), by(u, h, x), by(u, x, x, h)]


def target_downstream_of_another(x):
    h = x * x
    u = np.sin(h) * np.cos(x)
    return [by(u, x, h), by(u, h, x), by(u, h, h), by(u, x, x, h)]


def target_made_of_derivatives(x):
    h = 2 * by(np.sin(x) * x[:, ::-1], x)
    return [by(h[:, 0], h), by(h[:, 0], x), by(h * h, h, h)]


def target_updated_in_place(x):
    u = np.sin(x)
    with sj.no_grad():
        x *= 2
    return [by(u * np.cos(x), x, x)]


def detached_derivative(x):
    slope = by(np.sin(x), x)
    return [by(slope.detach() + 2 * slope, x)]


def examples_that_share_a_target(x):
    return [sj.func.vmap(lambda scale: by(np.sin(scale * x), x, x))(x.detach()[:, 0])]


@pytest.mark.parametrize(
    "fn",
    [
        closure_over_the_outer_argument,
        two_leaves_of_one_value,
        result_that_its_rule_reads,
        target_downstream_of_another,
        target_made_of_derivatives,
        target_updated_in_place,
        detached_derivative,
        examples_that_share_a_target,
    ],
)
def test_a_gradient_counts_exactly_the_uses_that_the_tape_does(fn):
    assert_equals_eager(fn, normal(3, 3))


COUPLINGS = {
    "transpose": lambda x: x * x.T,
    "gather": lambda x: x[[2, 0, 0]],
    "shift": lambda x: np.pad(x, ((1, 0), (0, 0)))[:3],
    "outer": lambda x: x[:, :1] * x[:, 0],
    "product": lambda x: normal(3, 3) @ x,
    "cumsum": lambda x: np.cumsum(x, 0),
}


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_rows_are_not_confused_with_as_many_columns(coupling):
    assert_equals_eager(lambda x: [by(by(np.sin(COUPLINGS[coupling](x)) * x, x)[:, 0] * [1, 2, 4], x)], normal(3, 3))


@pytest.mark.parametrize("first_column", [np.nan, 1000.0])
def test_a_column_that_is_not_finite_does_not_spoil_the_derivatives_by_the_others(first_column):
    def fn(x):
        slopes = by(np.exp(x).sum(1) + np.cos(x[:, 1] * x[:, 2]), x)
        return slopes[:, 1], by(slopes[:, 1], x)[:, 1] + by(slopes[:, 2], x)[:, 2]

    assert_equals_eager(fn, np.where([True, False, False], first_column, normal(70, 3)))


def test_a_derivative_that_has_lost_a_parameter_keeps_the_tapes_gradient_of_zeros():
    def fn(x, scale):
        x = x.detach().requires_grad_()
        slopes = by(np.sin(x[:, 0]) + scale * np.sin(x[:, 1]), x)
        return by(slopes[:, 0], x)[:, 0]

    scale = sj.tensor(2.0, requires_grad=True)
    assert sj.grad(on_hits(fn, "numpy")(sj.tensor(normal(70, 3)), scale).sum(), [scale])[0].item() == 0
