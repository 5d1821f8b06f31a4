"""Prints graphs, one typed line for each node."""

from __future__ import annotations

from collections.abc import Iterable
from textwrap import indent
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from stagejit.ir.sizes import HoldsSizes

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
        """One line, and below it each graph that the node holds."""
        graphs = {name: value for name, value in node.attrs.items() if isinstance(value, HoldsSizes)}
        plain = [f"{name}={_attribute(value)}" for name, value in node.attrs.items() if name not in graphs]
        arguments = ", ".join([*map(self.name, node.operands), *plain])
        scope = f"  # {node.origin.scope}" if node.origin.scope else ""
        lines = [f"{self.typed(node.outputs)} = {node.primitive.name}({arguments}){scope}"]
        for name, graph in graphs.items():
            lines += [f"    {name}:", indent(self.graph(cast("Graph", graph)), " " * 6)]
        return "\n".join(lines)

    def graph(self, graph: Graph) -> str:
        lines = [f"inputs: {self.typed(graph.inputs)}", *map(self.node, graph.nodes)]
        return "\n".join([*lines, f"outputs: {self.names(graph.outputs)}"])


def _attribute(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else str(value)


def listing(graph: Graph) -> str:
    return Printer().graph(graph)
