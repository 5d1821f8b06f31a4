"""A backward pass that the tape leaves to the compiler still tells the program what the tape would have told it."""

import numpy as np
import pytest
from harness import assert_close, normal, on_hits

import stagejit as sj
from stagejit.eager import inner_gradients


def leaves(*arrays):
    return [x.detach().requires_grad_() for x in arrays]


def derivative(u, x, order):
    for _ in range(order):
        (u,) = sj.grad(u.sum(), [x], create_graph=True)
    return u


def test_a_parameter_that_the_fifth_derivative_has_lost_gets_no_gradient():
    def step(*arrays):
        x, a, b = leaves(*arrays)
        derivative(a * np.sin(x) + b * x * x * x * x, x, 5).sum().backward()
        return a.grad, b.grad

    by_a, by_b = on_hits(step, "numpy")(sj.tensor(normal(70)), sj.tensor(0.5), sj.tensor(2.0))
    assert_close(by_a, np.cos(normal(70)).sum())
    assert by_b is None


@pytest.mark.parametrize(
    "formula",
    [
        "x * x * x * x * x",
        "b * x * x * x * x * x",
        "sin(x) + b * x * x * x * x",
        "sin(x) + sin(b) * x * x * x * x",
        "sin(x) + b * x * x * x * x * x",
        "sin(x) + b * floor(sin(x)) * x * x * x * x",
        "sin(floor(x)) * x * x * x * x * x",
        "sin(x) + abs(b * x) * x * x * x",
        "sin(x) * b.detach() + b",
        "x**7 * b",
        "b / (3 + x)",
        "x / b + exp(x)",
        "(3 + x) ** b",
    ],
)
def test_python_sees_the_same_structure_as_it_does_eagerly(formula):
    def structure(*arrays):
        x, b = leaves(*arrays)
        u, seen = eval(formula, {**vars(np), "x": x, "b": b}), []
        while len(seen) < 6 and u is not None and u.requires_grad:
            u, by_b = sj.grad(u.sum(), [x, b], create_graph=True, allow_unused=True)
            seen.append([each if each is None else each.requires_grad for each in (u, by_b)])
        return seen, derivative(np.sin(x), x, 2)

    x, b = sj.tensor(normal(70) / 2), sj.tensor(0.5)
    assert on_hits(structure, "numpy")(x, b)[0] == structure(x, b)[0]


def test_a_gradient_beside_a_deferred_one_may_be_constant():
    def fn(points):
        x, y = leaves(points, points)
        fifth = derivative(np.sin(x), x, 5)
        return fifth, derivative(fifth + 2 * y, y, 1).requires_grad

    fifth, requires_grad = on_hits(fn, "numpy")(sj.tensor(normal(70)))
    assert_close(fifth, np.cos(normal(70)))
    assert requires_grad is False


@pytest.mark.parametrize("by_transform", [False, True])
def test_a_training_step_of_high_order_is_traced_once_and_never_runs_its_last_passes(by_transform, monkeypatch):
    def loss(params, *points):
        x, t = leaves(*points)
        first, second, bias = params
        u = x * (1 - x) * (np.tanh(np.concatenate([x, t], 1) @ first) @ second) + bias
        residual = derivative(u, t, 1) + u * derivative(derivative(u, x, 6), t, 1)
        return (residual**2).mean() + (u**2).mean()

    def step(params, x, t):
        return (
            sj.func.grad(loss)(params, x, t) if by_transform else sj.grad(loss(params := leaves(*params), x, t), params)
        )

    passes, backpropagate = [], inner_gradients.backpropagate
    monkeypatch.setattr(inner_gradients, "backpropagate", lambda *args: passes.append(1) or backpropagate(*args))
    params = [sj.tensor(normal(*shape)) for shape in [(2, 8), (8, 1), (1,)]]
    sj.compile(step, backend="numpy")(params, sj.tensor(normal(70, 1)), sj.tensor(normal(70, 1, seed=1)))
    assert len(passes) == 1 + 4
