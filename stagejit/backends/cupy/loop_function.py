"""A loop over one tile as a device function. Every extent but the tile's height is built in."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from stagejit.backends.cupy.functions import (
    Call,
    Operand,
    Passing,
    Teams,
    balanced_threads,
    declare_parameters,
    each_turn,
    load_vector,
    store_vector,
    vector_width,
)
from stagejit.backends.cupy.loop_kernel import LoopSpec, PointRenderer
from stagejit.backends.cupy.loop_schedule import Walk, choose_walk, describe_loop, power_of_two
from stagejit.backends.cupy.source import VECTOR_BYTES, WARP, Expr, Kernel, KernelBuilder, element
from stagejit.fuse.loop_ir import Loop
from stagejit.ir.sizes import exact_quotient, most

_TERMS_PER_THREAD = 8
_SECTOR_ELEMENTS = 8  # threads that together read this many adjacent floats use a whole memory sector
_MOST_VECTOR_COST = 64  # a costlier body gains nothing from wide loads, and would be compiled once for each lane
_MOST_VECTOR_WORDS = 80  # the most words held in registers at once, counting two for each operand's address
_GIVEN_AT_RUN_TIME = ("parameter", "rows")  # so that loops which differ only in these share a function


class _FunctionSpec(NamedTuple):
    loop: LoopSpec
    known: tuple[tuple[str, object], ...]
    passings: tuple[Passing, ...]
    threads: int
    teams: Teams
    copies: int  # how many partial copies each sum has; a separate team computes each from its share of the terms
    lanes: int  # adjacent points that a thread takes at once
    runs: tuple[tuple[int, int], ...]  # for each operand, its stride from lane to lane and its vectors' width


def _teams(walk: Walk) -> Teams:
    room = WARP if walk.along_rows else WARP // min(_SECTOR_ELEMENTS, power_of_two(most(walk.outputs)))
    return Teams(min(room, power_of_two(-(-most(walk.terms) // _TERMS_PER_THREAD))), walk.along_rows)


def copies_of_sums(loop: Loop, threads: int) -> int:
    """How many teams share each sum.

    A team is at most a warp, so a loop with few outputs needs several to fill a block.
    """
    walk = choose_walk(loop)
    team = _teams(walk).size
    return max(1, min(threads // (walk.outputs * team), most(walk.terms) // (team * _TERMS_PER_THREAD)))


def _lanes(loop: Loop, walk: Walk) -> int:
    if walk.reductions or not walk.kept or loop.cost > _MOST_VECTOR_COST or any(x.indirect for x in loop.operands):
        return 1
    itemsize = max(4, *(x.buffer.dtype.itemsize for x in loop.operands))
    lanes = VECTOR_BYTES // itemsize
    while lanes > 1 and (
        exact_quotient(walk.kept[-1].extent, lanes) is None
        or len(loop.operands) * (2 + lanes * itemsize // 4) > _MOST_VECTOR_WORDS
    ):
        lanes //= 2
    return lanes


def _runs(loop: Loop, walk: Walk, operands: Sequence[Operand], lanes: int) -> tuple[tuple[int, int], ...]:
    if lanes == 1:
        return ()
    runs = []
    for at, (access, operand) in enumerate(zip(loop.operands, operands)):
        *outer, stride = [axis.strides[at] for axis in walk.kept]
        runs.append((stride, vector_width(access.buffer.dtype, lanes, operand.alignment, *outer) if stride == 1 else 1))
    return tuple(runs)


def loop_call(loop: Loop, operands: Sequence[Operand], most_threads: int, adds_up_rows: bool) -> Call:
    """Generates the device function for a loop. With `adds_up_rows`, its sums go to `copies_of_sums` accumulators."""
    walk = choose_walk(loop)
    copies = copies_of_sums(loop, most_threads) if adds_up_rows else 1
    by_value = [x.buffer.argument for x, operand in zip(loop.operands, operands) if operand.passing is Passing.VALUE]
    spec, numbers = describe_loop(loop, walk, by_value, np.dtype(np.int32))
    teams, lanes = _teams(walk), _lanes(loop, walk)
    threads = balanced_threads(most(walk.outputs) // lanes * copies * teams.size, most_threads)
    known = tuple((name, value) for name, value in numbers.items() if not name.startswith(_GIVEN_AT_RUN_TIME))
    passings, runs = tuple(x.passing for x in operands), _runs(loop, walk, operands, lanes)
    function = _render(_FunctionSpec(spec, known, passings, threads, teams, copies, lanes, runs))
    cycles = 100 + math.ceil(most(loop.points) / threads) * 4 * (loop.cost + len(operands))
    return Call(function, threads, cycles, tuple(numbers[x.text] for x in function.numbers))


@lru_cache(maxsize=4096)
def _render(spec: _FunctionSpec) -> Kernel:
    return _FunctionRenderer(spec).render()


class _FunctionRenderer(PointRenderer):
    def __init__(self, spec: _FunctionSpec) -> None:
        fn, self.function = KernelBuilder(dict(spec.known)), spec
        self.written = [store.operand for store in spec.loop.stores]
        dtypes = [x.dtype for x in spec.loop.operands]
        operands, self.thread, failed = declare_parameters(fn, dtypes, spec.passings, self.written)
        super().__init__(spec.loop, fn, operands, failed)
        self.registers: dict[int, Expr] = {}  # the variable that holds each operand's element in the current lane

    def render(self) -> Kernel:
        fn, spec = self.fn, self.function
        outputs = fn.number("outputs", self.unsigned)
        if self.reductions:
            self._reduce(outputs)
        else:
            with each_turn(fn, f"{self.thread} * {spec.lanes}", outputs, spec.threads * spec.lanes) as position:
                offsets = self._advance(self.origin, position, self.kept)
                self._points_in_lanes(offsets) if spec.lanes > 1 else self._point(offsets, {})
        return fn.finish_function()

    def _element(self, offsets: list[Expr], position: int) -> tuple[Expr, Expr | None]:
        return (self.registers[position], None) if position in self.registers else super()._element(offsets, position)

    def _points_in_lanes(self, offsets: list[Expr]) -> None:
        """Loads every operand's lanes, computes each lane from registers, and only then stores."""
        fn, lanes = self.fn, self.function.lanes
        held: dict[int, list[Expr]] = {}
        starts: dict[int, dict[int, str]] = {}  # for each operand, the index of each vector by its first lane
        for at, (operand, (stride, width)) in enumerate(zip(self.spec.operands, self.function.runs)):
            starts[at] = {lane: f"{offsets[operand.walk]} + {lane * stride}" for lane in range(0, lanes, width)}
            if at in self.written:
                held[at] = [fn.let(operand.dtype, 0) for _ in range(lanes)]
            elif not operand.by_value:
                held[at] = [
                    x for start in starts[at].values() for x in load_vector(fn, self.operands[at], start, width)
                ]
        for lane in range(lanes):
            self.registers = {at: values[lane] for at, values in held.items()}
            self._point(offsets, {})
        for at in self.written:
            for lane, start in starts[at].items():
                store_vector(fn, self.operands[at], start, held[at][lane : lane + self.function.runs[at][1]])

    def _reduce(self, outputs: Expr) -> None:
        fn, spec, teams = self.fn, self.function, self.function.teams
        with teams.each_job(fn, self.thread, spec.threads, fn.let(self.unsigned, f"{outputs} * {spec.copies}")) as seat:
            copy = fn.let(self.unsigned, f"{seat.job} / {outputs}" if spec.copies > 1 else 0)
            offsets = self._advance(self.origin, fn.let(self.unsigned, f"{seat.job} - {copy} * {outputs}"), self.kept)
            totals = {store: self._identity(store) for store in self.reductions}
            with fn.block(f"if ({seat.is_real})"):
                fn.emit(f"#pragma unroll {8 if len(self.spec.body) <= 4 else 2}")
                first, terms = f"{copy} * {teams.size} + {seat.member}", fn.number("terms", self.unsigned)
                with fn.loop(first, terms, spec.copies * teams.size) as term:
                    self._point(self._advance(offsets, term, self.reduced), totals)
            for store, total in totals.items():
                teams.combine(fn, total, partial(self._combine, store, total))
            with fn.block(f"if ({seat.is_real} && {seat.member} == 0)"):
                for store, total in totals.items():
                    index = f"{copy} * {outputs} + {offsets[self.spec.operands[store.operand].walk]}"
                    self._store_total(store, element(self.operands[store.operand], index), total)
