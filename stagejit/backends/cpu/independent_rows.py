"""Finds the loops in which each thread can take its own rows through all iterations, and never wait for another.

That is so for a batch of sequences or of trajectories. The body must be one region, whose carries stay in their rows.
Small work that has no rows, such as advancing the time, is done by every thread for itself.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stagejit.backends.cpu.regions import Surroundings, cycles, find_regions
from stagejit.backends.cpu.target import host
from stagejit.backends.cpu.tiling import Task, private_buffers, tiled_task
from stagejit.fuse.accumulators import accumulate_by_part
from stagejit.fuse.buffers import padded
from stagejit.fuse.loop_ir import Access, Buffer, Launch, Loop, Repeat, fill_loop
from stagejit.fuse.regions import Member, Region, Write, stays_in_rows, write_kind
from stagejit.ir.sizes import least, most

_MOST_REPEATED_SHARE = 0.1  # of the work on the rows


def _keeps_to_its_rows(loop: Repeat, shared: Sequence[Launch], rows: Region) -> bool:
    """Whether no thread reads or writes what another does, apart from identical values and the accumulators."""
    firsts = loop.body.arguments[: loop.scan.carries]
    lasts, sums, stacks = loop.scan.split_results(loop.body.arguments[loop.inputs :])
    writers = Counter(buffer for launch in shared for buffer in launch.written)
    for launch, axis in rows.members:
        for store in launch.stores:
            buffer, kind = launch.operands[store.operand].buffer, write_kind(launch, store, axis or 0)
            if buffer in writers or (kind is Write.PARTIAL and buffer not in sums):
                return False
            if kind is Write.OTHER and buffer not in stacks:
                return False
    divided = {first for first, last in zip(firsts, lasts) if last not in writers}
    reads = [(launch, access, axis or 0) for launch, axis in rows.members for access in launch.operands]
    if any(access.buffer in divided and not stays_in_rows(launch, access, axis) for launch, access, axis in reads):
        return False
    for launch in shared:  # every thread writes a row of such a stack, so no write may be seen half done
        is_plain = isinstance(launch, Loop) and not any(store.accumulates for store in launch.stores)
        if any(x in sums or (x in stacks and not (is_plain and writers[x] == 1)) for x in launch.written):
            return False
    return all(isinstance(x, Loop) and divided.isdisjoint(access.buffer for access in x.operands) for x in shared)


def _repeat_in_each_part(task: Task, shared: Sequence[Launch]) -> None:
    scratch = [buffer for launch in shared for buffer in launch.written if buffer.is_scratch]
    own = {x: Buffer(x.dtype, task.parts * padded(most(x.nbytes)) // x.dtype.itemsize) for x in scratch}

    def with_own_buffers(member: Member) -> Member:
        operands = tuple(x._replace(buffer=own.get(x.buffer, x.buffer)) for x in member.launch.operands)
        return member._replace(launch=replace(member.launch, operands=operands))

    task.setup = list(map(with_own_buffers, [*(Member(launch, None) for launch in shared), *task.setup]))
    task.members = list(map(with_own_buffers, task.members))
    task.per_part.update(own.values())


def rows_through_all_iterations(
    loop: Repeat, surroundings: Surroundings, thread_count: int
) -> tuple[Task, list[int]] | None:
    """The body as one task, and the carries that each thread computes for itself, or None if it can't be one."""
    if any(least(size) < 1 for launch in loop.body.launches for size in launch.shape):
        return None
    regions = find_regions(list(loop.body.launches), host(), thread_count, surroundings)
    if not regions or [region.rows for region in regions[:-1]] not in ([], [1]) or regions[-1].rows == 1:
        return None
    shared, rows = [launch for region in regions[:-1] for launch, _ in region.members], regions[-1]
    work = sum(cycles(launch, host()) for launch, _ in rows.members)
    if sum(cycles(launch, host()) for launch in shared) > _MOST_REPEATED_SHARE * work:
        return None
    if not _keeps_to_its_rows(loop, shared, rows):
        return None
    task = tiled_task(rows, private_buffers(regions), thread_count, host(), surroundings.weight)
    if task is None or task.parts == 1:
        return None

    sums = accumulate_by_part(task.members, task.parts)
    task.members = sums.members
    task.per_part.update(sums.buffers)
    for pieces in sums.buffers:
        surroundings.add_argument(pieces)
        surroundings.before.append(fill_loop((pieces.size,), Access(pieces, (1,)), np.zeros((), pieces.dtype)))
    surroundings.after += sums.totals
    _repeat_in_each_part(task, shared)
    written = {buffer for launch in shared for buffer in launch.written}
    lasts = loop.body.arguments[loop.inputs :][: loop.scan.carries]
    return task, [position for position, last in enumerate(lasts) if last in written]
