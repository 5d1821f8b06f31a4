"""Stores a tile's buffers column by column, so that its rows lie along the vectors' lanes.

A row of 3 or of 20 fills a vector of 16 badly, but a column of a tile always fills it well. Very narrow buffers are
stored so wherever that is possible. Wider ones are only if all of a tile's can be, and its products gain enough.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from stagejit.backends.cpu.product_schedule import DotProduct, PackedProduct, dot_block
from stagejit.backends.cpu.regions import cycles
from stagejit.backends.cpu.target import Target
from stagejit.fuse.loop_ir import (
    BATCH,
    COLUMNS,
    INNER,
    LEFT,
    OUT,
    RIGHT,
    ROWS,
    Access,
    Buffer,
    Loop,
    Product,
    copy_loop,
)
from stagejit.fuse.regions import Member
from stagejit.ir.sizes import estimate

NARROW = 4  # elements in a row
_MOST_COST = 0.95  # by columns, as a share of that by rows
_STRIDED_LOAD_COST, _STRIDED_STORE_COST, _LANE_SUM_COST = 2, 4, 3  # in instructions, for each element
_ROW_COST = 4  # what a product or a reduction spends on starting and ending each row


def narrow_buffers(members: Sequence[Member], rows: int, local: Collection[Buffer]) -> set[Buffer]:
    """Those of the `local` buffers that are very narrow, and that only kernels which take any strides use."""
    narrow = {buffer for buffer in local if buffer.size // rows in range(2, NARROW + 1)}
    for launch, axis in members:
        for position, access in enumerate(launch.operands):
            takes_any_strides = isinstance(launch, Loop) or (isinstance(launch, Product) and position == LEFT)
            if launch.shape[axis or 0] != rows or not takes_any_strides:
                narrow.discard(access.buffer)
    return narrow


def pays_for_all(
    members: Sequence[Member], rows: int, local: Collection[Buffer], tile_rows: int, target: Target
) -> bool:
    """Whether all the `local` buffers can and should be stored by columns. It compares the instructions for one row."""
    by_rows = by_columns = 0.0
    for launch, axis in members:
        others = [size for other, size in enumerate(launch.shape) if other != axis]
        if axis is None or launch.shape[axis] != rows or not all(isinstance(size, int) for size in others):
            return False
        outside = [
            x for x in launch.operands if x.buffer not in local and (x.indirect or x.strides[axis] not in (0, 1))
        ]
        if isinstance(launch, Loop):
            points, same = math.prod(others), 2 * cycles(launch, target) / estimate(rows)
            by_rows += same + _ROW_COST * (points > NARROW and bool(launch.reduced))
            strided = sum(_STRIDED_STORE_COST if x.buffer in launch.written else _STRIDED_LOAD_COST for x in outside)
            by_columns += same + strided * points * (points > NARROW)
            continue
        if not isinstance(launch, Product) or launch.shape[BATCH] != 1:
            return False
        out, columns = launch.operands[OUT], launch.shape[COLUMNS]
        lanes, height = target.lanes(out.buffer.dtype.itemsize), launch.shape[INNER if axis == ROWS else ROWS]
        if not (out.buffer in local if axis == ROWS else isinstance(out.strides[ROWS], int)):
            return False
        by_rows += _ROW_COST + height * math.ceil(columns / min(lanes, 1 << (columns.bit_length() - 1)))
        by_columns += sum(_STRIDED_LOAD_COST * (height if x is launch.operands[LEFT] else columns) for x in outside)
        if axis == ROWS:
            by_columns += height * columns / lanes
        else:
            sides = zip((height, columns), dot_block(launch, target))
            elements = math.prod(math.ceil(size / block) * block for size, block in sides)
            by_columns += elements * (1 / lanes + _LANE_SUM_COST / tile_rows)
    return by_columns < _MOST_COST * by_rows


def with_local_factors(members: Sequence[Member], local: Collection[Buffer]) -> tuple[list[Member], list[Buffer]]:
    """Has each product read its rows from within the tile, and its weights unpacked. Also gives the new buffers."""
    copies: dict[tuple[Access, int], Buffer] = {}
    changed = []
    for launch, axis in members:
        if isinstance(launch, Product) and axis is not None:
            operands = list(launch.operands)
            if isinstance(launch, PackedProduct):
                operands[RIGHT] = launch.unpacked
            for position, across in {LEFT: INNER}.items() if axis == ROWS else {LEFT: ROWS, RIGHT: COLUMNS}.items():
                if (factor := operands[position]).buffer in local:
                    continue
                rows, width = launch.shape[axis], launch.shape[across]
                source = factor._replace(strides=(factor.strides[axis], factor.strides[across]))
                if (source, width) not in copies:
                    copy = copies[source, width] = Buffer(factor.buffer.dtype, rows * width)
                    changed.append(Member(copy_loop((rows, width), Access(copy, (width, 1)), source), 0))
                strides = tuple({axis: width, across: 1}.get(each, 0) for each in range(4))
                operands[position] = Access(copies[source, width], strides)
            launch = Product(launch.shape, tuple(operands), launch.stores, launch.reduced)
        changed.append(Member(launch, axis))
    return changed, list(copies.values())


def stored_by_columns(member: Member, buffers: Collection[Buffer], capacity: int) -> Member:
    """The member, with each column of the `buffers` in `capacity` adjacent elements."""
    launch, axis = member

    def by_columns(access: Access) -> Access:
        if access.buffer not in buffers:
            return access
        strides = tuple(1 if other == axis else stride * capacity for other, stride in enumerate(access.strides))
        return Access(access.buffer, strides, access.offset * capacity)

    launch = replace(launch, operands=tuple(map(by_columns, launch.operands)))
    if isinstance(launch, Product) and launch.operands[OUT].buffer in buffers:
        return Member(_transposed(launch), COLUMNS)
    if isinstance(launch, Product) and launch.operands[RIGHT].buffer in buffers:
        return Member(DotProduct(**vars(launch)), axis)
    return Member(launch, axis)


def _transposed(product: Product) -> Product:
    """The product that gives the transposed result, from the transposed factors in the other order."""

    def swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return sizes[BATCH], sizes[COLUMNS], sizes[ROWS], sizes[INNER]

    out, left, right = (x._replace(strides=swapped(x.strides)) for x in product.operands)
    return replace(product, shape=swapped(product.shape), operands=(out, right, left))
