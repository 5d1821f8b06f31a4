"""The forward pass: pushes tangents, or longer series (`stages/taylor.py`), along a tape that has been recorded."""

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from operator import attrgetter

import numpy as np

from stagejit.eager.context import IN_BACKWARD
from stagejit.eager.engine import history
from stagejit.eager.interception import innermost
from stagejit.eager.tape import Edge, TapeNode, Var, owned, plain_apply, record, stopped
from stagejit.ops.tangent_masks import Tangent
from stagejit.stages.tangent import NoForwardRuleError
from stagejit.stages.taylor import Series


def propagate(
    seeds: Mapping[Edge, Sequence[Var]], roots: Sequence[Edge | None], order: int, create_graph: bool, oldest: int = -1
) -> list[list[Var | None]]:
    """For each order from 1 to `order`, the Taylor coefficient of each of the `roots`. `seeds` has whole series.

    An absent coefficient is None. Raises `NoForwardRuleError` if a node on the way has only a backward rule.
    The pass doesn't go through nodes from before the order `oldest`.
    """
    # In a context of its own, so that no mode that is set during the pass can outlast it.
    return copy_context().run(_sweep, seeds, roots, order, create_graph, oldest)


def _nodes_between(seeds: Mapping[Edge, Sequence[Var]], roots: Sequence[Edge], oldest: int) -> list[TapeNode]:
    """The nodes that depend on a seed and lead to a root, oldest first."""
    varying = {node for node, _ in seeds}
    path = []
    oldest = max(oldest, min([node.order for node in varying], default=-1))
    for node in sorted(history(roots, oldest), key=attrgetter("order")):
        for edge in node.edges:
            if edge is not None and edge[0] in varying:
                varying.add(node)
                path.append(node)
                break
    return path


@np.errstate(all="ignore")
def _sweep(
    seeds: Mapping[Edge, Sequence[Var]], roots: Sequence[Edge | None], order: int, create_graph: bool, oldest: int
) -> list[list[Var | None]]:
    IN_BACKWARD.set(True)  # like a backward pass, it may mix the host's constants with a device's arrays
    ends = [edge for edge in roots if edge]
    wanted: dict[TapeNode, dict[int, bool]] = {}  # by node, its outputs that are needed, and whether a node uses each
    for node, index in ends:
        wanted.setdefault(node, {})[index] = False
    last_users: dict[Edge | None, TapeNode | None] = dict.fromkeys(ends)
    steps = []
    for node in reversed(_nodes_between(seeds, ends, oldest)):
        if node in wanted:
            if not node.has_forward_rule(is_differentiated=create_graph or order > 1):
                raise NoForwardRuleError(f"{node.primitive or type(node).__name__} has no forward rule")
            steps.append((node, edges := node.edges_used(wanted[node])))
            for edge in filter(None, edges):
                wanted.setdefault(edge[0], {})[edge[1]] = True
                last_users.setdefault(edge, node)

    if (observer := innermost().tape_observer) is not None:
        observer.note_derivative(ends, list(seeds), forward_order=order)
    ap = record if create_graph else plain_apply()
    known: dict[Edge | None, Series | None] = {
        edge: [Tangent(x if create_graph else x.data) for x in terms] for edge, terms in seeds.items()
    }
    for node, edges in reversed(steps):
        if any(given := list(map(known.get, edges))):
            for index, series in node.forward(ap, given, wanted[node], order):
                known[node, index] = series
            for edge in filter(None, edges):
                if last_users.get(edge) is node:
                    known.pop(edge, None)
    finish = owned if create_graph else stopped
    found = [known.get(edge) or [None] * order for edge in roots]
    return [[finish(x.value) if (x := series[k]) else None for series in found] for k in range(order)]
