"""The "jax" back end: a stage as one `jax.jit` call."""

import timeit
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from stagejit.backends.counters import TOTALS
from stagejit.backends.interface import Executable, KernelCost
from stagejit.backends.jax.meshes import call_partitioned
from stagejit.backends.jax.precision import check_x64, needs_x64
from stagejit.backends.jax.render import render
from stagejit.backends.reference import ReferenceExecutable
from stagejit.ir.evaluation import evaluate_graph
from stagejit.ir.graph import Graph, with_sizes

_SIZES_KEPT = 32  # XLA compiles for each shape
_PROFILED_RUNS = 7


def rerun_in_numpy(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    """Reruns a failed stage in NumPy, whose error names the value at fault.

    For some matrices that hold a NaN, NumPy raises nothing, and its results are returned.
    """
    with jax.enable_x64(True):  # every process has seen the same failure flag, so all take part in the gather
        arrays = [x if getattr(x, "is_fully_addressable", True) else process_allgather(x, tiled=True) for x in arrays]
    return evaluate_graph(graph, list(map(np.asarray, arrays)))


class Jitted:
    """A graph without symbols, under `jax.jit`. It runs with 64-bit types on, so integers are exact in either mode."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

        def stage(*arrays: Any) -> tuple[list[Any], Any]:
            TOTALS.kernels_compiled += 1
            return render(graph, arrays)

        self._function = jax.jit(stage)

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Any]:
        # JAX may read an ndarray in place after this call has returned, when its owner is free to change it.
        arrays = [x.copy() if isinstance(x, np.ndarray) else x for x in arrays]
        # Under a caller's `jax.jit` the outputs would be its tracers, which no tensor can hold.
        with jax.enable_x64(True), jax.core.eval_context():
            outputs, succeeded = call_partitioned(self._function, arrays)
            if succeeded is not None and not succeeded:
                rerun_in_numpy(self._graph, arrays)
        return outputs


class JaxExecutable:
    def __init__(self, graph: Graph, results: int) -> None:
        self._graph, self._needs_x64 = graph, needs_x64(graph, results)
        self._jitted: Callable[[tuple[int, ...]], Jitted] = lru_cache(_SIZES_KEPT)(
            lambda sizes: Jitted(with_sizes(graph, sizes) if sizes else graph)
        )

    def run(self, *arrays: Any, sizes: tuple[int, ...] = ()) -> Sequence[Any]:
        check_x64(self._needs_x64)
        TOTALS.native_calls += 1
        outputs = self._jitted(sizes)(arrays)
        return outputs if any(isinstance(x, jax.Array) for x in arrays) else list(map(np.array, outputs))

    def profile(self, *arrays: Any) -> list[KernelCost]:
        """XLA's kernels can't be timed apart, so the stage is one row, with the work of the unfused graph."""
        jitted = self._jitted(())
        seconds = timeit.repeat(lambda: jax.block_until_ready(jitted(arrays)), number=1, repeat=_PROFILED_RUNS)
        costs = ReferenceExecutable(self._graph, 0, False).profile(*map(np.asarray, arrays))
        moved = sum(x.type.nbytes for x in (*self._graph.inputs, *self._graph.outputs))
        flops, has_product = sum(x.flops for x in costs), any(x.is_product for x in costs)
        return [KernelCost("XLA program", min(seconds), flops, moved, has_product)]


def jax_backend(graph: Graph, results: int, fuse: bool) -> Executable:
    return JaxExecutable(graph, results)
