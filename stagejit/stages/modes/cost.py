"""An estimate of a graph's running time, in units of one multiplication and addition within a matrix product."""

from typing import Any

import numpy as np

from stagejit.ir.graph import Constant, Graph, Node
from stagejit.ir.interpreter import Interpreter
from stagejit.ir.primitive import Family
from stagejit.ir.sizes import estimate

CHEAPER_IN_REVERSE = "that is cheaper"

_PER_INSTRUCTION = 2  # a fused loop loads and stores far more, for each operation, than a product does
_PER_LIBRARY_ELEMENT = 200
_PER_NODE = 50  # what is left of the cost of a launch, once it is shared by a fusion group


def node_cost(node: Node) -> float:
    if node.family is Family.VIEW or node.primitive.lowering:
        return 0
    if node.family is Family.CONTRACTION:
        return _PER_NODE + estimate(node.output.type.size * (node.operands[0].shape[-1] + _PER_INSTRUCTION))
    elements = max(estimate(x.type.size) for x in (node.output, *node.operands[:1]))
    each = _PER_LIBRARY_ELEMENT if node.family is Family.LIBRARY else _PER_INSTRUCTION * node.primitive.cost
    return _PER_NODE + elements * each


def graph_cost(graph: Graph) -> float:
    """A computation that is repeated counts once, since simplifying will merge it."""
    numbers: dict[Any, int] = {}
    costs = []

    def step(node: Node, operands: list[Any]) -> list[Any]:
        if node.primitive.lowering and len(operands) == 1 == len(node.outputs):
            return operands
        key = node.primitive, *operands, *node.attrs.values()
        if key not in numbers:
            numbers[key] = len(numbers)
            costs.append(node_cost(node))
        return [(numbers[key], position) for position in range(len(node.outputs))]

    def constant(value: Constant) -> Any:
        array: np.ndarray = value.array
        return value if array.shape else array.tobytes()

    Interpreter(step, constant).run(graph, graph.inputs)
    return sum(costs)
