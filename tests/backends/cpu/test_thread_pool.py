"""The pool of native threads: its size, its callers, and `fork`."""

import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cpu_workload import arrays, check, output_of, start, step

import stagejit as sj
from stagejit.backends.cpu.cores import available_cores

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks and /proc")


@pytest.fixture(autouse=True)
def restored_thread_count():
    count = sj.get_num_threads()
    yield
    sj.set_num_threads(count)


def run(code):
    counter = "def threads(): return len(os.listdir('/proc/self/task'))\n"
    return output_of(start(counter + textwrap.dedent(code), OPENBLAS_NUM_THREADS=1))


@pytest.mark.parametrize(
    ("count", "error"),
    [(0, ValueError), (-1, ValueError), (10**6, ValueError), (2.0, TypeError), ("2", TypeError), (None, TypeError)],
)
def test_a_bad_thread_count_raises_and_changes_nothing(count, error):
    sj.set_num_threads(3)
    with pytest.raises(error):
        sj.set_num_threads(count)
    assert sj.get_num_threads() == 3


def test_a_numpy_integer_is_a_thread_count():
    sj.set_num_threads(np.int32(4))
    assert sj.get_num_threads() == 4


def test_each_thread_count_repeats_its_own_bits_without_a_retrace():
    compiled, given, seen = sj.compile(step), arrays("float32"), {}
    for count in [1, 2, 3, 5, 16] * 3:
        sj.set_num_threads(count)
        bits = check(compiled, given)
        assert seen.setdefault(count, bits) == bits
    assert compiled.misses == 1


@on_linux
def test_the_default_count_follows_affinity():
    core = min(os.sched_getaffinity(0))
    code = f"import os; os.sched_setaffinity(0, [{core}]); import stagejit; print(stagejit.get_num_threads())"
    assert run(f"os.execv(sys.executable, [sys.executable, '-c', {code!r}])") == "1"
    assert run("print(sj.get_num_threads())") == str(available_cores())


@on_linux
def test_workers_start_only_when_needed_and_are_shared():
    counts = run("""
        before = threads()
        for count in (1, 3, 2, 3):
            sj.set_num_threads(count)
            check(sj.compile(step), arrays())
            print(threads() - before)
    """)
    assert counts.split() == ["0", "2", "2", "2"]


def test_concurrent_callers_get_the_bits_that_they_would_get_alone():
    sj.set_num_threads(3)
    compiled, problems = sj.compile(step), [arrays(seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as callers:
        together = list(callers.map(lambda given: {check(compiled, given) for _ in range(25)}, problems))
    assert together == [{check(compiled, given)} for given in problems]


@pytest.mark.parametrize("row", [0, 500, -1])
def test_a_bad_index_on_any_thread_raises_and_leaves_the_pool_usable(row):
    sj.set_num_threads(3)
    compiled, (index, *weights) = sj.compile(step), arrays()
    expected = check(compiled, [index, *weights])
    bad = index.copy()
    bad[row] = 10**9
    with pytest.raises(IndexError):
        compiled(*map(sj.tensor, [bad, *weights]))
    assert check(compiled, [index, *weights]) == expected


@on_linux
def test_a_child_forked_during_calls_starts_its_own_workers():
    statuses = run("""
        import signal, threading
        sj.set_num_threads(3)
        compiled, given, done = sj.compile(step), arrays(), threading.Event()
        expected, tensors = check(compiled, given), list(map(sj.tensor, given))

        def keep_calling():
            while not done.is_set():
                compiled(*tensors)

        caller = threading.Thread(target=keep_calling)
        caller.start()
        for rows in range(200, 205):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                before = threads()  # an emulator has a thread of its own
                same = check(compiled, given) == expected
                check(compiled, arrays("float32", rows))
                os._exit(0 if same and threads() == before + 2 else 1)
            print(os.waitpid(child, 0)[1], flush=True)
        done.set()
        caller.join()
        assert check(compiled, given) == expected
    """)
    assert statuses.split() == ["0"] * 5
