"""Runs a graph, some of whose nodes run in Python, as native segments with those nodes between them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from stagejit.backends.interface import Backend, Executable, KernelCost
from stagejit.backends.reference import ReferenceExecutable
from stagejit.ir.graph import Constant, Graph, Node, Value


def _runs_in_python(node: Node) -> bool:
    return node.primitive.runs_in_python


class SegmentedExecutable:
    def __init__(self, backend: Backend, graph: Graph, fuse: bool) -> None:
        self._graph = graph
        self._segments: list[tuple[Graph, Executable]] = []
        runs = [(in_python, tuple(nodes)) for in_python, nodes in groupby(graph.nodes, _runs_in_python)]
        last_use = {x: index for index, (_, nodes) in enumerate(runs) for node in nodes for x in node.operands}
        last_use |= dict.fromkeys(graph.outputs, len(runs))
        for index, (in_python, nodes) in enumerate(runs):
            made = dict.fromkeys(output for node in nodes for output in node.outputs)
            used = dict.fromkeys(x for node in nodes for x in node.operands)
            inputs = tuple(x for x in used if x not in made and not isinstance(x, Constant))
            segment = Graph(inputs, nodes, tuple(x for x in made if last_use.get(x, 0) > index), graph.stage)
            make = ReferenceExecutable if in_python else backend
            self._segments.append((segment, make(segment, len(segment.outputs), fuse)))

    def _run_segments(self, arrays: Sequence[Any], sizes: tuple[int, ...] = ()) -> dict[Value, Any]:
        known: dict[Value, Any] = dict(zip(self._graph.inputs, arrays))
        for segment, executable in self._segments:
            known.update(zip(segment.outputs, executable.run(*[known[x] for x in segment.inputs], sizes=sizes)))
        return known

    def run(self, *arrays: Any, sizes: tuple[int, ...] = ()) -> list[Any]:
        known = self._run_segments(arrays, sizes)
        outputs = [x.array if isinstance(x, Constant) else known[x] for x in self._graph.outputs]
        return [array.copy() if x in self._graph.inputs else array for x, array in zip(self._graph.outputs, outputs)]

    def profile(self, *arrays: Any) -> list[KernelCost]:
        known = self._run_segments(arrays)
        return [cost for segment, each in self._segments for cost in each.profile(*[known[x] for x in segment.inputs])]
