"""Helpers that the example-based tests share."""

import os
import re
from contextlib import contextmanager

import numpy as np
import pytest

import stagejit as sj
from stagejit.testing.gradients import repeated_gradients

BACKENDS = tuple(os.environ.get("STAGEJIT_TEST_BACKENDS", "numpy,cpu").split(","))


@contextmanager
def hit(compiled, calls=1):
    """The block must be served from the cache by a back end, or a fallback to eager would pass for compiled."""
    hits, misses, before = compiled.hits, compiled.misses, sj.counters().native_calls
    yield
    assert (compiled.hits - hits, compiled.misses - misses) == (calls, 0)
    assert sj.counters().native_calls >= before + calls


def on_hits(fn, backend, **options):
    """`fn` compiled, with every call checked to be a hit. The compiled function is its `.compiled`."""
    compiled = sj.compile(fn, backend=backend, **options)

    def call(*args):
        if not compiled.has_trace_for(*args):
            compiled.graph_for(*args)  # traces without running, so an update in place happens once
        with hit(compiled):
            return compiled(*args)

    call.compiled = compiled
    return call


def eagerly(fn, **_options):
    return fn


# Each gives the test a `jit(fn, **options)`, or the name of a back end.
_JITS = [pytest.param(lambda fn, name=name, **options: on_hits(fn, name, **options), id=name) for name in BACKENDS]
compiled_modes = pytest.mark.parametrize("jit", _JITS)
all_modes = pytest.mark.parametrize("jit", [pytest.param(eagerly, id="eager"), *_JITS])
backends = pytest.mark.parametrize("backend", BACKENDS)


def leaf(data, dtype=float):
    return sj.tensor(data, dtype, requires_grad=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def array(value):
    return value.numpy() if isinstance(value, sj.Tensor) else np.asarray(value)


def assert_close(actual, expected, tolerance=1e-12):
    actual, expected = array(actual), array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same(actual, expected):
    """Equal in nesting, dtype and shape, and in value to within rounding."""
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
        return
    actual, expected = array(actual), array(expected)
    assert actual.dtype == expected.dtype
    if expected.dtype.kind == "f":
        assert_close(actual, expected, 50 * float(np.finfo(expected.dtype).eps))
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def elementwise_derivatives(y, x, order):
    """The first `order` derivatives of a `y` whose elements each depend on one element of `x`."""
    return [g for (g,) in repeated_gradients([y], [x], order, lambda found: found[-1][0].sum())]


def derivatives(y, x, order):
    """The first `order` derivatives of a scalar `y` by a scalar `x`, as numbers."""
    return [g.item() for (g,) in repeated_gradients([y], [x], order, lambda found: found[-1][0])]


def weighted_sum(outputs, seed=0):
    """A scalar that depends differently on every element."""
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    return sum((x * normal(*x.shape, seed=seed + i).astype(x.dtype)).sum() for i, x in enumerate(outputs))


def gradient_tower(fn, tensors, order):
    """A scalar of `fn(*tensors)`, its gradients, those of a scalar of these, and so on.

    Gives the scalar and the gradients at each order. The sine keeps a linear function's from vanishing.
    """
    outputs, losses = fn(*tensors), []

    def loss(found):
        terms = found[-1] if losses else [np.sin(x) for x in found[0]]
        losses.append(weighted_sum(terms, seed=100 * len(losses)))
        return losses[-1]

    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    gradients = repeated_gradients(outputs, [x for x in tensors if x.requires_grad], order, loss)
    return [(total.item(), [x.numpy() for x in each]) for total, each in zip(losses, gradients)]


def as_tensors(arrays):
    return [sj.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]


def assert_gradients_match_differences(fn, arrays, order=3):
    """Checks each order against central differences of the one below, for each float64 input in turn."""
    tower = gradient_tower(fn, as_tensors(arrays), order)
    floats = [position for position, x in enumerate(arrays) if x.dtype.kind == "f"]
    for index, position in enumerate(floats):
        direction, step = normal(*arrays[position].shape, seed=7 + position), 1e-6

        def moved(distance, position=position, direction=direction):
            shifted = [x + distance * direction if i == position else x for i, x in enumerate(arrays)]
            return gradient_tower(fn, as_tensors(shifted), order)

        for level, ((_, gradients), (above, _), (below, _)) in enumerate(zip(tower, moved(step), moved(-step))):
            terms = gradients[index] * direction
            slack = 1e-6 * (1 + np.abs(terms).sum() + abs(above))
            assert terms.sum() == pytest.approx((above - below) / (2 * step), abs=slack), (level + 1, position)


def assert_towers_close(actual, expected, tolerance=1e-10):
    for order, ((loss, gradients), (expected_loss, wanted)) in enumerate(zip(actual, expected, strict=True)):
        scale = 1 + max(np.abs(x).max(initial=0) for x in wanted)
        assert loss == pytest.approx(expected_loss, rel=tolerance, abs=10 * tolerance * scale), order
        for gradient, other in zip(gradients, wanted, strict=True):
            assert gradient.shape == other.shape
            np.testing.assert_allclose(gradient, other, rtol=0, atol=tolerance * scale, err_msg=f"order {order + 1}")


def stages(listing):
    """The text of each stage of a listing."""
    return re.split(r"^stage \d+\n", str(listing), flags=re.MULTILINE)[1:]


def operations(text):
    return re.findall(r" = (\w+)\(", str(text))


def field(stage, name):
    """The values on a stage's line `inputs`, `captured`, `saved` or `outputs`."""
    line = re.search(rf"^ *{name}: (.*)$", stage, re.MULTILINE)[1]
    return re.findall(r"(?<!from )%\d+", line)
