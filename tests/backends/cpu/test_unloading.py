"""Machine code is unloaded once nothing can call it, and no sooner. A lack of memory is a `MemoryError`."""

import ctypes
import gc
import platform
import sys
import textwrap
import weakref
from collections import deque

import numpy as np
import pytest
from cpu_workload import output_of, start
from harness import assert_close, hit, leaf

import stagejit as sj
from stagejit.backends.cpu import linker, program

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

STEPS = [np.square, np.abs, np.negative, lambda x: x / 3, lambda x: 2 - x]


def distinct_function(number):
    """No two numbers share a kernel."""

    def f(x):
        for place in range(4):
            x = STEPS[number // 5**place % 5](x) * 0.25 + 1
        return x

    return f


def compile_and_drop(numbers):
    x = np.linspace(0, 1, 16)
    for number in numbers:
        assert_close(sj.compile(distinct_function(number))(x), distinct_function(number)(x))
    gc.collect()


@pytest.fixture(autouse=True)
def remembering_no_kernels(monkeypatch):
    monkeypatch.setattr(program, "_RECENT", deque(maxlen=0))


class MallocTotals(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def usage():
    """Mappings, Python's objects, and bytes from malloc."""
    totals = ctypes.CDLL(None).mallinfo2
    totals.restype = MallocTotals
    with open("/proc/self/maps") as mappings:
        return np.array([len(mappings.readlines()), len(gc.get_objects()), totals().in_use])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="glibc")
def test_mappings_and_memory_level_off():
    usages = []
    for first in range(0, 90, 15):
        compile_and_drop(range(first, first + 15))
        usages.append(usage())
    # Tables grow now and then, but a leak would show in every round.
    mappings, objects, nbytes = np.diff(usages, axis=0).min(0)
    assert mappings <= 0 and objects < 15 and nbytes < 15 * 500, usages


def test_a_graph_keeps_the_code_of_its_dropped_function():
    x = leaf([1.0, 2.0])
    compiled = sj.compile(lambda x: (np.abs(x / 7 + 3) * 7 * x * x).sum())  # x**3 + 21 * x**2
    sj.grad(compiled(x), x)
    with hit(compiled):
        y = compiled(x)
    del compiled
    compile_and_drop([100])
    compile_and_drop([101])
    assert_close(sj.grad(y, x)[0], [45, 96])


def test_an_interpreter_keeps_its_kernels_loaded_and_no_longer(monkeypatch):
    """The PyTorch bridge keeps only these parts of a program."""
    programs, plan = [], program.Program.__init__
    with monkeypatch.context() as patch:
        patch.setattr(program.Program, "__init__", lambda self, *args: programs.append(self) or plan(self, *args))
        compile_and_drop([102])
    (interpreter, table, constants) = [(x.interpreter, x.table, x.constants) for x in programs].pop()
    library = weakref.ref(interpreter.__self__[0][0].library)
    engine = linker._engines[library]
    programs.clear()
    compile_and_drop([103])
    compile_and_drop([104])
    x, out = np.linspace(0, 1, 16), np.empty(16)
    assert interpreter(table, np.empty(4096), constants, x, out) == 0
    assert_close(out, distinct_function(102)(x))

    del interpreter
    compile_and_drop([105])
    assert library() is None and engine.closed


def test_unloaded_code_comes_back_from_the_disk():
    compile_and_drop([106])
    compile_and_drop([107])
    compiled = sj.counters().kernels_compiled
    compile_and_drop([106])
    assert sj.counters().kernels_compiled == compiled


@on_linux
def test_running_out_of_memory_raises_memory_error_and_spoils_nothing():
    code = """
        import resource

        def outcome(spare, action):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            limits = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), limits[1]))
            try:
                return action()
            except MemoryError:
                return "MemoryError"
            finally:
                resource.setrlimit(resource.RLIMIT_AS, limits)

        sj.set_num_threads(2)
        outer, new = sj.compile(lambda x: x[:, None] * x), sj.compile(lambda x: np.exp(x) - x)
        for size in (10, 20, 30):
            outer(np.ones(size, np.float32))
        print(outcome(40, lambda: outer(np.ones(6000)).shape))  # tracing
        print(outcome(40, lambda: (sj.tensor(np.ones((6000, 1))) * np.ones(6000)).shape))  # the tape
        print(outcome(100, lambda: outer(np.ones(10_000, np.float32)).shape))  # a hit
        print(outcome(4, lambda: new(np.zeros(3)).tolist()))  # LLVM
        print(new(np.zeros(3)).sum().item())
        sj.memory.take(180 << 20)
        print(outcome(40, lambda: sj.memory.take(200 << 20).nbytes >> 20))  # after the pool gives up a free block
    """
    assert output_of(start(textwrap.dedent(code))).split() == [*["MemoryError"] * 4, "3.0", "200"]
