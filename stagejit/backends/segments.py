"""Runs a graph with opaque nodes as native segments, with a return to Python between them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from stagejit.backends.interface import Backend, Executable
from stagejit.ir.graph import Constant, Graph, Node, Value
from stagejit.ir.interpreter import interpret
from stagejit.ir.primitive import Family


def _is_opaque(node: Node) -> bool:
    return node.family is Family.OPAQUE


class SegmentedExecutable:
    def __init__(self, backend: Backend, graph: Graph, fuse: bool) -> None:
        self._graph = graph
        self.parts: list[Executable] = []
        self._segments: list[tuple[Graph, Callable[..., Sequence[Any]]]] = []
        runs = [(opaque, tuple(nodes)) for opaque, nodes in groupby(graph.nodes, _is_opaque)]
        last_use = {x: index for index, (_, nodes) in enumerate(runs) for node in nodes for x in node.operands}
        last_use |= dict.fromkeys(graph.outputs, len(runs))
        for index, (opaque, nodes) in enumerate(runs):
            made = dict.fromkeys(output for node in nodes for output in node.outputs)
            used = dict.fromkeys(x for node in nodes for x in node.operands)
            inputs = tuple(x for x in used if x not in made and not isinstance(x, Constant))
            segment = Graph(inputs, nodes, tuple(x for x in made if last_use.get(x, 0) > index), graph.stage)
            if opaque:
                self._segments.append((segment, partial(_interpret, segment)))
            else:
                self.parts.append(backend(segment, len(segment.outputs), fuse))
                self._segments.append((segment, self.parts[-1].run))

    def run(self, *arrays: Any) -> list[Any]:
        known: dict[Value, Any] = dict(zip(self._graph.inputs, arrays))
        for segment, run in self._segments:
            known.update(zip(segment.outputs, run(*[known[x] for x in segment.inputs])))
        return [
            x.array if isinstance(x, Constant) else known[x].copy() if x in self._graph.inputs else known[x]
            for x in self._graph.outputs
        ]


def _interpret(graph: Graph, *arrays: Any) -> list[Any]:
    return interpret(graph, arrays)
