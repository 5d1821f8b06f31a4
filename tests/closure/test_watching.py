"""A trace is watched beside other tools that watch Python, and beside other threads."""

import bdb
import contextlib
import cProfile
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import hit, leaf

import stagejit as sj

FACTOR = 1


class Unnamed:
    """Only watching finds that its constructor reads a global."""

    def __init__(self):
        self.factor = FACTOR


class Stepper(bdb.Bdb):
    def user_line(self, frame):
        self.set_next(frame)


@contextlib.contextmanager
def hooked(get, put, hook):
    earlier = get()
    put(hook)
    try:
        yield
        assert get() == hook
    finally:
        put(earlier)


def follow_lines(frame, event, argument):
    return follow_lines


@contextlib.contextmanager
def debugged():
    debugger = Stepper()
    debugger.reset()
    with hooked(sys.gettrace, sys.settrace, debugger.trace_dispatch):
        yield


TOOLS = {
    "cProfile": cProfile.Profile,
    "a profile function": lambda: hooked(sys.getprofile, sys.setprofile, lambda *event: None),
    "a trace function": lambda: hooked(sys.gettrace, sys.settrace, follow_lines),
    "a debugger": debugged,
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_trace_made_under_another_tool_is_guarded(tool, monkeypatch):
    f = sj.compile(lambda x: x * Unnamed().factor, backend="numpy")
    with TOOLS[tool]():
        assert f(leaf(2.0)).item() == 2
    with hit(f):
        assert f(leaf(2.0)).item() == 2
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert f(leaf(2.0)).item() == 10


def test_a_trace_at_a_debuggers_prompt_is_not_kept_unguarded(monkeypatch):
    """A prompt runs inside the trace function, where Python reports no calls."""
    f, results = sj.compile(lambda x: x * Unnamed().factor, backend="numpy"), []

    def prompt(frame, event, argument):
        if frame.f_code is Unnamed.__init__.__code__:
            results.append(f(leaf(2.0)).item())

    with pytest.warns(RuntimeWarning, match="debugger"), hooked(sys.gettrace, sys.settrace, prompt):
        Unnamed()
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert (results, f(leaf(2.0)).item()) == ([2], 10)
    with hit(f):
        f(leaf(2.0))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_threads_that_trace_at_once_each_find_their_own_state(monkeypatch):
    barrier = threading.Barrier(2)

    class Meeting:
        """A finaliser isn't searched, so the traces can wait for each other there without guarding the barrier."""

        def __del__(self):
            if threading.current_thread() is not threading.main_thread():
                barrier.wait(60)

    reads = sj.compile(lambda x: (bool(Meeting()), x * Unnamed().factor)[1], backend="numpy")
    ignores = sj.compile(lambda x: (bool(Meeting()), x * 3)[1], backend="numpy")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda f: f(leaf(2.0)).item(), [reads, ignores])) == [2, 6]
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert reads(leaf(2.0)).item() == 10
    with hit(ignores):
        assert ignores(leaf(2.0)).item() == 6
    assert gc.isenabled()
