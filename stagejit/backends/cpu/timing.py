"""Times each step of a program, by calling its kernel through a stopwatch."""

import sys
import time
from collections.abc import Sequence
from functools import cache

import numpy as np

from stagejit.backends.cpu import jit, routines
from stagejit.backends.cpu.assembly import I32, I64, PTR, Function, Reg
from stagejit.backends.cpu.product_schedule import ThinProduct
from stagejit.backends.cpu.small_loop import SmallLoop
from stagejit.backends.cpu.target import host
from stagejit.backends.cpu.tiling import Task
from stagejit.backends.interface import KernelCost
from stagejit.fuse.loop_ir import Launch, Loop, Product, Routine
from stagejit.fuse.regions import Member
from stagejit.stages.loops.form import LENGTH

_MOVES = ("load", "parameter", "literal")
# On macOS, CLOCK_MONOTONIC counts only microseconds. Windows has neither clock, and uses its performance counter.
_MONOTONIC_CLOCK = getattr(time, "CLOCK_MONOTONIC_RAW" if sys.platform == "darwin" else "CLOCK_MONOTONIC", 0)


def _nanoseconds(fn: Function) -> Reg:
    """Reads the system's finest steady clock."""
    reading = fn.allocate("[2 x i64]")
    if host().is_windows:
        fn.call("QueryPerformanceCounter", I32, reading)
        fn.call("QueryPerformanceFrequency", I32, reading.offset(1, 8))
        ticks, per_second = reading.word(0), reading.word(1)
        return ticks / per_second * 10**9 + ticks % per_second * 10**9 / per_second
    fn.call("clock_gettime", I32, fn.const(I32, _MONOTONIC_CLOCK), reading)
    return reading.word(0) * 10**9 + reading.word(1)


def stopwatch_function() -> Function:
    """Generates a wrapper that times a kernel. Its static arguments are the kernel, a counter, and the kernel's own."""
    fn = Function(PTR, PTR)
    dynamic, static = fn.parameters
    start = _nanoseconds(fn)
    status = fn.call(static.word(0, PTR), I64, dynamic, static.offset(2, 8))
    fn.emit(I64, f"atomicrmw add {static.word(1, PTR)}, {_nanoseconds(fn) - start} monotonic, align 8")
    return fn.finish(status)


@cache
def _stopwatch() -> int:
    return jit.load(stopwatch_function())


class Stopwatches:
    """A `Linker` that wraps each step of a program in a stopwatch, and keeps a total time for each."""

    def __init__(self) -> None:
        self._steps: list[tuple[Task, Launch, np.ndarray]] = []

    def __call__(self, task: Task, member: Member, kernel: int) -> tuple[int, Sequence[int]]:
        total = np.zeros(1, np.int64)
        self._steps.append((task, member.launch, total))
        return _stopwatch(), (kernel, total.ctypes.data)

    def read_and_reset(self) -> list[KernelCost]:
        """A step's time is the mean over the threads that shared it."""
        costs = []
        for task, launch, total in self._steps:
            name, operations = describe(launch)
            moved = sum(launch.footprint(access) for access in launch.operands)
            flops, is_product = task.runs * operations * launch.points, name.startswith("matmul")
            costs.append(KernelCost(name, total[0] / task.parts / 1e9, flops, task.runs * moved, is_product))
            total[0] = 0
        return costs


def describe(launch: Launch) -> tuple[str, int]:
    """A launch's name in a profile, and the number of operations at each point of its iteration space."""
    shape = "x".join(map(str, launch.shape)) or "scalar"
    if isinstance(launch, Product | ThinProduct):
        return f"matmul {shape.removeprefix('1x')}", 2
    if isinstance(launch, SmallLoop):
        iterations = launch.scan.length if launch.scan.bound == LENGTH else 1
        return f"loop of {launch.instructions} operations", iterations * launch.instructions
    if isinstance(launch, Routine):
        sizes = "x".join(map(str, (*launch.shape, *launch.cores[-1])))
        return f"{launch.name} {sizes.removeprefix('1x')}", routines.operations(launch)
    if not isinstance(launch, Loop):
        return f"pack {shape}", 0
    operations = [each.op for each in launch.body if each.op not in _MOVES]
    operations += [f"reduce_{store.combine}" for store in launch.stores if store.combine]
    names = list(dict.fromkeys(operations))
    return f"{'+'.join(names[:4]) or 'copy'}{'+...' if len(names) > 4 else ''} {shape}", len(operations)
