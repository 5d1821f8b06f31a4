"""Renders a scheduled loop as a kernel.

Extents and strides arrive at run time, so one kernel serves every size. There is no scalar remainder
and no masked access: the last vector steps back to end at the last element, and only what accumulates
has to ignore the lanes that it has seen before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

import numpy as np

from stagejit.backends.cpu.assembly import BOOL, F64, I32, I64, LINE_BYTES, PTR, Function, Reg, Ty, Variable
from stagejit.backends.cpu.instructions import OPERATIONS, across_lanes
from stagejit.fuse.loop_ir import Store, identity
from stagejit.ir.scalar import Instruction

TERMS_PER_BLOCK = 32
PREFETCH_DISTANCE = 1024  # bytes


class Spacing(Enum):
    """How an operand's elements lie along the vector's lanes."""

    SAME = 0
    ADJACENT = 1
    STRIDED = 2


class OperandSpec(NamedTuple):
    dtype: np.dtype
    walk: int  # the index of its running offset, which operands with equal strides share
    spacing: Spacing
    is_invariant: bool  # whether its address is constant in the innermost loop
    rows_from: int | None  # for a gather or scatter, the operand that holds the row indices
    is_prefetched: bool


class LoopSpec(NamedTuple):
    """The description of a loop kernel. The loops over kept axes enclose those over reduced axes.

    Dynamic arguments: the operands' pointers, then the extents. Static ones: each walk's strides in
    bytes, then the row count and the row stride of each indirect operand, then the parameters.
    """

    lanes: int
    kept: int
    depth: int
    vector_level: int
    blocked: bool  # whether a long sum is split into blocks, whose totals are added in float64
    operands: tuple[OperandSpec, ...]
    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]

    def render(self) -> Function:
        return _Renderer(self).render()


class _Place(NamedTuple):
    """A point of the loop nest."""

    offsets: tuple[Reg, ...]
    repeated: Reg | None = None  # how many of this vector's lanes the previous vector has already covered


class _Renderer:
    def __init__(self, spec: LoopSpec) -> None:
        self.spec, self.fn = spec, Function(PTR, PTR)
        dynamic, static = self.fn.parameters
        count, walks = len(spec.operands), 1 + max(x.walk for x in spec.operands)
        self.pointers = [dynamic.word(index, PTR) for index in range(count)]
        self.extents = [dynamic.word(count + level) for level in range(spec.depth)]
        self.strides = [
            [static.word(walk * spec.depth + level) for level in range(spec.depth)] for walk in range(walks)
        ]
        for x in spec.operands:
            if x.spacing is not Spacing.STRIDED:
                self.strides[x.walk][spec.vector_level] = self.fn.integer(x.spacing.value * x.dtype.itemsize)
        position = walks * spec.depth
        self.tables = {}
        for index, x in enumerate(spec.operands):
            if x.rows_from is not None:
                self.tables[index] = static.word(position), static.word(position + 1)
                position += 2
        self.values = {
            at: static.word(position + int(each.immediate), Ty.of(each.dtype)).splat(spec.lanes)
            for at, each in enumerate(spec.body)
            if each.op == "parameter"
        }
        self.hoisted: dict[int, list[Reg]] = {}  # the row offsets that are constant in the innermost loop, by operand
        self.failed = Variable(self.fn.const(BOOL, 0))
        combined = [x for x in spec.stores if x.combine and not x.is_pointwise]
        self.reductions = [x for x in combined if spec.operands[x.operand].rows_from is None]

    def render(self) -> Function:
        start = _Place((self.fn.integer(0),) * len(self.strides))
        if self.reductions:
            self._nest(start, range(self.spec.kept), self._reduce)
        else:
            self._nest(start, range(self.spec.depth - 1), lambda place: self._innermost(place, {}))
        return self.fn.finish(self.failed.get().to(I64))

    @contextmanager
    def _loop(self, place: _Place, level: int, start: int | Reg, stop: Reg) -> Iterator[_Place]:
        is_vector = level == self.spec.vector_level and self.spec.lanes > 1
        last = self.extents[level] - self.spec.lanes
        with self.fn.loop(start, stop, self.spec.lanes if is_vector else 1) as index:
            at = index.min(last) if is_vector else index
            offsets = tuple(offset + at * strides[level] for offset, strides in zip(place.offsets, self.strides))
            yield _Place(offsets, index - at if is_vector else place.repeated)

    def _nest(self, place: _Place, levels: range, inside: Callable[[_Place], None]) -> None:
        if not levels:
            return inside(place)
        with self._loop(place, levels[0], 0, self.extents[levels[0]]) as inner:
            self._nest(inner, levels[1:], inside)

    def _fresh_or(self, place: _Place, value: Reg, otherwise: Reg) -> Reg:
        if place.repeated is None:
            return value
        lanes = self.spec.lanes
        return (self.fn.iota(I32.times(lanes)) >= place.repeated.to(I32).splat(lanes)).select(value, otherwise)

    def _identity(self, store: Store, wide: bool = False) -> Reg:
        dtype = self.spec.body[store.value].dtype
        ty = F64 if wide and dtype.kind == "f" and store.combine == "add" else Ty.of(dtype)
        return self.fn.const(ty.times(self.spec.lanes), identity(str(store.combine), dtype).item())

    def _reduce(self, place: _Place) -> None:
        spec = self.spec
        totals = {store: Variable(self._identity(store, wide=spec.blocked)) for store in self.reductions}
        self._nest(place, range(spec.kept, spec.depth - 1), lambda inner: self._innermost(inner, totals))
        for store, variable in totals.items():
            combine, total = str(store.combine), variable.get()
            if spec.vector_level >= spec.kept:
                total = across_lanes(combine, total)
            total = total.to(Ty.of(spec.operands[store.operand].dtype))
            if store.accumulates:
                old = self._load(place, store.operand, total.ty.lanes)
                total = self._fresh_or(place, OPERATIONS[combine](old, total), old)
            self._store(place, store.operand, total)

    def _innermost(self, place: _Place, totals: dict[Store, Variable]) -> None:
        spec, level = self.spec, self.spec.depth - 1
        for at, each in enumerate(spec.body):
            if each.op == "load" and spec.operands[int(each.immediate)].is_invariant:
                self.values[at] = self._load(place, int(each.immediate), spec.lanes)
        for index, operand in enumerate(spec.operands):
            if operand.rows_from is not None and spec.operands[operand.rows_from].is_invariant:
                self.hoisted[index] = self._row_offsets(place, index, spec.lanes)
        if not (totals and spec.blocked):
            with self._loop(place, level, 0, self.extents[level]) as point:
                return self._point(point, totals)
        length = TERMS_PER_BLOCK * (spec.lanes if level == spec.vector_level else 1)
        with self.fn.loop(0, self.extents[level], length) as start:
            parts = {store: Variable(self._identity(store)) for store in totals}
            with self._loop(place, level, start, (start + length).min(self.extents[level])) as point:
                self._point(point, parts)
            for store, variable in totals.items():
                total = variable.get()
                variable.set(OPERATIONS[str(store.combine)](total, parts[store].get().to(total.ty)))

    def _point(self, place: _Place, totals: dict[Store, Variable]) -> None:
        values = dict(self.values)
        for index, operand in enumerate(self.spec.operands):
            if operand.is_prefetched:
                (address,) = self._addresses(place, index, self.spec.lanes)
                for at in range(0, self.spec.lanes * operand.dtype.itemsize, LINE_BYTES):
                    address.offset(PREFETCH_DISTANCE + at).prefetch(level=1)
        for at, instruction in enumerate(self.spec.body):
            if at not in values:
                values[at] = self._instruction(place, instruction, [values[arg] for arg in instruction.args])
            for store in self.spec.stores:
                if store.value == at:
                    self._emit_store(place, store, values[at], totals)

    def _instruction(self, place: _Place, instruction: Instruction, args: list[Reg]) -> Reg:
        ty = Ty.of(instruction.dtype, self.spec.lanes)
        match instruction.op:
            case "load":
                return self._load(place, int(instruction.immediate), ty.lanes)
            case "literal":
                return self.fn.const(ty, instruction.immediate)
            case "cast":
                return cast(args[0], ty)
            case "require":
                self.failed.set(self.failed.get() | (~args[1]).any())
                return args[0]
        return OPERATIONS[instruction.op](*args)

    def _emit_store(self, place: _Place, store: Store, value: Reg, totals: dict[Store, Variable]) -> None:
        if store.combine is None:
            return self._store(place, store.operand, value)
        combine = OPERATIONS[store.combine]
        if store not in totals or self.spec.vector_level >= self.spec.kept:
            value = self._fresh_or(place, value, self._identity(store))
        if store in totals:
            return totals[store].set(combine(totals[store].get(), value))
        addresses = self._addresses(place, store.operand, value.ty.lanes)
        if len(addresses) == 1 and self.spec.operands[store.operand].spacing is Spacing.SAME:
            value = across_lanes(store.combine, value)  # a repeated index sends every lane to one element
        # If the lanes have separate row indices, they are stored one at a time, since two may name the same row.
        for lane, address in enumerate(addresses):
            term = value if len(addresses) == 1 else value.lane(lane)
            address.store(combine(address.load(term.ty), term))

    def _addresses(self, place: _Place, index: int, lanes: int) -> list[Reg]:
        """One address for each lane, or a single one where the lanes are adjacent or all the same."""
        operand = self.spec.operands[index]
        first = self.pointers[index].offset(place.offsets[operand.walk])
        offsets = [] if operand.rows_from is None else self.hoisted.get(index) or self._row_offsets(place, index, lanes)
        count = lanes if operand.spacing is Spacing.STRIDED or len(offsets) > 1 else 1
        stride = self.strides[operand.walk][self.spec.vector_level]
        addresses = [first.offset(stride * lane) if lane else first for lane in range(count)]
        if not offsets:
            return addresses
        return [address.offset(offsets[lane % len(offsets)]) for lane, address in enumerate(addresses)]

    def _row_offsets(self, place: _Place, index: int, lanes: int) -> list[Reg]:
        """For an indirect operand, the offset of each lane's row, or a single one if the lanes share a row.

        An index out of range fails the call, and row 0 is used in its place.
        """
        source = self.spec.operands[index].rows_from
        assert source is not None
        rows, stride = self.tables[index]
        indices = self._load(place, source, 1 if self.spec.operands[source].spacing is Spacing.SAME else lanes)
        checked, is_outside = checked_row(indices, rows.splat(indices.ty.lanes))
        self.failed.set(self.failed.get() | is_outside.any())
        return [checked.lane(lane) * stride for lane in range(indices.ty.lanes)]

    def _load(self, place: _Place, index: int, lanes: int) -> Reg:
        operand = self.spec.operands[index]
        addresses, ty = self._addresses(place, index, lanes), Ty.of(operand.dtype)
        if len(addresses) > 1:
            return self.fn.vector([address.load(ty) for address in addresses])
        if operand.spacing is Spacing.SAME:
            return addresses[0].load(ty).splat(lanes)
        return addresses[0].load(ty.times(lanes))

    def _store(self, place: _Place, index: int, value: Reg) -> None:
        addresses = self._addresses(place, index, value.ty.lanes)
        for lane, address in enumerate(addresses):
            address.store(value if len(addresses) == 1 else value.lane(lane))


def checked_row(index: Reg, rows: Reg) -> tuple[Reg, Reg]:
    """The row that an index names, or row 0 if it is out of range, and whether it is."""
    row = (index + (rows & (index >> 63))).to(Ty("u", 64))
    is_outside = row >= rows.to(row.ty)
    return is_outside.select(0, row).to(I64), is_outside


def cast(value: Reg, ty: Ty) -> Reg:
    if value.ty.kind == "f" and ty.kind in "iu" and ty.bits < 64 and (ty.kind, ty.bits) != ("i", 32):
        value = value.to(I64 if ty.bits == 32 else I32)  # wraps as NumPy does
    return value.to(ty)
