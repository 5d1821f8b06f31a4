"""Runs a graph, some of whose nodes run in Python, as native segments with those nodes between them."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from stagejit.backends.interface import Backend, Executable, KernelCost
from stagejit.backends.reference import ReferenceExecutable
from stagejit.ir.graph import Constant, Graph, Node, nested_nodes
from stagejit.ir.interpreter import picker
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
        if not any(map(self.needs_python, graph.nodes)):
            return self.backend(graph, results, self.fuse)
        segments = cut(graph, [tuple(nodes) for _, nodes in groupby(graph.nodes, self.needs_python)])
        executables = [
            _PythonSegment(self, x) if self.needs_python(x.nodes[0]) else self(x, len(x.outputs)) for x in segments
        ]
        return SegmentedExecutable(graph, segments, executables)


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


def cut(graph: Graph, runs: Sequence[Sequence[Node]]) -> list[Graph]:
    """A graph for each run of the graph's nodes. Its outputs are the values that are used after that run."""
    last_use = {x: index for index, nodes in enumerate(runs) for node in nodes for x in node.operands}
    last_use |= dict.fromkeys(graph.outputs, len(runs))
    segments = []
    for index, nodes in enumerate(runs):
        made = dict.fromkeys(output for node in nodes for output in node.outputs)
        used = dict.fromkeys(x for node in nodes for x in node.operands)
        inputs = tuple(x for x in used if x not in made and not isinstance(x, Constant))
        segments.append(Graph(inputs, tuple(nodes), tuple(x for x in made if last_use.get(x, 0) > index), graph.stage))
    return segments


class SegmentedExecutable:
    """Runs the segments that a graph was `cut` into, one after another."""

    def __init__(self, graph: Graph, segments: Sequence[Graph], executables: Sequence[Executable]) -> None:
        constants = [x for x in graph.outputs if isinstance(x, Constant)]
        values = [*graph.inputs, *constants, *(x for segment in segments for x in segment.outputs)]
        slots = {value: slot for slot, value in enumerate(values)}
        outputs = set(graph.outputs)
        last_use = {x: segment for segment in segments for x in segment.inputs if x not in outputs}
        self._constants = [x.array for x in constants]
        # For each segment: its code, what picks its inputs, and the slots that no later one needs.
        self._steps = [
            (code, picker([slots[x] for x in each.inputs]), [slots[x] for x in each.inputs if last_use.get(x) is each])
            for each, code in zip(segments, executables)
        ]
        self._pick_outputs = picker([slots[x] for x in graph.outputs])
        self._borrowed = [at for at, x in enumerate(graph.outputs) if slots[x] < len(graph.inputs)]

    def run(self, *arrays: Any, sizes: tuple[int, ...] = ()) -> list[Any]:
        slots = [*arrays, *self._constants]
        for executable, take, finished in self._steps:
            slots += executable.run(*take(slots), sizes=sizes)
            for slot in finished:
                slots[slot] = None
        outputs = list(self._pick_outputs(slots))
        for at in self._borrowed:
            outputs[at] = outputs[at].copy()
        return outputs

    def profile(self, *arrays: Any) -> list[KernelCost]:
        slots, costs = [*arrays, *self._constants], []
        for executable, take, _ in self._steps:
            costs += executable.profile(*take(slots))
            slots += executable.run(*take(slots))
        return costs
