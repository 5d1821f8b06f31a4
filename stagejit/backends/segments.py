"""Runs a graph, some of whose nodes run in Python, as native segments with those nodes between them."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from stagejit.backends.interface import Backend, Executable, KernelCost
from stagejit.backends.reference import ReferenceExecutable
from stagejit.ir.graph import Constant, Graph, Node, Value, nested_nodes
from stagejit.ir.primitive import Family, Primitive
from stagejit.ir.sizes import substitute
from stagejit.modes import errstate
from stagejit.stages.loops.counted_call import capacity_for, counted_call, with_capacity
from stagejit.stages.loops.form import Scan
from stagejit.stages.loops.running import run_scan


class _Compiler(NamedTuple):
    """A back end, with the control-flow primitives that it can compile."""

    backend: Backend
    control: Collection[Primitive]
    fuse: bool

    def needs_python(self, node: Node) -> bool:
        return any(
            x.primitive.runs_in_python or (x.family is Family.CONTROL and x.primitive not in self.control)
            for x in nested_nodes([node])
        )

    def __call__(self, graph: Graph, results: int) -> Executable:
        if any(map(self.needs_python, graph.nodes)):
            return SegmentedExecutable(self, graph)
        return self.backend(graph, results, self.fuse)


def in_segments(backend: Backend, control: Collection[Primitive], graph: Graph, results: int, fuse: bool) -> Executable:
    """Compiles a lowered graph, in one piece if it can be. `control` are the loops that the back end takes."""
    return _Compiler(backend, control, fuse)(graph, results)


class _PythonSegment(ReferenceExecutable):
    """Nodes that run in Python. A loop among them repeats its body, which is compiled."""

    def __init__(self, compiler: _Compiler, graph: Graph) -> None:
        super().__init__(graph, len(graph.outputs), compiler.fuse)

        def compiled(body: Graph, capacity: int | None = None) -> Executable:
            return compiler(body if capacity is None else with_capacity(body, capacity), 0)

        self._compiled = cache(compiled)

    def _step(self, node: Node, operands: Sequence[Any], sizes: tuple[int, ...] = ()) -> Sequence[Any]:
        if node.family is not Family.CONTROL:
            return super()._step(node, operands, sizes)
        if node.primitive is counted_call:
            return self._compiled(node.attrs["body"], capacity_for(operands[0])).run(*operands[1:], sizes=sizes)
        body, scan = self._compiled(node.attrs["body"]), Scan(**substitute(node.attrs, sizes) if sizes else node.attrs)
        with errstate(all="ignore"):
            return run_scan(scan, operands, lambda inputs: body.run(*inputs, sizes=sizes))


class SegmentedExecutable:
    def __init__(self, compiler: _Compiler, graph: Graph) -> None:
        self._graph = graph
        self._segments: list[tuple[Graph, Executable]] = []
        runs = [(in_python, tuple(nodes)) for in_python, nodes in groupby(graph.nodes, compiler.needs_python)]
        last_use = {x: index for index, (_, nodes) in enumerate(runs) for node in nodes for x in node.operands}
        last_use |= dict.fromkeys(graph.outputs, len(runs))
        for index, (in_python, nodes) in enumerate(runs):
            made = dict.fromkeys(output for node in nodes for output in node.outputs)
            used = dict.fromkeys(x for node in nodes for x in node.operands)
            inputs = tuple(x for x in used if x not in made and not isinstance(x, Constant))
            segment = Graph(inputs, nodes, tuple(x for x in made if last_use.get(x, 0) > index), graph.stage)
            executable = _PythonSegment(compiler, segment) if in_python else compiler(segment, len(segment.outputs))
            self._segments.append((segment, executable))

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
