"""A loop over a few small arrays as one kernel, with the loops and the branches inside it.

Calling a kernel takes longer than a dozen operations do, so such a body is written out element by element. Its carries
and its scratch values are registers, and only its rows, its sums and its fixed operands are memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cpu import driver
from stagejit.backends.cpu.assembly import I64, PTR, Function, Reg, Ty, Variable
from stagejit.backends.cpu.calls import Call
from stagejit.backends.cpu.instructions import OPERATIONS
from stagejit.backends.cpu.loop_kernel import cast, checked_row
from stagejit.backends.cpu.loop_schedule import as_word
from stagejit.backends.cpu.vecmath import FUNCTIONS
from stagejit.fuse.loop_ir import (
    Access,
    Buffer,
    Launch,
    Loop,
    Product,
    Repeat,
    identity,
    nested_launches,
    product_as_loop,
)
from stagejit.ir.sizes import symbols_in
from stagejit.stages.loops.form import COUNT, FLAG, LENGTH, reads_first_values

# A call of a kernel takes about as long as this many scalar instructions. Beyond the total, LLVM takes too long.
_INSTRUCTIONS_PER_CALL, _MOST_INSTRUCTIONS = 100, 1500
_MOST_OPERANDS, _MOST_SCRATCH_BYTES = 200, 4096
_LANES = 4  # of a costly function, which is applied to several elements at once

# Stand for the driver's table and its arena, through which a loop learns that it must stop.
_TABLE, _ARENA = (Buffer(np.dtype(np.uint8), 0, index - driver.ARGUMENTS) for index in (-1, driver.ARENA))


@dataclass(frozen=True, eq=False)
class SmallLoop(Repeat):
    """Its operands are those of the loop, the constants of its bodies, the table and the arena."""

    instructions: int


def _instructions(launch: Launch) -> int:
    if isinstance(launch, Repeat):
        return sum(x.size for x in launch.body.arguments[: launch.scan.carries])
    return launch.points * (launch.cost if isinstance(launch, Loop) else 2)


def _in_memory(loop: Repeat) -> set[Buffer]:
    """The buffers of a body whose elements are chosen at run time, by an index or by an inner loop."""
    found = set()
    for launch in loop.body.launches:
        found |= {access.buffer for access in launch.operands if access.indirect}
        if isinstance(launch, Repeat):
            inner = _in_memory(launch)
            parts = zip(launch.operands, launch.steps, launch.body.arguments)
            found |= {x.buffer for x, step, argument in parts if argument in inner or (step and launch.scan.repeats)}
    return found


def _has_small_state(loop: Repeat) -> bool:
    arguments, in_memory = loop.body.arguments, _in_memory(loop)
    carries = (*arguments[: loop.scan.carries], *arguments[loop.inputs :][: loop.scan.carries])
    scratch = {x.buffer for launch in loop.body.launches for x in launch.operands if x.buffer.is_scratch}
    if symbols_in(tuple(x.size for x in (*carries, *scratch))):
        return False
    return in_memory.isdisjoint(carries) and sum(x.nbytes for x in scratch) <= _MOST_SCRATCH_BYTES


def as_small_loop(loop: Repeat) -> SmallLoop | None:
    """The loop as one kernel, if that is possible and quicker."""
    launches = list(nested_launches([loop]))
    if not loop.scan.repeats or not all(isinstance(x, Loop | Product | Repeat) for x in launches):
        return None
    places = tuple((x.shape, *((each.strides, each.offset) for each in x.operands)) for x in launches[1:])
    if symbols_in(places) or not all(_has_small_state(x) for x in launches if isinstance(x, Repeat)):
        return None
    constants = dict.fromkeys(x.buffer for each in launches[1:] for x in each.operands if x.buffer.constant is not None)
    operands = (*loop.operands, *(Access(buffer, ()) for buffer in (*constants, _TABLE, _ARENA)))
    instructions = sum(map(_instructions, launches))
    if instructions > min(_MOST_INSTRUCTIONS, _INSTRUCTIONS_PER_CALL * len(launches)) or len(operands) > _MOST_OPERANDS:
        return None
    return SmallLoop((), operands, loop.stores, (), loop.body, loop.steps, loop.scan, instructions)


class _Memory(NamedTuple):
    start: Reg
    ty: Ty

    def moved(self, offset: Any) -> _Memory:
        return _Memory(self.start.offset(offset, self.ty.itemsize), self.ty)

    def get(self, index: int) -> Reg:
        return self.start.offset(index, self.ty.itemsize).load(self.ty)

    def set(self, index: int, value: Reg) -> None:
        self.start.offset(index, self.ty.itemsize).store(value)


class _Registers(NamedTuple):
    cells: Sequence[Variable]
    first: int = 0

    def moved(self, offset: Any) -> _Registers:
        return _Registers(self.cells, self.first + offset)

    def get(self, index: int) -> Reg:
        return self.cells[self.first + index].get()

    def set(self, index: int, value: Reg) -> None:
        self.cells[self.first + index].set(value)


_Storage = _Memory | _Registers


def _copy(source: _Storage, target: _Storage, size: int) -> None:
    for index in range(size):
        target.set(index, source.get(index))


def _in_vectors(function: Callable[..., Reg], columns: Sequence[Sequence[Reg]]) -> Iterator[Reg]:
    """Applies a function to each row of `columns`, several rows at a time."""
    for start in range(0, len(columns[0]), _LANES):
        parts = [column[start : start + _LANES] for column in columns]
        count = len(parts[0])
        lanes = 1 << (count - 1).bit_length()
        result = function(*(x[0].fn.vector([*x, *[x[0]] * (lanes - count)]) for x in parts))
        yield from map(result.lane, range(count))


class _Renderer:
    """`words` are the kernel's static arguments. Lengths and numbers are among them, so that others reuse the code."""

    def __init__(self, loop: SmallLoop) -> None:
        fn = self.fn = Function(PTR, PTR)
        self.words: list[Any] = []
        *pointers, self._table, arena = (fn.parameters[0].word(at, PTR) for at in range(len(loop.operands)))
        places = [_Memory(pointer, Ty.of(x.buffer.dtype)) for pointer, x in zip(pointers, loop.operands)]
        self._constants = {x.buffer: place for x, place in zip(loop.operands, places)}  # the bodies' own come last
        self._status, self._fuel = Variable(fn.integer(0)), Variable(arena.load(PTR).load(I64))
        self._repeat(loop, places)
        arena.load(PTR).store(self._fuel.get())
        fn.finish(self._status.get())

    def _word(self, number: Any, ty: Ty = I64) -> Reg:
        self.words.append(number)
        return self.fn.parameters[1].word(len(self.words) - 1, ty)

    def _fail_if(self, condition: Reg, status: int | Reg = driver.FAILED) -> None:
        is_first = condition & self._status.get().eq(0)
        self._status.set(is_first.select(self.fn.integer(status), self._status.get()))

    def _registers(self, buffer: Buffer) -> _Registers:
        return _Registers([Variable(self.fn.const(Ty.of(buffer.dtype), 0)) for _ in range(buffer.size)])

    def _repeat(self, loop: Repeat, places: Sequence[_Storage]) -> None:
        fn, scan, arguments = self.fn, loop.scan, loop.body.arguments
        count = length = self._word(driver.most_iterations(loop))
        if scan.bound == COUNT:
            count = places[len(arguments)].get(0).max(0)
            self._fail_if(count > length, driver.no_room(length, count))
        carries, done = [self._registers(x) for x in arguments[: scan.carries]], Variable(fn.integer(0))
        for carry, first, is_read in zip(carries, places, reads_first_values(scan)):
            _copy(first, carry, len(carry.cells) * is_read)
        steps = [self._word(step) if scan.repeats and step != 0 else None for step in loop.steps]

        def goes_on() -> Reg:
            is_left = carries[0].get(0) if scan.bound == FLAG else done.get() < count
            return is_left & self._status.get().eq(0)

        def iterate() -> None:
            row = count - 1 - done.get() if scan.reverse else done.get()
            storage = {
                x: place.moved(row * step) if step else place for x, place, step in zip(arguments, places, steps)
            }
            following = [self._registers(x) for x in arguments[: scan.carries]]
            storage |= dict([*zip(arguments, carries), *zip(arguments[loop.inputs :], following)])
            self._body(loop, storage)
            for new, carry in zip(following, carries):
                _copy(new, carry, len(carry.cells))

        with fn.when(goes_on()):
            if not scan.repeats:
                iterate()
            else:
                with fn.repeat() as again:
                    iterate()
                    done.set(done.get() + 1)
                    if scan.bound != LENGTH:
                        self._fuel.set(self._fuel.get() - 1 - sum(map(_instructions, loop.body.launches)))
                        self._fail_if(self._fuel.get() < 0, driver.OUT_OF_FUEL)
                    again.set(goes_on() & driver.is_wanted(self._table))
        for carry, last in zip(carries, places[loop.inputs :]):
            _copy(carry, last, len(carry.cells))

    def _body(self, loop: Repeat, storage: dict[Buffer, _Storage]) -> None:
        in_memory = _in_memory(loop)
        for launch in loop.body.launches:
            for buffer in (x.buffer for x in launch.operands if x.buffer not in storage):
                if buffer.constant is not None:
                    storage[buffer] = self._constants[buffer]
                elif buffer in in_memory:
                    storage[buffer] = _Memory(self.fn.allocate(f"[{buffer.nbytes} x i8]"), Ty.of(buffer.dtype))
                else:
                    storage[buffer] = self._registers(buffer)
            places = [storage[x.buffer].moved(x.offset) for x in launch.operands]
            if isinstance(launch, Repeat):
                self._repeat(launch, places)
            else:
                assert isinstance(launch, Loop | Product)
                self._launch(launch if isinstance(launch, Loop) else product_as_loop(launch), places)

    def _launch(self, loop: Loop, places: Sequence[_Storage]) -> None:
        points = list(product(*map(range, loop.shape)))

        def element(operand: int, point: Sequence[int]) -> tuple[_Storage, int]:
            access, place = loop.operands[operand], places[operand]
            if access.indirect:
                indices, at = element(access.indirect.source, point)
                row, is_outside = checked_row(indices.get(at), self._word(access.indirect.rows))
                self._fail_if(is_outside)
                place = place.moved(row * self._word(access.indirect.stride))
            return place, sum(index * stride for index, stride in zip(point, access.strides))

        values: list[Sequence[Reg]] = []  # of each instruction, at each point
        for op, dtype, args, immediate in loop.body:
            ty, columns = Ty.of(dtype), [values[arg] for arg in args]
            if op == "load":
                values.append([place.get(at) for place, at in (element(int(immediate), x) for x in points)])
            elif op in ("literal", "parameter"):
                word = None if op == "literal" else self._word(as_word(loop.parameters[int(immediate)]), ty)
                values.append([word or self.fn.const(ty, immediate)] * len(points))
            elif op == "cast":
                values.append([cast(x, ty) for x in columns[0]])
            elif op == "require":
                for holds in columns[1]:
                    self._fail_if(~holds)
                values.append(columns[0])
            elif op in FUNCTIONS:
                values.append(list(_in_vectors(FUNCTIONS[op], columns)))
            else:
                values.append(list(map(OPERATIONS[op], *columns)))

        for store in loop.stores:
            started = set()
            for point, value in zip(points, values[store.value]):
                place, at = element(store.operand, point)
                if store.combine and (store.accumulates or at in started):
                    value = OPERATIONS[store.combine](place.get(at), value)
                elif store.combine:  # as in the other kernels, a sum of negative zeros is positive
                    start = self.fn.const(value.ty, identity(store.combine, loop.body[store.value].dtype).item())
                    value = OPERATIONS[store.combine](start, value)
                place.set(at, value)
                started.add(at)


@dataclass(frozen=True)
class _Spec:
    source: str
    function: Function = field(compare=False)

    def render(self) -> Function:
        return self.function


def schedule_small_loop(loop: SmallLoop) -> Call:
    renderer = _Renderer(loop)
    return Call(_Spec(str(renderer.fn), renderer.fn), (), tuple(renderer.words))
