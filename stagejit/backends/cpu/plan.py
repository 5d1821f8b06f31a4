"""Plans the tasks of a stage and of the bodies of its loops, and where their scratch buffers lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cpu.independent_rows import rows_through_all_iterations
from stagejit.backends.cpu.recomputation import recompute_across_regions
from stagejit.backends.cpu.regions import Surroundings, cycles, find_regions, iteration_cycles
from stagejit.backends.cpu.small_loop import as_small_loop
from stagejit.backends.cpu.target import host
from stagejit.backends.cpu.tiling import Task, make_tasks
from stagejit.fuse.buffers import ALIGNMENT, padded, plan_arena
from stagejit.fuse.loop_ir import Access, Buffer, Launch, Repeat, Store
from stagejit.ir.sizes import UndecidedError, estimate, least, most
from stagejit.stages.loops.form import COUNT, FLAG, LENGTH

_BYTE = np.dtype(np.uint8)
_TYPICAL_COUNT = 16  # of a loop whose count depends on data
# Threads that keep their rows through a whole loop never wait for each other, so a body this many times smaller pays.
_WEIGHT_WITHOUT_WAITING = 12


class Plan:
    """The tasks of a stage or of a loop's body, and the arena that holds their scratch buffers."""

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        moments = list(_live_sets(tasks))
        self.buffers = dict.fromkeys(buffer for moment in moments for buffer in moment)
        offsets, size = plan_arena(moments, {x: padded(most(x.nbytes)) for x in self.buffers if x.is_scratch})
        header = ALIGNMENT if any(task.loop for task in tasks) else 0  # through which loops find their fuel
        self.offsets, self.arena_bytes = {x: header + offset for x, offset in offsets.items()}, header + size

    def estimated_cycles(self) -> float:
        """Those of one thread. It adds a cycle for each byte, since the first touch of memory faults pages in."""
        work = sum(cycles(launch, host()) / task.parts for task in self.tasks for launch, _ in task.members)
        is_touched = all(task.loop.scan.bound == LENGTH for task in self.tasks if task.loop)
        return work + self.arena_bytes * is_touched + sum(most(x.nbytes) for x in self.buffers if not x.is_scratch)


def _live_sets(tasks: list[Task]) -> Iterator[list[Buffer]]:
    """Yields each set of buffers that must be live at once: those of a serial launch, or of a whole tiled task."""
    for task in tasks:
        steps = [
            [x.buffer for x in launch.operands if x.buffer not in task.local]
            for launch, _ in [*task.setup, *task.members]
        ]
        yield from steps if task.rows == 1 else [[*task.per_part, *(buffer for step in steps for buffer in step)]]


class CarryPlaces(NamedTuple):
    """The two operands between which a carry's values alternate. The first may be its result."""

    first: int
    second: int
    per_part: int  # in bytes, if each thread keeps the whole carry for itself


@dataclass(frozen=True, eq=False)
class PlannedRepeat(Repeat):
    """Its operands are the body's arguments, the spare places of its carries, the body's arena and the frames."""

    plan: Plan
    parts: int  # if there are several, the plan is one task, and each thread runs its part through all iterations
    carry_places: tuple[CarryPlaces, ...]
    iteration_cycles: int


def frame_bytes(arrays: int, carries: int) -> int:
    """The room that one thread needs to keep track of a body's arrays (see `loop_driver.py`)."""
    return padded(8 * (1 + 2 * arrays + carries))


class _PlannedBody(NamedTuple):
    plan: Plan
    surroundings: Surroundings
    parts: int = 1
    copied_carries: Sequence[int] = ()  # each thread computes all of these


class _Planner:
    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._bodies: dict[Any, _PlannedBody] = {}

    def tasks(self, launches: Sequence[Launch], surroundings: Surroundings) -> list[Task]:
        if any(least(size) < 1 for launch in launches for size in launch.shape):
            raise UndecidedError("a kernel's loops always run at least once")
        copies: dict[Any, Buffer] = {}
        expanded = [
            each
            for launch in launches
            for each in (self._around(launch, surroundings, copies) if isinstance(launch, Repeat) else [launch])
        ]
        regions = find_regions(expanded, host(), self._thread_count, surroundings)
        recompute_across_regions(regions, self._thread_count, host())
        return make_tasks([region for region in regions if region.members], self._thread_count, host())

    def _body(self, loop: Repeat) -> _PlannedBody:
        scan, launches, arguments = loop.scan, loop.body.launches, loop.body.arguments
        runs = estimate(scan.length) if scan.bound == LENGTH else _TYPICAL_COUNT if scan.repeats else 1
        # Nothing is hoisted out of a branch, which may not run.
        fixed = scan.split_operands(arguments)[2] if scan.repeats or scan.bound == LENGTH else ()
        first_free = len(arguments) + (scan.bound == COUNT)
        is_flat = not any(isinstance(launch, Repeat) for launch in launches)
        if self._thread_count > 1 and scan.repeats and scan.bound != FLAG and is_flat:
            surroundings = Surroundings(fixed, runs, min(runs, _WEIGHT_WITHOUT_WAITING), first_free)
            if found := rows_through_all_iterations(loop, surroundings, self._thread_count):
                task, copied_carries = found
                return _PlannedBody(Plan([task]), surroundings, task.parts, copied_carries)
        surroundings = Surroundings(fixed, runs, 1, first_free)
        return _PlannedBody(Plan(self.tasks(launches, surroundings)), surroundings)

    def _around(self, loop: Repeat, outside: Surroundings, copies: dict[Any, Buffer]) -> Iterator[Launch]:
        """The loop, between the launches that were moved out of it. `copies` has those that earlier loops made."""
        if small := as_small_loop(loop):
            yield small
            return
        if loop.body not in self._bodies:
            self._bodies[loop.body] = self._body(loop)
        plan, inside, parts, copied_carries = self._bodies[loop.body]
        operands = [*loop.operands, *(Access(Buffer(x.dtype, x.size), ()) for x in inside.added)]

        def outer(access: Access) -> Access:
            if access.buffer.argument is None:
                return access
            place = operands[access.buffer.argument]
            return access._replace(buffer=place.buffer, offset=place.offset + access.offset)

        def moved(launch: Launch) -> Launch:
            return replace(launch, operands=tuple(map(outer, launch.operands)))

        for launch in inside.before:
            is_copy, position = len(launch.operands) == 2, launch.operands[0].buffer.argument or 0
            if is_copy and (key := (launch, outer(launch.operands[1]))) in copies:
                operands[position] = Access(copies[key], ())
            elif is_copy:
                copies[key] = operands[position].buffer
                yield from [] if outside.hoists(copy := moved(launch)) else [copy]
            else:
                yield moved(launch)
        changed = [x.operands[1].buffer.argument or 0 for x in inside.after]
        arrays, carry_places = len(operands), []

        def scratch(nbytes: int) -> int:
            operands.append(Access(Buffer(_BYTE, nbytes), ()))
            return len(operands) - 1

        for position, carry in enumerate(loop.body.arguments[: loop.scan.carries]):
            room = padded(most(carry.nbytes))
            if position in copied_carries:
                carry_places.append(CarryPlaces(scratch(parts * room), scratch(parts * room), room))
            else:
                carry_places.append(CarryPlaces(loop.inputs + position, scratch(room * loop.scan.repeats), 0))
        scratch(max(plan.arena_bytes, ALIGNMENT))
        scratch(parts * frame_bytes(2 + len(operands), len(carry_places)))
        stores = (*loop.stores, *(Store(position, 0) for position in changed))
        each = int(iteration_cycles(loop.body.launches, host()))
        steps = (*loop.steps, *[0] * (arrays - len(loop.steps)))
        yield PlannedRepeat(
            (), tuple(operands), stores, (), loop.body, steps, loop.scan, plan, parts, tuple(carry_places), each
        )
        yield from map(moved, inside.after)


def plan_stage(launches: Sequence[Launch], thread_count: int) -> list[Plan]:
    """The plan of the stage itself, and then that of each body."""
    runs: dict[Plan, int] = {}

    def visit(plan: Plan, times: int) -> None:
        runs[plan] = runs.get(plan, 0) + times
        for task in plan.tasks:
            task.runs = runs[plan]
            if isinstance(loop := task.loop, PlannedRepeat):
                visit(loop.plan, times * (estimate(loop.scan.length) if loop.scan.bound == LENGTH else 1))

    visit(Plan(_Planner(thread_count).tasks(launches, Surroundings())), 1)
    return list(runs)
