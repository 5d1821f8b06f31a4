"""Maps a loop to blocks and threads."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cupy.loop_kernel import LoopSpec, OperandSpec, render
from stagejit.backends.cupy.source import THREADS, WARP
from stagejit.backends.cupy.steps import FAILURE, KernelStep
from stagejit.fuse.loop_ir import Access, Buffer, Loop, Store
from stagejit.ir.scalar import Instruction
from stagejit.ir.types import INT64

_MOST_BLOCKS = 8192  # beyond it, threads take several points
_BUSY_BLOCKS = 1024  # about as many as a large GPU holds at once
_LEAST_TERMS = 4  # for each thread of a team
_LONG_TERMS = 64  # for each thread; beyond it, a second launch is cheaper than idle multiprocessors
_NARROW_LIMIT = 1 << 30  # the limit for 32-bit indices, which leaves room for a counter's last increment


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # of each operand


def _merged_axes(loop: Loop, reduced: bool) -> list[Axis]:
    """The kept or the reduced axes, without those of extent 1, and with neighbours merged where strides allow."""
    axes: list[Axis] = []
    for position, extent in enumerate(loop.shape):
        if extent != 1 and (position in loop.reduced) == reduced:
            strides = tuple(x.strides[position] for x in loop.operands)
            if axes and axes[-1].strides == tuple(stride * extent for stride in strides):
                extent *= axes.pop().extent
            axes.append(Axis(extent, strides))
    return axes


class Walk(NamedTuple):
    """The order in which a loop's points are visited. The last axis of each list is the innermost."""

    kept: list[Axis]
    reduced: list[Axis]
    reductions: list[Store]
    along_rows: bool  # whether neighbouring threads should share an output, to read adjacent elements

    @property
    def outputs(self) -> int:
        return math.prod(axis.extent for axis in self.kept)

    @property
    def terms(self) -> int:
        return math.prod(axis.extent for axis in self.reduced)


def choose_walk(loop: Loop) -> Walk:
    reductions = [x for x in loop.stores if x.combine and not loop.operands[x.operand].indirect]
    targets = {store.operand for store in reductions}

    def adjacent(axis: Axis) -> int:
        return sum(stride in (1, -1) for at, stride in enumerate(axis.strides) if at not in targets)

    kept, reduced = (sorted(_merged_axes(loop, reduced), key=adjacent) for reduced in (False, True))
    return Walk(kept, reduced, reductions, not kept or (bool(reduced) and adjacent(reduced[-1]) >= adjacent(kept[-1])))


def reach(shape: Sequence[int], access: Access) -> int:
    """How far from its first element an operand can be touched."""
    rows = access.indirect.rows * abs(access.indirect.stride) if access.indirect else 0
    return rows + sum((extent - 1) * abs(stride) for extent, stride in zip(shape, access.strides))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def flat_geometry(points: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and the block for points that are independent."""
    threads = min(THREADS, -(-points // WARP) * WARP)
    return (min(-(-points // threads), _MOST_BLOCKS), 1), (threads, 1)


def _team(outputs: int, terms: int, along_rows: bool) -> tuple[int, int]:
    """How many threads share an output, and how many outputs share a block.

    Neighbours should read adjacent elements.
    """
    room = THREADS if along_rows else THREADS // min(WARP, power_of_two(outputs))
    team = min(room, power_of_two(-(-terms // _LEAST_TERMS)))
    return team, min(THREADS // team, power_of_two(outputs))


def schedule_loop(loop: Loop, by_value: Collection[int | None] = (), may_split: bool = True) -> list[KernelStep]:
    """Schedules a loop as one kernel, or as two for a long reduction to few outputs.

    The arguments in `by_value` are passed as numbers, and not as pointers.
    """
    walk = choose_walk(loop)
    outputs, terms = walk.outputs, walk.terms
    if not walk.reductions:
        return [_step(loop, walk, by_value, "", *flat_geometry(outputs))]

    team, slots = _team(outputs, terms, walk.along_rows)
    blocks, splits = min(-(-outputs // slots), _MOST_BLOCKS), 1
    if may_split and terms > team * _LONG_TERMS:
        splits = max(1, min(_BUSY_BLOCKS // blocks, terms // (team * _LEAST_TERMS)))
    after = []
    if splits > 1:
        loop, second = _in_two_passes(loop, walk.reductions, splits, outputs)
        after = schedule_loop(second, may_split=False)
    team_axis, block = ("x", (team, slots)) if walk.along_rows else ("y", (slots, team))
    return [_step(loop, walk, by_value, team_axis, (blocks, splits), block), *after]


def _in_two_passes(loop: Loop, reductions: list[Store], splits: int, outputs: int) -> tuple[Loop, Loop]:
    """Splits a reduction in two loops: one leaves `splits` partial results for each output, and one combines them.

    It relies on the target of a reduction always being dense.
    """
    operands, count = list(loop.operands), len(reductions)
    partials, targets = [], []
    for store in reductions:
        target = operands[store.operand]
        partial = Buffer(target.buffer.dtype, splits * outputs)
        operands[store.operand] = Access(partial, target.strides)
        partials.append(Access(partial, (outputs, 1)))
        targets.append(target._replace(strides=(0, 1)))
    stores = tuple(x._replace(accumulates=False) if x in reductions else x for x in loop.stores)
    loads = tuple(Instruction("load", x.buffer.dtype, immediate=at) for at, x in enumerate(partials))
    finishes = tuple(store._replace(operand=count + at, value=at) for at, store in enumerate(reductions))
    second = Loop((splits, outputs), (*partials, *targets), finishes, (0,), loads)
    return replace(loop, operands=tuple(operands), stores=stores), second


def describe_loop(
    loop: Loop, walk: Walk, by_value: Collection[int | None], index: np.dtype, team_axis: str = ""
) -> tuple[LoopSpec, dict[str, Any]]:
    """What the loop's code depends on, and the value of each number that the code may ask for."""
    axes = walk.kept + walk.reduced
    numbers: dict[str, Any] = {f"parameter{at}": x[()] for at, x in enumerate(loop.parameters)}
    numbers |= {f"extent{at}": axis.extent for at, axis in enumerate(axes)}
    numbers |= {"outputs": walk.outputs, "terms": walk.terms}
    walks: dict[tuple[int, ...], int] = {}
    operands = []
    for position, (buffer, _, _, indirect) in enumerate(loop.operands):
        strides = tuple(axis.strides[position] for axis in axes)
        own = walks.setdefault(strides, len(walks))
        numbers |= {f"stride{own}_{at}": stride for at, stride in enumerate(strides)}
        if indirect:
            numbers |= {f"rows{position}": indirect.rows, f"row_stride{position}": indirect.stride}
        operands.append(OperandSpec(buffer.dtype, own, indirect and indirect.source, buffer.argument in by_value))
    built_in = tuple(tuple(stride if stride in (0, 1) else None for stride in strides) for strides in walks)
    return LoopSpec(index, len(walk.kept), built_in, tuple(operands), loop.body, loop.stores, team_axis), numbers


def _step(
    loop: Loop,
    walk: Walk,
    by_value: Collection[int | None],
    team_axis: str,
    grid: tuple[int, int],
    block: tuple[int, int],
) -> KernelStep:
    is_wide = max(loop.points, *(reach(loop.shape, x) for x in loop.operands)) >= _NARROW_LIMIT
    spec, numbers = describe_loop(loop, walk, by_value, INT64 if is_wide else np.dtype(np.int32), team_axis)
    kernel = render(spec)
    values = tuple(dtype.type(numbers[name]) for name, dtype in kernel.numbers)
    return KernelStep((*loop.operands, Access(FAILURE, ())), loop.written, kernel, grid, block, values)
