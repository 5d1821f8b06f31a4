"""Maps a loop to blocks and threads."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cupy.loop_kernel import FLAG, LoopSpec, OperandSpec, render
from stagejit.backends.cupy.source import THREADS, Kernel
from stagejit.fuse.loop_ir import Access, Buffer, Loop, Store
from stagejit.ir.scalar import Instruction
from stagejit.ir.types import INT64

FAILURE = Buffer(FLAG, 1, argument=-1)

_WARP = 32
_MOST_BLOCKS = 8192  # beyond it, threads take several points
_BUSY_BLOCKS = 1024  # about as many as a large GPU holds at once
_LEAST_TERMS = 4  # for each thread of a team
_LONG_TERMS = 64  # for each thread; beyond it, a second launch is cheaper than idle multiprocessors
_NARROW_LIMIT = 1 << 30  # leaves a 32-bit counter room for its last step


class KernelStep(NamedTuple):
    operands: tuple[Access, ...]
    kernel: Kernel
    grid: tuple[int, int]
    block: tuple[int, int]
    numbers: tuple[np.generic, ...]

    def bind(self, functions: Mapping[Kernel, Any]) -> Callable[..., None]:
        function, grid, block, numbers = functions[self.kernel], self.grid, self.block, self.numbers
        return lambda *pointers: function(grid, block, pointers + numbers)


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # of each operand


def _merged_axes(loop: Loop, reduced: bool) -> list[_Axis]:
    """Without axes of one element, and with each run of axes that is laid out as one made one."""
    axes: list[_Axis] = []
    for position, extent in enumerate(loop.shape):
        if extent != 1 and (position in loop.reduced) == reduced:
            strides = tuple(x.strides[position] for x in loop.operands)
            if axes and axes[-1].strides == tuple(stride * extent for stride in strides):
                extent *= axes.pop().extent
            axes.append(_Axis(extent, strides))
    return axes


def _reach(shape: Sequence[int], access: Access) -> int:
    """How far from its first element an operand can be touched."""
    rows = access.indirect.rows * abs(access.indirect.stride) if access.indirect else 0
    return rows + sum((extent - 1) * abs(stride) for extent, stride in zip(shape, access.strides))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def flat_geometry(points: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and the block for points that are independent."""
    threads = min(THREADS, -(-points // _WARP) * _WARP)
    return (min(-(-points // threads), _MOST_BLOCKS), 1), (threads, 1)


def _team(outputs: int, terms: int, along_rows: bool) -> tuple[int, int]:
    """The threads that share an output, and the outputs that share a block. Neighbours read adjacent elements."""
    room = THREADS if along_rows else THREADS // min(_WARP, _power_of_two(outputs))
    team = min(room, _power_of_two(-(-terms // _LEAST_TERMS)))
    return team, min(THREADS // team, _power_of_two(outputs))


def schedule_loop(loop: Loop, by_value: Collection[int | None] = (), may_split: bool = True) -> list[KernelStep]:
    """One step, or two for a reduction to a few long outputs. The arguments in `by_value` are numbers."""
    reductions = [x for x in loop.stores if x.combine and not loop.operands[x.operand].indirect]
    targets = {store.operand for store in reductions}
    kept, reduced = _merged_axes(loop, reduced=False), _merged_axes(loop, reduced=True)

    def adjacent(axis: _Axis) -> int:
        return sum(abs(stride) == 1 for at, stride in enumerate(axis.strides) if at not in targets)

    kept.sort(key=adjacent)
    reduced.sort(key=adjacent)
    outputs, terms = (math.prod(axis.extent for axis in axes) for axes in (kept, reduced))
    if not reductions:
        return [_step(loop, kept, [], by_value, "", *flat_geometry(outputs))]

    along_rows = not kept or (bool(reduced) and adjacent(reduced[-1]) >= adjacent(kept[-1]))
    team, slots = _team(outputs, terms, along_rows)
    blocks, splits = min(-(-outputs // slots), _MOST_BLOCKS), 1
    if may_split and terms > team * _LONG_TERMS:
        splits = max(1, min(_BUSY_BLOCKS // blocks, terms // (team * _LEAST_TERMS)))
    after = []
    if splits > 1:
        loop, second = _in_two_passes(loop, reductions, splits, outputs)
        after = schedule_loop(second, may_split=False)
    team_axis, block = ("x", (team, slots)) if along_rows else ("y", (slots, team))
    return [_step(loop, kept, reduced, by_value, team_axis, (blocks, splits), block), *after]


def _in_two_passes(loop: Loop, reductions: list[Store], splits: int, outputs: int) -> tuple[Loop, Loop]:
    """The first leaves `splits` partial results for each output. A reduction's target is always dense."""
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


def _step(
    loop: Loop,
    kept: list[_Axis],
    reduced: list[_Axis],
    by_value: Collection[int | None],
    team_axis: str,
    grid: tuple[int, int],
    block: tuple[int, int],
) -> KernelStep:
    axes = kept + reduced
    numbers: dict[str, Any] = {f"parameter{at}": x[()] for at, x in enumerate(loop.parameters)}
    numbers |= {f"extent{at}": axis.extent for at, axis in enumerate(axes)}
    numbers |= {"outputs": math.prod(x.extent for x in kept), "terms": math.prod(x.extent for x in reduced)}
    walks: dict[tuple[int, ...], int] = {}
    operands = []
    for position, (buffer, _, _, indirect) in enumerate(loop.operands):
        strides = tuple(axis.strides[position] for axis in axes)
        walk = walks.setdefault(strides, len(walks))
        numbers |= {f"stride{walk}_{at}": stride for at, stride in enumerate(strides)}
        if indirect:
            numbers |= {f"rows{position}": indirect.rows, f"row_stride{position}": indirect.stride}
        operands.append(OperandSpec(buffer.dtype, walk, indirect and indirect.source, buffer.argument in by_value))
    is_wide = max(loop.points, *(_reach(loop.shape, x) for x in loop.operands)) >= _NARROW_LIMIT
    built_in = tuple(tuple(stride if stride in (0, 1) else None for stride in walk) for walk in walks)
    index = INT64 if is_wide else np.dtype(np.int32)
    kernel = render(LoopSpec(index, len(kept), built_in, tuple(operands), loop.body, loop.stores, team_axis))
    values = tuple(dtype.type(numbers[name]) for name, dtype in kernel.numbers)
    return KernelStep((*loop.operands, Access(FAILURE, ())), kernel, grid, block, values)
