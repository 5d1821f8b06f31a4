"""Plans a fused kernel: the tile's height, the launches between each pair of barriers, and what shared memory holds."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stagejit.backends.cupy.functions import SPILLED
from stagejit.backends.cupy.loop_function import copies_of_sums
from stagejit.backends.cupy.steps import prerequisites
from stagejit.fuse.accumulators import accumulate_by_part
from stagejit.fuse.buffers import plan_arena
from stagejit.fuse.loop_ir import BATCH, COLUMNS, INNER, RIGHT, ROWS, Access, Buffer, Launch, Loop, Product, copy_loop
from stagejit.fuse.regions import Member, kept_within_tiles
from stagejit.ir.sizes import Size, most, symbol

BLOCK_THREADS = 512
BLOCKS_PER_MULTIPROCESSOR = 1
_SHARED_FRACTION = 0.75  # the rest of a multiprocessor's on-chip memory is left to serve as its cache
_WEIGHTS_FRACTION = 0.5  # of the shared memory in use, at most
_TILE_POINTS = 4096  # the points in a tile of the widest launches; fewer would idle threads, and more would spill
_SHORTEST_TILE = 2
_TALLEST_TILE = 2048
_ROUND_POINTS = 4096  # a round with this many points has enough work to hide its latencies
_ROUNDS_AHEAD = 32  # how far a launch may move ahead of its neighbours, and so lengthen its results' lives
_GRAIN = 128  # bytes, to which a local buffer is rounded up


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one block may have

    @property
    def tile_bytes(self) -> int:
        return int(self.shared_bytes * _SHARED_FRACTION) // BLOCKS_PER_MULTIPROCESSOR


Round = list[Member]  # launches that are independent of each other, so that no barrier separates them


@dataclass(eq=False)
class Tiling:
    """Each of `blocks` blocks runs `setup`, and then `rounds` on each of its tiles. A launch's shape is a tile's."""

    rounds: list[Round]
    rows: int = 1
    capacity: int = 1  # the height of the tallest tile
    blocks: int = 1
    setup: Round = field(default_factory=list)
    places: dict[Buffer, int] = field(default_factory=dict)  # each local buffer's offset, as for `Passing.LOCAL`
    shared_bytes: int = 0
    spill_bytes: int = 0  # for each block
    per_block: set[Buffer] = field(default_factory=set)  # buffers that hold one piece for each block
    before: list[Loop] = field(default_factory=list)  # independent loops that an earlier kernel must run
    after: list[Loop] = field(default_factory=list)  # independent loops that a later kernel must run


def tile_height(rows: int, blocks: int, capacity: int) -> int:
    """The least tile height that gives no block more tiles than a height of `capacity` would."""
    tiles_each = -(-rows // (blocks * capacity))
    return min(capacity, max(_SHORTEST_TILE, -(-rows // (blocks * tiles_each))))


def in_one_block(launches: Sequence[Launch], private: set[Buffer], card: Card) -> Tiling:
    tiling = Tiling(_in_rounds([Member(launch, None) for launch in launches]))
    accesses = [(x, launch) for launch in launches for x in launch.operands]
    scattered = {x.buffer for x, launch in accesses if x.indirect and x.buffer in launch.written}
    sizes = {x.buffer: x.buffer.nbytes for x, _ in accesses if x.buffer in private and x.buffer not in scattered}
    _place_locals(tiling, {x: size for x, size in sizes.items() if not isinstance(size, Size)}, [], card)
    return tiling


def in_tiles(members: Sequence[Member], rows: int, private: set[Buffer], card: Card) -> Tiling:
    """Plans a kernel that runs `members` tile by tile. `private` holds the scratch buffers that only they use."""
    blocks, capacity = card.multiprocessors * BLOCKS_PER_MULTIPROCESSOR, _capacity(members, rows)
    if not isinstance(rows, Size):  # otherwise one kernel serves every size, and some of its blocks may be idle
        capacity = tile_height(rows, blocks, capacity)
        blocks = min(blocks, -(-rows // capacity))

    def on_a_tile(member: Member) -> Member:
        launch, axis = member
        shape = [n // rows * symbol(0, 1, capacity) if at == axis else n for at, n in enumerate(launch.shape)]
        return Member(replace(launch, shape=tuple(shape)), axis)

    def copies(member: Member) -> int:
        launch = on_a_tile(member).launch
        return copies_of_sums(launch, BLOCK_THREADS) if isinstance(launch, Loop) else 1

    sizes = {buffer: buffer.nbytes // rows * capacity for buffer in kept_within_tiles(members, private)}
    sums = accumulate_by_part(members, blocks, scatters=False, copies=copies)
    tiled, packs = _with_packed_weights(list(map(on_a_tile, sums.members)))
    resident = _resident(packs, tiled, card)
    tiling = Tiling(_in_rounds(tiled), rows, capacity, blocks, per_block=set(sums.buffers), after=sums.totals)
    tiling.setup = [Member(loop, None) for loop in [*sums.fills, *(packs[buffer] for buffer in resident)]]
    tiling.before = [loop for buffer, loop in packs.items() if buffer not in resident]
    _place_locals(tiling, sizes, resident, card)
    return tiling


def _capacity(members: Sequence[Member], rows: int) -> int:
    widths = [
        launch.shape[COLUMNS] if isinstance(launch, Product) and axis == INNER else _result_points(launch) // rows
        for launch, axis in members
    ]
    typical = sum(width * width for width in widths) // sum(widths)  # the wide launches take most of the time
    return max(_SHORTEST_TILE, min(_TILE_POINTS // typical // 8 * 8, _TALLEST_TILE))


def _result_points(launch: Launch) -> int:
    return launch.points // launch.shape[INNER] if isinstance(launch, Product) else launch.points


def _with_packed_weights(members: Sequence[Member]) -> tuple[list[Member], dict[Buffer, Loop]]:
    """Gives each right factor that all tiles share a dense, aligned copy, from which a warp loads whole vectors."""
    copies: dict[tuple[Access, int, int], Buffer] = {}
    packs: dict[Buffer, Loop] = {}
    packed = []
    for launch, axis in members:
        if isinstance(launch, Product) and axis == ROWS and launch.shape[BATCH] == 1:
            right, columns, inner = launch.operands[RIGHT], launch.shape[COLUMNS], launch.shape[INNER]
            if (right, columns, inner) not in copies:
                copy = copies[right, columns, inner] = Buffer(right.buffer.dtype, inner * columns)
                source = right._replace(strides=(right.strides[INNER], right.strides[COLUMNS]))
                packs[copy] = copy_loop((inner, columns), Access(copy, (columns, 1)), source)
            right = Access(copies[right, columns, inner], (0, 0, 1, columns))
            launch = replace(launch, operands=(*launch.operands[:RIGHT], right))
        packed.append(Member(launch, axis))
    return packed, packs


def _resident(packs: dict[Buffer, Loop], members: Sequence[Member], card: Card) -> list[Buffer]:
    """The packed weights that stay in shared memory: the most used, for as long as there is room."""
    uses = Counter(x.buffer for launch, _ in members for x in launch.operands if x.buffer in packs)
    chosen, room = [], card.tile_bytes * _WEIGHTS_FRACTION
    for buffer, _ in uses.most_common():
        if _in_grains(buffer.nbytes) <= room:
            chosen.append(buffer)
            room -= _in_grains(buffer.nbytes)
    return chosen


def _in_grains(nbytes: int) -> int:
    return -(-nbytes // _GRAIN) * _GRAIN


def _in_rounds(members: Sequence[Member]) -> list[Round]:
    """Each launch joins the first round that comes after those that it needs, and that has room for it."""
    rounds: list[Round] = []
    points: list[int] = []
    round_of: list[int] = []
    for member, needed in zip(members, prerequisites([member.launch for member in members])):
        at = max([0, len(rounds) - _ROUNDS_AHEAD, *(round_of[earlier] + 1 for earlier in needed)])
        while at < len(rounds) and points[at] >= _ROUND_POINTS:
            at += 1
        if at == len(rounds):
            rounds.append([])
            points.append(0)
        rounds[at].append(member)
        points[at] += most(_result_points(member.launch)) // (2 if isinstance(member.launch, Product) else 1)
        round_of.append(at)
    return rounds


def _place_locals(tiling: Tiling, sizes: dict[Buffer, int], resident: Sequence[Buffer], card: Card) -> None:
    """Places the local buffers.

    Those with the most uses for their lifetime get shared memory, and the rest are spilled.
    """
    for buffer in resident:
        tiling.places[buffer] = tiling.shared_bytes
        tiling.shared_bytes += _in_grains(buffer.nbytes)
    uses = [[x.buffer for launch, _ in each for x in launch.operands if x.buffer in sizes] for each in tiling.rounds]
    times: dict[Buffer, list[int]] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            times.setdefault(buffer, []).append(time)
    ranked = sorted(times, key=lambda x: (times[x][-1] - times[x][0] + 1) / len(times[x]))

    def lay_out(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
        return plan_arena(uses, {buffer: _in_grains(sizes[buffer]) for buffer in buffers})

    room = card.tile_bytes - tiling.shared_bytes
    count = bisect_right(range(1, len(ranked) + 1), room, key=lambda count: lay_out(ranked[:count])[1])
    (shared, shared_bytes), (spilled, tiling.spill_bytes) = lay_out(ranked[:count]), lay_out(ranked[count:])
    tiling.places |= {buffer: tiling.shared_bytes + offset for buffer, offset in shared.items()}
    tiling.places |= {buffer: SPILLED + offset for buffer, offset in spilled.items()}
    tiling.shared_bytes += shared_bytes
