"""Values, nodes and graphs, and the builder that makes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from stagejit.ir.primitive import Apply, Attrs, Family, Primitive, with_typed_numbers
from stagejit.ir.printer import listing
from stagejit.ir.sizes import Size, substitute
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
    primitive: Primitive
    operands: tuple[Value, ...]
    attrs: Attrs
    outputs: tuple[Value, ...]
    origin: Origin = Origin()

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def family(self) -> Family:
        return self.primitive.family


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function. Nodes come in an order in which they can run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    stage: int = 0

    def __str__(self) -> str:
        return listing(self)


class Rewriter(Apply, Protocol):
    """What a primitive's `rewrite` sees."""

    def producer(self, value: Value, primitive: Primitive) -> Node | None:
        """The node that made `value`, if it applies `primitive` and may be looked through."""


class GraphBuilder:
    """Calling it appends a node, so it serves as a rule's `Apply`."""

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
        """The new node's output, or for an opaque node the tuple of them."""
        inferred = primitive.infer(*operands, **attrs)
        several = primitive.family is Family.OPAQUE
        outputs = tuple([Value(type, self.stage) for type in (inferred if several else (inferred,))])
        self.nodes.append(Node(primitive, operands, attrs, outputs, self.origin))
        return outputs if several else outputs[0]

    def copy(self, node: Node, renamed: dict[Value, Value]) -> None:
        """Applies `node` to the new names of its operands, and notes those of its outputs."""
        self.origin = node.origin
        made = self.emit(node.primitive, tuple([renamed.get(x, x) for x in node.operands]), node.attrs)
        renamed.update(zip(node.outputs, made if node.family is Family.OPAQUE else (made,)))

    def finish(self, outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(self.inputs), tuple(self.nodes), tuple(outputs), self.stage)


def with_sizes(graph: Graph, sizes: Sequence[Any]) -> Graph:
    """`graph` with each symbol replaced by its item of `sizes`."""
    builder = GraphBuilder(graph.stage)
    renamed = {
        value: builder.input(substitute(value.type, sizes) if value.shape else value.type) for value in graph.inputs
    }
    for node in graph.nodes:
        builder.copy(node._replace(attrs=substitute(node.attrs, sizes)), renamed)
    return builder.finish([renamed.get(value, value) for value in graph.outputs])


def is_symbolic(graph: Graph) -> bool:
    values = [*graph.inputs, *(node.output for node in graph.nodes)]
    return any(isinstance(size, Size) for value in values for size in value.shape)
