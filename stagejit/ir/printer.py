"""Prints graphs, one typed line for each node."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from stagejit.ir.graph import Graph, Node, Value


class Printer:
    """Numbers values in the order in which they are printed, so a listing is the same on every run."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}

    def name(self, value: Value) -> str:
        return value.literal() or f"%{self._numbers.setdefault(value, len(self._numbers))}"

    def typed(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {value.type}" for value in values) or "none"

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values)) or "none"

    def node(self, node: Node) -> str:
        arguments = [*map(self.name, node.operands), *(f"{k}={_attribute(v)}" for k, v in node.attrs.items())]
        scope = f"  # {node.origin.scope}" if node.origin.scope else ""
        return f"{self.typed(node.outputs)} = {node.primitive.name}({', '.join(arguments)}){scope}"


def _attribute(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else str(value)


def listing(graph: Graph) -> str:
    printer = Printer()
    lines = [f"inputs: {printer.typed(graph.inputs)}", *map(printer.node, graph.nodes)]
    return "\n".join([*lines, f"outputs: {printer.names(graph.outputs)}"])
