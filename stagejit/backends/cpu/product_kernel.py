"""The matrix-product kernel, and the kernel that packs its right operand.

A block of the result stays in registers while the inner axis runs: elements of the left operand, which
may have any strides, are broadcast against vectors of the right one. At the edges a block steps back to
end at the last row or column, so that nothing is read or written out of bounds.
"""

from __future__ import annotations

from itertools import chain
from typing import NamedTuple

import numpy as np

from stagejit.backends.cpu.assembly import I32, LINE_BYTES, PTR, Function, Reg, Ty, Variable

INNER_BLOCK = 256  # keeps a panel of the right operand in the first-level cache, and limits the length of a sum
_PACKED_BAND = 8


class Panel(NamedTuple):
    """The columns that one register block covers. If the matrix is narrower than the vectors, the last ones overlap."""

    dtype: np.dtype
    lanes: int
    vectors: int
    span: int

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def ty(self) -> Ty:
        return Ty.of(self.dtype, self.lanes)

    @property
    def offsets(self) -> list[int]:
        return [min(vector * self.lanes, self.span - self.lanes) for vector in range(self.vectors)]


class ProductSpec(NamedTuple):
    """The description of a matrix-product kernel.

    Its dynamic arguments are out, left, right, and the extents of the four axes. Its static ones are whether to
    accumulate, the three batch strides, and then the `strides`. A packed right operand is indexed as
    [panel][inner][column].
    """

    panel: Panel
    rows: int
    unrolled: int
    has_remainder: bool  # whether the unrolled loop over the inner axis may leave some steps over
    may_accumulate: bool
    packed: bool
    prefetches: bool  # the next panel and the block's own result, since the right operand outgrows the core's cache
    copies: bool  # whether it packs each piece of the right operand itself, on the stack, just before it is used
    # Four strides in bytes: those of out and left between rows, and those of left and right along the inner axis.
    # Building them in makes addresses constant offsets, so that the processor issues little but multiply-adds. A stride
    # that is None is read at run time.
    strides: tuple[int | None, ...]

    def render(self) -> Function:
        return _ProductRenderer(self).render()


class _ProductRenderer:
    def __init__(self, spec: ProductSpec) -> None:
        self.spec, self.fn, self.ty = spec, Function(PTR, PTR), spec.panel.ty
        self.dynamic, self.static = self.fn.parameters
        self.rows, self.columns, self.inner = (self.dynamic.word(index) for index in (4, 5, 6))
        strides = [self.static.word(4 + at) if stride is None else stride for at, stride in enumerate(spec.strides)]
        self.out_stride, self.left_stride, self.left_step, self.right_step = strides

    def render(self) -> Function:
        fn, panel, itemsize = self.fn, self.spec.panel, self.ty.itemsize
        copy = fn.allocate(f"[{INNER_BLOCK * panel.vectors} x {self.ty}]") if self.spec.copies else None
        with fn.loop(0, self.dynamic.word(3)) as batch, fn.loop(0, self.inner, INNER_BLOCK) as done:
            out, left, right = (self.dynamic.word(x, PTR).offset(batch * self.static.word(1 + x)) for x in range(3))
            left, right = left.offset(done * self.left_step), right.offset(done * self.right_step)
            terms, accumulates = (self.inner - done).min(INNER_BLOCK), (self.static.word(0) | done).ne(0)
            with fn.loop(0, self.columns, panel.width) as next_column:
                column = next_column.min(self.columns - panel.span)
                within = right.offset(next_column * self.inner if self.spec.packed else column, itemsize)
                piece = within if copy is None else self._copied(within, terms, copy)
                with fn.loop(0, self.rows, self.spec.rows) as next_row:
                    row = next_row.min(self.rows - self.spec.rows)
                    corner = out.offset(row * self.out_stride).offset(column, itemsize).opaque()
                    ahead = self._look_ahead(corner, within, next_row, terms) if self.spec.prefetches else None
                    sums = self._multiply(left.offset(row * self.left_stride), piece, terms, ahead)
                    self._store(corner, sums, accumulates, next_row - row, next_column - column)
        return fn.finish()

    def _copied(self, right: Reg, terms: Reg, copy: Reg) -> Reg:
        panel, itemsize = self.spec.panel, self.ty.itemsize
        with self.fn.loop(0, terms) as term:
            source, target = right.offset(term * self.right_step), copy.offset(term * panel.width, itemsize)
            for vector, at in enumerate(panel.offsets):
                target.offset(vector * panel.lanes, itemsize).store(source.offset(at, itemsize).load(self.ty))
        return copy

    def _look_ahead(self, corner: Reg, right: Reg, row: Reg, terms: Reg) -> Variable:
        """Prefetches the block's result, and gives the start of its share of the next panel: a vector for each term."""
        spec, panel, itemsize = self.spec, self.spec.panel, self.ty.itemsize
        for block_row in range(spec.rows):
            for at in panel.offsets:
                corner.offset(self.out_stride * block_row + at * itemsize).prefetch()
        share = (row / spec.rows).min(panel.vectors - 1)
        if spec.copies:
            return Variable(right.offset(panel.width + share * panel.lanes, itemsize))
        return Variable(right.offset(self.inner * panel.width + share * terms * panel.lanes, itemsize))

    def _multiply(self, left: Reg, right: Reg, terms: Reg, ahead: Variable | None) -> list[list[Variable]]:
        fn, spec, ty = self.fn, self.spec, self.ty
        right_step = spec.panel.width * ty.itemsize if spec.copies else self.right_step
        offsets = range(0, spec.panel.width, ty.lanes) if spec.packed or spec.copies else spec.panel.offsets
        sums = [[Variable(fn.const(ty, 0)) for _ in offsets] for _ in range(spec.rows)]

        next_left, next_right = Variable(left), Variable(right)

        def add_terms(count: int) -> None:
            lefts, rights = next_left.get().opaque(), next_right.get().opaque()
            totals = [[total.get() for total in row] for row in sums]
            for term in range(count):
                vectors = [rights.offset(right_step * term + at * ty.itemsize).load(ty) for at in offsets]
                for row in range(spec.rows):
                    factor = lefts.offset(self.left_step * term + self.left_stride * row).load(ty.times(1))
                    factor = factor.splat(ty.lanes)
                    totals[row] = [factor.fma(vector, total) for vector, total in zip(vectors, totals[row])]
            if ahead is not None and spec.copies:
                for term in range(count):
                    ahead.get().offset(self.right_step * term).prefetch()
                ahead.set(ahead.get().offset(self.right_step * count))
            elif ahead is not None:
                for at in range(0, count * ty.lanes * ty.itemsize, LINE_BYTES):
                    ahead.get().offset(at).prefetch()
                ahead.set(ahead.get().offset(count * ty.lanes * ty.itemsize))
            for variable, total in zip(chain(*sums), chain(*totals)):
                variable.set(total)
            next_left.set(lefts.offset(self.left_step * count))
            next_right.set(rights.offset(right_step * count))

        whole = terms & -spec.unrolled if spec.unrolled > 1 else fn.integer(0)
        if spec.unrolled > 1:
            with fn.when(whole > 0), fn.loop(0, whole, spec.unrolled):
                add_terms(spec.unrolled)
        if spec.has_remainder:
            with fn.when(whole < terms), fn.loop(whole, terms):
                add_terms(1)
        return sums

    def _store(
        self, corner: Reg, sums: list[list[Variable]], accumulates: Reg, old_rows: Reg, old_columns: Reg
    ) -> None:
        """Stores a block.

        If it overlaps earlier blocks, its first `old_rows` and `old_columns` are already complete.
        """
        fn, ty = self.fn, self.ty
        cells = [
            (row, at, total) for row, totals in enumerate(sums) for at, total in zip(self.spec.panel.offsets, totals)
        ]
        addresses = [corner.offset(self.out_stride * row + at * ty.itemsize) for row, at, _ in cells]
        if self.spec.may_accumulate:
            with fn.when(accumulates):
                with fn.when((old_rows | old_columns).ne(0), rare=True):
                    self._clear_repeats(cells, old_rows, old_columns)
                # Every load comes before any store, so a cell that two vectors cover is added to once.
                for address, (_, _, total) in zip(addresses, cells):
                    total.set(address.load(ty) + total.get())
        for address, (_, _, total) in zip(addresses, cells):
            address.store(total.get())

    def _clear_repeats(self, cells: list[tuple[int, int, Variable]], old_rows: Reg, old_columns: Reg) -> None:
        lanes = self.fn.iota(I32.times(self.ty.lanes))
        firsts = [(old_rows > row).select(1 << 20, old_columns).to(I32) for row in range(self.spec.rows)]
        firsts = [first.splat(self.ty.lanes) for first in firsts]
        for row, at, total in cells:
            total.set((lanes + at >= firsts[row]).select(total.get(), 0))


class PackSpec(NamedTuple):
    """The description of a kernel that packs a right operand into panels.

    Its dynamic arguments are the first panel to fill, the matrix, that panel's number, and how many panels to fill. Its
    static ones are the matrix's inner and column extents, and then its strides along them.
    """

    panel: Panel
    adjacent: str  # "columns", "inner" or "neither"

    def render(self) -> Function:
        fn, panel, ty = Function(PTR, PTR), self.panel, self.panel.ty
        dynamic, static = fn.parameters
        inner, count, inner_stride, column_stride = (static.word(x) for x in range(4))
        packed, matrix = dynamic.word(0, PTR), dynamic.word(1, PTR)
        step = panel.lanes if self.adjacent == "inner" else 1
        # If the columns are adjacent in memory, a few rows at a time are copied to all the panels, to read in order.
        band = fn.integer(_PACKED_BAND) if self.adjacent == "columns" else inner
        with fn.loop(0, inner, band) as top, fn.loop(0, dynamic.word(3)) as index:
            first = ((dynamic.word(2) + index) * panel.width).min(count - panel.span)
            with fn.loop(top, (top + band).min(inner), step) as unclamped:
                term = unclamped.min(inner - step)
                row = packed.offset((index * inner + term) * panel.width, ty.itemsize).opaque()
                for within, at in zip(range(0, panel.width, panel.lanes), panel.offsets):
                    source = matrix.offset(term * inner_stride + (first + at) * column_stride).opaque()
                    for below, vector in enumerate(self._vectors(source, column_stride)):
                        row.offset(within + below * panel.width, ty.itemsize).store(vector)
        return fn.finish()

    def _vectors(self, source: Reg, column_stride: Reg) -> list[Reg]:
        ty = self.panel.ty
        if self.adjacent == "columns":
            return [source.load(ty)]
        starts = [source.offset(column_stride * lane) for lane in range(ty.lanes)]
        if self.adjacent == "inner":
            return transposed_square([start.load(ty) for start in starts])
        return [source.fn.vector([start.load(ty.times(1)) for start in starts])]


def transposed_square(rows: list[Reg]) -> list[Reg]:
    """Transposes a square of vectors, by swapping each bit of the row number with that bit of the lane number."""
    size, bit = len(rows), 1
    while bit < size:
        for low in (row for row in range(size) if not row & bit):
            a, b = rows[low], rows[low | bit]
            rows[low] = a.shuffle(b, [size + lane - bit if lane & bit else lane for lane in range(size)])
            rows[low | bit] = a.shuffle(b, [size + lane if lane & bit else lane + bit for lane in range(size)])
        bit *= 2
    return rows
