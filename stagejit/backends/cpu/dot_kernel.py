"""The kernel for a product whose two operands both run along the inner axis, so that vectors do too.

Each element of a block of the result has a vector of partial sums, whose lanes are added up at the end.
"""

from typing import NamedTuple

import numpy as np

from stagejit.backends.cpu.assembly import I32, PTR, Function, Reg, Ty, Variable


class DotSpec(NamedTuple):
    """The description of a kernel that adds a product to its result. The inner axis must fill at least one vector.

    Its dynamic arguments are out, left, right, and the extents of the rows, the columns and the inner axis.
    """

    dtype: np.dtype
    lanes: int
    rows: int  # those of a block; this and `columns` are powers of two
    columns: int
    strides: tuple[int, ...]  # in bytes: those of out and left between rows, and that of right between columns

    def render(self) -> Function:
        fn, narrow = Function(PTR, PTR), Ty.of(self.dtype, self.columns)
        dynamic, (out_stride, left_stride, right_stride) = fn.parameters[0], self.strides
        out, left, right = (dynamic.word(index, PTR) for index in range(3))
        rows, columns, inner = (dynamic.word(index) for index in range(3, 6))
        with fn.loop(0, rows, self.rows) as next_row, fn.loop(0, columns, self.columns) as next_column:
            # At the edges a block steps back, and then adds nothing to the elements that an earlier one has covered.
            row, column = next_row.min(rows - self.rows), next_column.min(columns - self.columns)
            sums = self._multiply(left.offset(row * left_stride), right.offset(column * right_stride), inner)
            corner = out.offset(row * out_stride).offset(column, narrow.itemsize).opaque()
            is_fresh = fn.iota(I32.times(self.columns)) >= (next_column - column).to(I32).splat(self.columns)
            for below, totals in enumerate(_sums_of_lanes(sums, self.columns)):
                with fn.when(row + below >= next_row):
                    address = corner.offset(out_stride * below)
                    address.store(address.load(narrow) + is_fresh.select(totals, 0))
        return fn.finish()

    def _multiply(self, left: Reg, right: Reg, inner: Reg) -> list[Reg]:
        fn, ty, (_, left_stride, right_stride) = left.fn, Ty.of(self.dtype, self.lanes), self.strides
        sums = [Variable(fn.const(ty, 0)) for _ in range(self.rows * self.columns)]

        def add_terms(first: Reg, is_fresh: Reg | None = None) -> None:
            def vectors(matrix: Reg, stride: int, count: int) -> list[Reg]:
                start = matrix.offset(first, ty.itemsize).opaque()
                loaded = [start.offset(stride * index).load(ty) for index in range(count)]
                return loaded if is_fresh is None else [is_fresh.select(vector, 0) for vector in loaded]

            rights = vectors(right, right_stride, self.columns)
            pairs = [(x, y) for x in vectors(left, left_stride, self.rows) for y in rights]
            for total, (x, y) in zip(sums, pairs):
                total.set(x.fma(y, total.get()))

        whole = inner & -self.lanes
        with fn.loop(0, whole, self.lanes) as first:
            add_terms(first)
        with fn.when(whole < inner, rare=True):
            last = inner - self.lanes
            add_terms(last, fn.iota(I32.times(self.lanes)) >= (whole - last).to(I32).splat(self.lanes))
        return [total.get() for total in sums]


def _sums_of_lanes(vectors: list[Reg], width: int) -> list[Reg]:
    """The sum of each vector's lanes, in order, as vectors of `width` sums."""
    lanes = vectors[0].ty.lanes
    for _ in range(lanes.bit_length() - 1):  # each round adds neighbouring lanes, and makes two vectors one if it can
        count = vectors[0].ty.lanes * min(2, len(vectors))
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors = [a.shuffle(b, range(0, count, 2)) + a.shuffle(b, range(1, count, 2)) for a, b in pairs]
    return [x.shuffle(x, range(at, at + width)) for x in vectors for at in range(0, x.ty.lanes, width)]
