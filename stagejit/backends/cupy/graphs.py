"""Replays a stage of many launches as one CUDA graph.

A graph holds its pointers for good, but a call's arguments lie somewhere new each time. So the graph works on copies
in the workspace: one kernel copies the inputs there before it runs, and one copies the outputs out after it.
"""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cupy.runtime import cupy, on_stream
from stagejit.backends.cupy.schedule import MOST_POINTERS, Part
from stagejit.backends.cupy.source import THREADS, Kernel, KernelBuilder, element
from stagejit.backends.cupy.steps import KernelStep
from stagejit.fuse.loop_ir import Access, Buffer, Routine
from stagejit.ir.types import INT64

_FEWEST_PARTS = 8  # with fewer launches, a graph and its two copy kernels save no time
_MOST_BYTES_PER_PART = 1 << 20  # copying this many bytes takes a small fraction of the time of a launch from Python
_BRANCHES = 4
_MOST_COPYING_BLOCKS = 256  # for each array


class MemoryRange(NamedTuple):
    """The run of memory that holds an argument. Both numbers count elements."""

    dtype: np.dtype
    start: int  # the offset from the argument's first element, which is negative if a stride is
    length: int


def is_worth_a_graph(parts: Sequence[Part], extents: Sequence[MemoryRange]) -> bool:
    """Whether to capture a stage as a graph. One that calls CuPy's routines can't be, since those allocate and wait."""
    copied = sum(x.length * x.dtype.itemsize for x in extents)
    return (
        len(parts) >= _FEWEST_PARTS
        and copied <= len(parts) * _MOST_BYTES_PER_PART
        and not any(isinstance(part, Routine) for part in parts)
    )


@lru_cache(maxsize=1024)
def _copy_kernel(kinds: tuple[tuple[np.dtype, bool], ...]) -> Kernel:
    """A kernel in which each row of the grid copies one array.

    Each of `kinds` is an array's dtype, and whether its source is a single number that is passed by value.
    """
    fn = KernelBuilder()
    lengths = fn.operand(INT64, "const*")
    for row, (dtype, by_value) in enumerate(kinds):
        target, source = (
            fn.operand(dtype, "* __restrict__"),
            fn.operand(dtype, "" if by_value else "const* __restrict__"),
        )
        with fn.block(f"if (blockIdx.y == {row})"):
            fn.emit("#pragma unroll 1")
            with fn.grid_loop(element(lengths, row)) as at:
                fn.assign(element(target, at), source if by_value else element(source, at))
    return fn.finish()


def copy_steps(copies: Sequence[tuple[Access, Access, int]], by_value: Collection[int | None]) -> list[KernelStep]:
    """The steps that make `copies`, each of which is a target, a source and a length."""
    steps = []
    for first in range(0, len(copies), MOST_POINTERS // 2):
        targets, sources, lengths = zip(*copies[first : first + MOST_POINTERS // 2])
        table = Access(Buffer(INT64, len(lengths), constant=np.array(lengths, INT64)), ())
        kernel = _copy_kernel(tuple((x.buffer.dtype, x.buffer.argument in by_value) for x in sources))
        grid = min(-(-max(lengths) // THREADS), _MOST_COPYING_BLOCKS), len(lengths)
        operands = (table, *(access for pair in zip(targets, sources) for access in pair))
        steps.append(KernelStep(operands, frozenset(x.buffer for x in targets), kernel, grid, (THREADS, 1), ()))
    return steps


def assign_branches(prerequisites: Sequence[set[int]]) -> list[int]:
    """Shares steps among branches of the graph that may run at once, since a small step fills little of the device.

    A step goes on with the branch that ends in a step that it needs, or else with the one that has been idle longest.
    """
    ends, branches = [-1] * _BRANCHES, []
    for position, needed in enumerate(prerequisites):
        branch = ends.index(max(needed.intersection(ends), default=min(ends)))
        ends[branch] = position
        branches.append(branch)
    return branches


def capture(steps: Sequence[Callable[[], None]], branches: Sequence[int], prerequisites: Sequence[set[int]]) -> Any:
    """Records the steps, each on the stream of its branch, without running them."""
    main, *others = streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(max(branches) + 1)]
    main.begin_capture()
    try:
        start = main.record()
        done: list[Any] = []  # an event after each step
        for stream in others:
            stream.wait_event(start)
        for step, branch, needed in zip(steps, branches, prerequisites):
            with on_stream(stream := streams[branch]):
                for earlier in needed:
                    if branches[earlier] != branch:
                        stream.wait_event(done[earlier])
                step()
                done.append(stream.record())
    finally:
        for stream in others:
            main.wait_event(stream.record())
        graph = main.end_capture()
    return graph
