"""Chooses what a stage saves: the cheapest values from which the next stage can recompute the rest."""

from collections.abc import Collection

from stagejit.ir.cuts import minimum_cut
from stagejit.ir.graph import Constant, Graph, Node, Value
from stagejit.ir.primitive import Family
from stagejit.ir.sizes import estimate
from stagejit.stages.activity import reads_of
from stagejit.stages.masks import selections_in

_CHEAP_FAMILIES = (Family.ELEMENTWISE, Family.VIEW, Family.ASSEMBLY, Family.GATHER)
_CHEAP_COST = 4
_LONGEST_RECOMPUTED_CHAIN = 16
_BYTES_PER_ARRAY = 2048  # what handling one more array costs, as bytes that could be moved in that time


def values_read(path: list[Node], active: set[Value]) -> list[Value]:
    """What the derivative rules along `path` read. Any variant of the next stage reads a subset."""
    read: dict[Value, None] = {}
    for node in reversed(path):
        outputs, operands = reads_of(node, tuple(x in active for x in node.operands))
        read.update((x, None) for x, kept in zip(node.operands, operands) if kept)
        read.update((x, None) for x in node.outputs if outputs)
    return [value for value in read if not isinstance(value, Constant)]


def _recomputable(graph: Graph) -> dict[Value, Node]:
    """The values that are cheap enough to compute again in the next stage, each with its node.

    An output is never among them, since a gradient with respect to it must see every later use of it. Nor is a
    selection of eigenpairs: its mask would then start in the next stage, and only our own tape carries masks back.
    """
    kept = selections_in(graph).union(graph.outputs)
    depths: dict[Value, int] = {}
    producers = {}
    for node in graph.nodes:
        is_cheap = node.family in _CHEAP_FAMILIES and node.primitive.cost <= _CHEAP_COST
        if is_cheap and not node.primitive.runs_in_python and len(node.outputs) == 1 and node.output not in kept:
            depth = 1 + max(depths.get(x, 0) for x in node.operands)
            if depth <= _LONGEST_RECOMPUTED_CHAIN:
                depths[node.output], producers[node.output] = depth, node
    return producers


def choose_saved(graph: Graph, read: Collection[Value], free: Collection[Value] | None = None) -> list[Value]:
    """A minimum cut between what can't be recomputed and what is `read`, weighted by bytes moved.

    For the body of a loop, `free` are the values that its derivative has anyway. Any other has to be stacked.
    """
    stored = {*graph.inputs, *graph.outputs} if free is None else ()
    free = free or ()
    read = [value for value in read if value not in free]
    producers = _recomputable(graph)
    if producers.keys().isdisjoint(read):
        return list(read)
    values = list(read)
    positions = {value: position for position, value in enumerate(values)}
    for value in values:
        for operand in producers[value].operands if value in producers else ():
            if operand not in positions and operand not in free and not isinstance(operand, Constant):
                positions[operand] = len(values)
                values.append(operand)

    # What is in memory anyway is only read again; anything else is written first.
    costs = [(estimate(value.type.nbytes) + _BYTES_PER_ARRAY) * (1 if value in stored else 2) for value in values]
    # Value i is the edge from vertex 2i to vertex 2i + 1. Flow runs from the reads back to the sources.
    start, end = 2 * len(values), 2 * len(values) + 1
    edges: dict[tuple[int, int], float | None] = {(2 * i, 2 * i + 1): cost for i, cost in enumerate(costs)}
    edges |= {(start, 2 * positions[value]): None for value in read}
    for i, value in enumerate(values):
        node = producers.get(value)
        following = [2 * positions[x] for x in node.operands if x in positions] if node else [end]
        edges |= {(2 * i + 1, vertex): None for vertex in following}
    near = minimum_cut(edges, start, end)
    return [value for i, value in enumerate(values) if 2 * i in near and 2 * i + 1 not in near]
