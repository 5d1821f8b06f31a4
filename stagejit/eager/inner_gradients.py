"""Backward passes inside a trace, for which the compiler may then find a cheaper way (`stages/modes/`).

Usually the tape runs the pass, and the trace notes what it computed. But each pass over the result of another doubles
the tape. So a derivative of high order is *deferred*: the trace gets one node for it, and the tape does no work.
"""

from collections.abc import Sequence
from typing import Any

from stagejit.eager.deferral import DeferredNode, can_defer
from stagejit.eager.engine import backpropagate, history
from stagejit.eager.handle import read
from stagejit.eager.interception import INTERCEPTOR, innermost, is_tracing
from stagejit.eager.passes.cache import run_pass
from stagejit.eager.tape import Edge, Leaf, Var, edge_of, new_var, stopped
from stagejit.stages.modes.nodes import BackwardPass


def backward_pass(
    outputs: Sequence[Var], cotangents: Sequence[Var], targets: Sequence[Var] | None, create_graph: bool, retain: bool
) -> dict[Edge, Var]:
    """`backpropagate`, for a pass that the user asked for. The `outputs` and the `targets` all require grad."""
    seeds: list[Any] = [*zip(map(edge_of, outputs), cotangents)]
    edges: Any = None if targets is None else dict.fromkeys(map(edge_of, targets))
    if INTERCEPTOR.get() is None:
        return run_pass(seeds, edges, create_graph, retain)
    if not is_tracing():
        return backpropagate(seeds, edges, create_graph, retain)
    oldest = min((node.order for node, _ in edges or ()), default=-1)
    interceptor, reached = innermost(), history([edge for edge, _ in seeds], oldest)
    if targets is None:
        leaves = [node.tensor() for node in sorted(reached, key=lambda node: node.order) if isinstance(node, Leaf)]
        targets = [read(leaf) for leaf in leaves if leaf is not None]
    used = {edge for node in reached for edge in node.edges} | {edge for edge, _ in seeds}
    present = {x.edge: x for x in targets if x.edge and x.edge in used}
    backward = BackwardPass(list(present.values()), outputs, cotangents, None)
    is_forced = any(type(node) is DeferredNode for node in reached)
    if all(node.has_own_value for node, _ in present) and interceptor.may_defer(backward, is_forced):
        nodes = [DeferredNode(edge, [x.edge for x in outputs], [x.edge for x in cotangents]) for edge in present]
        if can_defer(nodes, create_graph):
            interceptor.note_backward(reached, edges)
            datas = interceptor.deferred(backward)
            results = [new_var((x, (node, 0))) if create_graph else stopped(x) for x, node in zip(datas, nodes)]
            return dict(zip(present, results))

    found = backpropagate(seeds, edges, create_graph, retain)
    present = {edge: x for edge, x in present.items() if edge in found and edge[0].has_own_value}
    datas = interceptor.mark_gradients(
        [found[edge] for edge in present], backward._replace(targets=[*present.values()])
    )
    marked = [new_var((x, found[edge].edge)) if create_graph else stopped(x) for edge, x in zip(present, datas)]
    return found | dict(zip(present, marked))
