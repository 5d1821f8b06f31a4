"""Which values a gradient can flow through. Every other edge is null."""

from collections.abc import Iterable
from itertools import compress

from stagejit.ir.graph import Graph, Node, Value


def downstream(graph: Graph, sources: Iterable[Value]) -> set[Value]:
    """The values that require grad when `sources` do."""
    active = set(sources)
    for node in graph.nodes:
        if node.primitive.derivative is None or active.isdisjoint(node.operands):
            continue
        if active_results := node.primitive.active_results:
            needed = tuple(x in active for x in node.operands)
            active.update(compress(node.outputs, active_results(needed, node.attrs)))
        else:
            active.update(output for output in node.outputs if output.dtype.kind == "f")
    return active


def backward_path(graph: Graph, ends: Iterable[Value], active: set[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes that a backward pass from `ends` visits, in its order, and the values that it reaches."""
    reached = active.intersection(ends)
    path = []
    for node in reversed(graph.nodes):
        if node.primitive.derivative is None or reached.isdisjoint(node.outputs):
            continue
        if operands := active.intersection(node.operands):
            path.append(node)
            reached |= operands
    return path, reached


def reads_of(node: Node, needed: tuple[bool, ...]) -> tuple[bool, tuple[bool, ...]]:
    """Whether the derivative of `node` reads its results, and which operands it reads."""
    assert node.primitive.derivative is not None
    return node.primitive.derivative.reads(needed, node.attrs)


def independent_parts(path: list[Node]) -> dict[Value, Value]:
    """Maps values that `path` computes to one representative for each connected part of it."""
    parents = {output: node.output for node in path for output in node.outputs}

    def root(value: Value) -> Value:
        while parents[value] is not value:
            parents[value] = parents[parents[value]]
            value = parents[value]
        return value

    for node in path:
        for operand in node.operands:
            if operand in parents:
                parents[root(operand)] = root(node.output)
    return {value: root(value) for value in parents}
