"""The minimum cut of a network, by which passes choose between keeping a value and computing it again."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

_Vertex = TypeVar("_Vertex", bound=Hashable)
_UNCUTTABLE = 2**30


def minimum_cut(edges: Mapping[tuple[_Vertex, _Vertex], float | None], start: _Vertex, end: _Vertex) -> set[_Vertex]:
    """The fewest vertices on the side of `start`, for the cheapest cut. An edge whose cost is None can't be cut."""
    vertices = list(dict.fromkeys([start, end, *(vertex for edge in edges for vertex in edge)]))
    numbers = {vertex: number for number, vertex in enumerate(vertices)}
    scale = max(1, 4 * sum(filter(None, edges.values())) // _UNCUTTABLE)  # SciPy's capacities have 32 bits
    costs = np.array([_UNCUTTABLE if cost is None else cost // scale + 1 for cost in edges.values()], np.int32)
    ends = np.array([[numbers[edge[side]] for edge in edges] for side in (0, 1)], np.int32)
    capacity = csr_array((costs, tuple(ends)), shape=(len(vertices), len(vertices)))
    residual = capacity - maximum_flow(capacity, 0, 1).flow
    return {vertices[number] for number in breadth_first_order(residual > 0, 0, return_predecessors=False).tolist()}
