"""Reads a graph, and makes sure that it stays within its arrays."""

import math
from collections.abc import Sequence
from typing import Any

from stagejit.eager.custom_gradient import Instruction, TracedBackward, custom_gradient
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Origin, Value, with_sizes
from stagejit.ir.lint import lint
from stagejit.ir.primitive import PRIMITIVES, Attrs, Primitive
from stagejit.ir.types import Type
from stagejit.saving.fields import index, integer, item, named, record, require, rows, tagged, typed, within
from stagejit.saving.literals import MOST_BYTES, read_attributes, read_dtype, read_shape
from stagejit.saving.vocabulary import USAGES

_MOST_SYMBOLS = 1024
_MOST_NESTED_BACKWARDS = 8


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


def _applied(primitive: Primitive, operands: Sequence[Value], attrs: Attrs) -> list[Value]:
    inferred = primitive.infer(*operands, **attrs)
    return [Value(check_type(type)) for type in (inferred if primitive is custom_gradient else [inferred])]


def _read_node(name: Any, attrs: Any, operands: Sequence[Value], symbols: int, depth: int) -> tuple[Primitive, Attrs]:
    if name != custom_gradient.name:
        return read_operation(name, attrs, operands, symbols)
    require(depth < _MOST_NESTED_BACKWARDS, "backward functions nest too deeply")
    fields = record(attrs, ("name", "results", "nodes", "gradients"))
    results = integer(fields["results"], 1, len(operands))
    values, instructions = [*operands[:results], *operands[:results], *operands], []
    for inner_name, inner_attrs, numbers in rows(fields["nodes"], 3):
        taken = [item(number, values) for number in typed(numbers, list)]
        primitive, own = _read_node(inner_name, inner_attrs, taken, symbols, depth + 1)
        values += _applied(primitive, taken, own)
        instructions.append(Instruction(primitive, tuple(numbers), own))
    gradients = tuple(None if x is None else index(x, values) for x in typed(fields["gradients"], list))
    require(results + len(gradients) <= len(operands), "a backward gives too many gradients")
    for number, operand in zip(gradients, operands[results:]):
        require(number is None or values[number].type == operand.type, "a gradient differs in type from its input")
    return custom_gradient, {
        "call": TracedBackward(typed(fields["name"], str), results, tuple(instructions), gradients)
    }


def _check_node(primitive: Primitive, operands: Sequence[Value], attrs: Attrs) -> list[Value]:
    """Also checks the backward that it may hold."""
    if primitive is custom_gradient:
        results = operands[: attrs["call"].results]
        values = [*results, *results, *operands]
        for inner, numbers, own in attrs["call"].instructions:
            values += _check_node(inner, [values[number] for number in numbers], own)
    return _applied(primitive, operands, attrs)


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
            primitive, attrs = _read_node(name, attrs, operands, len(found), 0)
            builder.origin = Origin(typed(scope, str))
            builder.emit(primitive, operands, attrs)
            for output in builder.nodes[-1].outputs:
                check_type(output.type)
                values.append(output)
    graph = builder.finish([operand(each) for each in typed(fields["outputs"], list)])
    lint(graph)
    return graph, len(found)


def check_at_sizes(graph: Graph, sizes: Sequence[int]) -> None:
    """A file's assumptions are not trusted to keep its windows in bounds."""
    with within(f"the loaded graph is invalid at the sizes {tuple(sizes)}"):
        for node in with_sizes(graph, sizes).nodes:
            _check_node(node.primitive, node.operands, node.attrs)
