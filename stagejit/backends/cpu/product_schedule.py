"""Chooses how each matrix product runs: as a plain loop or in register blocks, packed or in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from stagejit.backends.cpu.calls import Call, Extent, TileSizes
from stagejit.backends.cpu.dot_kernel import DotSpec
from stagejit.backends.cpu.product_kernel import INNER_BLOCK, PackSpec, Panel, ProductSpec
from stagejit.backends.cpu.target import Target, core_cache_bytes
from stagejit.fuse.loop_ir import (
    BATCH,
    COLUMNS,
    INNER,
    OUT,
    RIGHT,
    ROWS,
    Access,
    Buffer,
    Launch,
    Loop,
    Product,
    Store,
    copy_loop,
    product_as_loop,
)
from stagejit.ir.layout import Layout
from stagejit.ir.sizes import estimate, exact_quotient, least, most

_MOST_ROWS = 12
_WORTH_UNROLLING = 200_000  # multiply-adds
_FMA_LATENCY = 5


@dataclass(frozen=True, eq=False)
class PackedProduct(Product):
    panel: Panel
    unpacked: Access  # the right operand as it was


@dataclass(frozen=True, eq=False)
class CopyingProduct(Product):
    """A product of few rows and a large right operand, of which each thread packs one piece at a time for itself.

    The fetching of that operand then overlaps with the arithmetic, and no packed copy passes between the cores.
    """


@dataclass(frozen=True, eq=False)
class DotProduct(Product):
    """A product that adds to its result, and whose factors' elements are both adjacent along the inner axis."""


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
    """Whether a product should run as a plain loop: it isn't of floats, or has too few columns to fill a vector."""
    dtype = product.operands[0].buffer.dtype
    return dtype.kind != "f" or least(product.shape[COLUMNS]) < (4 if dtype.itemsize == 4 else 3)


def as_loop(product: Product) -> Loop:
    return ThinProduct(**vars(product_as_loop(product)))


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
    # The packing kernel computes its own column offsets, since the last panel overlaps the one before it.
    matrix = right._replace(strides=(0, right.strides[INNER], 0))
    pack = Pack(shape, (packed, matrix), (Store(0, 0),), (), panel, columns, right.strides[COLUMNS])
    return pack, Access(packed.buffer, (0, 0, 0, 0))


def with_right(product: Product, right: Access, panel: Panel | None = None) -> Product:
    operands = (*product.operands[:RIGHT], right)
    if panel is None:
        return replace(product, operands=operands)
    return PackedProduct(product.shape, operands, product.stores, product.reduced, panel, product.operands[RIGHT])


def streams_right(launch: Launch) -> bool:
    """Whether this is a product that fetches its right operand anew for each tile, from beyond the core's cache."""
    if isinstance(launch, CopyingProduct):
        return True
    return isinstance(launch, PackedProduct) and estimate(launch.operands[RIGHT].buffer.nbytes) > core_cache_bytes()


def _block_cost(rows: int, columns: int, block_rows: int, panel: Panel) -> float:
    """Estimates the cycles for one step of the inner axis, given two multiply-adds and two loads in a cycle."""
    cycles = max(block_rows * panel.vectors / 2, (block_rows + panel.vectors) / 1.6, _FMA_LATENCY)
    return math.ceil(rows / block_rows) * math.ceil(columns / panel.width) * (cycles + 0.5)


def _block_rows(rows: int, fewest_rows: int, columns: int, panel: Panel, target: Target) -> int:
    tallest = min(_MOST_ROWS, fewest_rows, (target.registers - panel.vectors - 1) // panel.vectors)
    return min(range(1, tallest + 1), key=lambda block_rows: _block_cost(rows, columns, block_rows, panel))


@lru_cache(maxsize=1024)
def choose_panel(dtype: np.dtype, rows: int, columns: int, target: Target) -> Panel:
    fewest = least(columns)
    lanes = min(target.lanes(dtype.itemsize), 1 << (fewest.bit_length() - 1))
    # Only a matrix of known width can be narrower than its panel.
    widest = min(4, math.ceil(fewest / lanes) if fewest == columns else fewest // lanes)
    # Of equal costs the widest wins. Its blocks load less, and their fewer rows collide less in the first-level cache.
    panels = [Panel(dtype, lanes, vectors, min(fewest, vectors * lanes)) for vectors in range(widest, 0, -1)]
    return min(panels, key=lambda x: _block_cost(rows, fewest, _block_rows(rows, rows, fewest, x, target), x))


def dot_block(product: Product, target: Target) -> tuple[int, int]:
    """The rows and the columns of a register block, for a `DotProduct`."""
    lanes = target.lanes(product.operands[OUT].buffer.dtype.itemsize)
    rows, columns = min(product.shape[ROWS], target.registers // 8), min(product.shape[COLUMNS], lanes, 4)
    return 1 << (rows.bit_length() - 1), 1 << (columns.bit_length() - 1)


def schedule_dot(product: DotProduct, extents: Sequence[Extent], target: Target) -> Call:
    (out, left, right), dtype = product.operands, product.operands[OUT].buffer.dtype
    strides = tuple(x * dtype.itemsize for x in (out.strides[ROWS], left.strides[ROWS], right.strides[COLUMNS]))
    return Call(
        DotSpec(dtype, target.lanes(dtype.itemsize), *dot_block(product, target), strides), tuple(extents[ROWS:]), ()
    )


def schedule_product(product: Product, extents: Sequence[Extent], tile: TileSizes, target: Target) -> Call:
    out, left, right = product.operands
    rows, columns, dtype = extents[ROWS].usual(tile), product.shape[COLUMNS], out.buffer.dtype
    if extents[COLUMNS].per_row:  # a panel must fit in the smallest tile
        columns = extents[COLUMNS].least(tile)
    packed = isinstance(product, PackedProduct)
    panel = product.panel if isinstance(product, PackedProduct) else choose_panel(dtype, rows, columns, target)
    steps = [
        out.strides[ROWS],
        left.strides[ROWS],
        left.strides[INNER],
        panel.width if packed else right.strides[INNER],
    ]
    strides = [step * dtype.itemsize for step in steps]
    inner = product.shape[INNER]
    unrolled = 4 if estimate(product.points) >= _WORTH_UNROLLING and extents[INNER].usual(tile) >= 4 else 1
    # A tile's row count is a multiple of the least one, except that the last tile also takes the remainder.
    is_even = exact_quotient(inner, 4) is not None and exact_quotient(extents[INNER].least(tile), 4) is not None
    spec = ProductSpec(
        panel,
        _block_rows(rows, extents[ROWS].least(tile), least(columns), panel, target),
        unrolled,
        unrolled == 1 or not is_even,
        product.stores[0].accumulates or most(inner) > INNER_BLOCK,
        packed,
        streams_right(product),
        isinstance(product, CopyingProduct),
        tuple(stride if isinstance(stride, int) else None for stride in strides),
    )
    batch_strides = [x.strides[BATCH] * dtype.itemsize for x in product.operands]
    return Call(spec, tuple(extents), (product.stores[0].accumulates, *batch_strides, *strides))


def schedule_pack(pack: Pack, extents: Sequence[Extent]) -> Call:
    inner, inner_stride, itemsize = pack.shape[1], pack.operands[1].strides[1], pack.panel.dtype.itemsize
    transposes = inner_stride == 1 and least(inner) >= pack.panel.lanes
    spec = PackSpec(pack.panel, "columns" if pack.column_stride == 1 else "inner" if transposes else "neither")
    static = (inner, pack.columns, inner_stride * itemsize, pack.column_stride * itemsize)
    return Call(spec, (Extent(0, per_start=extents[0].per_row), extents[0]), static)
