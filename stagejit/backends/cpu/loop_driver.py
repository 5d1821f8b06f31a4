"""The part of the driver that runs a loop, by repeating the tasks of its body.

    loop      end, runner, parts, the words of `_Header`, places..., moves..., carries...
    place     array, offset: where one of the body's arrays starts. The last is that of the frames.
    move      a place, and the bytes by which it moves from one row to the next
    carry     the places of its input and its output, the two between which it alternates, their bytes for each part,
              and its size

A body's tasks find their arrays just as a stage's do, through a list of objects that each hold a data pointer. For a
body, that list and those pointers lie in a *frame*, and the loop changes the pointers between iterations.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from stagejit.backends.cpu import jit
from stagejit.backends.cpu.assembly import BOOL, I64, PTR, Function, Reg, Variable
from stagejit.backends.cpu.driver import (
    ARENA,
    ARGUMENTS,
    ARRAY_DATA,
    CONSTANTS,
    OUT_OF_FUEL,
    array_data,
    is_wanted,
    most_iterations,
    no_room,
    run_tasks,
)
from stagejit.backends.cpu.plan import PlannedRepeat
from stagejit.stages.loops.form import COUNT, FLAG


class _Header(NamedTuple):
    body: Any  # where its tasks lie in the table
    length: Any  # the number of iterations or, with a count or a flag, the most that there is room for
    count: Any  # the place of the count, or 0 if there is none
    has_flag: Any
    reverse: Any
    cycles: Any  # of one iteration, by which a loop with a count or a flag uses up fuel
    frame_bytes: Any
    places: Any
    moves: Any
    carries: Any


_FIRST_FIELD = 3


def loop_record(loop: PlannedRepeat, operands: Sequence[Sequence[int]]) -> tuple[list[Any], list[Sequence[int]]]:
    """The header and the entries of a loop's record, given the array and the offset of each operand."""
    scan, (*arguments, arena, frames) = loop.scan, operands
    places = [arena, (CONSTANTS, 0), *arguments, frames]
    sizes = [step * access.buffer.dtype.itemsize for step, access in zip(loop.steps, loop.operands)]
    moves = [(ARGUMENTS + position, size) for position, size in enumerate(sizes) if size != 0]
    carries = [
        [*(ARGUMENTS + x for x in (at, loop.inputs + at, first, second)), per_part, loop.body.arguments[at].nbytes]
        for at, (first, second, per_part) in enumerate(loop.carry_places)
    ]
    header = _Header(
        loop.plan,
        most_iterations(loop),
        ARGUMENTS + len(loop.body.arguments) if scan.bound == COUNT else 0,
        scan.bound == FLAG,
        scan.reverse,
        loop.iteration_cycles // loop.parts if scan.bound in (COUNT, FLAG) and scan.repeats else 0,
        loop.operands[-1].buffer.size // loop.parts,
        len(places) - 1,
        len(moves),
        len(carries),
    )
    return [_runner(), loop.parts, *header], [*places, *moves, *carries]


class _LoopFunction:
    """Generates the runner of a loop."""

    def __init__(self) -> None:
        fn = self.fn = Function(PTR, PTR, I64)
        self.task, self.outer, self.part = fn.parameters
        header = self.header = _Header(*(self.task.word(_FIRST_FIELD + at) for at in range(len(_Header._fields))))
        self.program, self.fuel = array_data(self.outer, -1), array_data(self.outer, ARENA).load(PTR)
        self.places = self.task.offset(_FIRST_FIELD + len(header), 8)
        self.moves = self.places.offset(header.places + 1, 16)
        self.carries = self.moves.offset(header.moves, 16)
        self.arrays = self.start_of(header.places).offset(self.part * header.frame_bytes + 8)
        self.pointers = self.arrays.offset(header.places, 8)
        self.toggles = self.pointers.offset(header.places, 8)  # each turns one place of a carry into the other

    def start_of(self, place: Reg) -> Reg:
        entry = self.places.offset(place, 16)
        return array_data(self.outer, entry.word(0)).offset(entry.word(1))

    def pointer(self, place: Reg | int) -> Reg:
        return self.pointers.offset(place, 8)

    @contextmanager
    def each(self, first: Reg, count: Reg, words: int) -> Iterator[tuple[Reg, Reg]]:
        with self.fn.when(count > 0), self.fn.loop(0, count) as index:
            yield index, first.offset(index, 8 * words)

    def move(self, rows: Reg) -> None:
        with self.each(self.moves, self.header.moves, 2) as (_, entry):
            pointer = self.pointer(entry.word(0))
            pointer.store(pointer.load(PTR).offset(rows * entry.word(1)))

    def set_up(self, count: Reg) -> None:
        """Fills the frame for the first iteration. If the count is known, the last one will write to the results."""
        self.arrays.offset(-1, 8).store(self.outer.word(-1))
        with self.fn.loop(0, self.header.places) as place:
            self.arrays.offset(place, 8).store(self.pointer(place).offset(-ARRAY_DATA))
            self.pointer(place).store(self.start_of(place))
        with self.fn.when(self.task.word(2).eq(1)):  # the body of a loop with several parts has no loop that needs it
            self.pointer(ARENA).load(PTR).store(self.fuel)
        with self.fn.when(self.header.reverse.ne(0)):
            self.move(count - 1)
        with self.each(self.carries, self.header.carries, 6) as (index, entry):
            first, second = (self.start_of(entry.word(at)).offset(self.part * entry.word(4)).to(I64) for at in (2, 3))
            self.toggles.offset(index, 8).store(first ^ second)
            self.pointer(entry.word(1)).store((count & 1).ne(0).select(first, second))

    def run_body(self, status: Variable) -> None:
        body = self.program.offset(self.header.body, 8)
        first, is_divided = body.offset(1, 8), self.task.word(2) > 1
        with self.fn.when(is_divided):
            status.set(self.fn.call(first.word(1, PTR), I64, first, self.arrays, self.part))
        with self.fn.when(~is_divided):
            run_tasks(first, body.offset(body.word(0), 8), self.arrays, self.program, status)

    def advance(self) -> None:
        self.move(1 - 2 * self.header.reverse)
        with self.each(self.carries, self.header.carries, 6) as (index, entry):
            output = self.pointer(entry.word(1))
            self.pointer(entry.word(0)).store(written := output.load(I64))
            output.store(written ^ self.toggles.word(index))

    def deliver(self) -> None:
        """Copies each carry that didn't end in its result. Threads that all do so write the same bytes."""
        with self.each(self.carries, self.header.carries, 6) as (_, entry):
            last, result = self.pointer(entry.word(0)).load(PTR), self.start_of(entry.word(1))
            with self.fn.when(last.ne(result)):
                self.fn.call("memcpy", PTR, result, last, entry.word(5))

    def burn(self, cycles: Reg, status: Variable) -> None:
        left = self.fuel.load(I64) - cycles
        status.set(status.get() | (left < 0).select(self.fn.integer(OUT_OF_FUEL), 0))
        with self.fn.when(self.task.word(2).eq(1)):  # so that all the parts of a loop come to the same decision
            self.fuel.store(left)

    def render(self) -> Function:
        fn, header = self.fn, self.header
        has_flag, status, counted = header.has_flag.ne(0), Variable(fn.integer(0)), Variable(header.length)
        with fn.when(header.count.ne(0)):
            counted.set(self.start_of(header.count).load(I64).max(0))
            status.set((counted.get() > header.length).select(no_room(header.length, counted.get()), 0))
            with fn.when(status.get().eq(0)):
                self.burn(counted.get().min(1 << 28) * header.cycles, status)
        count, done = counted.get(), Variable(fn.integer(0))
        self.set_up(count)

        def goes_on() -> Reg:
            flag = has_flag.select(self.pointer(ARGUMENTS).load(PTR), self.task).load(BOOL)
            return (done.get() < count) & status.get().eq(0) & (flag | ~has_flag) & is_wanted(self.program)

        with fn.when(goes_on()), fn.repeat() as again:
            self.run_body(status)
            self.advance()
            with fn.when(has_flag):
                self.burn(header.cycles, status)
            done.set(done.get() + 1)
            again.set(goes_on())
        with fn.when(status.get().eq(0) & is_wanted(self.program)):
            self.deliver()
        return fn.finish(status.get())


def loop_function() -> Function:
    return _LoopFunction().render()


@cache
def _runner() -> int:
    return jit.load(loop_function())
