"""A narrow matrix product over one tile as a device function.

Each job is a small block of the result, which a thread keeps in registers while it runs along the inner axis. Where
the result has too few blocks to keep the multiprocessor busy, a team shares each block's terms.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product as every
from typing import NamedTuple

import numpy as np

from stagejit.backends.cupy.functions import (
    Call,
    Operand,
    Passing,
    Teams,
    balanced_threads,
    declare_parameters,
    load_vector,
    store_vector,
    vector_width,
)
from stagejit.backends.cupy.source import U32, WARP, Expr, Kernel, KernelBuilder
from stagejit.fuse.loop_ir import BATCH, COLUMNS, INNER, LEFT, OUT, RIGHT, ROWS, Product
from stagejit.ir.sizes import Size, most

_BLOCK_SIDES = (1, 2, 4, 8)
_MOST_BLOCK_WORDS = 32
_TEAM_SIZES = (1, 2, 4, 8, 16, 32)
_MOST_UNROLLED_TERMS = 16
_MOST_LOADED_WORDS = 64  # limits unrolling, since the assembler hoists the loads of all the unrolled terms
_SCHEDULERS = 4  # in a multiprocessor; each issues one warp's instruction in a cycle
_LOAD_CYCLES_PER_WORD = 0.75  # how long a warp's load occupies the multiprocessor's one load unit
_STALL_CYCLES_PER_TERM = 6  # how long a thread waits for its loads, when no other work hides them
_WEIGHT_OF_THROUGHPUT = 0.5  # relative to latency; the round's other launches compete for the load unit


class _Spec(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]  # of the result and the two factors
    operands: tuple[Operand, ...]
    accumulates: bool
    most_threads: int

    def width(self, operand: int, axis: int, count: int) -> int:
        """How many of `count` elements along `axis` one instruction can move."""
        strides, extent = self.strides[operand], self.shape[axis]
        if strides[axis] != 1 or isinstance(extent, Size):
            return 1
        others = [stride for at, stride in enumerate(strides) if at != axis and self.shape[at] != 1]
        return vector_width(self.dtype, count, extent, self.operands[operand].alignment, *others)


class _Blocking(NamedTuple):
    rows: int
    columns: int
    terms: int  # how many terms a thread loads at once
    team: int

    def blocks(self, shape: Sequence[int]) -> int:
        batch, rows, columns, _ = map(most, shape)
        return batch * -(-rows // self.rows) * -(-columns // self.columns)


def _cycles(spec: _Spec, blocking: _Blocking) -> float:
    """A model of the time, in which either issuing instructions or loading operands is the limit."""
    rows, columns, terms, team = blocking
    words, levels = spec.dtype.itemsize // 4, team.bit_length() - 1
    warps, length = -(-blocking.blocks(spec.shape) * team // WARP), -(-most(spec.shape[INNER]) // team)
    loads = rows / max(spec.width(LEFT, ROWS, rows), spec.width(LEFT, INNER, terms))
    loads += columns / max(spec.width(RIGHT, COLUMNS, columns), spec.width(RIGHT, INNER, terms))
    issued = length * (rows * columns * words + loads) + rows * columns * words * (1 + 2 * levels) + 40
    turns = -(-warps * WARP // spec.most_threads)
    latency = issued * -(-warps // _SCHEDULERS) + turns * (length * _STALL_CYCLES_PER_TERM + 30 * levels)
    per_term = max(loads, (rows + columns) * words * _LOAD_CYCLES_PER_WORD)
    loading = warps * (length * per_term + rows * columns * words * (1 + levels))
    return max(latency, loading) + _WEIGHT_OF_THROUGHPUT * loading


def _choose_blocking(spec: _Spec) -> _Blocking:
    inner = spec.shape[INNER]
    terms = max(spec.width(LEFT, INNER, 4), spec.width(RIGHT, INNER, 4))
    choices = [
        _Blocking(rows, columns, terms, team)
        for rows, columns, team in every(_BLOCK_SIDES, _BLOCK_SIDES, _TEAM_SIZES)
        if rows * columns * spec.dtype.itemsize <= 4 * _MOST_BLOCK_WORDS
        and (isinstance(inner, Size) or inner % (terms * team) == 0)
    ]
    return min(choices, key=lambda blocking: _cycles(spec, blocking))


def product_call(product: Product, operands: Sequence[Operand], most_threads: int) -> Call:
    dtype, strides = product.operands[OUT].buffer.dtype, tuple(x.strides for x in product.operands)
    return _call(_Spec(dtype, product.shape, strides, tuple(operands), product.stores[0].accumulates, most_threads))


@lru_cache(maxsize=4096)
def _call(spec: _Spec) -> Call:
    blocking = _choose_blocking(spec)
    threads = balanced_threads(blocking.blocks(spec.shape) * blocking.team, spec.most_threads)
    return Call(_Renderer(spec, blocking).render(threads), threads, _cycles(spec, blocking))


class _Renderer:
    def __init__(self, spec: _Spec, blocking: _Blocking) -> None:
        self.spec, self.blocking, self.fn = spec, blocking, KernelBuilder()
        passings: list[Passing] = [x.passing for x in spec.operands]
        self.arrays, self.thread, _ = declare_parameters(self.fn, [spec.dtype] * 3, passings, [OUT])
        self.extents = [Expr(f"(u32)({extent})", U32) for extent in spec.shape]
        self.sides = {ROWS: blocking.rows, COLUMNS: blocking.columns, INNER: blocking.terms}

    def render(self, threads: int) -> Kernel:
        fn, spec, (rows, columns, _, team) = self.fn, self.spec, self.blocking
        down, across = (fn.let(U32, f"({self.extents[x]} + {self.sides[x] - 1}) / {self.sides[x]}") for x in (1, 2))
        teams = Teams(team, are_adjacent=most(spec.shape[COLUMNS]) <= columns and spec.strides[LEFT][INNER] == 1)
        with teams.each_job(
            fn, self.thread, threads, fn.let(U32, f"{self.extents[BATCH]} * {down} * {across}")
        ) as seat:
            line = fn.let(U32, f"{seat.job} / {across}")
            batch = fn.let(U32, 0 if spec.shape[BATCH] == 1 else f"{line} / {down}")
            corner = {
                BATCH: batch,
                ROWS: fn.let(U32, f"({line} - {batch} * {down}) * {rows}"),
                COLUMNS: fn.let(U32, f"({seat.job} - {line} * {across}) * {columns}"),
            }
            # The old values may be in global memory, so they are loaded early if there are registers to hold them.
            has_room = 2 * rows * columns * spec.dtype.itemsize <= 4 * _MOST_BLOCK_WORDS
            old = self._load(OUT, corner, ROWS, COLUMNS) if spec.accumulates and has_room else {}
            sums = {at: fn.let(spec.dtype, 0) for at in every(range(rows), range(columns))}
            self._add_terms(corner, seat.member, sums)
            if spec.accumulates and not has_room:
                old = self._load(OUT, corner, ROWS, COLUMNS)
            for total in sums.values():
                teams.combine(fn, total, lambda other, total=total: fn.emit(f"{total} += {other};"))  # type: ignore[misc]
            for at, value in old.items():
                fn.emit(f"{sums[at]} += {value};")
            with fn.block(f"if ({seat.is_real} && {seat.member} == 0)"):
                self._store(corner, sums)
        return fn.finish_function()

    def _add_terms(self, corner: dict[int, Expr], member: Expr, sums: dict[tuple[int, int], Expr]) -> None:
        fn, (rows, columns, terms, team), inner = self.fn, self.blocking, self.spec.shape[INNER]
        is_known = not isinstance(inner, Size)
        unrolled = min(_MOST_UNROLLED_TERMS, 4 * _MOST_LOADED_WORDS // ((rows + columns) * self.spec.dtype.itemsize))
        fn.emit(f"#pragma unroll {max(1, unrolled // terms) if is_known else min(4, unrolled)}")
        # Where the count of turns is the same for every member, the loop is written so that the compiler sees it.
        with fn.loop(0 if is_known else member, self.extents[INNER], terms * team) as start:
            place = {**corner, INNER: fn.let(U32, f"{start} + {member} * {terms}") if is_known else start}
            left, right = self._load(LEFT, place, ROWS, INNER), self._load(RIGHT, place, COLUMNS, INNER)
            fma = "fmaf" if self.spec.dtype.itemsize == 4 else "fma"
            for term, ((row, column), total) in every(range(terms), sums.items()):
                fn.emit(f"{total} = {fma}({left[row, term]}, {right[column, term]}, {total});")

    def _may_overhang(self, axis: int) -> bool:
        extent, side = self.spec.shape[axis], self.sides[axis]
        return axis != INNER and side > 1 and (isinstance(extent, Size) or extent % side != 0)

    def _index(self, operand: int, positions: dict[int, object]) -> str:
        strides = self.spec.strides[operand]
        return " + ".join([f"(i32)({at}) * {strides[axis]}" for axis, at in positions.items() if strides[axis]] or "0")

    def _load(self, operand: int, corner: dict[int, Expr], first: int, second: int) -> dict[tuple[int, int], Expr]:
        """Loads a block of an operand, keyed by position along two axes.

        Past an edge, the last elements are read again.
        """
        widths = {axis: self.spec.width(operand, axis, self.sides[axis]) for axis in (first, second)}
        widths[min(widths, key=widths.__getitem__)] = 1
        block: dict[tuple[int, int], Expr] = {}
        for steps in every(*[range(0, self.sides[axis], width) for axis, width in widths.items()]):
            positions: dict[int, object] = {BATCH: corner[BATCH]}
            for (axis, width), step in zip(widths.items(), steps):
                at, last = f"{corner[axis]} + {step}", f"{self.extents[axis]} - {width}"
                # Without a variable, GCC, which compiles this code for the tests, folds a negative stride into it
                # wrongly.
                positions[axis] = self.fn.let(
                    U32, f"{at} < {last} ? {at} : {last}" if step and self._may_overhang(axis) else at
                )
            values = load_vector(self.fn, self.arrays[operand], self._index(operand, positions), max(widths.values()))
            places = every(*[range(step, step + width) for step, width in zip(steps, widths.values())])
            block.update(zip(places, values))  # type: ignore[arg-type]
        return block

    def _store(self, corner: dict[int, Expr], sums: dict[tuple[int, int], Expr]) -> None:
        width = self.spec.width(OUT, COLUMNS, self.sides[COLUMNS])
        for row, column in every(range(self.sides[ROWS]), range(0, self.sides[COLUMNS], width)):
            moved = {ROWS: f"{corner[ROWS]} + {row}", COLUMNS: f"{corner[COLUMNS]} + {column}"}
            inside = [f"{at} < {self.extents[axis]}" for axis, at in moved.items() if self._may_overhang(axis)]
            with self.fn.block(f"if ({' && '.join(inside)})" if inside else ""):
                index = self._index(OUT, {BATCH: corner[BATCH], **moved})
                store_vector(self.fn, self.arrays[OUT], index, [sums[row, column + lane] for lane in range(width)])
