"""Signatures, hits and misses."""

import gc
import re
import sys

import numpy as np
import pytest
from harness import all_modes, assert_close, assert_same, backends, derivatives, hit, leaf, normal, operations, stages

import stagejit as sj


@backends
def test_the_first_call_misses_and_later_ones_hit(backend):
    calls = []
    f = sj.compile(lambda x: calls.append(1) or x**3, nderivs=2, backend=backend)
    assert not f.has_trace_for(leaf(1.0))
    traces = sj.counters().traces
    assert f(leaf(1.0)).item() == 1
    assert (f.hits, f.misses, f.has_trace_for(leaf(5.0))) == (0, 1, True)
    x = leaf(2.0)
    with hit(f, calls=2):
        f(x)  # its backward never runs
        y = f(x)
    assert derivatives(y, x, 2) == [12, 12]
    assert (len(calls), sj.counters().traces) == (1, traces + 1)


@backends
def test_what_tells_signatures_apart(backend):
    f = sj.compile(lambda x, y, k: (x[0] if isinstance(x, list | tuple) else x) * y * k, backend=backend)
    two, one = np.full(2, 2.0), np.ones(2)
    calls = [
        *((sj.tensor(x), sj.tensor(one), 1) for x in (two, two.astype(np.float32), two[None], two[:1])),
        *((x, sj.tensor(one), 1) for x in ([sj.tensor(two)], (sj.tensor(two),), leaf(two))),
        (sj.tensor(two), leaf(one), 1),
        *((sj.tensor(two), sj.tensor(one), k) for k in (2, True, 0.0, -0.0, np.float32(1), float("nan"))),
    ]
    for count, args in enumerate(calls, 1):
        f(*args)
        assert (f.hits, f.misses) == (0, count)
    for args in calls:
        with hit(f):
            result = f(*args)
        assert_close(result.ravel()[0], 2.0 * args[2])
        assert np.signbit(result.numpy().flat[0]) == np.signbit(args[2])
    with hit(f):
        f(*calls[-1][:2], float("nan"))
    with sj.no_grad():
        assert not f.has_trace_for(*calls[0])


@all_modes
def test_python_numbers_stay_weak(jit):
    f = jit(lambda x, k: x * k)
    for x, k in [(np.float32([3]), 0.1), (np.int8([3]), 1), (np.int8([3]), 1.0), (np.float32([3]), np.float64(2))]:
        assert_same(f(sj.tensor(x), k), x * k)


@all_modes
def test_the_nesting_of_arguments_and_results_is_kept(jit):
    def fn(pair, named):
        a, (b,) = pair
        return {"sum": a + b, "rest": [(named["c"] * a, None), "label"]}

    a, b, c = leaf(1.0), leaf(2.0), leaf(3.0)
    result = jit(fn)((a, [b]), {"c": c})
    assert list(result) == ["sum", "rest"]
    (product, nothing), label = result["rest"]
    assert (type(result["rest"]), type(result["rest"][0]), nothing, label) == (list, tuple, None, "label")
    assert [g.item() for g in sj.grad([result["sum"], product], [a, b, c])] == [4, 1, 1]


@backends
@pytest.mark.parametrize(("mode", "requires_grad"), [(sj.no_grad, True), (sj.enable_grad, False)])
def test_without_gradients_nothing_is_saved(mode, requires_grad, backend):
    f = sj.compile(lambda x: np.tanh(x @ x) * x, nderivs=2, backend=backend)
    data = normal(3, 3)
    x = sj.tensor(data, requires_grad=requires_grad)
    with mode():
        (stage,) = stages(f.graph_for(x))
        with hit(f):
            y = f(x)
    assert "saved: none" in stage and "saved bytes: 0" in f.jit_debug_info()
    assert not y.requires_grad
    assert_close(y, np.tanh(data @ data) * data)


@backends
def test_optimize_false_skips_the_passes(backend):
    x = leaf(0.5)
    for optimize, count in [(True, 1), (False, 2)]:
        f = sj.compile(lambda x: np.exp(x) * np.exp(x), optimize=optimize, backend=backend)
        forward = stages(f.graph_for(x))[0]
        assert (operations(forward).count("exp"), "fusion group" in forward) == (count, optimize)
        with hit(f):
            y = f(x)
        assert_close(derivatives(y, x, 3), np.e * np.array([2, 4, 8]))


@pytest.mark.parametrize("by_environment", [False, True])
def test_a_disabled_function_runs_eagerly(by_environment, monkeypatch):
    monkeypatch.setenv("STAGEJIT_DISABLE", str(int(by_environment)))
    f = sj.compile(lambda x: x**3 if x > 0 else -(x**2), enabled=by_environment)
    before = sj.counters()
    assert [derivatives(f(x), x, 2) for x in (leaf(2.0), leaf(-2.0))] == [[12, 12], [4, -2]]
    assert (f.hits, f.misses, sj.counters()) == (0, 0, before)


@backends
def test_debug_info_reports_what_the_cache_did(backend):
    f = sj.compile(lambda x: np.exp(x * 2), backend=backend)
    for size in (4, 4, 4, 5):
        f(leaf(np.ones(size))).sum().backward()
    info = f.jit_debug_info()
    assert {"hits: 2", "misses: 2"} <= set(info.splitlines())
    assert info.count("stage 1") == 2
    assert re.findall(r"stage 0: fusion groups: (\d+), saved bytes: (\S+)", info) == [("1", "8*n0"), ("1", "32")]
    assert re.search(r"retrace: .*shape.*float64\[4\].*float64\[5\]", info)


@backends
def test_an_inner_compiled_function_is_inlined(backend):
    inner = sj.compile(lambda x: x * x, backend=backend)
    outer = sj.compile(lambda x: inner(inner(x)) + x, backend=backend)
    x = leaf(2.0)
    outer(x)
    before = sj.counters().native_calls
    with hit(outer):
        y = outer(x)
    assert (sj.counters().native_calls - before, inner.hits, inner.misses) == (1, 0, 0)
    assert [y.item(), *derivatives(y, x, 2)] == [18, 33, 48]


@all_modes
def test_a_compiled_function_accepts_its_own_result(jit):
    square, x = jit(lambda x: x * x), leaf(2.0)
    assert derivatives(square(square(square(x))), x, 3) == [8 * 2**7, 56 * 2**6, 336 * 2**5]


def python_calls(action):
    events, earlier = [], sys.getprofile()
    gc.disable()  # a collection may run other code's callbacks
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        action()
    finally:
        sys.setprofile(earlier)
        gc.enable()
    return events.count("call")


def python_calls_of_a_step(layers):
    @sj.compile
    def f(x, w):
        for _ in range(layers):
            x = np.tanh(x @ w) + x
        return x.sum()

    x, w = leaf(normal(4, 3)), leaf(normal(3, 3))

    def step():
        (slope,) = sj.grad(f(x, w), [x], create_graph=True)
        sj.grad(slope, [w], np.ones((4, 3)))

    step()
    step()
    with hit(f, calls=2):
        return python_calls(lambda: f(x, w)), python_calls(step)


def test_python_calls_of_a_hit_do_not_grow_with_the_graph():
    small, large = python_calls_of_a_step(3), python_calls_of_a_step(24)
    assert 0 < large[0] <= small[0]
    assert 0 < large[1] <= small[1] + 5  # a few calls depend on a size threshold; one for each layer would add 21
