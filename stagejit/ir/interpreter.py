"""Evaluates a graph with NumPy, node by node."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stagejit.devices import library_of
from stagejit.ir.graph import Constant, Graph, Node, Value
from stagejit.ir.primitive import Attrs, Family, Primitive, with_typed_numbers
from stagejit.ir.sizes import substitute
from stagejit.memory import empty
from stagejit.modes import errstate

POOLED_ELEMENTS = 16_384  # from here on, fresh pages from malloc would cost more than the arithmetic
_NUMBERS = frozenset({bool, int, float})


def evaluate(primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
    """The `Apply` over plain arrays, of NumPy or of a device."""
    is_large = False
    for operand in operands:
        if type(operand) is np.ndarray:
            is_large = is_large or operand.size >= POOLED_ELEMENTS
        elif type(operand) not in _NUMBERS and (library := library_of(operand)):
            if primitive.cost == 0 or primitive.family is Family.OPAQUE:  # these don't look inside an array
                return primitive.evaluate(*operands, **attrs)
            return library.evaluate(primitive, operands, attrs)
    if is_large and primitive.takes_out:
        dtype, shape = primitive.infer(*with_typed_numbers(operands), **attrs)
        return primitive.evaluate(*operands, **attrs, out=empty(shape, dtype))
    result = primitive.evaluate(*operands, **attrs)
    return result if type(result) is np.ndarray or type(result) is tuple else np.asarray(result)


def evaluate_quietly(primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
    """Like native code, gives no floating-point warnings."""
    with errstate(all="ignore"):
        return evaluate(primitive, *operands, **attrs)


def array_of(value: Value, known: dict[Value, Any]) -> Any:
    return value.array if isinstance(value, Constant) else known[value]


def evaluate_node(node: Node, known: dict[Value, Any], sizes: Sequence[int] = ()) -> None:
    """Adds the node's outputs to `known`."""
    attrs = substitute(node.attrs, sizes) if sizes else node.attrs
    result = evaluate_quietly(node.primitive, [array_of(x, known) for x in node.operands], attrs)
    known.update(zip(node.outputs, result if node.family is Family.OPAQUE else (result,)))


def interpret(graph: Graph, arrays: Sequence[Any], sizes: Sequence[int] = ()) -> list[Any]:
    known: dict[Value, Any] = dict(zip(graph.inputs, arrays))
    last_use = {x: node for node in graph.nodes for x in node.operands}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        evaluate_node(node, known, sizes)
        for x in node.operands:
            if last_use[x] is node and x not in outputs:
                known.pop(x, None)
    return [array_of(value, known) for value in graph.outputs]
