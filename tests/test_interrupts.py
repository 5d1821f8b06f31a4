"""Ctrl-C ends a call promptly, and leaves every mode as it was."""

import _thread
import contextvars
import ctypes
import gc
import itertools
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_close, hit, leaf

import stagejit as sj
from stagejit import memory
from stagejit.backends.cpu import background, driver, jit, program
from stagejit.backends.cpu.threads import POOL
from stagejit.closure.captured import watching
from stagejit.locks import Lock
from stagejit.modes import errstate

LOCKS = [Lock(), watching._LOCK, memory._BLOCKS._lock, jit._lock]


def modes():
    """Every context variable that is set, NumPy's among them, what a trace switches, and the locks that are held."""
    tools = list(map(sys.monitoring.get_tool, range(6))) if sys.version_info >= (3, 12) else []
    return dict(contextvars.copy_context()), gc.isenabled(), tools, [lock._is_owned() for lock in LOCKS]


def is_interrupted_at(moment, action):
    """Python handles a signal on entering a function or after calling a built-in, and this strikes at one of those."""
    moments = itertools.count()

    def strike(frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not run.__code__ and next(moments) == moment:
            raise KeyboardInterrupt

    def run():
        sys.setprofile(strike)
        try:
            action()
        finally:
            sys.setprofile(None)

    try:
        run()
    except KeyboardInterrupt:
        return True
    return next(moments) > moment  # it struck in a finaliser, whose exceptions Python drops


class Cube(sj.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


def training_step():
    w = leaf([2.0])
    optimizer = sj.optim.SGD([w], lr=0.25)
    (w * w).sum().backward()
    optimizer.step()
    assert w.item() == 1


def nested_blocks():
    with sj.no_grad(), sj.scope("outer"), sj.enable_grad(), errstate(all="ignore"), LOCKS[0], LOCKS[0]:
        assert sj.no_grad()(lambda: leaf(1.0) * 2)().requires_grad is False


def transforms():
    assert sj.func.vmap(sj.func.grad(Cube.apply))(np.array([1.0, 2.0])).tolist() == [3, 12]
    assert sj.func.jvp(lambda x: x * x, (sj.tensor(3.0),), (sj.tensor(1.0),))[1].item() == 6


def first_call():
    x = leaf(2.0)
    assert sj.grad(sj.compile(lambda x: sj.grad(x**3, x, create_graph=True)[0])(x), x)[0].item() == 12


def watched_call():
    """The part of a first call that switches the garbage collector off, and Python's reporting of calls on."""
    for _ in range(2):
        assert watching.run_watched(SimpleNamespace(entered=id, calls=lambda *_: None), lambda: 1) == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("action", "stride"), [(nested_blocks, 1), (training_step, 1), (transforms, 3), (first_call, 53), (watched_call, 1)]
)
def test_an_interrupt_at_any_moment_leaves_every_mode_as_it_was(action, stride):
    action()
    before = modes()
    for moment in itertools.count(0, stride):
        if not is_interrupted_at(moment, action):
            break
        assert modes() == before, moment
    assert moment > 50
    action()


def test_an_interrupted_hit_makes_all_of_its_updates_or_none():
    weights = [leaf([0.0, 0.0]) for _ in range(3)]
    compiled, x = sj.compile(sj.no_grad()(lambda x: [w.__iadd__(x) for w in weights] and None)), np.ones(2)
    compiled(x)
    for moment in itertools.count():
        if not is_interrupted_at(moment, lambda: compiled(x)):
            break
        assert len({w.sum().item() for w in weights}) == 1, moment
    assert compiled.misses == 1 and 2 < weights[0][0].item() < moment


def test_a_mode_may_be_entered_and_left_by_hand():
    x, mode = leaf(1.0), sj.no_grad()
    mode.__enter__()
    with ExitStack() as stack:
        stack.enter_context(sj.enable_grad())
        with mode:
            assert not (x * 2).requires_grad
        assert (x * 2).requires_grad
    assert not (x * 2).requires_grad
    assert not mode.__exit__(None, None, None)
    assert (x * 2).requires_grad


def test_our_errstate_changes_only_what_it_names():
    with np.errstate(all="raise"):
        with errstate(divide="ignore"):
            assert np.geterr() == {"divide": "ignore", "over": "raise", "under": "raise", "invalid": "raise"}
        assert set(np.geterr().values()) == {"raise"}


# Native calls


@contextmanager
def ctrl_c_once(condition):
    def press():
        while not condition():
            time.sleep(0.001)
        _thread.interrupt_main()

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore Ctrl-C
    threading.Thread(target=press, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def wait_for_abandoned_calls():
    while background._running:
        time.sleep(0.001)


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    monkeypatch.setattr(POOL, "size", request.param)


@pytest.mark.usefixtures("threads")
def test_ctrl_c_stops_a_loop_that_would_run_for_hours():
    def pairwise(x):
        return np.tanh(x[:, None] * x).sum()

    compiled, small = sj.compile(pairwise), np.linspace(0, 1, 300)
    with pytest.MonkeyPatch.context() as patch:
        # Tracing evaluates the function, so the long call is a hit of a trace that serves any size.
        for size in (200, 250, 300):
            compiled(np.linspace(0, 1, size))
        started, run = threading.Event(), background.interruptibly
        patch.setattr(driver, "interruptibly", lambda work, cancel: run(lambda: started.set() or work(), cancel))
        with ctrl_c_once(started.is_set):
            compiled(np.linspace(0, 1, 3_000_000))
    wait_for_abandoned_calls()
    with hit(compiled):
        assert_close(compiled(small), pairwise(small))


@pytest.mark.usefixtures("threads")
def test_a_step_that_cannot_be_stopped_is_left_behind_and_disturbs_nothing(monkeypatch):
    """A kernel that blocks stands in for a long call of LAPACK."""
    entered, may_return, steps = threading.Event(), threading.Event(), []

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
    def blocking(*_):
        steps.append(threading.get_ident())
        entered.set()
        may_return.wait()
        return 0

    def f(x):
        return np.cumsum(np.tanh(x @ x) / x.sum())

    x, address = np.linspace(0, 0.1, 40_000).reshape(200, 200), ctypes.cast(blocking, ctypes.c_void_p).value
    monkeypatch.setattr(program, "_LONG_CYCLES", 0)
    other = sj.compile(f)
    other(x)
    with monkeypatch.context() as patch:
        patch.setattr(program, "load_kernels", lambda specs: [jit.Kernel(address, None)] * len(specs))
        with ctrl_c_once(entered.is_set):
            sj.compile(f)(x)
    try:
        with hit(other):
            assert_close(other(x), f(x))
    finally:
        may_return.set()
    wait_for_abandoned_calls()
    assert len(steps) == len(set(steps)), "a thread started another step after the interrupt"


def test_ctrl_c_stops_a_while_loop_that_never_ends():
    compiled = sj.compile(lambda x: sj.func.while_loop(lambda c: c != 3, lambda c: c + 1, x))
    assert compiled(np.array(0.0)).item() == 3
    with ctrl_c_once(lambda: background._running):
        compiled(np.array(0.5))
    wait_for_abandoned_calls()
    with hit(compiled, calls=2):  # the first of these is long enough to start again on another thread
        assert [compiled(np.array(x)).item() for x in (-2e6, 1.0)] == [3, 3]


def test_ctrl_c_ends_the_wait_for_llvm_and_the_next_call_compiles(monkeypatch, tmp_path):
    entered, may_return, emit = threading.Event(), threading.Event(), jit.object_code
    monkeypatch.setenv("STAGEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "object_code", lambda *args: (entered.set(), may_return.wait()) and emit(*args))

    def f(x):
        return np.abs(np.abs(np.abs(x - 1) - 2) - 3) / (x + 7)

    compiled, x = sj.compile(f), np.arange(5.0)
    try:
        with ctrl_c_once(entered.is_set):
            compiled(x)
    finally:
        may_return.set()
    with hit(compiled):
        assert_close(compiled(x), f(x))


def test_a_long_stage_raises_its_own_errors(monkeypatch):
    monkeypatch.setattr(program, "_LONG_CYCLES", 0)
    compiled, x = sj.compile(lambda x, index: x[index]), np.arange(4.0)
    assert compiled(x, np.array([3])).tolist() == [3]
    with pytest.raises(IndexError):
        compiled(x, np.array([4]))
