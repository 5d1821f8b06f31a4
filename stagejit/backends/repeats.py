"""Compiles a long graph that repeats itself, as a backward pass through a Python loop does.

Compiling takes time in proportion to a graph's length. So the graph is cut into segments, at points that depend only on
the nodes which follow them. Where the graph repeats, the segments then do too, and each distinct one is compiled once.
"""

from bisect import bisect
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from stagejit.backends.interface import Executable
from stagejit.backends.registry import build
from stagejit.backends.segments import SegmentedExecutable, cut
from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Graph, Node

# All three are counts of operations. A thousand of them take about a quarter of a second to compile.
_LONGEST_WHOLE, _SHORTEST_SEGMENT, _MOST_COMPILED = 4000, 400, 30_000
_NODES_COMPARED = 128


def _operations(node: Node) -> int:
    return len(node.attrs["body"].nodes) if "body" in node.attrs else 1


def _runs(nodes: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
    """Among the points where a run may end, it takes the one after which the nodes' kinds sort first."""
    numbers: dict[Any, int] = {}
    kinds = [numbers.setdefault((x.primitive, x.attrs.get("body"), x.output.type), len(numbers)) for x in nodes]
    totals, start = [0, *accumulate(map(_operations, nodes))], 0
    while start < len(nodes):
        first, last = (bisect(totals, totals[start] + times * _SHORTEST_SEGMENT) for times in (1, 2))
        ends = range(first, last + 1) if last < len(nodes) else [len(nodes)]
        end = min(ends, key=lambda at: kinds[at : at + _NODES_COMPARED])
        yield nodes[start:end]
        start = end


def build_with_repeats(backend: str, graph: Graph) -> Executable:
    """As `build`, for a graph whose outputs are all results. Raises if it is too long and repeats too little."""
    if sum(map(_operations, graph.nodes)) <= _LONGEST_WHOLE:
        return build(backend, graph, len(graph.outputs), True)
    segments = cut(graph, list(_runs(graph.nodes)))
    first_alike: dict[Any, Graph] = {}
    originals = [first_alike.setdefault(segment.fingerprint, segment) for segment in segments]
    if sum(_operations(node) for x in first_alike.values() for node in x.nodes) > _MOST_COMPILED:
        raise UnsupportedError(f"it has more than {_MOST_COMPILED:,} operations that don't repeat")
    executables = {x: build(backend, x, len(x.outputs), True) for x in first_alike.values()}
    return SegmentedExecutable(graph, segments, [executables[x] for x in originals])
