"""Runs a stage whose sizes are symbols.

Each symbol's values are divided into ranges that double. One plan serves a range: its choices hold over
all of it, its buffers have room for the largest size, and its table gets the actual sizes on each call.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from stagejit.backends.cpu.executable import CpuExecutable
from stagejit.backends.cpu.growing import GrowingExecutable
from stagejit.backends.interface import BEFORE_SPECIALISING, Executable, KernelCost
from stagejit.fuse.lowering import lower
from stagejit.ir.graph import Graph, is_symbolic, nested_nodes, with_sizes
from stagejit.ir.sizes import UndecidedError, symbol
from stagejit.stages.loops.counted_call import counted_call

_PLANS_KEPT = 64


class SizedExecutable:
    def __init__(self, graph: Graph, results: int, fuse: bool) -> None:
        def exact(sizes: tuple[Any, ...]) -> CpuExecutable:
            if check := BEFORE_SPECIALISING.get(None):
                check(sizes)
            return CpuExecutable(with_sizes(graph, sizes), results, fuse)

        def ranged(bits: tuple[int, ...]) -> CpuExecutable | None:
            if 0 in bits:  # a size of 0 is in no range
                return None
            try:
                executable = exact(tuple(symbol(at, 1 << (n - 1), (1 << n) - 1) for at, n in enumerate(bits)))
                executable.plan()
            except UndecidedError:  # such as a loop that is empty for some sizes of the range
                return None
            return executable

        self._exact, self._ranged = lru_cache(_PLANS_KEPT)(exact), lru_cache(_PLANS_KEPT)(ranged)

    def run(self, *arrays: Any, sizes: tuple[int, ...]) -> Sequence[np.ndarray]:
        executable = self._ranged(tuple(map(int.bit_length, sizes))) or self._exact(sizes)
        return executable.run_any(*arrays, sizes=sizes)

    def profile(self, *arrays: Any) -> list[KernelCost]:
        raise UndecidedError("only a graph without symbols can be profiled")


def cpu_backend(graph: Graph, results: int, fuse: bool) -> Executable:
    if any(node.primitive is counted_call for node in nested_nodes(graph.nodes)):
        return GrowingExecutable(graph, lambda inlined: cpu_backend(lower(inlined, fuse), results, fuse))
    return (SizedExecutable if is_symbolic(graph) else CpuExecutable)(graph, results, fuse)
