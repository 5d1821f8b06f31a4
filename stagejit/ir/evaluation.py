"""Evaluates primitives and graphs on arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stagejit.devices import library_of
from stagejit.ir.graph import Graph, Node
from stagejit.ir.interpreter import Interpreter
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
            if primitive.lowering:
                return primitive.lowering(evaluate, *operands, **attrs)
            if primitive.family in (Family.CALL, Family.CONTROL):  # it hands the arrays on, wherever they are
                return primitive.evaluate(*operands, **attrs)
            return library.evaluate(primitive, operands, attrs)
    if is_large and primitive.takes_out:
        dtype, shape = primitive.infer(*with_typed_numbers(operands), **attrs)
        return primitive.evaluate(*operands, **attrs, out=empty(shape, dtype))
    return as_arrays(primitive, primitive.evaluate(*operands, **attrs))


def as_arrays(primitive: Primitive, result: Any) -> Any:
    """What a primitive's evaluation returned, with a 0-d array in place of each of NumPy's scalars."""
    if type(result) is np.ndarray or primitive.family in (Family.CALL, Family.CONTROL):
        return result
    return tuple(map(np.asarray, result)) if primitive.has_several_results else np.asarray(result)


def evaluate_quietly(primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
    """Like native code, gives no floating-point warnings."""
    with errstate(all="ignore"):
        return evaluate(primitive, *operands, **attrs)


def evaluate_node(node: Node, operands: Sequence[Any], sizes: Sequence[int] = ()) -> Sequence[Any]:
    """The interpreter's step over arrays. `sizes` are the values of the symbols."""
    attrs = substitute(node.attrs, sizes) if sizes else node.attrs
    return node.primitive.results(evaluate_quietly(node.primitive, operands, attrs))


def evaluate_graph(graph: Graph, arrays: Sequence[Any], sizes: Sequence[int] = ()) -> list[Any]:
    return Interpreter(partial(evaluate_node, sizes=sizes)).run(graph, arrays, frees=True)
