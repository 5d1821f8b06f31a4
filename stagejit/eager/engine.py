"""The backward pass. It is iterative, so a tape may be of any depth."""

from collections.abc import Collection, Iterable, Sequence
from contextvars import copy_context
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import numpy as np

from stagejit.eager.computation import add_in_place, compute
from stagejit.eager.context import IN_BACKWARD
from stagejit.eager.interception import INTERCEPTOR
from stagejit.eager.masked import PendingMasks, edges_leading_to_readers, masked_backward, unmask
from stagejit.eager.passes.fold import Fold
from stagejit.eager.tape import Edge, Leaf, TapeNode, Terms, Var, owned, record, stopped
from stagejit.ir.evaluation import POOLED_ELEMENTS
from stagejit.ir.primitive import Apply
from stagejit.ops.arithmetic import add, where

_order, _data = attrgetter("order"), attrgetter("data")


class _OwnSum(list[Any]):
    """Terms whose last is a sum that this pass made, and so may add to in place."""


def history(roots: Iterable[Edge], oldest: int = -1) -> set[TapeNode]:
    """The nodes that `roots` were computed from, back to the given `order`. It unfolds each `Fold` on the way."""
    roots = list(roots)
    while Fold in map(type, reached := folded_history(roots, oldest)):
        for node in reached:
            if type(node) is Fold:
                node.unfold()
    return reached


def folded_history(roots: Iterable[Edge], oldest: int) -> set[TapeNode]:
    """As `history`, but it leaves each `Fold` as it is, and gives it along with those of its stubs that it meets."""
    seen = {node for node, _ in roots if node.order >= oldest}
    unvisited = [*seen]
    for node in unvisited:
        for edge in node.edges:
            if edge is not None and (source := edge[0]) not in seen and source.order >= oldest:
                seen.add(source)
                unvisited.append(source)
    return seen


def _needed_edges(nodes: Sequence[TapeNode], wanted: dict[TapeNode, list[int]]) -> dict[TapeNode, tuple[bool, ...]]:
    """For each node that leads to a wanted output, which of its edges do."""
    leading: dict[TapeNode, tuple[bool, ...]] = {}
    for node in nodes:
        needed = []
        for edge in node.edges:
            needed += [
                edge is not None
                and ((source := edge[0]) in leading or (source in wanted and edge[1] in wanted[source]))
            ]
        if True in needed or (node.feeding and not node.feeding.isdisjoint(wanted.get(node, ()))):
            leading[node] = tuple(needed)
    return leading


def _accumulate(ap: Apply, pending: dict[TapeNode, Terms], edges: Iterable[Any], gradients: Iterable[Any]) -> None:
    for edge, gradient in zip(edges, gradients):
        if gradient is None:
            continue
        node, index = edge
        if node not in pending:
            pending[node] = {index: [gradient]}
        elif index not in (terms := pending[node]):
            terms[index] = [gradient]
        elif len(terms[index]) < node.most_terms:
            terms[index].append(gradient)
        elif type(gradient) is not np.ndarray or gradient.size < POOLED_ELEMENTS // 8 or ap is not compute:
            terms[index][-1] = ap(add, terms[index][-1], gradient)
        elif type(terms[index]) is _OwnSum and type(terms[index][-1]) is np.ndarray:
            add_in_place(terms[index][-1], gradient)
        else:
            terms[index] = _OwnSum([*terms[index][:-1], ap(add, terms[index][-1], gradient)])


def _take_wanted(ap: Apply, node: TapeNode, terms: Terms, wanted: list[int], found: dict[Edge, Any]) -> tuple[int, ...]:
    """Notes the gradients by these outputs, and gives the ones that only the node itself can complete."""
    taps: tuple[int, ...] = ()
    for index in wanted:
        if index in node.feeding:
            taps += (index,)
        elif index in terms:
            if len(terms[index]) > 1:
                terms[index] = [reduce(partial(ap, add), terms[index])]
            found[node, index] = terms[index][0]
    return taps


def backpropagate(
    seeds: Sequence[tuple[Edge, Var]],
    targets: Collection[Edge] | None,
    create_graph: bool,
    retain_graph: bool,
    nodes: Sequence[TapeNode] | None = None,
) -> dict[Edge, Var]:
    """The gradient by each of `targets` that has one, or by every leaf, found by walking the tape.

    A caller that has the pass's history already may give it, in order, as `nodes`.
    """
    # In a context of its own, so that no mode that is set during the pass can outlast it.
    return copy_context().run(_sweep, seeds, targets, create_graph, retain_graph, nodes)


@np.errstate(all="ignore")
def _sweep(
    seeds: Sequence[tuple[Edge, Var]],
    targets: Collection[Edge] | None,
    create_graph: bool,
    retain_graph: bool,
    nodes: Sequence[TapeNode] | None,
) -> dict[Edge, Var]:
    IN_BACKWARD.set(True)
    wanted: dict[TapeNode, list[int]] = {}
    for node, index in targets or ():
        wanted[node] = sorted([*wanted[node], index]) if node in wanted else [index]
    roots, cotangents = zip(*seeds) if seeds else ((), ())
    if nodes is None:
        nodes = sorted(history(roots, min(map(_order, wanted), default=-1)), key=_order)
    if interceptor := INTERCEPTOR.get():
        interceptor.note_backward(set(nodes), targets)
        if interceptor.tape_observer is not None:
            interceptor.tape_observer.note_derivative(roots, targets)
        retain_graph = retain_graph or interceptor.retains_graphs
    if targets is None:
        wanted = {node: [0] for node in nodes if isinstance(node, Leaf)}
    leading = _needed_edges(nodes, wanted)

    ap: Apply = record if create_graph else interceptor or compute
    pending: dict[TapeNode, Terms] = {}
    found: dict[Edge, Any] = {}
    masks: PendingMasks = {}
    read = edges_leading_to_readers(nodes)
    _accumulate(ap, pending, roots, cotangents if create_graph else map(_data, cotangents))
    for node in reversed(nodes):
        if node not in pending:
            continue
        terms = pending.pop(node)
        taps = _take_wanted(ap, node, terms, wanted[node], found) if node in wanted else ()
        if node in leading:
            starts_masks = node.primitive is where or node.mask_paths.starts_masks
            if starts_masks or (masks and masks.get(node)) or (read and not read.isdisjoint(node.edges)):
                gradients = masked_backward(ap, node, terms, leading[node], taps, masks, pending, read)
            else:
                gradients = node.backward(ap, terms, leading[node], taps)
                if masks:
                    unmask(node, gradients, masks)
            if not retain_graph:
                node.release(terms)
                if interceptor:
                    interceptor.note_release(node, terms)
            _accumulate(ap, pending, node.edges, gradients)
            if taps:
                found |= {(node, i): x for i, x in zip(taps, gradients[len(node.edges) :]) if x is not None}
    return dict(zip(found, map(owned if create_graph else stopped, found.values())))
