"""Chooses how each matrix product runs: as a plain loop or in register blocks, packed or in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from stagejit.backends.cpu.calls import Call, Extent, TileSizes
from stagejit.backends.cpu.product_kernel import PackSpec, Panel, ProductSpec
from stagejit.backends.cpu.target import Target
from stagejit.fuse.loop_ir import (
    BATCH,
    COLUMNS,
    INNER,
    LEFT,
    RIGHT,
    ROWS,
    Access,
    Buffer,
    Launch,
    Loop,
    Product,
    Store,
    copy_loop,
)
from stagejit.ir.layout import Layout
from stagejit.ir.scalar import Instruction
from stagejit.ir.sizes import least

_MOST_ROWS = 6  # each takes a general register
_FMA_LATENCY = 5


@dataclass(frozen=True, eq=False)
class PackedProduct(Product):
    panel: Panel


@dataclass(frozen=True, eq=False)
class Pack(Launch):
    """Copies a matrix into panels. Its axes are the panels, the inner axis, and a panel's columns."""

    panel: Panel
    columns: int
    column_stride: int


@dataclass(frozen=True, eq=False)
class ThinProduct(Loop):
    """A product that runs as a plain loop."""


def is_thin(product: Product) -> bool:
    """Too few columns to fill a vector: such a product is better as a loop along another axis."""
    dtype = product.operands[0].buffer.dtype
    return dtype.kind != "f" or least(product.shape[COLUMNS]) < (4 if dtype.itemsize == 4 else 3)


def as_loop(product: Product) -> Loop:
    dtype = product.operands[0].buffer.dtype
    body = (
        Instruction("load", dtype, (), LEFT),
        Instruction("load", dtype, (), RIGHT),
        Instruction("mul", dtype, (0, 1)),
    )
    return ThinProduct(
        product.shape, product.operands, (product.stores[0]._replace(value=2),), product.reduced, body, cost=2
    )


def relaid_right(product: Product, order: tuple[int, int]) -> tuple[Launch, Access]:
    """A copy of the right operand whose axes lie in `order`, and the product's access to it."""
    right, axes = product.operands[RIGHT], (BATCH, *order)
    shape = tuple(product.shape[axis] for axis in axes)
    dense = Access(Buffer(right.buffer.dtype, math.prod(shape)), Layout.dense(shape).strides)
    copy = copy_loop(shape, dense, right._replace(strides=tuple(right.strides[axis] for axis in axes)))
    return copy, dense._replace(strides=tuple(dense.strides[axes.index(a)] if a in axes else 0 for a in range(4)))


def packed_right(product: Product, panel: Panel) -> tuple[Launch, Access]:
    right, (_, _, columns, inner) = product.operands[RIGHT], product.shape
    shape = (-(-columns // panel.width), inner, panel.width)
    packed = Access(Buffer(panel.dtype, math.prod(shape)), Layout.dense(shape).strides)
    # The kernel finds its own columns in the matrix, since the last panel steps back.
    matrix = right._replace(strides=(0, right.strides[INNER], 0))
    pack = Pack(shape, (packed, matrix), (Store(0, 0),), (), panel, columns, right.strides[COLUMNS])
    return pack, Access(packed.buffer, (0, 0, 0, 0))


def with_right(product: Product, right: Access, panel: Panel | None = None) -> Product:
    operands = (*product.operands[:RIGHT], right)
    if panel is None:
        return replace(product, operands=operands)
    return PackedProduct(product.shape, operands, product.stores, product.reduced, panel)


def _block_cost(rows: int, columns: int, block_rows: int, panel: Panel) -> float:
    """Cycles for each step of the inner axis, with two multiply-adds and two loads in each."""
    cycles = max(block_rows * panel.vectors / 2, (block_rows + panel.vectors) / 1.6, _FMA_LATENCY)
    return math.ceil(rows / block_rows) * math.ceil(columns / panel.width) * (cycles + 0.5)


def _block_rows(rows: int, columns: int, panel: Panel, target: Target) -> int:
    most = min(_MOST_ROWS, (target.registers - panel.vectors - 1) // panel.vectors)
    return min(range(1, most + 1), key=lambda block_rows: _block_cost(rows, columns, block_rows, panel))


@cache
def choose_panel(dtype: np.dtype, rows: int, columns: int, target: Target) -> Panel:
    widest = min(target.lanes(dtype.itemsize), 1 << (columns.bit_length() - 1))
    panels = [Panel(dtype, widest, vectors) for vectors in range(1, 5)]
    return min(panels, key=lambda panel: _block_cost(rows, columns, _block_rows(rows, columns, panel, target), panel))


def schedule_product(product: Product, extents: Sequence[Extent], tile: TileSizes, target: Target) -> Call:
    out, left, right = product.operands
    rows, columns, dtype = extents[ROWS].usual(tile), least(product.shape[COLUMNS]), out.buffer.dtype
    packed = isinstance(product, PackedProduct)
    panel = product.panel if isinstance(product, PackedProduct) else choose_panel(dtype, rows, columns, target)
    overlaps = columns != product.shape[COLUMNS] or 0 < columns % panel.width < panel.lanes
    spec = ProductSpec(panel, _block_rows(rows, columns, panel, target), packed, overlaps)
    strides = [*(x.strides[BATCH] for x in product.operands), out.strides[ROWS], left.strides[ROWS]]
    strides += [left.strides[INNER], right.strides[INNER]]
    return Call(spec, tuple(extents), (product.stores[0].accumulates, *(x * dtype.itemsize for x in strides)))


def schedule_pack(pack: Pack, extents: Sequence[Extent]) -> Call:
    inner, inner_stride, itemsize = pack.shape[1], pack.operands[1].strides[1], pack.panel.dtype.itemsize
    transposes = inner_stride == 1 and least(inner) >= pack.panel.lanes
    spec = PackSpec(pack.panel, "columns" if pack.column_stride == 1 else "inner" if transposes else "neither")
    static = (inner, pack.columns, inner_stride * itemsize, pack.column_stride * itemsize)
    return Call(spec, (Extent(0, per_start=extents[0].per_row), extents[0]), static)
