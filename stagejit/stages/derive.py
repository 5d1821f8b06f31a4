"""The one function that derives stage k+1 from the graph of stage k."""

from collections.abc import Collection, Sequence
from typing import Any

from stagejit.ir.graph import Constant, Graph, GraphBuilder, Value
from stagejit.ops.arithmetic import add
from stagejit.stages.activity import backward_path, downstream, reads_of


def derive(
    graph: Graph, saved: Sequence[Value], seeded: Sequence[Value], targets: Collection[Value]
) -> tuple[GraphBuilder, dict[Value, Value]]:
    """The backward pass of `graph`, and in it the gradient by each of the `targets` that has one.

    Its inputs are the `saved` values, and then one term of a cotangent for each item of `seeded`.
    """
    builder = GraphBuilder(graph.stage + 1)
    recalled = {value: builder.input(value.type) for value in saved}
    producers = {output: node for node in graph.nodes for output in node.outputs}
    cotangents: dict[Value, Value] = {}

    def recall(value: Value) -> Value:
        if value not in recalled and not isinstance(value, Constant):
            for operand in producers[value].operands:
                recall(operand)
            builder.copy(producers[value], recalled)
        return recalled.get(value, value)

    def accumulate(value: Value, term: Value) -> None:
        cotangents[value] = builder(add, cotangents[value], term) if value in cotangents else term

    for value, term in [(value, builder.input(value.type)) for value in seeded]:
        accumulate(value, term)
    active = downstream(graph, targets)
    for node in backward_path(graph, seeded, active)[0]:
        given = [cotangents.get(output) for output in node.outputs]
        if not any(given):
            continue
        derivative, needed = node.primitive.derivative, tuple(x in active for x in node.operands)
        assert derivative is not None
        reads_outputs, reads = reads_of(node, needed)
        operands: list[Any] = [recall(x) if kept else x.type for x, kept in zip(node.operands, reads)]
        outputs = [recall(x) if reads_outputs else None for x in node.outputs]
        builder.origin = node.origin
        for operand, gradient in zip(
            node.operands, derivative.pull_back(builder, given, outputs, operands, needed, node.attrs)
        ):
            if gradient is not None:
                accumulate(operand, gradient)
    return builder, {target: cotangents[target] for target in targets if target in cotangents}
