"""The "cpu" back end: a stage as one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu import driver
from stagejit.backends.cpu.memory import SMALL_BYTES, take
from stagejit.backends.cpu.program import Program
from stagejit.backends.cpu.threads import POOL
from stagejit.fuse.buffers import padded
from stagejit.fuse.launches import launches
from stagejit.ir.graph import Graph
from stagejit.ir.interpreter import interpret
from stagejit.ir.types import Type

_TINY_ARENA_BYTES = 2048  # for which alignment doesn't matter


def _allocator(types: Sequence[Type], results: int) -> Callable[[], Sequence[np.ndarray]]:
    """Runs no Python code for each small array or saved value: large saved values share one block."""
    small = [index for index, type in enumerate(types) if type.nbytes < SMALL_BYTES]
    shapes, dtypes = [types[index].shape for index in small], [types[index].dtype for index in small]
    if len(small) == len(types):
        return lambda: tuple(map(np.empty, shapes, dtypes))
    large = [index for index, type in enumerate(types) if type.nbytes >= SMALL_BYTES]
    own = [types[index].nbytes for index in large if index < results]
    *offsets, shared = [0] * len(own) + list(
        accumulate([padded(types[i].nbytes) for i in large[len(own) :]], initial=0)
    )
    large_shapes, large_dtypes = [types[index].shape for index in large], [types[index].dtype for index in large]
    in_order = itemgetter(*np.argsort([*small, *large]).tolist(), 0)

    def allocate() -> Sequence[np.ndarray]:
        blocks = [*map(take, own), *(repeat(take(shared), len(large) - len(own)) if shared else ())]
        return in_order(
            [*map(np.empty, shapes, dtypes), *map(np.ndarray, large_shapes, large_dtypes, blocks, offsets)]
        )[:-1]

    return allocate


class CpuExecutable:
    def __init__(self, graph: Graph, results: int, fuse: bool) -> None:
        self.graph, self.launches = graph, launches(graph, fuse)
        self._allocate = _allocator([value.type for value in graph.outputs], results)
        self.program = Program(self.launches, len(graph.inputs), POOL.size)

    def run(self, *arrays: Any) -> Sequence[np.ndarray]:
        program = self.program
        if program.thread_count != POOL.size:
            program = self.program = Program(self.launches, len(arrays), POOL.size)
        if program.workers > POOL.workers:
            POOL.start_workers(program.workers)
        size = program.arena_bytes
        arena = take(size) if size > _TINY_ARENA_BYTES else np.empty(size, np.uint8)
        outputs = self._allocate()
        status = program.interpreter(program.address, (arena, program.constants, *arrays, *outputs))
        if status == driver.NOT_CONTIGUOUS:
            arrays = tuple([x if x.flags.c_contiguous else _contiguous(x) for x in arrays])
            status = program.interpreter(program.address, (arena, program.constants, *arrays, *outputs))
        TOTALS.native_calls += 1
        if status:
            interpret(self.graph, arrays)  # which raises NumPy's own error, naming the value at fault
            raise IndexError("an index is out of bounds")
        return outputs


def _contiguous(array: np.ndarray) -> np.ndarray:
    if array.nbytes < SMALL_BYTES:
        return array.copy()
    copy = np.ndarray(array.shape, array.dtype, take(array.nbytes))
    copy[...] = array
    return copy
