"""The matrix-product kernel, and the kernel that packs its right operand.

A block of the result stays in registers while the inner axis runs: elements of the left operand, which
may have any strides, are broadcast against vectors of the right one. At the edges, rows and vectors step
back to repeat the last valid ones, so that nothing is read or written out of bounds.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stagejit.backends.cpu.assembly import I32, PTR, Function, Reg, Ty, Variable

INNER_BLOCK = 256  # keeps a panel of the right operand in the first-level cache, and sums short
_PACKED_BAND = 8


class Panel(NamedTuple):
    """The columns that one block covers."""

    dtype: np.dtype
    lanes: int
    vectors: int

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def ty(self) -> Ty:
        return Ty.of(self.dtype, self.lanes)

    def columns(self, first: Reg, count: Reg) -> list[Reg]:
        last = count - self.lanes
        return [(first + vector * self.lanes).min(last) for vector in range(self.vectors)]


class ProductSpec(NamedTuple):
    """Dynamic arguments: out, left, right, and the extents of the four axes.

    Static ones: whether to accumulate; the three batch strides; the row strides of out and left; the
    inner strides of left and right. A packed right operand is [panel][inner][column].
    """

    panel: Panel
    rows: int
    packed: bool
    overlaps: bool  # the last panel steps back into the one before it

    def render(self) -> Function:
        fn = Function(PTR, PTR)
        dynamic, static = fn.parameters
        with fn.loop(0, dynamic.word(3)) as batch:
            out, left, right = (dynamic.word(x, PTR).offset(batch * static.word(1 + x)) for x in range(3))
            with fn.loop(0, dynamic.word(6), INNER_BLOCK) as done:
                terms = (dynamic.word(6) - done).min(INNER_BLOCK)
                accumulates = (static.word(0) | done).ne(0)
                with fn.loop(0, dynamic.word(5), self.panel.width) as column:
                    self._panel(out, left.offset(done * static.word(6)), right, done, terms, column, accumulates)
        return fn.finish()

    def _panel(self, out: Reg, left: Reg, right: Reg, done: Reg, terms: Reg, column: Reg, accumulates: Reg) -> None:
        fn, panel, ty = out.fn, self.panel, self.panel.ty
        dynamic, static = fn.parameters
        columns = panel.columns(column, dynamic.word(5))
        if self.packed:
            right_step = fn.integer(panel.width * ty.itemsize)
            start = right.offset(column * dynamic.word(6), ty.itemsize).offset(done * right_step)
            rights = [start.offset(vector * panel.lanes, ty.itemsize) for vector in range(panel.vectors)]
        else:
            right_step = static.word(7)
            rights = [right.offset(done * right_step).offset(at, ty.itemsize) for at in columns]
        count, out_stride, left_stride, left_step = dynamic.word(4), static.word(4), static.word(5), static.word(6)
        with fn.loop(0, count, self.rows) as first:
            rows = [first, *((first + row).min(count - 1) for row in range(1, self.rows))]
            lefts = [left.offset(row * left_stride) for row in rows]
            sums = [[Variable(fn.const(ty, 0)) for _ in columns] for _ in rows]
            with fn.loop(0, terms) as term:
                left_offset, right_offset = term * left_step, term * right_step
                vectors = [pointer.offset(right_offset).load(ty) for pointer in rights]
                for pointer, row_sums in zip(lefts, sums):
                    factor = pointer.offset(left_offset).load(ty.times(1)).splat(ty.lanes)
                    for total, vector in zip(row_sums, vectors):
                        total.set(factor.fma(vector, total.get()))
            cells = [
                (start.offset(at, ty.itemsize), at, total)
                for start, row_sums in zip([out.offset(row * out_stride) for row in rows], sums)
                for at, total in zip(columns, row_sums)
            ]
            # Every load comes before any store, so a cell that the block covers twice is added to once.
            with fn.when(accumulates):
                for address, at, total in cells:
                    old = address.load(ty)
                    new = old + total.get()
                    if self.overlaps:
                        new = (fn.iota(I32.times(ty.lanes)) >= (column - at).to(I32).splat(ty.lanes)).select(new, old)
                    total.set(new)
            for address, _, total in cells:
                address.store(total.get())


class PackSpec(NamedTuple):
    """Dynamic arguments: the first panel to fill, the matrix, that panel's number, and how many to fill.

    Static ones: the matrix's extents, inner and columns, and then its strides along them.
    """

    panel: Panel
    adjacent: str  # "columns", "inner" or "neither"

    def render(self) -> Function:
        fn, panel, ty = Function(PTR, PTR), self.panel, self.panel.ty
        dynamic, static = fn.parameters
        inner, count, inner_stride, column_stride = (static.word(x) for x in range(4))
        packed, matrix = dynamic.word(0, PTR), dynamic.word(1, PTR)
        step = panel.lanes if self.adjacent == "inner" else 1
        # A few rows at a time across all the panels, unless it is the inner axis that runs along memory.
        band = fn.integer(_PACKED_BAND) if self.adjacent == "columns" else inner
        with fn.loop(0, inner, band) as top, fn.loop(0, dynamic.word(3)) as index:
            first = (dynamic.word(2) + index) * panel.width
            with fn.loop(top, (top + band).min(inner), step) as unclamped:
                term = unclamped.min(inner - step)
                row = packed.offset((index * inner + term) * panel.width, ty.itemsize)
                for within in range(0, panel.width, panel.lanes):
                    column = (first + within).min(count - panel.lanes)
                    source = matrix.offset(term * inner_stride + column * column_stride)
                    for below, vector in enumerate(self._vectors(source, column_stride)):
                        row.offset(within + below * panel.width, ty.itemsize).store(vector)
        return fn.finish()

    def _vectors(self, source: Reg, column_stride: Reg) -> list[Reg]:
        ty = self.panel.ty
        if self.adjacent == "columns":
            return [source.load(ty)]
        starts = [source.offset(column_stride * lane) for lane in range(ty.lanes)]
        if self.adjacent == "inner":
            return _transposed([start.load(ty) for start in starts])
        return [source.fn.vector([start.load(ty.times(1)) for start in starts])]


def _transposed(rows: list[Reg]) -> list[Reg]:
    """Swaps each bit of the row number with the same bit of the lane number."""
    size, bit = len(rows), 1
    while bit < size:
        for low in (row for row in range(size) if not row & bit):
            a, b = rows[low], rows[low | bit]
            rows[low] = a.shuffle(b, [size + lane - bit if lane & bit else lane for lane in range(size)])
            rows[low | bit] = a.shuffle(b, [size + lane if lane & bit else lane + bit for lane in range(size)])
        bit *= 2
    return rows
