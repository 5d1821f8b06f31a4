"""`sj.verify` checks the gradients that a function takes inside itself, even with `nderivs=0`."""

import re

import numpy as np
import pytest
from primitive_cases import applying, cases, differentiable, operands_of

import stagejit as sj
from stagejit import func, nn
from stagejit.eager import tape
from stagejit.ir.primitive import Rules
from stagejit.ops.arithmetic import mul
from stagejit.ops.tangent_masks import Tangent
from stagejit.ops.transcendental import sin

INNER = (0, "inner gradients")
RNG = sj.random.default_rng(0)


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def verified(fn, *args, nderivs=0):
    return sj.verify(sj.compile(fn, nderivs=nderivs, backend="numpy"), args)


def failure(fn, *args, nderivs=0):
    with pytest.raises(sj.VerificationError) as caught:
        verified(fn, *args, nderivs=nderivs)
    return str(caught.value)


def exp_wrong_at(order, traceable=False):
    """exp, whose derivative of this order is 1% too large where its input is above 1."""

    class Exp(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return np.exp(x)

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            if order == 1:
                return g * np.exp(x) * np.where(x > 1, 1.01, 1).astype(x.dtype)
            return g * exp_wrong_at(order - 1, traceable)(x)

    return (sj.traceable(Exp) if traceable else Exp).apply


def nested(fn, depth, create_graph=True):
    def derivative(x):
        y = fn(x := x.detach().requires_grad_())
        for level in range(depth):
            (y,) = sj.grad(y.sum(), [x], create_graph=create_graph or level < depth - 1)
        return y

    return derivative


def by_backward(fn):
    def gradient(x):
        fn(x := x.detach().requires_grad_()).sum().backward()
        return x.grad

    return gradient


def summed(fn):
    return lambda x: fn(x).sum()


ONE_ABOVE = np.array([0.3, -0.4, 1.7, 0.6])

# Each takes a derivative of an elementwise function, and is listed with the order of that derivative.
WAYS = {
    "grad": (1, lambda f: nested(f, 1, create_graph=False)),
    "backward": (1, by_backward),
    "func.grad": (1, lambda f: func.grad(summed(f))),
    "vjp": (1, lambda f: lambda x: func.vjp(f, x)[1](x)),
    "jvp": (1, lambda f: lambda x: func.jvp(f, (x,), (x,))),
    "jacobian": (1, func.jacobian),
    "vmap of grad": (1, lambda f: func.vmap(func.grad(f))),
    "grad of vmap": (1, lambda f: func.grad(summed(func.vmap(f)))),
    "two vmaps": (1, lambda f: lambda x: func.vmap(func.vmap(func.grad(f)))(x.reshape(2, 2))),
    "by a shared value": (1, lambda f: lambda x: func.vmap(lambda a: func.grad(lambda w: f(w * a))(x[2] / 1.7))(x)),
    "hessian": (2, lambda f: func.hessian(summed(f))),
    "hvp": (2, lambda f: lambda x: func.hvp(summed(f))(x, x)),
    "jvp of jvp": (2, lambda f: lambda x: func.jvp(lambda y: func.jvp(f, (y,), (x,))[1], (x,), (x,))),
    "vmap of hessian": (2, lambda f: lambda x: func.vmap(func.hessian(summed(f)))(x.reshape(2, 2))),
    "jacfwd": (1, func.jacfwd),
    "laplacian": (2, lambda f: lambda x: func.vmap(func.laplacian(summed(f)))(x.reshape(2, 2))),
    "jet": (2, lambda f: lambda x: func.jet(f, (x,), ((x, x),))),
    "fourth": (4, lambda f: nested(f, 4)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("way", WAYS)
def test_a_wrong_backward_is_named_and_a_right_one_passes(way, dtype):
    (order, derivative), x = WAYS[way], ONE_ABOVE.astype(dtype)
    report = verified(derivative(exp_wrong_at(order + 1)), x)
    assert report.made[INNER] >= 2 * order and not report.skipped[INNER]
    message = failure(derivative(exp_wrong_at(order)), x)
    assert re.search(r"stage 0: the inner gradient by .* differs from finite differences", message)
    assert ("Exp.backward is not" if order == 1 else "derivative of Exp.backward is wrong") in message


@pytest.mark.parametrize("traceable", [False, True])
@pytest.mark.parametrize("nderivs", [0, 1])
def test_the_message_has_the_line_the_input_the_element_and_both_slopes(traceable, nderivs):
    def step(x):
        return sj.grad(exp_wrong_at(1, traceable)(x).sum(), [x], create_graph=True)

    message = failure(step, sj.tensor(ONE_ABOVE, requires_grad=True), nderivs=nderivs)
    assert f"by args[0] that is taken at {__file__}:{step.__code__.co_firstlineno + 1} differs" in message
    claimed, measured = re.search(r"element \[2\]: .* give (\S+), finite differences (\S+) ", message).groups()
    assert float(claimed) / float(measured) == pytest.approx(1.01)


def training_step(activation, dtype, optimiser=sj.optim.Adam):
    """Two optimiser steps on a residual that holds a second derivative, with dropout and random points."""
    sj.random.seed(0)
    first, last, dropout = nn.Linear(2, 5, dtype=dtype), nn.Linear(5, 1, dtype=dtype), nn.Dropout(0.2)
    optimizer = optimiser([*first.parameters(), *last.parameters()], lr=0.1)

    def step(x):
        for _ in range(2):
            optimizer.zero_grad()
            points = (x + RNG.standard_normal(x.shape, dtype)).requires_grad_()
            u = last(dropout(activation(first(points))))
            (slope,) = sj.grad(u.sum(), [points], create_graph=True)
            (bend,) = sj.grad(slope[:, 0].sum(), [points], create_graph=True)
            loss = ((bend[:, 0] + u[:, 0] - 1) ** 2).mean()
            loss.backward()
            optimizer.step()
        return loss.detach()

    return step, normal(6, 2, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", [np.tanh, lambda h: np.maximum(h, 0) ** 3, exp_wrong_at(4)])
def test_a_whole_training_step_passes(activation, dtype):
    report = verified(*training_step(activation, dtype))
    assert report.made[INNER] >= 2 * 2 * (2 + 4)  # points, steps, and gradients by the inputs and the weights
    assert re.search(r"inner gradients against finite differences: \d+ made, 0 skipped", str(report))


def test_a_mistake_that_only_the_last_backward_pass_meets_names_a_weight():
    message = failure(*training_step(exp_wrong_at(3), np.float32))
    assert re.search(r"by captured \S*(weight|bias) that .* derivative of Exp.backward", message)


def test_a_wrong_primitive_rule_is_named(monkeypatch):
    (rule,) = sin.derivative.rules
    wrong = Rules(lambda ap, g, _out, x: ap(mul, rule(ap, g, _out, x), 1.001))
    monkeypatch.setattr(sin.derivative, "pull_back", wrong.pull_back)
    assert "The derivative rule of sin is wrong" in failure(by_backward(lambda x: np.tanh(np.sin(x) * x)), normal(3))


def test_a_wrong_forward_rule_is_named(monkeypatch):
    def too_large(ap, primitive, *args):
        found = push_series(ap, primitive, *args)
        if primitive is sin and len(series := list(found[0])) >= order:
            series[order - 1] = Tangent(ap(mul, series[order - 1].value, 1.001))
            return [series]
        return found

    def derivatives(x):
        return func.jet(lambda x: np.tanh(np.sin(x) * x), (x,), ([x] * 3,))

    push_series = tape.push_series
    monkeypatch.setattr(tape, "push_series", too_large)
    for order in (1, 2, 3):  # noqa: B007 - `too_large` reads it
        assert "The forward rule of sin is wrong" in failure(derivatives, normal(3))
    order = 4
    assert verified(derivatives, normal(3)).made[INNER] == 2


def test_a_backward_that_leaves_the_tape_is_caught_by_the_second_gradient():
    class Cube(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * 3 * x * x.detach()

    assert verified(nested(Cube.apply, 1), normal(3)).made[INNER]
    assert "derivative of Cube.backward" in failure(nested(Cube.apply, 2), normal(3))


def test_a_mistake_that_zero_inputs_hide_is_caught_on_perturbed_ones():
    class Square(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    assert "Square.backward is not" in failure(by_backward(Square.apply), np.zeros(3))


def stopped_inner_gradient(x):
    (slope,) = sj.grad(np.sin(x).sum(), [x])
    return slope * x**3


def written_under_no_grad(x):
    y = x * x
    before = np.sin(y)
    with sj.no_grad():
        y *= 2
    return before * np.cos(y)


def by_an_intermediate_too(x):
    h = np.sin(x)
    by_x, by_h = sj.grad((h * h * x).sum(), [x, h], create_graph=True)
    return by_x * by_h


def with_a_reused_buffer(x):
    buffer = np.ones(4)
    y = np.sin(x * buffer)
    buffer *= 3
    return y * buffer


def symmetric(x):
    return np.outer(x, np.cos(x)) + np.outer(np.cos(x), x) + np.diag([9.0, 12.0, 15.0, 18.0]).astype(x.dtype)


CORRECT = {
    "detach": lambda x: np.sin(x * x.detach()),
    "straight through": lambda x: np.sin(x + (np.round(x) - x).detach()),
    "create_graph=False": stopped_inner_gradient,
    "write under no_grad": written_under_no_grad,
    "two targets": by_an_intermediate_too,
    "reused buffer": with_a_reused_buffer,
    "kinks": lambda x: np.where(x > 0, x**2, abs(x)) * x.max() + np.maximum(x, 0) ** 3 + np.floor(x) * np.sort(x),
    "discarded branch": lambda x: np.where(x > 0, np.sqrt(x), x**3),
    "cancelling": lambda x: np.sin(x) ** 2 + np.cos(x) ** 2,
    "tiny": lambda x: 1 + 1e-20 * np.sin(x),
    "cast": lambda x: np.sin(x.astype(np.float32)),
    "draw": lambda x: np.sin(x * RNG.standard_normal(4, x.dtype)),
    "linear algebra": lambda x: np.linalg.solve(symmetric(x), x) * np.linalg.eigvalsh(symmetric(x)) * np.linalg.norm(x),
    "vmap": lambda x: func.vmap(lambda row: written_under_no_grad(row) * row.detach())(x.reshape(2, 2)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs_pass(name, dtype):
    assert verified(nested(CORRECT[name], 3), normal(4, dtype=dtype)).made[INNER] >= 3


@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs_pass_in_forward_mode(name):
    def derivatives(x):
        return func.jet(CORRECT[name], (x,), ([x] * 3,)), func.vmap(func.jacfwd(CORRECT[name]), randomness="same")(
            x[None]
        )

    assert verified(derivatives, normal(4)).made[INNER] >= 2


def test_an_inner_gradient_through_eigenvectors_can_be_differentiated():
    gradient = func.grad(lambda x: (np.linalg.eigh(symmetric(x))[1] ** 4).sum())
    report = verified(gradient, sj.tensor(normal(4), requires_grad=True), nderivs=2)
    assert report.made[INNER] and report.made[1, "finite differences"] and report.made[2, "finite differences"]


@cases(differentiable)
def test_no_primitive_raises_an_alarm(primitive, example):
    def second_derivative(*operands):
        floats = [x.requires_grad_() for x in operands if x.dtype.kind == "f"]
        ends = [applying(primitive, example)(*operands)]
        for _ in range(2):
            if ends := [x for x in ends if x is not None and x.requires_grad]:
                ends = sj.grad(sum(np.sin(x).sum() for x in ends), floats, create_graph=True, allow_unused=True)
        return [*ends, *operands]

    verified(second_derivative, *map(sj.tensor, operands_of(example, np.float64)))


@pytest.mark.parametrize("kinked", [abs, lambda x: np.maximum(x, 0), np.linalg.norm, lambda x: x.max()])
def test_a_gradient_on_a_kink_raises_no_alarm(kinked):
    report = verified(by_backward(kinked), np.zeros(3))
    assert report.made[INNER] + report.skipped[INNER] == 2


def test_a_function_that_refuses_shifted_inputs_is_skipped():
    class Entropy(sj.Function):
        @staticmethod
        def forward(ctx, p):
            if abs(float(p.sum()) - 1) > 1e-12:
                raise ValueError("not a distribution")
            ctx.save_for_backward(p)
            return -(p * np.log(p)).sum()

        @staticmethod
        def backward(ctx, g):
            return -g * (np.log(ctx.saved_tensors[0]) + 1)

    report = verified(by_backward(Entropy.apply), np.array([0.25, 0.75]))
    assert (report.made[INNER], report.skipped[INNER]) == (0, 1)


def test_a_function_without_inner_gradients_reports_none():
    assert "inner" not in str(verified(lambda x: np.sin(x), normal(3)))


@pytest.mark.parametrize("backward", [np.negative, lambda g: np.clip(g, -0.1, 0.1)], ids=["reversed", "clipped"])
def test_a_backward_that_is_meant_to_differ_passes_without_the_check(backward):
    class Altered(sj.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, g):
            return backward(g)

    step = func.grad(lambda x: (Altered.apply(x) ** 2).sum())
    assert "pass inner_gradients=False" in failure(step, ONE_ABOVE)
    report = sj.verify(step, ONE_ABOVE, nderivs=0, inner_gradients=False)
    assert report.made[0, "eager"] and not report.made[INNER]
