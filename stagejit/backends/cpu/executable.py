"""The "cpu" back end: a stage as one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu import driver
from stagejit.backends.cpu.program import Program
from stagejit.backends.cpu.threads import POOL
from stagejit.backends.cpu.timing import Stopwatches
from stagejit.backends.interface import KernelCost
from stagejit.fuse.buffers import padded
from stagejit.fuse.launches import launches
from stagejit.fuse.lowering import lower
from stagejit.ir.graph import Graph, GraphBuilder
from stagejit.ir.interpreter import interpret
from stagejit.ir.types import Shape, Type
from stagejit.memory import SMALL_BYTES, empty, take
from stagejit.ops.shaping import broadcast

_TINY_ARENA_BYTES = 2048  # for which alignment doesn't matter
_WORTH_A_VARIANT_BYTES = 256 << 10
_PROFILED_RUNS = 7

_array_in: Callable[..., np.ndarray] = np.ndarray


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
        return in_order([*map(np.empty, shapes, dtypes), *map(_array_in, large_shapes, large_dtypes, blocks, offsets)])[
            :-1
        ]

    return allocate


class CpuExecutable:
    def __init__(self, graph: Graph, results: int, fuse: bool) -> None:
        self.graph, self._results, self._fuse = graph, results, fuse
        self.launches = launches(graph, fuse)
        self._allocate = _allocator([value.type for value in graph.outputs], results)
        self._large = [index for index, value in enumerate(graph.inputs) if value.type.nbytes >= _WORTH_A_VARIANT_BYTES]
        self._for_repeats: dict[tuple[Shape, ...], CpuExecutable] = {}
        self.program: Program | None = None

    def run(self, *arrays: Any) -> Sequence[np.ndarray]:
        if self._large and [index for index in self._large if 0 in arrays[index].strides]:
            sources = list(map(_without_repeats, arrays))
            if (variant := self._variant(tuple([x.shape for x in sources]))) is not self:
                return variant.run(*sources)
        program = self.program
        if program is None or program.thread_count != POOL.size:
            program = self.program = Program(self.launches, len(arrays), POOL.size)
        TOTALS.native_calls += 1
        return self._execute(program, arrays)

    def _variant(self, shapes: tuple[Shape, ...]) -> CpuExecutable:
        """For inputs that are broadcast from these shapes, as the cotangent of a sum is."""
        if shapes == tuple([value.shape for value in self.graph.inputs]):
            return self
        if shapes not in self._for_repeats:
            builder = GraphBuilder(self.graph.stage)
            inputs = zip(self.graph.inputs, shapes)
            renamed = {x: builder(broadcast, builder.input(Type(x.dtype, shape)), shape=x.shape) for x, shape in inputs}
            for node in self.graph.nodes:
                builder.copy(node, renamed)
            graph = lower(builder.finish([renamed.get(x, x) for x in self.graph.outputs]), self._fuse)
            self._for_repeats[shapes] = CpuExecutable(graph, self._results, self._fuse)
        return self._for_repeats[shapes]

    def _execute(self, program: Program, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if program.workers > POOL.workers:
            POOL.start_workers(program.workers)
        size = program.arena_bytes
        arena = take(size) if size > _TINY_ARENA_BYTES else np.empty(size, np.uint8)
        outputs = self._allocate()
        status = program.interpreter(program.address, (arena, program.constants, *arrays, *outputs))
        if status == driver.NOT_CONTIGUOUS:
            arrays = [x if x.flags.c_contiguous else _contiguous(x) for x in arrays]
            status = program.interpreter(program.address, (arena, program.constants, *arrays, *outputs))
        if status:
            interpret(self.graph, arrays)  # which raises NumPy's own error, naming the value at fault
            raise IndexError("an index is out of bounds")
        return outputs

    def profile(self, *arrays: Any) -> list[KernelCost]:
        stopwatches = Stopwatches()
        program = Program(self.launches, len(arrays), POOL.size, stopwatches)
        runs = []
        for _ in range(_PROFILED_RUNS):
            self._execute(program, arrays)
            runs.append(stopwatches.read_and_reset())
        return min(runs, key=lambda costs: sum(cost.seconds for cost in costs))


def _without_repeats(array: np.ndarray) -> np.ndarray:
    if array.nbytes < _WORTH_A_VARIANT_BYTES:
        return array
    return array[tuple([slice(1 if stride == 0 else None) for stride in array.strides])]


def _contiguous(array: np.ndarray) -> np.ndarray:
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy
