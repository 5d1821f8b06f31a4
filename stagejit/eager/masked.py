"""Carries the masks of cotangents (`ops/masking.py`) from node to node in a backward pass."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from stagejit.eager.tape import Edge, MasksAtNode, TapeNode, Terms
from stagejit.ir.primitive import Apply
from stagejit.ops.masking import Mask, Role, leading_to_readers, role_of, union

# The masks of the cotangents that are waiting at each node, by output. A cotangent without one covers every element.
PendingMasks = dict[TapeNode, dict[int, Mask]]

_primitive, _read_outputs = attrgetter("primitive"), attrgetter("mask_paths.read_outputs")


def edges_leading_to_readers(nodes: Sequence[TapeNode]) -> set[Edge | None]:
    """The edges from which a mask can get back to a rule that reads it. The `nodes` are in order."""
    roles = map(role_of, filter(None, set(map(_primitive, nodes))))
    if Role.READS not in roles and not any(map(_read_outputs, nodes)):  # as on most tapes
        return set()
    return leading_to_readers(step for node in nodes for step in node.mask_steps())


def masked_backward(
    ap: Apply,
    node: TapeNode,
    terms: Terms,
    needed: tuple[bool, ...],
    taps: tuple[int, ...],
    masks: PendingMasks,
    pending: dict[TapeNode, Terms],
    read: set[Edge | None],
) -> Sequence[Any]:
    """As `node.backward`, and moves the node's masks on to its edges. `pending` has the cotangents so far."""

    def wants_mask(source: TapeNode, output: int) -> bool:
        """A cotangent that already has a term without a mask stays without one."""
        return source.takes_mask(output) and (output in masks.get(source, ()) or output not in pending.get(source, ()))

    wanted = [bool(edge and flag and wants_mask(*edge)) for edge, flag in zip(node.edges, needed)]
    known = MasksAtNode(masks.pop(node, {}), wanted, [edge in read for edge in node.edges])
    gradients, found = node.masked_backward(ap, terms, needed, taps, known)
    reached = set()
    for edge, gradient, mask in zip(node.edges, gradients, found):
        if edge is not None and gradient is not None:
            source, output = edge
            if output in pending.get(source, ()) or edge in reached:
                mask = union(ap, masks.get(source, {}).pop(output, None), mask)
            if mask is not None:
                masks.setdefault(source, {})[output] = mask
            reached.add(edge)
    return gradients


def unmask(node: TapeNode, gradients: Sequence[Any], masks: PendingMasks) -> None:
    """For a node whose gradients have no masks, so that the sums which they join have none either."""
    for edge, gradient in zip(node.edges, gradients):
        if edge and gradient is not None and edge[0] in masks:
            masks[edge[0]].pop(edge[1], None)
