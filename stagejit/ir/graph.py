"""Values, nodes and graphs, and the builder that makes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from stagejit.ir.interpreter import Interpreter, Step
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive, with_typed_numbers
from stagejit.ir.printer import listing
from stagejit.ir.sizes import HoldsSizes, Size, substitute, symbols_in
from stagejit.ir.types import Type


class Value:
    """An array that is defined once. Values compare by identity."""

    __slots__ = ("__weakref__", "dtype", "shape", "stage", "type")

    def __init__(self, type: Type, stage: int = 0) -> None:
        self.type, self.stage = type, stage
        self.dtype, self.shape = type

    def __repr__(self) -> str:
        return f"<traced {self.type}>"

    def literal(self) -> str | None:
        """How a listing spells this value, if it needs no name."""
        return None


class Constant(Value):
    """A value that any graph may use without defining it. Nobody writes to its array."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(Type(array.dtype, array.shape))
        self.array = array

    def literal(self) -> str:
        return f"constant({self.type})" if self.shape else str(self.array[()])


class Origin(NamedTuple):
    """Where a node, or the node that it is a derivative of, was traced."""

    scope: str = ""
    line: str = ""


class Node(NamedTuple):
    """One application of a primitive. It has any number of results, and an attribute may be a whole graph."""

    primitive: Primitive
    operands: tuple[Value, ...]
    attrs: Attrs
    outputs: tuple[Value, ...]
    origin: Origin = Origin()

    @property
    def output(self) -> Value:
        """The first result, which for most primitives is the only one."""
        return self.outputs[0]

    @property
    def family(self) -> Family:
        return self.primitive.family


@dataclass(frozen=True, eq=False)
class Graph(HoldsSizes):
    """A pure function. Nodes come in an order in which they can run.

    A graph that is an attribute of a node reads only its own inputs and constants. It shares the symbols of the graph
    around it.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    stage: int = 0

    def __str__(self) -> str:
        return listing(self)

    @cached_property
    def symbols(self) -> frozenset[int]:
        shapes = tuple(value.shape for value in self.inputs)
        return frozenset(symbols_in((shapes, tuple(node.attrs for node in self.nodes))))

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """What has been worked out about this graph, so that all the nodes which hold it share that work."""
        return {}

    def with_sizes(self, sizes: Sequence[Any]) -> Graph:
        latest = self.memo.get(with_sizes)
        if latest is None or latest[0] != tuple(sizes):
            latest = self.memo[with_sizes] = tuple(sizes), with_sizes(self, sizes)
        return latest[1]

    @cached_property
    def fingerprint(self) -> tuple[Any, ...]:
        """A hashable value that is equal for graphs which apply the same primitives in the same way."""
        steps: list[Any] = [tuple(x.type for x in self.inputs)]

        def step(node: Node, operands: list[Any]) -> list[Any]:
            steps.append((node.primitive, *operands, *map(by_content, node.attrs.values())))
            return [(len(steps), position) for position in range(len(node.outputs))]

        outputs = Interpreter(step, lambda x: by_content(x.array)).run(self, range(len(self.inputs)))
        return (*steps, *outputs)


def by_content(value: Any) -> Any:
    """An attribute or a constant's array, in a form that can be hashed and compared."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value.fingerprint if isinstance(value, Graph) else value


def nested_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those in the bodies of the loops among them, at any depth. A shared body is visited once."""
    pending, seen = list(nodes), set()
    for node in pending:
        yield node
        if node.family is Family.CONTROL and (body := node.attrs["body"]) not in seen:
            seen.add(body)
            pending += body.nodes


class Rewriter(Apply, Protocol):
    """The graph builder that a primitive's `rewrite` is given. It can also look up the node that made a value."""

    def producer(self, value: Value, primitive: Primitive) -> Node | None:
        """The node that made `value`, if that node applies `primitive` and a rewrite is allowed to bypass it."""


class GraphBuilder:
    """Builds a graph. Calling the builder appends a node, so it serves as the `Apply` of a derivative rule."""

    def __init__(self, stage: int = 0, inputs: Iterable[Value] = ()) -> None:
        self.stage = stage
        self.inputs = list(inputs)
        self.nodes: list[Node] = []
        self.origin = Origin()  # of the nodes that are added next

    def input(self, type: Type) -> Value:
        self.inputs.append(Value(type, self.stage))
        return self.inputs[-1]

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        if not all(isinstance(x, Value) for x in operands):
            operands = tuple(x if isinstance(x, Value) else Constant(x) for x in with_typed_numbers(operands))
        return self.emit(primitive, operands, attrs)

    def emit(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Any:
        """Appends a node, and gives its result, or the tuple of them if the primitive has several."""
        types = primitive.results(primitive.infer(*operands, **attrs))
        outputs = tuple([Value(type, self.stage) for type in types])
        self.nodes.append(Node(primitive, operands, attrs, outputs, self.origin))
        return outputs if primitive.has_several_results else outputs[0]

    def copy(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        """Applies a node of another graph to these operands, and gives the new results."""
        self.origin = node.origin
        return node.primitive.results(self.emit(node.primitive, tuple(operands), node.attrs))

    def keep(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        """Like `copy`, but quicker, since the node keeps its results. So a graph can take each node only once."""
        self.nodes.append(node._replace(operands=tuple(operands)))
        return node.outputs

    def inline(self, graph: Graph, inputs: Iterable[Value], step: Step | None = None) -> list[Value]:
        """Applies `graph` to values of this builder, and gives its outputs.

        Each node is handled by `step`, which is `copy` unless a pass supplies its own.
        """
        return Interpreter(step or self.copy, constant=lambda value: value).run(graph, inputs)

    def finish(self, outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(self.inputs), tuple(self.nodes), tuple(outputs), self.stage)


def with_sizes(graph: Graph, sizes: Sequence[Any]) -> Graph:
    """`graph` with each symbol replaced by its item of `sizes`."""
    builder = GraphBuilder(graph.stage)
    inputs = [builder.input(substitute(value.type, sizes) if value.shape else value.type) for value in graph.inputs]

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        return builder.copy(node._replace(attrs=substitute(node.attrs, sizes)), operands)

    return builder.finish(builder.inline(graph, inputs, step))


def is_symbolic(graph: Graph) -> bool:
    values = [*graph.inputs, *(x for node in graph.nodes for x in node.outputs)]
    controls = tuple(node.attrs for node in graph.nodes if node.family is Family.CONTROL)
    return any(isinstance(size, Size) for value in values for size in value.shape) or bool(symbols_in(controls))
