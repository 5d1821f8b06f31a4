"""A triangular solve with many right-hand sides, as a register-blocked kernel that our own threads share.

The right-hand sides are independent, so they are divided into *panels*, with one in each vector lane. A panel is
copied into the workspace and solved there, a block of rows at a time. Nearly all of the work is then the inner loop of
a matrix product. OpenBLAS's `dtrsm` reaches a fraction of that speed, and its threads compete with ours.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stagejit.backends.cpu.assembly import BOOL, F64, PTR, Function, Reg, Ty, Variable
from stagejit.backends.cpu.calls import Call, Extent
from stagejit.backends.cpu.lapack_calls import SMALL, elements
from stagejit.backends.cpu.product_kernel import transposed_square
from stagejit.backends.cpu.sequence_kernels import Dense, counting
from stagejit.backends.cpu.target import Target
from stagejit.fuse.loop_ir import Access, Buffer, Routine
from stagejit.ir.types import FLOAT64

_MOST_ROWS = 8  # of a block


class SubstitutionSpec(NamedTuple):
    """The description of the kernel.

    Its dynamic arguments are the result, the matrix, the right-hand sides, the workspace, the first panel's number and
    how many panels to solve. Its static one is the number of right-hand sides of each matrix.
    """

    ty: Ty
    size: int
    lanes: int
    vectors: int
    rows: int
    lower: bool
    transposed: bool
    right: bool

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def render(self) -> Function:
        return _Renderer(self).render()


@dataclass(frozen=True, eq=False)
class Substitution(Routine):
    """Its one axis runs over the panels of every matrix of the stack. The kernel finds their places itself."""

    spec: SubstitutionSpec
    count: int


def in_panels(routine: Routine, target: Target) -> Substitution | None:
    """The launch for a triangular solve, unless it is tiny, has one right-hand side, or has a symbolic size."""
    if routine.name != "triangular_solve":
        return None
    (size, _), shape = routine.argument_cores
    count = shape[not routine.attrs["right"]]
    if not all(isinstance(x, int) for x in (size, count, routine.points)) or size <= SMALL or count < 2:
        return None
    lanes = target.lanes(8)
    vectors = min(-(-count // lanes), 4 if target.registers >= 32 else 3)
    rows = min(_MOST_ROWS, (target.registers - vectors - 1) // vectors)
    spec = SubstitutionSpec(Ty.of(routine.operands[0].buffer.dtype), size, lanes, vectors, rows, **routine.attrs)
    panels, words = routine.points * -(-count // spec.width), size * spec.width
    operands = *(x._replace(strides=(0,)) for x in routine.operands), Access(Buffer(FLOAT64, panels * words), (words,))
    return Substitution(
        (panels,), operands, routine.stores, (), routine.name, routine.cores, routine.attrs, spec, count
    )


def schedule_substitution(launch: Substitution, panels: Extent) -> Call:
    return Call(launch.spec, (Extent(0, per_start=panels.per_row), panels), (launch.count,))


class _Renderer:
    def __init__(self, spec: SubstitutionSpec) -> None:
        self.spec, self.fn, self.vector = spec, Function(PTR, PTR), F64.times(spec.lanes)
        self.dynamic, self.count = self.fn.parameters[0], self.fn.parameters[1].word(0)
        self.work = Dense(self.dynamic.word(3, PTR), F64)
        is_flipped = spec.transposed != spec.right  # a solve from the right is that of the transposed system
        self.direction = 1 if spec.lower != is_flipped else -1  # in which the unknowns are found
        self.row_step, self.column_step = (1, spec.size) if is_flipped else (spec.size, 1)
        self.is_singular = Variable(self.fn.const(BOOL, 0))

    def render(self) -> Function:
        fn, spec, n = self.fn, self.spec, self.spec.size
        panels, first = (self.count + (spec.width - 1)) / spec.width, self.dynamic.word(4)
        with fn.loop(first, first + self.dynamic.word(5)) as index:
            item, column = index / panels, index % panels * spec.width
            out, a, b = (Dense(self.dynamic.word(at, PTR), spec.ty) for at in range(3))
            start, used = (
                item * n * self.count + column * (n if spec.right else 1),
                (self.count - column).min(spec.width),
            )
            self._move(b.after(start), used, inwards=True)
            self._solve(a.after(item * (n * n)))
            self._move(out.after(start), used, inwards=False)
        return fn.finish(self.is_singular.get().select(fn.integer(1), 0))

    def _move(self, outside: Dense, used: Reg, inwards: bool) -> None:
        """Copies a panel to or from the workspace, where each row holds one unknown of every right-hand side."""
        fn, spec, n = self.fn, self.spec, self.spec.size

        def move(inner: list[Dense], outer: list[Dense], turn: Callable[[list[Reg]], list[Reg]] = list) -> None:
            sources, targets = (outer, inner) if inwards else (inner, outer)
            for target, vector in zip(targets, turn([x.start.load(x.ty.times(spec.lanes)) for x in sources])):
                target.start.store(vector.to(target.ty))

        with fn.when(used.eq(spec.width)), fn.loop(0, n, spec.lanes if spec.right else 1) as row:
            top = row.min(n - spec.lanes) if spec.right else row
            for at in range(0, spec.width, spec.lanes):
                if spec.right:
                    inner = [self.work.after((top + lane) * spec.width + at) for lane in range(spec.lanes)]
                    move(inner, [outside.after(top + (at + lane) * n) for lane in range(spec.lanes)], transposed_square)
                else:
                    move([self.work.after(row * spec.width + at)], [outside.after(row * self.count + at)])
        with fn.when(used < spec.width), elements(fn.integer(n), fn.integer(spec.width) if inwards else used) as (i, j):
            place = (
                j.min(used - 1) * n + i if spec.right else i * self.count + j.min(used - 1)
            )  # spare lanes repeat one
            if inwards:
                self.work[i * spec.width + j] = outside[place]
            else:
                outside[place] = self.work[i * spec.width + j]

    def _solve(self, a: Dense) -> None:
        n, rows = self.spec.size, self.spec.rows
        first = 0 if self.direction == 1 else n - 1
        a, x = a.after(first * (n + 1)), self.work.after(first * self.spec.width)
        if n % rows:
            self._block(a, x, self.fn.integer(0), n % rows)
        with self.fn.loop(n % rows, n, rows) as known:
            self._block(a, x, known, rows)

    def _block(self, a: Dense, x: Dense, known: Reg, rows: int) -> None:
        """Finds `rows` unknowns from those that are `known`. `a` and `x` start at the first one to be found."""
        spec, offsets = self.spec, range(0, self.spec.width, self.spec.lanes)
        row_step, column_step, x_step = (
            self.direction * step for step in (self.row_step, self.column_step, spec.width)
        )

        def vectors(row: Dense) -> list[Reg]:
            return [row.after(at).start.load(self.vector) for at in offsets]

        def minus(totals: list[Reg], coefficient: Reg, solved: list[Reg]) -> list[Reg]:
            factor = -coefficient.to(F64).splat(spec.lanes)
            return [factor.fma(vector, total) for vector, total in zip(solved, totals)]

        own = [x.after((known + row) * x_step) for row in range(rows)]
        rests = [list(map(Variable, vectors(row))) for row in own]
        next_a, next_x = Variable(a.after(known * row_step).start), Variable(x.start)
        with counting(0, known):
            column, earlier = Dense(next_a.get().opaque(), a.ty), Dense(next_x.get().opaque(), F64)
            solved = vectors(earlier)
            for row, variables in enumerate(rests):
                for variable, total in zip(
                    variables, minus([v.get() for v in variables], column[row * row_step], solved)
                ):
                    variable.set(total)
            next_a.set(column.after(column_step).start)
            next_x.set(earlier.after(x_step).start)
        corner, totals = Dense(next_a.get(), a.ty), [[variable.get() for variable in row] for row in rests]
        for k in range(rows):
            pivot = corner[k * (row_step + column_step)].to(F64)
            self.is_singular.set(self.is_singular.get() | pivot.eq(0))
            reciprocal = (1 / pivot).splat(spec.lanes)
            solved = [total * reciprocal for total in totals[k]]
            for at, vector in zip(offsets, solved):
                own[k].after(at).start.store(vector)
            for row in range(k + 1, rows):
                totals[row] = minus(totals[row], corner[row * row_step + k * column_step], solved)
