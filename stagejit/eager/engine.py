"""The backward pass. It is iterative, so a tape may be of any depth."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import numpy as np

from stagejit.eager.context import TRACER
from stagejit.eager.tape import Edge, Leaf, TapeNode, Terms, Var, owned, plain_apply, record, stopped
from stagejit.ir.primitive import Apply
from stagejit.ops.arithmetic import add

_order = attrgetter("order")


def history(roots: Iterable[Edge], oldest: int = -1) -> set[TapeNode]:
    """The nodes that `roots` were computed from, back to the given `order`."""
    seen = {node for node, _ in roots if node.order >= oldest}
    unvisited = list(seen)
    for node in unvisited:
        for edge in node.edges:
            if edge is not None and edge[0] not in seen and edge[0].order >= oldest:
                seen.add(edge[0])
                unvisited.append(edge[0])
    return seen


def _needed_edges(nodes: Sequence[TapeNode], targets: Collection[Edge]) -> dict[TapeNode, tuple[bool, ...]]:
    """For each node that leads to a target, which of its edges do."""
    leading: dict[TapeNode, tuple[bool, ...]] = {}
    tapped = {node for node, index in targets if index in node.feeding}
    for node in nodes:
        needed = tuple([edge is not None and (edge[0] in leading or edge in targets) for edge in node.edges])
        if True in needed or node in tapped:
            leading[node] = needed
    return leading


def _accumulate(ap: Apply, pending: dict[TapeNode, Terms], sent: Iterable[tuple[Edge | None, Any]]) -> None:
    for edge, gradient in sent:
        if gradient is None or edge is None:
            continue
        node, index = edge
        if node not in pending:
            pending[node] = {index: [gradient]}
        elif index not in (terms := pending[node]):
            terms[index] = [gradient]
        elif len(terms[index]) < node.most_terms:
            terms[index].append(gradient)
        else:
            terms[index][-1] = ap(add, terms[index][-1], gradient)


def backpropagate(
    seeds: Sequence[tuple[Edge, Var]], targets: Collection[Edge] | None, create_graph: bool, retain_graph: bool
) -> dict[Edge, Var]:
    """The gradient by each of `targets` that has one, or by every leaf."""
    reached = history([edge for edge, _ in seeds], min([node.order for node, _ in targets or ()], default=-1))
    if tracer := TRACER.get():
        tracer.note_gradient(reached, targets)
    if targets is None:
        targets = {(node, 0) for node in reached if isinstance(node, Leaf)}
    nodes = sorted(reached, key=_order)
    leading = _needed_edges(nodes, targets)
    wanted: dict[TapeNode, list[int]] = {}
    for node, index in targets:
        wanted.setdefault(node, []).append(index)

    ap: Apply = record if create_graph else plain_apply()
    pending: dict[TapeNode, Terms] = {}
    found: dict[Edge, Any] = {}
    with np.errstate(all="ignore"):
        _accumulate(ap, pending, [(edge, seed if create_graph else seed.data) for edge, seed in seeds])
        for node in reversed(nodes):
            terms = pending.pop(node, None)
            if terms is None:
                continue
            taps: tuple[int, ...] = ()
            if node in wanted:
                taps = tuple(sorted(node.feeding.intersection(wanted[node])))
                for index in wanted[node]:
                    if index in terms and index not in taps:
                        terms[index] = [reduce(partial(ap, add), terms[index])]
                        found[node, index] = terms[index][0]
            if node in leading:
                needed = leading[node]
                gradients = node.backward(ap, terms, needed, taps)
                if not retain_graph:
                    node.release(terms)
                _accumulate(ap, pending, zip(node.edges, gradients))
                for index, gradient in zip(taps, gradients[len(needed) :]):
                    if gradient is not None:
                        found[node, index] = gradient
    finish = owned if create_graph else stopped
    return {edge: finish(gradient) for edge, gradient in found.items()}
