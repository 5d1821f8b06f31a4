"""Compiles the kernels of a stage's plan, and writes the table that the driver runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from stagejit.backends.cpu import driver, jit, threads
from stagejit.backends.cpu.calls import Call, Extent, Spec
from stagejit.backends.cpu.loop_driver import loop_record
from stagejit.backends.cpu.loop_schedule import schedule_loop
from stagejit.backends.cpu.plan import Plan, PlannedRepeat, plan_stage
from stagejit.backends.cpu.product_schedule import DotProduct, Pack, schedule_dot, schedule_pack, schedule_product
from stagejit.backends.cpu.routines import schedule_routine
from stagejit.backends.cpu.small_loop import SmallLoop, schedule_small_loop
from stagejit.backends.cpu.target import Target, host
from stagejit.backends.cpu.tiling import Task
from stagejit.fuse.buffers import padded, plan_arena
from stagejit.fuse.loop_ir import Access, Buffer, Launch, Loop, Product, Repeat, Routine, nested_launches
from stagejit.fuse.regions import Member
from stagejit.ir.sizes import Size, evaluator
from stagejit.memory import aligned_bytes
from stagejit.stages.loops.form import LENGTH

# A hook for the profiler. Given a step's kernel, it returns the kernel to call instead, and words to put before the
# static arguments.
Linker = Callable[[Task, Member, int], tuple[int, Sequence[int]]]


# A program of more cycles than this, about 30 ms, runs on a background thread, whose start then costs little. Even if
# the estimate is 30 times too low, Ctrl-C is answered within a second.
_LONG_CYCLES = 100_000_000
# Beside an OpenMP team, a background thread has to start a second team, which competes with the first for the cores.
# The library that owns the team doesn't answer Ctrl-C inside its operators either, so there the limit is higher.
_TIMES_LONGER_IN_A_TEAM = 20
_PROGRAMS_REMEMBERED = 64

_KERNELS: WeakValueDictionary[Spec, jit.Kernel] = WeakValueDictionary()
# The kernels of the latest programs outlive them, since the next program tends to need some of the same.
_RECENT: deque[list[jit.Kernel]] = deque(maxlen=_PROGRAMS_REMEMBERED)


def load_kernels(specs: Sequence[Spec]) -> list[jit.Kernel]:
    found = {spec: kernel for spec in specs if (kernel := _KERNELS.get(spec))}
    missing = [spec for spec in dict.fromkeys(specs) if spec not in found]
    loaded = dict(zip(missing, jit.load_all([spec.render() for spec in missing])))
    _KERNELS.update(loaded)
    found |= loaded
    _RECENT.append(list(found.values()))
    return [found[spec] for spec in specs]


def schedule(task: Task, member: Member, target: Target) -> Call:
    launch = member.launch
    extents = [
        Extent(0, size // task.rows) if axis == member.axis else Extent(size) for axis, size in enumerate(launch.shape)
    ]
    if isinstance(launch, Loop):
        return schedule_loop(launch, extents, task.tile, task.local, target)
    if isinstance(launch, DotProduct):
        return schedule_dot(launch, extents, target)
    if isinstance(launch, Product):
        return schedule_product(launch, extents, task.tile, target)
    if isinstance(launch, SmallLoop):
        return schedule_small_loop(launch)
    if isinstance(launch, Routine):
        return schedule_routine(launch, *extents)
    assert isinstance(launch, Pack)
    return schedule_pack(launch, extents)


class Program:
    def __init__(self, launches: list[Launch], inputs: int, thread_count: int, link: Linker | None = None) -> None:
        self.thread_count = thread_count
        plan, *bodies = plans = plan_stage(launches, thread_count)
        self.tasks, self.arena_bytes = [task for each in plans for task in each.tasks], plan.arena_bytes
        self.workers = max([task.parts for task in self.tasks], default=1) - 1
        self._constant_offsets: dict[Buffer, int] = {}
        self.constants = self._gather_constants([x for each in plans for x in each.buffers if x.constant is not None])
        self._link: Linker = link or (lambda task, member, kernel: (kernel, ()))
        steps = [(task, member) for task in self.tasks for member in [*task.setup, *task.members]]
        steps = [(task, member) for task, member in steps if not isinstance(member.launch, PlannedRepeat)]
        calls = [schedule(task, member, host()) for task, member in steps]
        kernels = load_kernels([call.spec for call in calls])
        self._calls = {step: (call, kernel.address) for step, call, kernel in zip(steps, calls, kernels)}

        self.interpreter = driver.interpreter((kernels, link))
        limit = _LONG_CYCLES * (_TIMES_LONGER_IN_A_TEAM if self.workers and threads.POOL.is_in_team else 1)
        if plan.estimated_cycles() > limit:
            self.interpreter = driver.cancellable(self.interpreter, self.arena_bytes)
        elif any(isinstance(x, Repeat) and x.scan.bound != LENGTH for x in nested_launches(launches)):
            self.interpreter = driver.cancellable_if_long(self.interpreter, self.arena_bytes)
        pool = [threads.POOL.table.ctypes.data, threads.entry_points()[0]] if self.workers else [0, 0]
        header = [inputs, *pool, *map(jit.python_api, driver.PYTHON_FUNCTIONS), 0, limit]
        words: list[Any] = _record(header, [self._task(plan, task) for task in plan.tasks])
        starts: dict[Plan, int] = {}  # a loop's record names its body's plan, whose tasks come after the program's
        for body in bodies:
            starts[body] = len(words)
            words += _record([], [self._task(body, task) for task in body.tasks])
        words = [starts[word] if type(word) is Plan else word for word in words] if bodies else words
        self.table = np.array([0 if isinstance(word, Size) else word for word in words], np.int64)
        self._blanks = np.array([at for at, word in enumerate(words) if isinstance(word, Size)], np.intp)
        distinct = {size: index for index, size in enumerate(dict.fromkeys(words[at] for at in self._blanks))}
        self._fillers = np.array([distinct[words[at]] for at in self._blanks], np.intp)
        self._evaluate = evaluator(tuple(distinct))

    def table_for(self, sizes: tuple[int, ...]) -> np.ndarray:
        table = self.table.copy()
        table[self._blanks] = np.array(self._evaluate(sizes), np.int64)[self._fillers]
        return table

    def _gather_constants(self, buffers: list[Buffer]) -> np.ndarray:
        self._constant_offsets, size = plan_arena([buffers], {x: padded(x.nbytes) for x in buffers})
        constants = aligned_bytes(size)
        for buffer, offset in self._constant_offsets.items():
            constants[offset : offset + buffer.nbytes] = np.ravel(buffer.constant).view(np.uint8)  # type: ignore[arg-type]
        return constants

    def _place(self, plan: Plan, buffer: Buffer, offset: int) -> list[int]:
        """The array that holds a buffer, and the offset in it of the byte at `offset` in the buffer."""
        if buffer.argument is not None:
            return [driver.ARGUMENTS + buffer.argument, offset]
        if buffer.is_scratch:
            return [driver.ARENA, plan.offsets[buffer] + offset]
        return [driver.CONSTANTS, self._constant_offsets[buffer] + offset]

    def _task(self, plan: Plan, task: Task) -> list[Any]:
        if isinstance(loop := task.loop, PlannedRepeat):
            places = [self._place(plan, x.buffer, x.offset * x.buffer.dtype.itemsize) for x in loop.operands]
            return _record(*loop_record(loop, places))
        setup, steps = ([self._step(plan, task, member) for member in each] for each in (task.setup, task.members))
        setup_end = driver.TASK_HEADER + sum(map(len, setup))
        header = [driver.part_address(), task.parts, setup_end, task.rows, task.tile.usual, task.tile.least]
        return _record(header, [*setup, *steps])

    def _step(self, plan: Plan, task: Task, member: Member) -> list[int]:
        call, kernel = self._calls[task, member]
        kernel, prefix = self._link(task, member, kernel)
        pointers = [self._pointer(plan, task, member, access) for access in member.launch.operands]
        if len(pointers) + len(call.extents) > driver.MOST_DYNAMIC_ARGUMENTS:
            raise RuntimeError("a kernel has more operands than the driver has room for")
        return _record([kernel, len(pointers), len(call.extents)], [*pointers, *call.extents, prefix, call.static])

    def _pointer(self, plan: Plan, task: Task, member: Member, access: Access) -> list[int]:
        buffer, itemsize = access.buffer, access.buffer.dtype.itemsize
        offset, per_row = access.offset * itemsize, 0
        if buffer in task.local and task.tile_space:
            buffer, offset = task.tile_space, offset + task.local[buffer]
        elif member.axis is not None and buffer not in task.repeated:
            per_row = access.strides[member.axis] * itemsize * (member.launch.shape[member.axis] // task.rows)
        per_part = buffer.nbytes // task.parts if buffer in task.per_part else 0
        return [*self._place(plan, buffer, offset), per_row, per_part]


def _record(header: Sequence[int], parts: Sequence[Sequence[int]]) -> list[int]:
    words = [0, *header, *(word for part in parts for word in part)]
    words[0] = len(words)
    return words
