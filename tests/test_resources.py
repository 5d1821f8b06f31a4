"""Memory, depth, compile-time growth, threads and forks."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import all_modes, assert_close, backends, derivatives, hit, leaf, on_hits

import stagejit as sj


def cubes(x):
    return np.sum(x**3)


@all_modes
def test_arrays_are_freed_after_backward_with_create_graph(jit):
    x = leaf(np.ones(100))
    jit(cubes)(x).backward(create_graph=True)
    references = [weakref.ref(x), weakref.ref(x.numpy().base), weakref.ref(x.grad.numpy().base)]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("backend", [None, "numpy", "cpu"])
def test_memory_is_flat_without_the_cycle_collector(backend):
    f = sj.compile(cubes, backend=backend) if backend else cubes

    def steps(count):
        for _ in range(count):
            f(leaf(np.ones(100))).backward(create_graph=True)
        return tracemalloc.get_traced_memory()[0]

    steps(2)
    gc.disable()
    tracemalloc.start()
    try:
        sizes = [steps(400) for _ in range(8)]
    finally:
        tracemalloc.stop()
        gc.enable()
    # The interpreter's free lists fill up first. A leak would add at least a pointer for each step of every round.
    assert min(np.diff(sizes)) < 8 * 400, sizes


def test_a_deep_tape_neither_recurses_nor_crashes_in_teardown():
    y = x = leaf(1.0)
    for _ in range(100_000):
        y = y + 1e-5 * y
    assert sj.grad(y, x, retain_graph=True)[0].item() == pytest.approx(2.71826823717449, rel=1e-12)
    reference = weakref.ref(y)
    del y
    assert reference() is None


def averaged_then_cubed(steps):
    def fn(x):
        for _ in range(steps):
            x = (x + x) / 2
        return x**3

    return fn


def test_a_long_unrolled_loop_compiles():
    x = leaf(2.0)
    y = on_hits(averaged_then_cubed(6000), "cpu", nderivs=2)(x)
    assert [y.item(), *derivatives(y, x, 2)] == [8, 12, 12]


@backends
def test_compiling_takes_work_linear_in_the_steps(backend):
    def work(steps):
        x, count, earlier = leaf(2.0), 0, sys.getprofile()

        def profile(frame, event, arg):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            found = derivatives(sj.compile(averaged_then_cubed(steps), backend=backend)(x), x, 2)
        finally:
            sys.setprofile(earlier)
        assert found == [12, 12]
        return count

    work(100)  # both counted runs then find their kernels made
    assert work(400) < 5 * work(100)


@backends
def test_threads_make_their_first_call_at_once(backend):
    f, barrier = sj.compile(cubes, backend=backend), threading.Barrier(5)

    def differentiate(point):
        x = leaf(np.full(50_000, point))
        barrier.wait(30)
        for _ in range(5):
            (slope,) = sj.grad(f(x), x, create_graph=True)
            assert_close(slope, np.full(50_000, 3.0 * point**2))
            assert_close(sj.grad(slope.sum(), x)[0], np.full(50_000, 6.0 * point))

    def evaluate():
        with sj.no_grad():
            barrier.wait(30)
            return [(y.item(), y.requires_grad) for y in (f(leaf(np.full(50_000, 5.0))) for _ in range(5))]

    with ThreadPoolExecutor(5) as pool:
        others = [pool.submit(differentiate, point) for point in (1, 2, 3, 4)]
        assert pool.submit(evaluate).result() == [(125 * 50_000, False)] * 5
        for other in others:
            other.result()
    assert f.misses == 2
    with hit(f):
        f(leaf(np.ones(50_000)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_a_threaded_kernel():
    script = """
        import os, signal, sys
        import numpy as np
        import stagejit as sj
        from stagejit.backends.cpu.threads import POOL

        sj.set_num_threads(2)
        f, x = sj.compile(lambda x: np.exp(x).sum()), np.zeros(2**20)
        assert f(x).item() == 2**20 and POOL.workers == 1
        if (child := os.fork()) == 0:
            signal.alarm(30)  # a deadlocked child must not outlive the test
            os._exit(0 if f(x).item() == 2**20 and f.hits == 1 else 1)
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
