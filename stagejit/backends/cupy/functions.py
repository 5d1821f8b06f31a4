"""What the device functions of a fused kernel share: their parameters, vector loads, and teams within a warp.

A device function runs one launch on one tile. It takes its operands, then the thread's number among those that call
it, the tile's height, the block's spill space and the failure flag, and last any numbers. It holds no barrier.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from typing import NamedTuple

import numpy as np

from stagejit.backends.cupy.loop_kernel import FLAG
from stagejit.backends.cupy.source import U32, VECTOR_BYTES, WARP, Expr, Kernel, KernelBuilder, c_type, element
from stagejit.ir.sizes import Symbol
from stagejit.ir.types import BOOL

BYTE = np.dtype(np.uint8)
HEIGHT = repr(Symbol(0))  # in a device function, symbol 0 stands for the height of the current tile
SPILLED = 1 << 20  # a local operand's offset of this or more means the spill space; no GPU has so much shared memory


class Passing(Enum):
    """How a function is given an operand."""

    VALUE = "one number from the host"
    POINTER = "a pointer to global memory"
    SHARED = "an offset in the block's shared memory"
    LOCAL = "a place in shared memory or the spill space, so that one function serves both"


class Operand(NamedTuple):
    passing: Passing
    alignment: int  # in elements; it divides the address of the tile's first element


class Call(NamedTuple):
    function: Kernel
    threads: int  # how many threads are to call it; a whole number of warps
    cycles: float  # a rough estimate of how long they take
    numbers: tuple[object, ...] = ()


class Parameters(NamedTuple):
    operands: list[Expr]
    thread: Expr
    failed: Expr


def declare_parameters(
    fn: KernelBuilder, dtypes: Sequence[np.dtype], passings: Sequence[Passing], written: Sequence[int]
) -> Parameters:
    constness = ["" if at in written else "const" for at in range(len(dtypes))]
    given = [
        fn.operand(dtype, f"{const}* __restrict__")
        if passing is Passing.POINTER
        else fn.operand(dtype if passing is Passing.VALUE else U32, "")
        for dtype, passing, const in zip(dtypes, passings, constness)
    ]
    thread, height, spill, failed = (
        fn.operand(U32, ""),
        fn.operand(U32, ""),
        fn.operand(BYTE, "*"),
        fn.operand(FLAG, "*"),
    )
    fn.emit(f"const u32 {HEIGHT} = {height};")
    for at, (dtype, passing) in enumerate(zip(dtypes, passings)):
        if passing in (Passing.SHARED, Passing.LOCAL):
            base = "(u8*)shared_memory"
            if passing is Passing.LOCAL:
                base = f"({given[at]} < {SPILLED} ? {base} + {given[at]} : {spill} + ({given[at]} - {SPILLED}))"
            else:
                base = f"({base} + {given[at]})"
            pointer = f"{c_type(dtype)} {constness[at]}*"
            given[at] = fn.declare(f"{pointer} __restrict__", dtype, f"({pointer}){base}")
    return Parameters(given, thread, failed)


def each_turn(fn: KernelBuilder, start: object, stop: Expr, step: int) -> AbstractContextManager[Expr]:
    """A thread's loop over its share of the work. It takes few turns, so unrolling would only use up registers."""
    fn.emit("#pragma unroll 1")
    return fn.loop(start, stop, step)


def whole_warps(threads: int) -> int:
    return -(-threads // WARP) * WARP


def balanced_threads(work: int, most: int) -> int:
    """The fewest threads, in whole warps, that finish `work` items in as few turns as `most` threads would."""
    return whole_warps(-(-work // -(-work // most)))


def vector_width(dtype: np.dtype, *multiples: int) -> int:
    """The widest vector, in elements, that one instruction can move and that divides all of `multiples`."""
    return math.gcd(VECTOR_BYTES // dtype.itemsize, *multiples)


def _vector_type(dtype: np.dtype, width: int) -> str:
    return f"Vector<{c_type(dtype)}, {width}>"


def load_vector(fn: KernelBuilder, array: Expr, index: object, width: int) -> list[Expr]:
    if width == 1:
        return [fn.let(array.dtype, element(array, index))]
    kind = _vector_type(array.dtype, width)
    vector = fn.declare(kind, array.dtype, f"*(const {kind}*)&{element(array, index)}")
    return [Expr(f"{vector}.at[{lane}]", array.dtype) for lane in range(width)]


def store_vector(fn: KernelBuilder, array: Expr, index: object, values: Sequence[Expr]) -> None:
    if len(values) == 1:
        return fn.assign(element(array, index), values[0])
    kind = _vector_type(array.dtype, len(values))
    fn.emit(f"*({kind}*)&{element(array, index)} = {kind}{{{{{', '.join(map(str, values))}}}}};")


class TeamPlace(NamedTuple):
    """A thread's place in a team."""

    job: Expr  # a thread beyond the last job repeats that job, since it must take part in its warp's shuffles
    member: Expr
    is_real: Expr


class Teams(NamedTuple):
    """Each job is shared by `size` threads of one warp, which add up their results by shuffles."""

    size: int
    are_adjacent: bool  # whether a team's threads are neighbours; if not, neighbouring threads have neighbouring jobs

    @property
    def spacing(self) -> int:
        return 1 if self.are_adjacent else WARP // self.size

    @contextmanager
    def each_job(self, fn: KernelBuilder, thread: Expr, threads: int, jobs: Expr) -> Iterator[TeamPlace]:
        if self.size == 1:
            with each_turn(fn, thread, jobs, threads) as job:
                yield TeamPlace(job, Expr("0u", U32), Expr("true", BOOL))
            return
        size, spacing = self.size, self.spacing
        with each_turn(fn, thread, fn.let(U32, f"({jobs} * {size} + {WARP - 1}) / {WARP} * {WARP}"), threads) as work:
            job = fn.let(U32, f"{work} / {spacing * size} * {spacing} + {work} % {spacing}")
            is_real = fn.let(BOOL, f"{job} < {jobs}")
            member = fn.let(U32, f"{work} / {spacing} % {size}")
            yield TeamPlace(fn.let(U32, f"{is_real} ? {job} : {jobs} - 1"), member, is_real)

    def combine(self, fn: KernelBuilder, total: Expr, absorb: Callable[[Expr], None]) -> None:
        """Calls `absorb` with other members' values of `total`, until every member has the whole team's."""
        for level in range(self.size.bit_length() - 1):
            absorb(fn.let(total.dtype, f"__shfl_xor_sync(0xffffffffu, {total}, {self.spacing << level})"))
