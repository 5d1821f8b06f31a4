"""The "numpy" back end, which interprets the graph."""

from typing import Any

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.ir.graph import Graph
from stagejit.ir.interpreter import interpret


class ReferenceExecutable:
    def __init__(self, graph: Graph, results: int, fuse: bool) -> None:
        self._graph = graph

    def run(self, *arrays: Any) -> list[Any]:
        TOTALS.native_calls += 1
        return [x.copy() if _is_borrowed(x, arrays) else x for x in interpret(self._graph, arrays)]


def _is_borrowed(output: np.ndarray, inputs: tuple[np.ndarray, ...]) -> bool:
    return any(output is x or (output.base is not None and np.may_share_memory(output, x)) for x in inputs)
