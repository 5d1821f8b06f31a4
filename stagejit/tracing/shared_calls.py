"""Calls of one compiled function that a Python loop in another makes many times.

Such a call is inlined, so that it is optimised along with the code around it. Past a size, that costs more compile time
than it is worth. Each later call is then a scan of one iteration, and those scans share one body, which is
differentiated and compiled once. The function's Python still runs for each call, since it may do something else.

A shared call must do exactly what an inlined one would. If it turns out not to, `CannotDeferError` has the whole
function traced again, with every call inlined.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from stagejit.eager.handle import read
from stagejit.eager.interception import innermost, intercepting
from stagejit.eager.tape import Leaf, Var, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value, by_content, nested_nodes
from stagejit.ir.interpreter import Interpreter
from stagejit.ops.shaping import reshape
from stagejit.stages.loops.form import Carry, Draft, Feed, Scan
from stagejit.stages.modes.nodes import CannotDeferError
from stagejit.stages.passes import remove_dead_code, simplify
from stagejit.tracing.body import BodyTracer
from stagejit.tracing.control import placeholders, scan_like
from stagejit.tracing.tracer import Tracer
from stagejit.trees import flatten_opening, unflatten

_INLINED_CALLS, _INLINED_NODES = 16, 1000  # calls are inlined until they have passed both
_FEWEST_NODES = 16  # a smaller function compiles no faster for being shared

_ONCE = scan_like()


def _refuse(_what: str = "") -> NoReturn:
    raise CannotDeferError


class _CallTracer(BodyTracer):
    def draw(self, draw: Any) -> NoReturn:
        _refuse()

    def state_of(self, generator: Any) -> NoReturn:
        _refuse()

    def original(self, tensor: Tensor) -> Tensor:
        """The tensor from outside that a proxy stands for. Any other is returned as it is."""
        return self._originals.get(tensor, tensor)

    def is_aliased(self, results: Collection[Tensor]) -> bool:
        """Whether a write to one of the results could show in another tensor."""
        outside = {x._sharing.storage for x in self._originals if x._sharing}
        storages = [x._sharing.storage for x in results if x._sharing]
        return len(set(storages) - outside) < len(storages)


def _with_constants_as_inputs(graph: Graph) -> tuple[Graph, list[np.ndarray]]:
    builder, arrays = GraphBuilder(graph.stage), []

    def as_input(constant: Constant) -> Value:
        arrays.append(constant.array)
        return builder.input(constant.type)

    inputs = [builder.input(x.type) for x in graph.inputs]
    return builder.finish(Interpreter(builder.copy, as_input).run(graph, inputs)), arrays


@dataclass
class _Bodies:
    """The bodies for the calls whose graphs differ at most in their constants, as when the time is an argument."""

    template: Graph  # takes the captured values, and then each constant
    constants: list[Any]  # of the first call, by content
    varying: tuple[int, ...] = ()  # those that have differed since
    latest: tuple[Scan, list[Any]] | None = None

    def scan_for(self, arrays: Sequence[np.ndarray]) -> tuple[Scan, list[Any]]:
        """The scan, and its operands as positions among the template's outputs followed by its inputs."""
        differing = (at for at, x in enumerate(arrays) if at in self.varying or by_content(x) != self.constants[at])
        if (varying := tuple(differing)) != self.varying or self.latest is None:
            template, builder = self.template, GraphBuilder()
            results, captured = len(template.outputs), len(template.inputs) - len(arrays)
            inputs = [
                builder.input(x.type) if at < captured or at - captured in varying else Constant(arrays[at - captured])
                for at, x in enumerate(template.inputs)
            ]
            body = simplify(builder.finish(builder.inline(template, inputs)))
            draft = Draft([Carry(at, Value(x.type), x) for at, x in enumerate(body.outputs)])
            draft.fixed = [Feed(at, x) for at, x in enumerate(inputs, results) if not isinstance(x, Constant)]
            self.varying, self.latest = varying, draft.finish(body.nodes, _ONCE, simplifies=False)
        return self.latest


@dataclass
class CallHistory:
    """The calls of one function in one trace."""

    calls: int = 0
    nodes: int = 0
    is_plain: bool = True  # whether they only computed
    bodies: dict[Any, _Bodies] = field(default_factory=dict)


def _feeding(graph: Graph) -> set[Value]:
    """The outputs from which others are computed, or that are returned twice."""
    used = {x for node in graph.nodes for x in node.operands}
    return {x for x in graph.outputs if x in used or graph.outputs.count(x) > 1}


def _shared(root: Tracer, history: CallHistory, run: Callable[[], Any]) -> Any:
    tracer = _CallTracer(_refuse, _ONCE)
    with intercepting(tracer), tracer:
        leaves, tree = flatten_opening(run(), lambda x: isinstance(x, Tensor) and x._interceptor is tracer)
        leaves = [tracer.original(x) if isinstance(x, Tensor) else x for x in leaves]
        made = {x: read(x) for x in leaves if isinstance(x, Tensor) and x._interceptor is tracer}
        graph = tracer.with_chosen_modes(tracer.finish(list(made.values())))
        has_leaf = any(x.edge and type(x.edge[0]) is Leaf for x in made.values())
        calls_python = any(node.primitive.runs_in_python for node in nested_nodes(graph.nodes))
        if not made or has_leaf or calls_python or tracer.is_aliased(made):
            _refuse()
    with intercepting(None):
        template, arrays = _with_constants_as_inputs(graph := remove_dead_code(graph))
        bodies = history.bodies.setdefault(template.fingerprint, _Bodies(template, list(map(by_content, arrays))))
        scan, sources = bodies.scan_for(arrays)
    known = [*placeholders(list(made.values())), *(x.operand for x in tracer.captured), *arrays]
    results: Sequence[Var] = scan.apply(record, [known[position] for position in sources])
    if [x.edge is None for x in results] != [x.edge is None for x in made.values()]:
        _refuse()
    feeding = _feeding(graph)
    root.feeding_results |= {
        x.edge: x.data for x, output in zip(results, graph.outputs) if x.edge and output in feeding
    }
    tensors = dict(zip(made, map(wrap, results)))
    return unflatten(tree, (tensors.get(x, x) if isinstance(x, Tensor) else x for x in leaves))


def call_within_trace(function: object, run: Callable[[], Any]) -> Any:
    """What `run()`, a call of the compiled `function`, returns."""
    root = innermost()
    if not isinstance(root, Tracer) or not root.may_share_calls:
        return run()
    history = root.calls.setdefault(function, CallHistory())
    is_large = history.calls >= _INLINED_CALLS and history.nodes >= max(_INLINED_NODES, _FEWEST_NODES * history.calls)
    if is_large and history.is_plain:
        return _shared(root, history, run)
    first, before = len(root.builder.nodes), (root.changes_so_far(), len(root.observed))
    returned = run()
    history.calls, history.nodes = history.calls + 1, history.nodes + len(root.builder.nodes) - first
    history.is_plain = history.is_plain and before == (root.changes_so_far(), len(root.observed))
    return returned


def with_feeding_calls_inlined(graph: Graph, feeding: Collection[Value]) -> Graph:
    """A caller may ask for the gradient of one output by another, which needs to see how the first was computed."""
    returned = set(feeding).intersection(graph.outputs)
    if not returned:
        return graph
    builder = GraphBuilder(graph.stage, graph.inputs)

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        if returned.isdisjoint(node.outputs):
            return builder.keep(node, operands)
        carries, _, rows = Scan(**node.attrs).split_results(builder.inline(node.attrs["body"], operands))
        return [*carries, *(builder(reshape, x, shape=(1, *x.shape)) for x in rows)]

    return builder.finish(builder.inline(graph, graph.inputs, step))
