"""A slow first call says once why. The tests move a clock of their own, so none depends on the machine's speed."""

import types

import numpy as np
import pytest
from harness import hit, leaf

import stagejit as sj
from stagejit.closure import compiled_stage, retracing, slow_calls


@pytest.fixture
def slow_down(monkeypatch):
    """Makes each call of a module's function take so many seconds. Nothing else takes any."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(slow_calls, "perf_counter", lambda: clock.now)

    def patch(owner, name, seconds):
        original = getattr(owner, name)

        def slowly(*args, **kwargs):
            clock.now += seconds
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, slowly)

    return patch


def simulate(x, steps):
    for _ in range(steps):
        x = np.sin(x)
    return x


def test_a_long_loop_is_named_once_while_it_is_still_being_traced(slow_down, caplog):
    slow_down(retracing, "trace_function", 6)
    compiled = sj.compile(simulate, backend="numpy")
    compiled(np.ones(2), 1100)
    with hit(compiled):
        compiled(np.ones(2), 1100)
    compiled(np.ones((2, 2)), 1100)
    (message,) = caplog.messages
    assert "the first call of simulate is slow (so far: tracing 6.0 s)" in message
    assert f"1,024 of them from {__file__}:{simulate.__code__.co_firstlineno + 2}. Python's loops" in message


def test_the_backward_pass_counts_too(slow_down, caplog):
    slow_down(compiled_stage, "build", 3)
    y = sj.compile(simulate, backend="numpy")(leaf(1.0), 2)
    assert not caplog.messages
    y.backward()
    (message,) = caplog.messages
    assert "generating code 6.0 s" in message and "It has only" in message


def test_slow_python_is_told_from_a_large_graph(slow_down, caplog):
    slow_down(retracing, "trace_function", 6)
    sj.compile(simulate, backend="numpy")(np.ones(2), 2)
    assert "Its own Python code" in caplog.text


def test_many_quick_traces_do_not_add_up(slow_down, caplog):
    slow_down(compiled_stage, "build", 3)
    compiled = sj.compile(np.sin, backend="numpy")
    for rank in range(4):
        compiled(np.ones((1,) * rank))
    assert compiled.misses == 4 and not caplog.messages
