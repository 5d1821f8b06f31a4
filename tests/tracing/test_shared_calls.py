"""A compiled function that another calls many times is compiled once, and behaves as if it were inlined."""

import numpy as np
import pytest
from harness import assert_close, assert_same, backends, leaf, normal, on_hits

import stagejit as sj
from stagejit.tracing import shared_calls


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    for name, value in {"_INLINED_CALLS": 2, "_INLINED_NODES": 0, "_FEWEST_NODES": 0}.items():
        monkeypatch.setattr(shared_calls, name, value)


def bodies(compiled):
    (replay,) = compiled._cache.replays()
    return [node.attrs["body"] for node in replay.traced.graph.nodes if node.primitive.name == "scan"]


def leapfrog(q, p, w, time):
    p = p - 0.1 * np.sin(w @ q + time)
    return q + 0.1 * p, p


def simulation(step, count=8):
    def run(q, p, w):
        for index in range(count):
            q, p = step(q, p, w, 0.1 * index)
        return q, p

    return run


def arguments():
    return leaf(normal(3)), leaf(normal(3, seed=1)), leaf(normal(3, 3))


@backends
def test_the_number_of_bodies_does_not_grow_with_the_calls(backend):
    def penalised(step, count):
        def run(q, p, w):
            (slope,) = sj.grad(np.prod(simulation(step, count)(q, p, w)[0]), [q], create_graph=True)
            return sj.grad((slope**2).sum(), [w])

        return run

    counts = []
    for count in (8, 14):
        compiled = on_hits(penalised(sj.compile(leapfrog), count), backend)
        assert_same(compiled(*arguments()), penalised(leapfrog, count)(*arguments()))
        counts.append((len(bodies(compiled.compiled)), len(set(bodies(compiled.compiled)))))
    assert counts[0][0] < counts[1][0]
    assert counts[0][1] == counts[1][1]


def test_one_result_can_be_differentiated_by_another():
    def by_result(run):
        q, p = run(*arguments())
        return sj.grad((q * p).sum(), [p])[0]

    outside = on_hits(simulation(sj.compile(leapfrog)), "numpy")
    inside = on_hits(lambda *given: by_result(lambda *_: simulation(sj.compile(leapfrog))(*given)), "numpy")
    expected = by_result(simulation(leapfrog))
    assert_close(by_result(outside), expected)
    assert bodies(outside.compiled)
    assert_close(inside(*arguments()), expected)


def returns_a_view(x, index):
    return x[::-1]


def returns_its_argument(x, index):
    return x


def writes_later(x, index):
    if index > 4:
        x += 1
    return x * 1.0


def branches_later(x, index):
    return 2 * x if index < 4 or x[0] > 1e9 else x + 1


@pytest.mark.parametrize("f", [returns_a_view, returns_its_argument, writes_later, branches_later])
def test_a_call_that_does_more_than_compute_is_still_right(f):
    def run(step, x):
        x, total = x * 1.0, 0
        for index in range(7):
            y = step(x, index)
            y[0] += 1
            total = total + x * y
        return total

    step = sj.compile(f)
    assert_close(on_hits(lambda x: run(step, x), "numpy")(normal(3)), run(f, sj.tensor(normal(3))))
