"""Reads a graph, and makes sure that it stays within its arrays."""

import math
from collections.abc import Sequence
from typing import Any

from stagejit.ir.graph import Constant, Graph, GraphBuilder, Origin, Value, with_sizes
from stagejit.ir.lint import lint
from stagejit.ir.primitive import PRIMITIVES, Attrs, Primitive
from stagejit.ir.types import Type
from stagejit.saving.fields import item, named, record, require, rows, tagged, typed, within
from stagejit.saving.literals import MOST_BYTES, read_attributes, read_dtype, read_shape
from stagejit.saving.vocabulary import USAGES

_MOST_SYMBOLS = 1024


def check_type(type: Type) -> Type:
    """Symbolic sizes are left to `check_at_sizes`."""
    sizes = [size for size in type.shape if isinstance(size, int)]
    # An empty array's other sizes still go into strides.
    extent = math.prod(size or 1 for size in sizes) * type.dtype.itemsize
    if len(type.shape) > 64 or min(sizes, default=0) < 0 or extent > MOST_BYTES:
        raise ValueError(f"{type} has a negative size, too many axes, or over {MOST_BYTES} bytes")
    return type


def read_operation(name: Any, attrs: Any, operands: Sequence[Value], symbols: int) -> tuple[Primitive, Attrs]:
    """Checks what the type rules take for granted."""
    usage = named(name, USAGES, "primitive")
    require(operands and usage.operands in (None, len(operands)), f"{name} does not take {len(operands)} operand(s)")
    if operands[0].dtype.kind not in usage.kinds:
        raise ValueError(f"{name} does not take {operands[0].dtype}")
    attrs = read_attributes(attrs, usage.attributes, symbols)
    require(attrs.get("axis", -1) < len(operands[0].shape), "the axis is out of range")
    require(name != "overwrite" or operands[0].type == operands[1].type, "overwrite takes two arrays of one type")
    return PRIMITIVES[name], attrs


def read_graph(value: Any, constants: Sequence[Constant]) -> tuple[Graph, int]:
    """Also gives the number of symbols. Each is a whole axis of an input, from which a call takes its value."""
    fields, builder = record(value, ("inputs", "nodes", "outputs")), GraphBuilder()
    found: set[int] = set()
    for dtype, shape in rows(fields["inputs"], 2):
        builder.input(check_type(Type(read_dtype(dtype), read_shape(shape, _MOST_SYMBOLS))))
        for size in shape:
            match size:
                case [[1, [int(number)]]]:
                    found.add(number)
                case list():
                    raise ValueError("an input's size must be a number or one symbol")
    require(found == set(range(len(found))), "the symbols are not numbered in a row")
    values = list(builder.inputs)

    def operand(each: Any) -> Value:
        if type(each) is not list:
            return item(each, values)
        require(tagged(each)[0] == "constant", "an operand must be an earlier value or a constant")
        return item(each[1], constants)

    for position, (name, attrs, operands, scope) in enumerate(rows(fields["nodes"], 4)):
        with within(f"node {position}"):
            operands = tuple(map(operand, typed(operands, list)))
            primitive, attrs = read_operation(name, attrs, operands, len(found))
            builder.origin = Origin(typed(scope, str))
            values.append(builder.emit(primitive, operands, attrs))
            check_type(values[-1].type)
    graph = builder.finish([operand(each) for each in typed(fields["outputs"], list)])
    lint(graph)
    return graph, len(found)


def check_at_sizes(graph: Graph, sizes: Sequence[int]) -> None:
    """A file's assumptions are not trusted to keep its windows in bounds."""
    with within(f"the loaded graph is invalid at the sizes {tuple(sizes)}"):
        concrete = with_sizes(graph, sizes)  # which applies each type rule again
        for node in concrete.nodes:
            check_type(node.output.type)
