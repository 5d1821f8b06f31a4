"""Renders a scheduled loop as a kernel. Extents, strides and the launch's geometry arrive at run time."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from stagejit.backends.cupy.instructions import combine_atomically, compute
from stagejit.backends.cupy.source import Expr, Kernel, KernelBuilder, bits_of, element, literal
from stagejit.fuse.loop_ir import Store, identity
from stagejit.ir.scalar import Instruction
from stagejit.ir.types import BOOL, FLOAT64, INT64

FLAG = np.dtype(np.int32)
_TERMS_PER_BLOCK = 32


class OperandSpec(NamedTuple):
    dtype: np.dtype
    walk: int  # the index of its running offset, which operands with equal strides share
    rows_from: int | None  # for a gather or scatter, the operand that holds the row indices
    by_value: bool  # whether it is a single number that the host passes by value


class LoopSpec(NamedTuple):
    """The description of a loop kernel. The kept axes come before the reduced ones.

    The kernel takes the operands, a flag that it sets on failure, and those that it uses of the numbers
    `outputs`, `terms`, `extent<axis>`, `stride<walk>_<axis>`, `rows<operand>`, `row_stride<operand>` and
    `parameter<position>`.
    """

    index_type: np.dtype
    kept: int
    walks: tuple[tuple[int | None, ...], ...]  # a stride of 0 or 1 is built in
    operands: tuple[OperandSpec, ...]
    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    team_axis: str  # the block's axis along which threads share one output; empty if there is no reduction


class PointRenderer:
    """Renders what one thread does at one point of a loop. A subclass says which threads visit which points."""

    def __init__(self, spec: LoopSpec, fn: KernelBuilder, operands: Sequence[Expr], failed: Expr) -> None:
        self.spec, self.fn, self.operands, self.failed = spec, fn, operands, failed
        self.unsigned = bits_of(spec.index_type)  # unsigned division is faster
        self.kept, self.reduced = range(spec.kept), range(spec.kept, len(spec.walks[0]))
        self.reductions = [x for x in spec.stores if x.combine and spec.operands[x.operand].rows_from is None]
        self.origin = [literal(0, spec.index_type)] * len(spec.walks)

    def _advance(self, offsets: Sequence[Expr], position: Expr, axes: range) -> list[Expr]:
        """Advances each running offset to `position`, which is a flat index over `axes` in C order."""
        fn, index = self.fn, self.spec.index_type
        sums = [[str(offset)] for offset in offsets]
        for axis in reversed(axes):
            step = position
            if axis != axes[0]:
                extent = fn.number(f"extent{axis}", self.unsigned)
                position = fn.let(self.unsigned, f"{step} / {extent}")
                step = fn.let(self.unsigned, f"{step} - {position} * {extent}")
            for walk, strides in enumerate(self.spec.walks):
                if strides[axis] != 0:
                    factor = "" if strides[axis] else f" * {fn.number(f'stride{walk}_{axis}', index)}"
                    sums[walk].append(f"{step.to(index)}{factor}")
        return [fn.let(index, " + ".join(terms)) if terms[1:] else old for terms, old in zip(sums, offsets)]

    def _identity(self, store: Store, wide: bool = False) -> Expr:
        dtype = self.spec.body[store.value].dtype
        dtype = FLOAT64 if wide and dtype.kind == "f" and store.combine == "add" else dtype
        return self.fn.let(dtype, literal(identity(str(store.combine), dtype).item(), dtype))

    def _combine(self, store: Store, total: Expr, term: Expr) -> None:
        self.fn.assign(total, compute(self.fn, str(store.combine), total.dtype, total, term.to(total.dtype)))

    def _store_total(self, store: Store, target: Expr, total: Expr) -> None:
        if store.accumulates:
            self._combine(store, target, total)
        else:
            self.fn.assign(target, total)

    def _point(self, offsets: list[Expr], totals: dict[Store, Expr]) -> None:
        fn = self.fn
        values: list[Expr] = []
        for instruction in self.spec.body:
            values.append(self._instruction(offsets, instruction, [values[arg] for arg in instruction.args]))
        for store in self.spec.stores:
            if store in totals:
                self._combine(store, totals[store], values[store.value])
                continue
            target, inside = self._element(offsets, store.operand)
            if inside is None:
                fn.assign(target, values[store.value])
            else:
                with fn.block(f"if ({inside})"):
                    combine_atomically(fn, str(store.combine), target, values[store.value])

    def _instruction(self, offsets: list[Expr], instruction: Instruction, args: list[Expr]) -> Expr:
        op, dtype, _, immediate = instruction
        match op:
            case "load":
                value, inside = self._element(offsets, int(immediate))
                return self.fn.let(dtype, value if inside is None else f"{inside} ? {value} : {literal(0, dtype)}")
            case "literal":
                return literal(immediate, dtype)
            case "parameter":
                return self.fn.number(f"parameter{immediate}", dtype)
            case "require":
                self._require(args[1])
                return args[0]
        return compute(self.fn, op, dtype, *args)

    def _require(self, condition: Expr) -> None:
        self.fn.emit(f"if (!{condition}) atomicMax({self.failed}, 1);")

    def _element(self, offsets: list[Expr], position: int) -> tuple[Expr, Expr | None]:
        """An operand's element and, if it is indirect, whether its row exists and so may be touched."""
        fn, operand, array = self.fn, self.spec.operands[position], self.operands[position]
        if operand.by_value:
            return array, None
        if operand.rows_from is None:
            return element(array, offsets[operand.walk]), None
        rows, stride = fn.number(f"rows{position}", INT64), fn.number(f"row_stride{position}", INT64)
        given = fn.let(INT64, self._element(offsets, operand.rows_from)[0])
        row = fn.let(INT64, f"{given} < 0 ? {given} + {rows} : {given}")
        inside = fn.let(BOOL, f"{row} >= 0 && {row} < {rows}")
        self._require(inside)
        # The row's offset takes 64 bits whatever the index type is, since even a small tile may look into a huge table.
        return element(array, f"{offsets[operand.walk]} + {row} * {stride}"), inside


@cache
def render(spec: LoopSpec) -> Kernel:
    return _KernelRenderer(spec).render()


class _KernelRenderer(PointRenderer):
    def __init__(self, spec: LoopSpec) -> None:
        fn, written = KernelBuilder(), {store.operand for store in spec.stores}
        operands = [
            fn.operand(x.dtype, "" if x.by_value else "* __restrict__" if at in written else "const* __restrict__")
            for at, x in enumerate(spec.operands)
        ]
        super().__init__(spec, fn, operands, fn.operand(FLAG, "*"))

    def render(self) -> Kernel:
        fn = self.fn
        outputs = fn.number("outputs", self.unsigned)
        if self.reductions:
            self._reduce(outputs)
        else:
            with fn.grid_loop(outputs) as position:
                self._point(self._advance(self.origin, position, self.kept), {})
        return fn.finish()

    def _reduce(self, outputs: Expr) -> None:
        """Renders a reduction.

        A team of threads shares each output, and each row of the grid computes a partial result.
        """
        fn, along = self.fn, self.spec.team_axis
        across = "y" if along == "x" else "x"
        with fn.loop(f"blockIdx.x * blockDim.{across}", outputs, f"gridDim.x * blockDim.{across}") as first:
            position = fn.let(self.unsigned, f"{first} + threadIdx.{across}")
            # Threads beyond the outputs must still reach the barriers.
            is_real = fn.let(BOOL, f"{position} < {outputs}")
            offsets = self._advance(self.origin, fn.let(self.unsigned, f"{is_real} ? {position} : 0"), self.kept)
            totals = {store: self._identity(store, wide=True) for store in self.reductions}
            with fn.block(f"if ({is_real})"):
                self._accumulate(offsets, totals)
            totals = self._across_team(totals)
            with fn.block(f"if ({is_real} && threadIdx.{along} == 0)"):
                for store, total in totals.items():
                    offset = offsets[self.spec.operands[store.operand].walk]
                    target = element(self.operands[store.operand], f"blockIdx.y * {outputs} + {offset}")
                    self._store_total(store, target, total)

    def _accumulate(self, offsets: list[Expr], totals: dict[Store, Expr]) -> None:
        """Renders a thread's share of the terms. A long sum is split into blocks, whose totals are added in float64."""
        fn, along = self.fn, self.spec.team_axis
        terms, step = fn.number("terms", self.unsigned), fn.let(self.unsigned, f"gridDim.y * blockDim.{along}")
        length = fn.let(self.unsigned, f"{_TERMS_PER_BLOCK} * {step}")
        with fn.loop(f"blockIdx.y * blockDim.{along} + threadIdx.{along}", terms, length) as start:
            stop = compute(fn, "minimum", self.unsigned, compute(fn, "add", self.unsigned, start, length), terms)
            parts = {store: self._identity(store) for store in totals}
            with fn.loop(start, stop, step) as term:
                self._point(self._advance(offsets, term, self.reduced), parts)
            for store, total in totals.items():
                self._combine(store, total, parts[store])

    def _across_team(self, totals: dict[Store, Expr]) -> dict[Store, Expr]:
        """Combines a team's totals by a tree in shared memory. Only the team's first thread ends with the results."""
        fn, along = self.fn, self.spec.team_axis
        thread = fn.let(self.unsigned, "threadIdx.y * blockDim.x + threadIdx.x")
        arrays = {store: fn.shared(total.dtype) for store, total in totals.items()}
        own = {store: element(array, thread) for store, array in arrays.items()}
        for store, total in totals.items():
            fn.assign(own[store], total)
        with fn.block(f"for (u32 distance = blockDim.{along} / 2; distance; distance /= 2)"):
            fn.emit("__syncthreads();")
            with fn.block(f"if (threadIdx.{along} < distance)"):
                partner = f"{thread} + distance" + (" * blockDim.x" if along == "y" else "")
                for store, array in arrays.items():
                    self._combine(store, own[store], element(array, partner))
        fn.emit("__syncthreads();")  # before the next outputs overwrite the arrays
        return own
