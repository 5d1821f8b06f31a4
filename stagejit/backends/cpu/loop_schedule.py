"""Chooses a loop's order, its vector axis and its width."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from stagejit.backends.cpu.calls import Call, Extent, TileSizes
from stagejit.backends.cpu.loop_kernel import PREFETCH_DISTANCE, TERMS_PER_BLOCK, LoopSpec, OperandSpec, Spacing
from stagejit.backends.cpu.target import Target, core_cache_bytes
from stagejit.fuse.loop_ir import Buffer, Loop
from stagejit.ir.sizes import estimate

LONG_CHAIN_COST = 20  # a body this costly works on two vectors at a time, to hide the instructions' latency
_WORTH_WIDENING = 100_000  # for a loop that executes fewer instructions, the longer compilation never pays
_LONGER_CHAIN_COST, _WORTH_WIDENING_AGAIN = 40, 10_000_000  # the same, for four vectors
_FEW_OPERANDS = 8  # with more, four vectors of each would mostly be spilled
_SHORT_ROW = 8  # elements


class _Axis(NamedTuple):
    extent: Extent
    strides: tuple[int, ...]  # of each operand
    is_reduced: bool


def _merged_axes(loop: Loop, extents: Sequence[Extent]) -> list[_Axis]:
    """The loop's axes, without those of extent 1, and with neighbours merged where all strides allow it."""
    axes: list[_Axis] = []
    for position, extent in enumerate(extents):
        if extent == Extent(1):
            continue
        axis = _Axis(extent, tuple(x.strides[position] for x in loop.operands), position in loop.reduced)
        if (
            axes
            and extent.per_row == 0
            and axes[-1][1:] == (tuple(s * extent.fixed for s in axis.strides), axis.is_reduced)
        ):
            axis = axis._replace(extent=axes.pop().extent.times(extent.fixed))
        axes.append(axis)
    if not axes or (loop.reduced and not any(axis.is_reduced for axis in axes)):
        axes.append(_Axis(Extent(1), (0,) * len(loop.operands), bool(loop.reduced)))
    return axes


def _lanes(most: int, axis: _Axis, tile: TileSizes) -> int:
    return min(most, 1 << (axis.extent.least(tile).bit_length() - 1))


def _cost_of_vectorising(loop: Loop, axis: _Axis, most: int, tile: TileSizes) -> float:
    """Estimates the instructions for each element, if the loop is vectorised along `axis`."""
    lanes, extent = _lanes(most, axis, tile), axis.extent.usual(tile)
    combined = [store.operand for store in loop.stores if store.combine and not store.is_pointwise]
    reductions = {position for position in combined if not loop.operands[position].indirect}
    per_vector = loop.cost + 2
    for position, (operand, stride) in enumerate(zip(loop.operands, axis.strides)):
        if operand.indirect and axis.strides[operand.indirect.source] != 0:
            per_vector += 6 * lanes
        elif position not in reductions:
            per_vector += 1 if stride in (0, 1) else 2 * lanes
    per_run = 4 + 8 * len(reductions) * axis.is_reduced
    return (math.ceil(extent / lanes) * per_vector + per_run) / extent


def _streams(axes: Sequence[_Axis], position: int, itemsize: int, tile: TileSizes) -> bool:
    """Whether the loop soon reaches what lies ahead of this operand. In a few columns of a wide matrix it doesn't."""
    length = axes[-1].extent.usual(tile)
    gap = estimate(axes[-2].strides[position]) - length if len(axes) > 1 else 0
    return axes[-1].strides[position] == 1 and (length * itemsize >= 4 * PREFETCH_DISTANCE or 4 * abs(gap) <= length)


def as_word(number: np.ndarray) -> int:
    return int(np.frombuffer(number.tobytes().ljust(8, b"\0"), np.int64)[0])


def schedule_loop(
    loop: Loop, extents: Sequence[Extent], tile: TileSizes, local: Container[Buffer], target: Target
) -> Call:
    """The `local` buffers stay within a tile, and so in cache."""
    axes = _merged_axes(loop, extents)
    dtypes = [each.dtype for each in loop.body]
    most = target.lanes(max(4, *(x.itemsize for x in [x for x in dtypes if x.kind == "f"] or dtypes)))
    vector = min(reversed(axes), key=lambda axis: _cost_of_vectorising(loop, axis, most, tile))
    lanes, length = _lanes(most, vector, tile), vector.extent.usual(tile)
    if (
        (loop.cost >= LONG_CHAIN_COST or loop.reduced)
        and loop.cost * estimate(loop.points) >= _WORTH_WIDENING
        and (length % (2 * most) == 0 or length >= 16 * most)
        and set(vector.strides) <= {0, 1}
        and not any(x.indirect for x in loop.operands)
    ):
        is_long = loop.cost >= _LONGER_CHAIN_COST and loop.cost * estimate(loop.points) >= _WORTH_WIDENING_AGAIN
        has_room = len(loop.operands) <= _FEW_OPERANDS and length >= 32 * most
        lanes = _lanes((4 if is_long and has_room else 2) * most, vector, tile)
    # If each lane has an index of its own, the other axes run inside, so that an index is read and checked only once.
    is_indexed = any(x.indirect and vector.strides[x.indirect.source] != 0 for x in loop.operands)
    goes_outside = is_indexed and all(x is vector or x.extent.usual(tile) <= _SHORT_ROW for x in axes)
    axes.sort(key=lambda axis: (axis.is_reduced, (axis is vector) != goes_outside))

    walks: dict[tuple[int, ...], int] = {}
    operands = []
    for position, access in enumerate(loop.operands):
        itemsize, along = access.buffer.dtype.itemsize, vector.strides[position]
        spacing = Spacing(along if along in (0, 1) else 2)
        strides = tuple(axis.strides[position] * itemsize for axis in axes)
        is_invariant = strides[-1] == 0 and access.indirect is None
        walk = walks.setdefault((spacing.value, *strides), len(walks))
        # The processor's own prefetcher stops at each page, and behind a long body the next loads start late.
        is_stream = vector is axes[-1] and not access.indirect and _streams(axes, position, itemsize, tile)
        is_far = access.buffer not in local and loop.footprint(access) > core_cache_bytes()
        is_prefetched = is_stream and is_far and lanes >= most  # narrower vectors would ask for each line many times
        rows_from = access.indirect and access.indirect.source
        operands.append(OperandSpec(access.buffer.dtype, walk, spacing, is_invariant, rows_from, is_prefetched))
    terms = math.prod(axis.extent.usual(tile) for axis in axes if axis.is_reduced) // (
        lanes if vector.is_reduced else 1
    )
    spec = LoopSpec(
        lanes,
        sum(not axis.is_reduced for axis in axes),
        len(axes),
        next(level for level, axis in enumerate(axes) if axis is vector),
        terms > 2 * TERMS_PER_BLOCK,
        tuple(operands),
        loop.body,
        loop.stores,
    )
    static = [stride for walk in walks for stride in walk[1:]]
    for access in loop.operands:
        if access.indirect:
            static += [access.indirect.rows, access.indirect.stride * access.buffer.dtype.itemsize]
    return Call(spec, tuple(axis.extent for axis in axes), (*static, *map(as_word, loop.parameters)))
