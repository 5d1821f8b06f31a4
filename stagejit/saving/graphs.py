"""Graphs, to and from JSON. Reading one makes sure that it stays within its arrays."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Origin, Value, with_sizes
from stagejit.ir.interpreter import Interpreter
from stagejit.ir.lint import lint
from stagejit.ir.primitive import PRIMITIVES, Attrs, Primitive
from stagejit.ir.types import Type
from stagejit.ops.calls import custom_gradient, opaque
from stagejit.ops.movement import concatenate
from stagejit.ops.shaping import reshape
from stagejit.saving.fields import integer, item, named, record, require, rows, tagged, typed, within
from stagejit.saving.literals import MOST_BYTES, read_attributes, read_dtype, read_shape, write_attribute
from stagejit.saving.vocabulary import FILE_NAMES, USAGES
from stagejit.stages.passes import inline_calls

_OWN_NAMES = {file_name: name for name, file_name in FILE_NAMES.items()}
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
    return PRIMITIVES[_OWN_NAMES.get(name, name)], attrs


def _packed(builder: GraphBuilder, first: Value, second: Value) -> Value:
    """Two results in one array: a sign beside a logarithm, or a row of eigenvalues above the eigenvectors."""
    if first.shape == second.shape:
        first, second = (builder(reshape, x, shape=(*x.shape, 1)) for x in (first, second))
        return builder(concatenate, first, second, axis=len(first.shape) - 1)
    row = builder(reshape, first, shape=(*first.shape[:-1], 1, first.shape[-1]))
    return builder(concatenate, row, second, axis=len(row.shape) - 2)


def _read_node(
    builder: GraphBuilder, name: Any, attrs: Any, operands: tuple[Value, ...], symbols: int, depth: int = 0
) -> Sequence[Value]:
    """Adds the node to `builder`, and gives the values that it defines in the file."""
    if name == custom_gradient.name:
        primitive, attrs = custom_gradient, _read_backward(attrs, operands, symbols, depth)
    else:
        primitive, attrs = read_operation(name, attrs, operands, symbols)
    results = primitive.results(builder.emit(primitive, operands, attrs))
    results = [_packed(builder, *results)] if name in FILE_NAMES else results
    for result in results:
        check_type(result.type)
    return results


def _read_backward(value: Any, operands: Sequence[Value], symbols: int, depth: int) -> Attrs:
    """The attributes of a `custom_gradient` node."""
    require(depth < _MOST_NESTED_BACKWARDS, "backward functions nest too deeply")
    fields, builder = record(value, ("name", "results", "nodes", "gradients")), GraphBuilder()
    results = integer(fields["results"], 1, len(operands))
    values = [builder.input(x.type) for x in [*operands[:results], *operands[:results], *operands]]
    for name, attrs, numbers in rows(fields["nodes"], 3):
        taken = tuple(item(number, values) for number in typed(numbers, list))
        values += _read_node(builder, name, attrs, taken, symbols, depth + 1)
    numbers = typed(fields["gradients"], list)
    return {
        "name": typed(fields["name"], str),
        "results": results,
        "has_gradient": tuple(number is not None for number in numbers),
        "backward": builder.finish([item(number, values) for number in numbers if number is not None]),
    }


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
            builder.origin = Origin(typed(scope, str))
            values += _read_node(builder, name, attrs, tuple(map(operand, typed(operands, list))), len(found))
    graph = builder.finish([operand(each) for each in typed(fields["outputs"], list)])
    lint(graph)
    return graph, len(found)


def _check_types(graph: Graph) -> None:
    for node in graph.nodes:
        for output in node.outputs:
            check_type(output.type)
        for attribute in node.attrs.values():
            if isinstance(attribute, Graph):
                _check_types(attribute)


def check_at_sizes(graph: Graph, sizes: Sequence[int]) -> None:
    """A file's assumptions are not trusted to keep its windows in bounds."""
    with within(f"the loaded graph is invalid at the sizes {tuple(sizes)}"):
        _check_types(with_sizes(graph, sizes))


def write_operation(primitive: Primitive, attrs: Attrs) -> list[Any]:
    """The primitive's name in a file, and its attributes."""
    if primitive is custom_gradient:
        nodes, outputs = _numbered(attrs["backward"], None)
        gradients = [outputs.pop(0) if flag else None for flag in attrs["has_gradient"]]
        fields = {"name": attrs["name"], "results": attrs["results"], "nodes": [row[:3] for row in nodes]}
        return [primitive.name, {**fields, "gradients": gradients}]
    if primitive is opaque:
        raise UnsupportedError(
            f"can't save the opaque Function {attrs['callback']}, which calls back into Python. "
            "A Function can be saved if it is marked @sj.traceable and its backward doesn't apply it again."
        )
    name = FILE_NAMES.get(primitive.name, primitive.name)
    if name not in USAGES:
        raise UnsupportedError(f"can't save the primitive {name}, which the format has no name for")
    return [name, {key: write_attribute(value) for key, value in attrs.items()}]


def _numbered(graph: Graph, constant: Any) -> tuple[list[list[Any]], list[Any]]:
    """A row for each node, and the outputs. Values are numbered in the order of their definition."""
    numbers, nodes = count(), []

    def step(node: Node, operands: list[Any]) -> list[int]:
        nodes.append([*write_operation(node.primitive, node.attrs), operands, node.origin.scope])
        return [next(numbers) for _ in node.outputs]

    return nodes, Interpreter(step, constant).run(graph, [next(numbers) for _ in graph.inputs])


def write_graph(graph: Graph, number_of_array: Callable[[np.ndarray], int]) -> dict[str, Any]:
    nodes, outputs = _numbered(inline_calls(graph), lambda constant: ["constant", number_of_array(constant.array)])
    inputs = [[x.dtype.name, write_attribute(x.shape)] for x in graph.inputs]
    return {"inputs": inputs, "nodes": nodes, "outputs": outputs}
