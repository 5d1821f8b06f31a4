"""Turns regions into tasks, by choosing the thread count, the tile height, and which buffers are local to a tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stagejit.backends.cpu.by_columns import NARROW, narrow_buffers, pays_for_all, stored_by_columns, with_local_factors
from stagejit.backends.cpu.calls import TileSizes
from stagejit.backends.cpu.loop_schedule import LONG_CHAIN_COST
from stagejit.backends.cpu.product_schedule import Pack, streams_right
from stagejit.backends.cpu.regions import CYCLES_PER_THREAD, cycles
from stagejit.backends.cpu.target import Target, core_cache_bytes
from stagejit.fuse.accumulators import accumulate_by_part
from stagejit.fuse.buffers import padded, plan_arena
from stagejit.fuse.loop_ir import Access, Buffer, Launch, Loop, Product, Repeat, copy_loop
from stagejit.fuse.regions import Member, Region, kept_within_tiles
from stagejit.ir.sizes import estimate, exact_quotient, least, most

_TILE_UNIT = 48  # a multiple of the product kernel's block heights and of the vector widths
_ROWS_PER_FETCH = 2 * _TILE_UNIT  # the fewest rows for which a right operand is fetched from beyond the core's cache
_MOST_TILE_ROWS = 96 * _TILE_UNIT
_MOST_TILE_CYCLES = 100_000_000  # bounds the delay after Ctrl-C, since a thread can stop only between steps
_COLUMN_UNIT = 32  # the rows of a tile that is stored by columns are a multiple of this, which is two vectors or more


@dataclass(eq=False)
class Task:
    """Each of `parts` threads runs `setup`, and then `members` on each of its tiles."""

    members: list[Member]
    rows: int = 1
    parts: int = 1
    tile: TileSizes = field(default_factory=TileSizes)
    setup: list[Member] = field(default_factory=list)
    local: dict[Buffer, int] = field(default_factory=dict)  # the offset of each in a thread's tile space
    tile_space: Buffer | None = None
    per_part: set[Buffer] = field(default_factory=set)  # buffers that hold one piece for each thread
    repeated: set[Buffer] = field(default_factory=set)  # buffers whose contents are the same for every tile
    runs: int = 1  # in one call, for a profile. A loop whose count depends on data counts as running once.

    @property
    def loop(self) -> Repeat | None:
        first = self.members[0].launch
        return first if isinstance(first, Repeat) else None


def private_buffers(regions: list[Region]) -> set[Buffer]:
    """The scratch buffers that only one region uses."""
    users: dict[Buffer, set[Region]] = defaultdict(set)
    for region in regions:
        for launch, _ in region.members:
            for access in launch.operands:
                users[access.buffer].add(region)
    return {buffer for buffer, found in users.items() if len(found) == 1 and buffer.is_scratch}


def make_tasks(regions: list[Region], threads: int, target: Target) -> list[Task]:
    """Serial launches in a row share a task. A loop always has one to itself."""
    private, tasks = private_buffers(regions), list[Task]()
    for region in regions:
        serial: Sequence[Launch] = [launch for launch, _ in region.members]
        if task := tiled_task(region, private, threads, target):
            sums = accumulate_by_part(task.members, task.parts)
            task.members, serial = sums.members, sums.totals
            task.setup += [Member(fill, None) for fill in sums.fills]
            task.per_part.update(sums.buffers)
            tasks.append(task)
        for launch in serial:
            if not tasks or tasks[-1].rows != 1 or tasks[-1].loop or isinstance(launch, Repeat):
                tasks.append(Task([]))
            tasks[-1].members.append(Member(launch, None))
    return tasks


def tiled_task(region: Region, private: set[Buffer], threads: int, target: Target, weight: int = 1) -> Task | None:
    """The region in tiles, without accumulators for its sums, or None if it should run as one piece."""
    launches, rows = [launch for launch, _ in region.members], region.rows
    if rows == 1:
        return None
    local = {buffer: most(buffer.nbytes // rows) for buffer in kept_within_tiles(region.members, private)}
    steps = [[access.buffer for access in launch.operands] for launch in launches]

    work = sum(cycles(launch, target) for launch in launches)
    parts = int(max(1, min(threads, least(rows), work * weight // CYCLES_PER_THREAD)))
    streamed = max(sum(x.footprint(a) for a in x.operands if a.strides[axis or 0] != 0) for x, axis in region.members)
    row_bytes = plan_arena(steps, local)[1] + streamed // estimate(rows) + 1
    if all(isinstance(launch, Pack) for launch in launches):
        row_bytes = 1  # nothing is read twice, so a thread takes its share in one go
    elif any(map(streams_right, launches)):
        row_bytes = min(row_bytes, core_cache_bytes() // 2 // _ROWS_PER_FETCH or 1)
    most_rows = min(_MOST_TILE_ROWS, int(_MOST_TILE_CYCLES * estimate(rows) / (work + 1)))
    tile = _tile_sizes(rows, parts, row_bytes, most_rows, any(isinstance(launch, Product) for launch in launches))
    if parts == 1 and tile.usual >= most(rows):
        return None

    members, by_columns = list(region.members), narrow_buffers(region.members, rows, local)
    has_long_columns = least(rows) >= 8 * _COLUMN_UNIT * parts and tile.usual >= _COLUMN_UNIT
    if has_long_columns and pays_for_all(members, rows, local, tile.usual, target):
        members, copies = with_local_factors(members, local)
        local |= {buffer: buffer.nbytes // rows for buffer in copies}
        steps = [[access.buffer for access in launch.operands] for launch, _ in members]
        by_columns, tile = set(local), TileSizes(_COLUMN_UNIT, -(-tile.usual // _COLUMN_UNIT) * _COLUMN_UNIT)
        capacity = tile.usual + tile.least + _COLUMN_UNIT // 2  # an odd multiple keeps columns in different cache sets
    else:
        capacity = min(tile.usual + tile.least, most(rows))
    members = [stored_by_columns(member, by_columns, capacity) for member in members]
    offsets, size = plan_arena(steps, {buffer: padded(each * capacity) for buffer, each in local.items()})
    space = Buffer(np.dtype(np.uint8), parts * padded(size))
    task = Task(members, rows, parts, tile, local=offsets, tile_space=space, per_part={space})
    _repeat_row_constants(task, capacity, target)
    return task


def _tile_sizes(rows: int, parts: int, row_bytes: int, most_rows: int, has_products: bool) -> TileSizes:
    usual = min(core_cache_bytes() // 2 // row_bytes, most_rows)
    if has_products or usual >= _TILE_UNIT:
        usual = max(1, usual // _TILE_UNIT) * _TILE_UNIT
    else:
        usual = 1 << max(0, usual.bit_length() - 1)
    fewest, largest = least(rows) // parts, -(-most(rows) // parts)
    # Threads and tiles divide the rows at multiples of `unit`, so it must be fine enough to share fairly.
    unit = min(usual & -usual, 32 if has_products else 64)
    while unit > 1 and exact_quotient(rows, unit * parts) is None and 8 * unit > fewest:
        unit //= 2
    return TileSizes(unit, min(usual, -(-largest // unit) * unit))


def _repeat_row_constants(task: Task, capacity: int, target: Target) -> None:
    """Repeats a broadcast row, such as a bias, for a whole tile.

    A costly loop over short rows can then be flattened into one long loop.
    """
    for index, (launch, axis) in enumerate(task.members):
        if (
            not isinstance(launch, Loop)
            or launch.reduced
            or (len(launch.shape), axis) != (2, 0)
            or launch.shape[0] != task.rows
        ):
            continue
        width, lanes = launch.shape[1], target.lanes(launch.operands[0].buffer.dtype.itemsize)
        is_short = width in range(NARROW + 1, 8 * lanes) and width % (2 * lanes) != 0
        strides = {None if x.indirect else x.strides for x in launch.operands}
        if launch.cost < LONG_CHAIN_COST or not is_short or strides - {(0, 0)} != {(width, 1), (0, 1)}:
            continue
        operands = list(launch.operands)
        for position, row in enumerate(operands):
            if row.strides == (0, 1):
                itemsize = row.buffer.dtype.itemsize
                copies = Buffer(row.buffer.dtype, task.parts * padded(capacity * width * itemsize) // itemsize)
                operands[position] = Access(copies, (width, 1))
                task.per_part.add(copies)
                task.setup.append(Member(copy_loop((capacity, width), operands[position], row), None))
                task.repeated.add(copies)
        task.members[index] = Member(replace(launch, operands=tuple(operands)), axis)
