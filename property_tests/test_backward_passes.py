"""A backward pass that runs as one stage gives the results and the errors of a walk, and frees the same nodes."""

from random import Random

import numpy as np
import pytest

import stagejit as sj
from property_tests.harness import BACKENDS, seeds
from stagejit.eager.passes.cache import PassCache, using_pass_cache
from stagejit.eager.passes.plan import Plan
from stagejit.errors import DerivativeOrderError, GradientError


class Cube(sj.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 0.1 * x**3

    @staticmethod
    def backward(ctx, g):
        return 0.3 * g * ctx.saved_tensors[0] ** 2


def chained(x, y):
    first = np.sin(x * y)
    return first, first * x


# Each maps two arrays with equally many rows of three to one or two more.
OPERATIONS = [
    lambda x, y: x * y,
    lambda x, y: x + y,
    lambda x, y: x - 0.5 * y,
    lambda x, y: np.tanh(x) / (2 + np.cos(y)),
    lambda x, y: x * y.mean(axis=0),
    lambda x, y: x @ (y.T @ y) / len(x),
    lambda x, y: np.where(x > 0, np.sqrt(x), y),
    lambda x, y: np.concatenate([x[1:], y[:1]]),
    lambda x, y: (x.reshape(-1) * y.reshape(-1)[::-1]).reshape(-1, 3),
    lambda x, y: x[np.arange(len(x)) // 2] * y.detach(),
    lambda x, y: x * np.tanh(x @ y.T).max(axis=1, keepdims=True),
    lambda x, y: x * np.linalg.eigvalsh(y.T @ y + np.diag([1.0, 2.0, 3.0]))[:1],
    lambda x, y: Cube.apply(np.tanh(x)) + y,
]
MODELS = [
    lambda x, y: np.tanh(x * y) + x,
    chained,
    lambda x, y: (np.exp(-x * x), np.sin(y)),  # its two parts are freed separately
    lambda x, y: np.where(y > 0, np.log(y), x * x),
    lambda x, y: (x, 2 * y),
    lambda x, y: sj.func.scan(lambda h, _: (np.sin(h * y), None), x, None, length=3)[0],
]


def run_script(seed, models, rows):
    """Makes random calls and passes, and gives what each pass gave or raised. The script depends on the seed alone."""
    rng, data = Random(seed), np.random.default_rng([seed, rows])
    leaves = [sj.tensor(data.uniform(-1, 1, (rows, 3)), requires_grad=True) for _ in range(3)]
    values, log = [*leaves, sj.tensor(data.uniform(-1, 1, (rows, 3)))], []

    def recent():
        return values[-1 - min(int(rng.expovariate(0.4)), len(values) - 1)]

    def differentiate():
        outputs = [recent() for _ in range(rng.choice([1, 1, 2]))]
        options = {"create_graph": rng.random() < 0.7, "retain_graph": rng.choice([None, None, True, False])}
        if rng.random() < 0.2:
            (outputs[0] * outputs[-1]).mean().backward(**options)
            return [x.grad for x in leaves]
        targets = [rng.choice([*leaves, rng.choice(values), recent()]) for _ in range(rng.choice([1, 2, 3]))]
        found = sj.grad(outputs, targets, [recent() for _ in outputs], allow_unused=rng.random() < 0.9, **options)
        values.extend(x for x in found if x is not None and x.requires_grad)
        return found

    def transform():
        model, x, y = rng.choice(models), recent(), recent()

        def penalty(x):
            slope = sj.func.grad(lambda x: (np.sin(last(model(x, y))) * x).sum())(x)
            return slope * slope

        return sj.func.jvp(penalty, (x,), (y,))

    def last(results):
        return results[-1] if isinstance(results, tuple) else results

    for _ in range(rng.randrange(10, 22)):
        if (choice := rng.random()) < 0.62:
            results = rng.choice(models if choice < 0.3 else OPERATIONS)(recent(), rng.choice(values))
            values.extend(results if isinstance(results, tuple) else [results])
            continue
        try:
            found = transform() if choice > 0.97 else differentiate()
            log += [None if x is None else (x.requires_grad, x.numpy().copy()) for x in found]
        except (GradientError, DerivativeOrderError) as error:
            log.append(repr(error))
    return log


def assert_same_log(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, tuple) and isinstance(got, tuple):
            assert got[0] == wanted[0]
            scale = 1 + np.abs(wanted[1][np.isfinite(wanted[1])]).max(initial=0)
            np.testing.assert_allclose(got[1], wanted[1], rtol=0, atol=1e-7 * scale, strict=True)
        else:
            assert got == wanted


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize(("backend", "count"), [(x, 16 if x == "numpy" else 2) for x in BACKENDS if x in "numpy cpu"])
def test_a_compiled_pass_equals_a_walk(backend, count, monkeypatch):
    symbols, run = [], Plan.run

    def counted_run(self, description, sizes):
        found = run(self, description, sizes)
        symbols.append(len(sizes))
        return found

    monkeypatch.setattr(Plan, "run", counted_run)
    models = [sj.compile(fn, nderivs=limit, backend=backend) for fn, limit in zip(MODELS, [2, 3, None, None, 1, 3])]
    for model in models:
        for rows in (20, 21):  # from here on, one trace serves all sizes
            model.graph_for(*[sj.tensor(np.ones((rows, 3)), requires_grad=True)] * 2)
    for seed in seeds(count):
        print(f"seed {seed}")
        # Passes are compiled as they come, or else as they repeat. Then some are walked after others were compiled.
        for cache, sizes in (PassCache(at_once=True), (4, 4)), (PassCache(), (4, 5, 7, 6, 9, 5, 8, 2, 11)):
            for rows in sizes:
                with using_pass_cache(False):
                    expected = run_script(seed, models, rows)
                with using_pass_cache(cache):
                    assert_same_log(run_script(seed, models, rows), expected)
    assert symbols.count(0) >= count
    assert any(symbols)
