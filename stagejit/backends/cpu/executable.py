"""The "cpu" back end: a stage as one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, repeat, zip_longest
from types import MethodType
from typing import Any

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu import driver
from stagejit.backends.cpu.program import Program
from stagejit.backends.cpu.routines import is_serial
from stagejit.backends.cpu.threads import POOL
from stagejit.backends.cpu.timing import Stopwatches
from stagejit.backends.interface import KernelCost
from stagejit.fuse.buffers import padded
from stagejit.fuse.launches import launches
from stagejit.fuse.loop_ir import Routine, nested_launches
from stagejit.fuse.lowering import lower
from stagejit.ir.evaluation import evaluate_graph
from stagejit.ir.graph import Graph, GraphBuilder, is_symbolic
from stagejit.ir.sizes import evaluator, least, most
from stagejit.ir.types import Type
from stagejit.memory import HUGE_BYTES, SMALL_BYTES, ThreadArena, empty, take
from stagejit.ops.shaping import broadcast
from stagejit.source import Source, listed

_OWN_ARENA_BYTES = 256 << 10
_WORTH_A_VARIANT_BYTES = 256 << 10
_PROFILED_RUNS = 7
_FEW_ARRAYS, _SMALL_RUNS_KEPT = 128, 256

_array_in: Callable[..., np.ndarray] = np.ndarray
_ARENA = ThreadArena(_OWN_ARENA_BYTES)


def _allocator(types: Sequence[Type], results: int) -> Callable[[tuple[int, ...]], Sequence[np.ndarray]]:
    """Makes the function that allocates a stage's outputs.

    To keep a call cheap, it runs no Python code for each small array, and puts all large saved values in one block.
    """
    room = [most(type.nbytes) for type in types]
    small = [index for index, nbytes in enumerate(room) if nbytes < SMALL_BYTES]
    large = [index for index, nbytes in enumerate(room) if nbytes >= SMALL_BYTES]
    shapes, large_shapes = (evaluator(tuple(types[index].shape for index in each)) for each in (small, large))
    dtypes, large_dtypes = ([types[index].dtype for index in each] for each in (small, large))
    if not large:
        fixed = [type.shape for type in types]
        if len(types) == 1:  # for a single output, `map` would cost more than it saves
            return lambda sizes: (np.empty((shapes(sizes) if sizes else fixed)[0], dtypes[0]),)
        return lambda sizes: (*map(np.empty, shapes(sizes) if sizes else fixed, dtypes),)
    own = [room[index] for index in large if index < results]
    *offsets, shared = [0] * len(own) + list(accumulate([padded(room[i]) for i in large[len(own) :]], initial=0))
    order = np.argsort([*small, *large]).tolist()

    def allocate(sizes: tuple[int, ...]) -> Sequence[np.ndarray]:
        blocks = [*map(take, own), *(repeat(take(shared), len(large) - len(own)) if shared else ())]
        arrays = [
            *map(np.empty, shapes(sizes), dtypes),
            *map(_array_in, large_shapes(sizes), large_dtypes, blocks, offsets),
        ]
        return list(map(arrays.__getitem__, order))

    return allocate


@lru_cache(_SMALL_RUNS_KEPT)
def _small_run(input_count: int, types: tuple[Type, ...]) -> Callable[..., Sequence[np.ndarray]]:
    """`CpuExecutable.run_any` for a few small arrays of fixed sizes. Naming each array saves a third of a call."""
    inputs = [f"x{at}" for at in range(input_count)]
    code = Source("run", ", ".join(["self", *inputs, "sizes=()"]))
    code.line("program = self.program")
    is_unplanned = f"program is None or program.thread_count != {code.constant(POOL)}.size"
    is_large = f"program.workers or program.arena_bytes > {_OWN_ARENA_BYTES}"
    code.line(f"if sizes or {is_unplanned} or {is_large}: return self.run_any(*{listed(inputs)}, sizes=sizes)")
    code.line(f"{code.constant(TOTALS)}.native_calls += 1")
    outputs = [code.assign(code.call(np.empty, code.constant(x.shape), code.constant(x.dtype))) for x in types]
    table_and_arena = f"program.table, {code.constant(_ARENA)}.block"
    code.line(f"status = program.interpreter({table_and_arena}, program.constants, {', '.join(inputs + outputs)})")
    code.line(f"if status: self._recover(status, program, {table_and_arena}, {listed(inputs)}, {listed(outputs)}, ())")
    code.line(f"return {listed(outputs)}")
    return code.build()


class CpuExecutable:
    """A stage compiled for the CPU. Any symbols in its graph must have upper bounds."""

    def __init__(self, graph: Graph, results: int, fuse: bool) -> None:
        self.graph, self._results, self._fuse = graph, results, fuse
        self.launches = launches(graph, fuse)
        self._allocate = _allocator([value.type for value in graph.outputs], results)
        self._large = [
            at for at, value in enumerate(graph.inputs) if least(value.type.nbytes) >= _WORTH_A_VARIANT_BYTES
        ]
        self._for_repeats: dict[tuple[tuple[bool, ...], ...], CpuExecutable] = {}
        self.program: Program | None = None
        types = tuple(value.type for value in graph.outputs)
        is_small = not self._large and not is_symbolic(graph) and all(type.nbytes < SMALL_BYTES for type in types)
        is_few = bool(types) and len(graph.inputs) + len(types) <= _FEW_ARRAYS
        self._run = _small_run(len(graph.inputs), types) if is_few and is_small else CpuExecutable.run_any

    @property
    def run(self) -> Callable[..., Sequence[np.ndarray]]:
        return MethodType(self._run, self)  # not kept, since that cycle would delay the unloading of the code

    def plan(self) -> Program:
        self.program = Program(self.launches, len(self.graph.inputs), POOL.size)
        return self.program

    def run_any(
        self, *arrays: Any, sizes: tuple[int, ...] = (), program: Program | None = None
    ) -> Sequence[np.ndarray]:
        """Runs the stage. The profiler passes an instrumented `program` in place of the usual one."""
        if program is None:
            for position in self._large:
                if _repeats(arrays[position]):
                    return self._run_variant(arrays, sizes)
            program = self.program
            if program is None or program.thread_count != POOL.size:
                program = self.plan()
            TOTALS.native_calls += 1
        if program.workers > POOL.workers:
            POOL.start_workers(program.workers)
        arena = take(max(program.arena_bytes, HUGE_BYTES)) if program.arena_bytes > _OWN_ARENA_BYTES else _ARENA.block
        outputs = self._allocate(sizes)
        table = program.table_for(sizes) if sizes else program.table
        if status := program.interpreter(table, arena, program.constants, *arrays, *outputs):
            self._recover(status, program, table, arena, arrays, outputs, sizes)
        return outputs

    def _recover(
        self,
        status: int,
        program: Program,
        table: np.ndarray,
        arena: np.ndarray,
        arrays: Sequence[Any],
        outputs: Sequence[np.ndarray],
        sizes: tuple[int, ...],
    ) -> None:
        """After a call that failed, calls again if contiguous inputs are all that it lacked, and otherwise raises."""
        if status == driver.NOT_CONTIGUOUS:
            dense = [x if x.flags.c_contiguous else _contiguous(x) for x in arrays]
            status = program.interpreter(table, arena, program.constants, *dense, *outputs)
        if status & driver.NO_ROOM:
            raise driver.NoRoomError.of(status)
        if status:
            # This raises NumPy's own error, which names the value at fault.
            evaluate_graph(self.graph, arrays, sizes)
            if any(isinstance(launch, Routine) and is_serial(launch) for launch in nested_launches(self.launches)):
                raise np.linalg.LinAlgError("Matrix is singular or not positive definite, to within rounding")
            raise IndexError("an index is out of bounds")

    def _run_variant(self, arrays: Sequence[np.ndarray], sizes: tuple[int, ...]) -> Sequence[np.ndarray]:
        axes = tuple([_repeats(x) if at in self._large else () for at, x in enumerate(arrays)])
        sources = [
            x[tuple([slice(1 if flag else None) for flag in each])] if each else x for x, each in zip(arrays, axes)
        ]
        return self._variant(axes).run_any(*sources, sizes=sizes)

    def _variant(self, repeated: tuple[tuple[bool, ...], ...]) -> CpuExecutable:
        """The executable specialised for inputs that are broadcast along these axes, as the cotangent of a sum is."""
        if repeated not in self._for_repeats:
            builder, inputs = GraphBuilder(self.graph.stage), []
            for value, axes in zip(self.graph.inputs, repeated):
                shape = tuple(1 if flag else size for size, flag in zip_longest(value.shape, axes))
                inputs.append(builder(broadcast, builder.input(Type(value.dtype, shape)), shape=value.shape))
            graph = lower(builder.finish(builder.inline(self.graph, inputs)), self._fuse)
            self._for_repeats[repeated] = CpuExecutable(graph, self._results, self._fuse)
        return self._for_repeats[repeated]

    def profile(self, *arrays: Any) -> list[KernelCost]:
        stopwatches = Stopwatches()
        program = Program(self.launches, len(arrays), POOL.size, stopwatches)
        runs = []
        for _ in range(_PROFILED_RUNS):
            self.run_any(*arrays, program=program)
            runs.append(stopwatches.read_and_reset())
        return min(runs, key=lambda costs: sum(cost.seconds for cost in costs))


def _repeats(array: np.ndarray) -> tuple[bool, ...]:
    """One flag for each axis, which says whether `array` is broadcast along it, or () if it is along none."""
    if 0 not in array.strides:
        return ()
    axes = tuple([stride == 0 and size > 1 for size, stride in zip(array.shape, array.strides)])
    return axes if True in axes else ()


def _contiguous(array: np.ndarray) -> np.ndarray:
    if array.nbytes < SMALL_BYTES:
        return array.copy()
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy
