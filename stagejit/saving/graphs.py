"""Graphs, to and from JSON. Reading one makes sure that it stays within its arrays."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Origin, Value, with_sizes
from stagejit.ir.interpreter import Interpreter
from stagejit.ir.lint import lint
from stagejit.ir.primitive import PRIMITIVES, Attrs, Primitive
from stagejit.ir.sizes import CAPACITY, symbol, symbols_in
from stagejit.ir.types import Type
from stagejit.ops.calls import custom_gradient, opaque
from stagejit.ops.movement import concatenate
from stagejit.ops.shaping import reshape
from stagejit.saving.fields import integer, item, named, record, require, rows, tagged, typed, within
from stagejit.saving.literals import MOST_BYTES, read_attributes, read_dtype, read_shape, read_size, write_attribute
from stagejit.saving.vocabulary import FILE_NAMES, USAGES
from stagejit.stages.implicit import implicit
from stagejit.stages.loops.counted_call import counted_call, with_capacity
from stagejit.stages.loops.form import COUNT, FLAG, LENGTH, Scan
from stagejit.stages.loops.primitive import scan
from stagejit.stages.passes import inline_calls

_OWN_NAMES = {file_name: name for name, file_name in FILE_NAMES.items()}
_MOST_SYMBOLS = 1024
_MOST_NESTED_GRAPHS = 16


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


class _Scope(NamedTuple):
    """What the nodes of a graph may refer to, and how deeply that graph is nested."""

    constants: Sequence[Constant]
    symbols: int
    bodies: dict[Any, Graph]  # by fingerprint, so that equal ones are compiled once
    depth: int = 0

    def inner(self, more_symbols: int = 0) -> "_Scope":
        require(self.depth < _MOST_NESTED_GRAPHS, "loops or backward functions nest too deeply")
        return self._replace(symbols=self.symbols + more_symbols, depth=self.depth + 1)


def _read_node(
    builder: GraphBuilder, name: Any, attrs: Any, operands: tuple[Value, ...], scope: _Scope
) -> Sequence[Value]:
    """Adds the node to `builder`, and gives the values that it defines in the file."""
    if name == custom_gradient.name:
        primitive, attrs = custom_gradient, _read_backward(attrs, operands, scope.inner())
    elif name == scan.name:
        primitive, attrs = scan, _read_scan(attrs, scope.inner()).attrs
    elif name == implicit.name:
        primitive, attrs = implicit, {"body": _read_body(record(attrs, ("body",))["body"], scope.inner())}
    elif name == counted_call.name:
        primitive, attrs = counted_call, {"body": _read_counted_body(attrs, scope.inner(more_symbols=1))}
    else:
        primitive, attrs = read_operation(name, attrs, operands, scope.symbols)
    require(operands, f"{name} takes at least one operand")
    results = primitive.results(builder.emit(primitive, operands, attrs))
    results = [_packed(builder, *results)] if name in FILE_NAMES else results
    require(results, f"{name} has at least one result")
    for result in results:
        check_type(result.type)
    return results


def _read_backward(value: Any, operands: Sequence[Value], scope: _Scope) -> Attrs:
    """The attributes of a `custom_gradient` node."""
    fields, builder = record(value, ("name", "results", "nodes", "gradients")), GraphBuilder()
    results = integer(fields["results"], 1, len(operands))
    values = [builder.input(x.type) for x in [*operands[:results], *operands[:results], *operands]]
    for name, attrs, numbers in rows(fields["nodes"], 3):
        taken = tuple(item(number, values) for number in typed(numbers, list))
        values += _read_node(builder, name, attrs, taken, scope)
    numbers = typed(fields["gradients"], list)
    return {
        "name": typed(fields["name"], str),
        "results": results,
        "has_gradient": tuple(number is not None for number in numbers),
        "backward": builder.finish([item(number, values) for number in numbers if number is not None]),
    }


def _read_scan(value: Any, scope: _Scope) -> Scan:
    fields = record(value, Scan._fields)
    body = _read_body(fields["body"], scope)
    return Scan(
        scope.bodies.setdefault(body.fingerprint, body),
        integer(fields["carries"], 0, len(body.inputs)),
        integer(fields["sliced"], 0, len(body.inputs)),
        integer(fields["sums"], 0, len(body.outputs)),
        read_size(fields["length"], scope.symbols),
        named(fields["bound"], {bound: bound for bound in (LENGTH, COUNT, FLAG)}, "bound of a loop"),
        typed(fields["reverse"], bool),
        typed(fields["recomputes"], bool),
    )


def _read_counted_body(value: Any, scope: _Scope) -> Graph:
    """In a file, the capacity is one more symbol."""
    body, capacity = _read_body(record(value, ("body",))["body"], scope), scope.symbols - 1
    shapes = tuple(x.shape for x in (*body.inputs, *body.outputs))
    require(capacity not in symbols_in(shapes), "the capacity of a loop's stacks is used outside them")
    return with_sizes(body, [*map(symbol, range(capacity)), CAPACITY])


def _read_body(value: Any, scope: _Scope) -> Graph:
    fields, builder = record(value, ("inputs", "nodes", "outputs")), GraphBuilder()
    for dtype, shape in rows(fields["inputs"], 2):
        builder.input(check_type(Type(read_dtype(dtype), read_shape(shape, scope.symbols))))
    values = list(builder.inputs)

    def operand(each: Any) -> Value:
        if type(each) is not list:
            return item(each, values)
        require(tagged(each)[0] == "constant", "an operand must be an earlier value or a constant")
        return item(each[1], scope.constants)

    for position, (name, attrs, operands, label) in enumerate(rows(fields["nodes"], 4)):
        with within(f"node {position}"):
            builder.origin = Origin(typed(label, str))
            values += _read_node(builder, name, attrs, tuple(map(operand, typed(operands, list))), scope)
    return builder.finish([operand(each) for each in typed(fields["outputs"], list)])


def read_graph(value: Any, constants: Sequence[Constant]) -> tuple[Graph, int]:
    """Also gives the number of symbols. Each is a whole axis of an input, from which a call takes its value."""
    found: set[int] = set()
    for dtype, shape in rows(record(value, ("inputs", "nodes", "outputs"))["inputs"], 2):
        check_type(Type(read_dtype(dtype), read_shape(shape, _MOST_SYMBOLS)))
        for size in shape:
            match size:
                case [[1, [int(number)]]]:
                    found.add(number)
                case list():
                    raise ValueError("an input's size must be a number or one symbol")
    require(found == set(range(len(found))), "the symbols are not numbered in a row")
    graph = _read_body(value, _Scope(constants, len(found), {}))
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
    if primitive is opaque:
        raise UnsupportedError(
            f"can't save the opaque Function {attrs['callback']}, which calls back into Python. "
            "A Function can be saved if it is marked @sj.traceable and its backward doesn't apply it again."
        )
    name = FILE_NAMES.get(primitive.name, primitive.name)
    if name not in USAGES:
        raise UnsupportedError(f"can't save the primitive {name}, which the format has no name for")
    return [name, {key: write_attribute(value) for key, value in attrs.items()}]


class _Writer(NamedTuple):
    number_of_array: Callable[[np.ndarray], int]
    symbols: int

    def operation(self, primitive: Primitive, attrs: Attrs) -> list[Any]:
        if primitive is custom_gradient:
            backward = self.graph(attrs["backward"])
            gradients = [backward["outputs"].pop(0) if flag else None for flag in attrs["has_gradient"]]
            fields = {"name": attrs["name"], "results": attrs["results"], "nodes": [x[:3] for x in backward["nodes"]]}
            return [primitive.name, {**fields, "gradients": gradients}]
        if primitive is scan:
            length = write_attribute(attrs["length"])
            return [primitive.name, {**attrs, "body": self.graph(attrs["body"]), "length": length}]
        if primitive is implicit:
            return [primitive.name, {"body": self.graph(attrs["body"])}]
        if primitive is counted_call:
            inner = self._replace(symbols=self.symbols + 1)
            return [primitive.name, {"body": inner.graph(with_capacity(attrs["body"], symbol(self.symbols)))}]
        return write_operation(primitive, attrs)

    def graph(self, graph: Graph) -> dict[str, Any]:
        """Values are numbered in the order of their definition."""
        numbers, nodes = count(), []

        def step(node: Node, operands: list[Any]) -> list[int]:
            nodes.append([*self.operation(node.primitive, node.attrs), operands, node.origin.scope])
            return [next(numbers) for _ in node.outputs]

        interpreter = Interpreter(step, lambda constant: ["constant", self.number_of_array(constant.array)])
        outputs = interpreter.run(graph, [next(numbers) for _ in graph.inputs])
        inputs = [[x.dtype.name, write_attribute(x.shape)] for x in graph.inputs]
        return {"inputs": inputs, "nodes": nodes, "outputs": outputs}


def write_graph(graph: Graph, number_of_array: Callable[[np.ndarray], int]) -> dict[str, Any]:
    graph = inline_calls(graph)
    if _depth(graph) > _MOST_NESTED_GRAPHS:
        raise UnsupportedError(
            f"can't save loops, branches or backward functions nested over {_MOST_NESTED_GRAPHS} deep"
        )
    return _Writer(number_of_array, max(graph.symbols, default=-1) + 1).graph(graph)


def _depth(graph: Graph) -> int:
    held = {x for node in graph.nodes for x in node.attrs.values() if isinstance(x, Graph)}
    return max((1 + _depth(x) for x in held), default=0)
