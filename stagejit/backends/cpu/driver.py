"""The native interpreter that runs a whole stage from a table of 64-bit words.

    program   end, inputs, pool, run_in_pool, three functions of CPython, is cancelled, fuel, tasks...
    task      end, runner, parts, end of the setup steps, rows, tile rows, least rows, steps...
    step      end, kernel, pointers, extents, pointer entries..., extent entries..., static arguments...
    pointer   array, offset, bytes for each row before the tile, bytes for each part before this one
    extent    fixed, for each row of the tile, for each row before it

A task's *runner* is the function that runs one part of it. A loop is a task with another runner (`loop_driver.py`).
Each `end` is in words from the start of its record. Arrays are items of a Python tuple, whose data
pointers are read directly: asking NumPy for them would take longer than a small stage runs.
"""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from stagejit.backends.cpu import jit
from stagejit.backends.cpu.assembly import I32, I64, PTR, Function, Reg, Variable
from stagejit.backends.cpu.background import interruptibly
from stagejit.fuse.loop_ir import Repeat
from stagejit.memory import HUGE_BYTES, take
from stagejit.stages.loops.form import LENGTH

PYTHON_FUNCTIONS = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromLongLong")
ARENA, CONSTANTS, ARGUMENTS = range(3)  # the arrays that a task is given
# The bits of a status. After a task that sets one, no further task starts.
FAILED, NOT_CONTIGUOUS, OUT_OF_FUEL, NO_ROOM = 1, 2, 4, 8
PROGRAM_HEADER, TASK_HEADER, STEP_HEADER = 9, 7, 4
CANCELLED = 7  # once another thread sets this word of the program, no further step starts
# The cycles that loops whose counts depend on data may take before the call gives up. The arena's first word points to
# what is left of them.
FUEL = 8
ENDLESS = 1 << 62
_LONG_SECONDS = 0.005  # after a call that took this long, the next one starts on a background thread
MOST_DYNAMIC_ARGUMENTS = 256

_TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__
_ARRAY_FLAGS = ARRAY_DATA + 48
_C_CONTIGUOUS = 1
_TAKES_A_TUPLE = 1  # METH_VARARGS


_LENGTH_SHIFT, _COUNT_SHIFT = 4, 33  # a status of `NO_ROOM` has these two numbers in its higher bits
_MOST_REPORTED = (1 << 29) - 1


class NoRoomError(IndexError):
    """A loop has more iterations than its stacks have rows."""

    def __init__(self, length: int, count: int) -> None:
        super().__init__(f"a loop of {count} iterations has room for only {length}")
        self.length, self.count = length, count

    @staticmethod
    def of(status: int) -> "NoRoomError":
        return NoRoomError(status >> _LENGTH_SHIFT & _MOST_REPORTED, status >> _COUNT_SHIFT)


def no_room(length: Reg, count: Reg) -> Reg:
    """The status that becomes a `NoRoomError`."""
    return count.min(_MOST_REPORTED) << _COUNT_SHIFT | length << _LENGTH_SHIFT | NO_ROOM


def most_iterations(loop: Repeat) -> int:
    """A loop's number of iterations or, if that depends on data, the most that its rows have room for."""
    has_rows = any(step != 0 for step in loop.steps)
    return loop.scan.length if loop.scan.bound == LENGTH or has_rows or not loop.scan.repeats else ENDLESS


def _check_object_layout() -> None:
    array = np.zeros((2, 2))
    holder = (array,)
    address = ctypes.c_size_t.from_address(id(holder) + _TUPLE_ITEMS).value
    if (
        address != id(array)
        or ctypes.c_size_t.from_address(address + ARRAY_DATA).value != array.ctypes.data
        or ctypes.c_int.from_address(address + _ARRAY_FLAGS).value != array.flags.num
    ):
        raise RuntimeError('the "cpu" back end needs 64-bit CPython; use backend="numpy" here')


@contextmanager
def _records(first: Reg, end: Reg) -> Iterator[Reg]:
    cursor = Variable(first)
    with first.fn.repeat() as again:
        record = cursor.get()
        yield record
        cursor.set(record.offset(record.word(0), 8))
        again.set(cursor.get() < end)


def array_data(arrays: Reg, index: int | Reg) -> Reg:
    """The address of an array's first element. Index -1 is the table."""
    return arrays.word(index, PTR).offset(ARRAY_DATA).load(PTR)


def is_wanted(program: Reg) -> Reg:
    return program.fn.emit(I64, f"load atomic i64, {program.offset(CANCELLED, 8)} monotonic, align 8").eq(0)


def run_task(task: Reg, arrays: Reg, program: Reg) -> Reg:
    """Runs all the parts of a task, and gives the status."""
    fn, runner, parts = task.fn, task.word(1, PTR), task.word(2)
    status = Variable(fn.integer(0))
    with fn.when(parts.eq(1)):
        status.set(fn.call(runner, I64, task, arrays, fn.integer(0)))
    with fn.when(parts > 1):
        status.set(fn.call(program.word(3, PTR), I64, program.word(2, PTR), runner, task, arrays, parts))
    return status.get()


def run_tasks(first: Reg, end: Reg, arrays: Reg, program: Reg, status: Variable) -> None:
    with first.fn.when(first < end), _records(first, end) as task, first.fn.when(status.get().eq(0)):
        status.set(run_task(task, arrays, program))


def _run_step(step: Reg, arrays: Reg, dynamic: Reg, start: Reg, count: Reg, part: Reg) -> Reg:
    fn = step.fn
    pointers, extents = step.word(2), step.word(3)
    with fn.loop(0, pointers) as index:
        entry = step.offset(STEP_HEADER + 4 * index, 8)
        data = array_data(arrays, entry.word(0)).to(I64)
        dynamic.offset(index, 8).store(data + entry.word(1) + entry.word(2) * start + entry.word(3) * part)
    entries = step.offset(STEP_HEADER + 4 * pointers, 8)
    with fn.loop(0, extents) as index:
        entry = entries.offset(3 * index, 8)
        dynamic.offset(pointers + index, 8).store(entry.word(0) + entry.word(1) * count + entry.word(2) * start)
    return fn.call(step.word(1, PTR), I64, dynamic, entries.offset(3 * extents, 8))


def part_function() -> Function:
    """Generates the function that runs one part of a task. Which rows that is depends only on the part's number."""
    fn = Function(PTR, PTR, I64)
    task, arrays, part = fn.parameters
    parts, setup_end, rows, tile, least = (task.word(index) for index in range(2, TASK_HEADER))
    program = array_data(arrays, -1)
    dynamic = fn.allocate(f"[{MOST_DYNAMIC_ARGUMENTS} x i64]")
    row, last_row = Variable(fn.integer(0)), Variable(rows)
    with fn.when(parts > 1):  # in the body of a small loop, even a division shows
        units = rows / least
        row.set(units * part / parts * least)
        last_row.set((part + 1).eq(parts).select(rows, units * (part + 1) / parts * least))
    stop = last_row.get()
    status, first_step = Variable(fn.integer(0)), Variable(task.offset(TASK_HEADER, 8))
    with fn.repeat() as again:
        start = row.get()
        count = (stop - start < tile + least).select(stop - start, tile)
        with _records(first_step.get(), task.offset(task.word(0), 8)) as step, fn.when(is_wanted(program)):
            status.set(status.get() | _run_step(step, arrays, dynamic, start, count, part))
        first_step.set(task.offset(setup_end, 8))
        row.set(start + count)
        again.set((row.get() < stop) & is_wanted(program))
    return fn.finish(status.get())


def program_function() -> Function:
    """Generates the entry point, a CPython built-in that takes the table, arena, constants, inputs and outputs."""
    fn = Function(PTR, PTR)
    _, holder = fn.parameters
    arrays = holder.offset(_TUPLE_ITEMS + 8)
    program, fuel = array_data(arrays, -1), fn.allocate("i64")
    fuel.store(program.word(FUEL))
    array_data(arrays, ARENA).store(fuel)
    flags = Variable(fn.const(I32, _C_CONTIGUOUS))
    with fn.loop(0, program.word(1) + 2) as index:
        flags.set(flags.get() & arrays.word(index, PTR).offset(_ARRAY_FLAGS).load(I32))
    status = Variable(flags.get().eq(0).select(fn.integer(NOT_CONTIGUOUS), 0))
    release_gil, take_gil, to_python = (program.word(index, PTR) for index in range(4, CANCELLED))
    thread_state = fn.call(release_gil, PTR)
    run_tasks(program.offset(PROGRAM_HEADER, 8), program.offset(program.word(0), 8), arrays, program, status)
    fn.call(take_gil, None, thread_state)
    return fn.finish(fn.call(to_python, I64, status.get()))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@cache
def _entry_points() -> tuple[_MethodDefinition, int]:
    _check_object_layout()
    run_program, run_part = jit.load_forever([program_function(), part_function()])
    return jit.forever(_MethodDefinition(b"run_stage", run_program, _TAKES_A_TUPLE, None)), run_part


def part_address() -> int:
    return _entry_points()[1]


def interpreter(referents: object) -> Callable[..., int]:
    """A built-in function that runs a program. A call through ctypes would take ten times as long.

    It keeps `referents`, the owners of the addresses in the table, so no code is unloaded while it could be called.
    """
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(jit.python_api("PyCFunction_NewEx"))(ctypes.addressof(_entry_points()[0]), referents, None)


def cancellable(run: Callable[..., int], arena_bytes: int) -> Callable[..., int]:
    """Wraps the interpreter `run` so that Ctrl-C can cancel it. This is for programs that run for long."""

    def run_in_background(table: np.ndarray, arena: np.ndarray, *arrays: np.ndarray) -> int:
        # A step may go on running after Ctrl-C, so this call gets a cancellation flag and an arena of its own.
        table, arena = table.copy(), arena if arena_bytes > HUGE_BYTES else take(HUGE_BYTES)
        table[FUEL] = ENDLESS
        return interruptibly(lambda: run(table, arena, *arrays), cancel=lambda: table.put(CANCELLED, 1))

    return run_in_background


def cancellable_if_long(run: Callable[..., int], arena_bytes: int) -> Callable[..., int]:
    """For a program whose time depends on its data. A call that runs out of fuel starts again, as a cancellable one."""
    in_background, was_long = cancellable(run, arena_bytes), False

    def run_either_way(*arrays: np.ndarray) -> int:
        nonlocal was_long
        if not was_long and not (status := run(*arrays)) & OUT_OF_FUEL:
            return status
        start = time.perf_counter()
        status = in_background(*arrays)
        was_long = time.perf_counter() - start > _LONG_SECONDS
        return status

    return run_either_way
