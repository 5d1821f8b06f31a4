"""Times each step of a program, by calling its kernel through a stopwatch."""

import time
from collections.abc import Sequence

import numpy as np

from stagejit.backends.cpu import routines
from stagejit.backends.cpu.assembly import I32, I64, PTR, Function, Reg
from stagejit.backends.cpu.product_schedule import ThinProduct
from stagejit.backends.cpu.program import kernel_addresses
from stagejit.backends.cpu.regions import Member
from stagejit.backends.cpu.tiling import Task
from stagejit.backends.interface import KernelCost
from stagejit.fuse.loop_ir import Launch, Loop, Product, Routine

_MOVES = ("load", "parameter", "literal")


class _StopwatchSpec:
    """Its static arguments are a kernel, a total of nanoseconds, and then that kernel's own."""

    def render(self) -> Function:
        fn = Function(PTR, PTR)
        dynamic, static = fn.parameters
        moment = fn.allocate("[2 x i64]")

        def now() -> Reg:
            fn.call("clock_gettime", I32, fn.const(I32, time.CLOCK_MONOTONIC), moment)
            return moment.word(0) * 10**9 + moment.word(1)

        start = now()
        status = fn.call(static.word(0, PTR), I64, dynamic, static.offset(2, 8))
        fn.emit(I64, f"atomicrmw add {static.word(1, PTR)}, {now() - start} monotonic, align 8")
        return fn.finish(status)


_STOPWATCH = _StopwatchSpec()


class Stopwatches:
    """Links a program's steps to totals."""

    def __init__(self) -> None:
        self._steps: list[tuple[Task, Launch, np.ndarray]] = []

    def __call__(self, task: Task, member: Member, kernel: int) -> tuple[int, Sequence[int]]:
        total = np.zeros(1, np.int64)
        self._steps.append((task, member.launch, total))
        return kernel_addresses([_STOPWATCH])[0], (kernel, total.ctypes.data)

    def read_and_reset(self) -> list[KernelCost]:
        """A step's time is the mean over the threads that shared it."""
        costs = []
        for task, launch, total in self._steps:
            name, operations = describe(launch)
            moved = sum(launch.footprint(access) for access in launch.operands)
            is_product = name.startswith("matmul")
            costs.append(KernelCost(name, total[0] / task.parts / 1e9, operations * launch.points, moved, is_product))
            total[0] = 0
        return costs


def describe(launch: Launch) -> tuple[str, int]:
    """A name, and the operations at each point."""
    shape = "x".join(map(str, launch.shape)) or "scalar"
    if isinstance(launch, Product | ThinProduct):
        return f"matmul {shape.removeprefix('1x')}", 2
    if isinstance(launch, Routine):
        sizes = "x".join(map(str, (*launch.shape, *launch.cores[-1])))
        return f"{launch.name} {sizes.removeprefix('1x')}", routines.operations(launch)
    if not isinstance(launch, Loop):
        return f"pack {shape}", 0
    operations = [each.op for each in launch.body if each.op not in _MOVES]
    operations += [f"reduce_{store.combine}" for store in launch.stores if store.combine]
    names = list(dict.fromkeys(operations))
    return f"{'+'.join(names[:4]) or 'copy'}{'+...' if len(names) > 4 else ''} {shape}", len(operations)
