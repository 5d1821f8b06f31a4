"""Evaluates a graph with NumPy, node by node."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stagejit.ir.graph import Constant, Graph, Value
from stagejit.ir.primitive import Attrs, Family, Primitive


def evaluate(primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
    """The `Apply` over plain arrays."""
    result = primitive.evaluate(*operands, **attrs)
    return result if type(result) in (np.ndarray, tuple) else np.asarray(result)


def evaluate_quietly(primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
    """Like native code, gives no floating-point warnings."""
    with np.errstate(all="ignore"):
        return evaluate(primitive, *operands, **attrs)


def interpret(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    known: dict[Value, Any] = dict(zip(graph.inputs, arrays))
    last_use = {x: node for node in graph.nodes for x in node.operands}
    outputs = set(graph.outputs)

    def read(value: Value) -> Any:
        return value.array if isinstance(value, Constant) else known[value]

    for node in graph.nodes:
        result = evaluate_quietly(node.primitive, [read(x) for x in node.operands], node.attrs)
        known.update(zip(node.outputs, result if node.family is Family.OPAQUE else (result,)))
        for x in node.operands:
            if last_use[x] is node and x not in outputs:
                known.pop(x, None)
    return [read(value) for value in graph.outputs]
