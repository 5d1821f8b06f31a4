"""The choice of mode never changes a result: nested inner gradients, compiled, equal the eager tape's.

Forward mode is taken wherever it is valid here, whatever it costs, so that small programs reach it.
"""

import math
from collections import Counter
from random import Random

import numpy as np
import pytest
from hypothesis import given

import stagejit as sj
from property_tests.harness import eager, examples, seeds, whole
from stagejit.stages.modes import choice, forward
from stagejit.testing import programs
from stagejit.testing.program import assert_agree

ROWS, COLUMNS = 70, 3  # too many rows for each element to count as a column


@pytest.fixture(autouse=True, params=["all forward", "last in reverse"])
def forward_wherever_valid(request, monkeypatch):
    """The compiler has two candidates, which differ in how they take the gradient of a function of derivatives."""
    if request.param == "all forward":
        monkeypatch.setattr(forward._Formulator, "_holds_derivatives", lambda *_: False)
    monkeypatch.setattr(choice, "_WORTHWHILE", math.inf)
    monkeypatch.setattr(choice, "_BUDGET", 1e6)
    monkeypatch.setattr(choice, "_SPARE_NODES", 2000)


@sj.traceable
class Doubled(sj.Function):
    """A backward that is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return np.sin(x)

    @staticmethod
    def backward(ctx, g):
        return 2 * g * np.cos(ctx.saved_tensors[0])


def slow_sin(x):
    """For sums and gradients, which can be huge. Their plain sine would magnify a rounding error into a failure."""
    return np.sin(np.arcsinh(x))


# Each takes two arrays of ROWS by COLUMNS, and a matrix of weights.
ROW_STEPS = [
    lambda a, b, w: np.tanh(a @ w),
    lambda a, b, w: np.sin(a @ w + 0.3) * b,
    lambda a, b, w: a + np.exp(-(b * b)),
    lambda a, b, w: a / (2 + b * b),
    lambda a, b, w: np.sqrt(1 + a**2) * w[0],
    lambda a, b, w: a[:, :1] * (1 - b[:, 1:2]) * np.cos(a),
    lambda a, b, w: np.concatenate([np.sin(a[:, :1]), b[:, :2] ** 3], 1),
    lambda a, b, w: np.sin(w @ a.T).T + b[:, [2, 0, 0]],
    lambda a, b, w: np.tanh(a[:, :, None] * b[:, None, :]).sum(1),
    lambda a, b, w: np.sin(a.reshape(-1) * 2).reshape(a.shape) - np.cumsum(b, 1),
    lambda a, b, w: sj.special.softmax(a, 1) + np.log1p(b * b),
    lambda a, b, w: np.sin(a).prod(1, keepdims=True) + b.max(1, keepdims=True) * a,
    lambda a, b, w: np.linalg.solve(4 * np.eye(3) + np.sin(a)[:, None] * w, np.cos(b)[..., None])[..., 0],
    lambda a, b, w: (2 + np.sin(a)) ** np.tanh(b),
    lambda a, b, w: np.tanh(a[:, None] @ (w * b[:, None]))[:, 0],
    # Stopped gradients, kinks and masks.
    lambda a, b, w: np.sin(a) * b.detach(),
    lambda a, b, w: np.maximum(a, b) ** 2 + abs(a) ** 3,
    lambda a, b, w: np.sqrt(np.maximum(a, 0)) + b,
    lambda a, b, w: np.where(a > 0, np.log(a) * a, np.sin(b)),
    lambda a, b, w: np.exp(-((1 / np.maximum(a, 0)) ** 2)) * np.floor(b),
    lambda a, b, w: np.sqrt((np.maximum(abs(a) - 0.8, 0) ** 2).sum(1, keepdims=True)) + np.clip(b, -0.5, 0.5),
]
OTHER_STEPS = [
    lambda a, b, w: np.tanh(a - a.mean(0)),
    lambda a, b, w: a * b[::-1],
    lambda a, b, w: slow_sin(a @ (b.T @ b) / ROWS),
    lambda a, b, w: np.roll(np.sin(a), 1, 0) - b[:1],
    lambda a, b, w: Doubled.apply(a) * b,
    lambda a, b, w: np.linalg.norm(a, axis=1, keepdims=True) * b,
]
# Each gives an output and its cotangent, from such an array and the points.
SEEDS = [
    lambda u, x: (u[:, 0].sum(), None),
    lambda u, x: (u[:, 1].sum(), None),
    lambda u, x: (u[:, 2:], np.ones_like(u[:, 2:].detach())),
    lambda u, x: (u.mean(), None),
    lambda u, x: (u[:3, 0].sum() - 2 * u[3:, 1].sum(), None),
    lambda u, x: (u, np.sin(x)),
    lambda u, x: (u, np.cos(x.detach())),
    lambda u, x: (slow_sin(u.sum()), None),
]
# Each combines a gradient with the array that it is of.
USES = [
    lambda g, u, x: g,
    lambda g, u, x: g,
    lambda g, u, x: g[:, ::-1] * np.array([1.0, -2.0, 0.5]),
    lambda g, u, x: np.stack([g[:, 0] + g[:, 1], g[:, 2] - u[:, 0], -g[:, 1] / 4], 1),
    lambda g, u, x: g * np.cos(x) + u,
    lambda g, u, x: np.tile(((1 + x * x) * g).sum(1, keepdims=True), 3),
    lambda g, u, x: slow_sin(g) * u,
    lambda g, u, x: (g * x).detach() * u + g[:, ::-1],
    lambda g, u, x: np.where(x > 0, g / x, 1.0),
]


def random_step(seed):
    """A training step that differentiates a random network by its inputs, to a random depth."""
    rng = Random(seed)
    steps = [(rng.choice(OTHER_STEPS if rng.random() < 0.1 else ROW_STEPS), rng.random()) for _ in range(3)]
    passes = [(rng.choice(SEEDS), rng.choice(USES), rng.random(), rng.random() < 0.9) for _ in range(rng.randint(2, 3))]
    has_separate_columns, is_whole = rng.random() < 0.3, rng.random() < 0.7

    def residual(points, w):
        parts = np.split(points, COLUMNS, 1) if has_separate_columns else [points]
        leaves = [x.detach().requires_grad_() for x in parts]
        values = [x := np.concatenate(leaves, 1) if has_separate_columns else leaves[0]]
        for step, draw in steps:
            values.append(step(values[-1], values[int(draw * len(values))], w))
        fields = [values[-1] + np.sin(x @ w)]
        for seeded, use, draw, create_graph in passes:
            u = fields[-1 if draw < 0.8 else 0]
            output, cotangent = seeded(u + np.sin(x) if not u.requires_grad else u, x)
            found = sj.grad(output, leaves, cotangent, retain_graph=True, create_graph=create_graph, allow_unused=True)
            columns = [np.zeros(leaf.shape) if g is None else g for g, leaf in zip(found, leaves)]
            fields.append(use(np.concatenate(columns, 1) + 0 * x.detach(), u, x))
        return sum(fields)

    def step(fn, points, w):
        w = w.detach().requires_grad_()
        result = fn(points, w)
        return result.detach(), sj.grad(slow_sin(result).mean(), [w])[0]

    def compiled(backend):
        if is_whole:
            return (whole_step := sj.compile(lambda *xs: step(residual, *xs), backend=backend)), whole_step
        return (inner := sj.compile(residual, backend=backend)), lambda *xs: step(inner, *xs)

    return (lambda *xs: step(residual, *xs)), compiled


def test_nested_inner_gradients_equal_eager_in_both_modes():
    modes = Counter()
    for count, seed in enumerate(seeds(40)):
        eager_step, compiled = random_step(seed)
        function, step = compiled("numpy" if count % 10 else "cpu")
        rng = np.random.default_rng(seed)
        first, second = ([sj.tensor(rng.normal(size=(n, COLUMNS)) / 2) for n in (ROWS, COLUMNS)] for _ in range(2))
        with np.errstate(all="ignore"):
            step(*first)
            with sj.testing.assert_compiled(function):
                actual = step(*second)
            expected = eager_step(*second)
        for found, wanted in zip(actual, expected):
            is_number = np.isfinite(wanted.numpy())
            scale = 1 + np.abs(wanted.numpy()[is_number]).max(initial=0)
            np.testing.assert_allclose(
                found.numpy()[is_number], wanted.numpy()[is_number], 1e-6, 1e-9 * scale, err_msg=seed
            )
        info = function.jit_debug_info()
        modes.update(mode for mode in ("forward mode", "mixes rows", "sj.Function", "singular points") if mode in info)
    assert modes["forward mode"] >= 20 and min(modes["sj.Function"], modes["singular points"], modes["mixes rows"]) > 0


@examples(20)
@given(programs())
def test_any_program_equals_eager_when_taken_forward(program):
    assert_agree(program, whole(program, backend="numpy")(), eager(program))
