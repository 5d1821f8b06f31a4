"""The step of a backward pass through `where`, and through the nodes that its masks reach."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

from stagejit.eager.tape import PrimitiveNode, TapeNode, Terms
from stagejit.ir.primitive import Apply
from stagejit.ops.masking import Mask, masked_pull_back, operand_masks, reads_its_mask, selections, takes_masks, union

_primitive = attrgetter("primitive")


def selecting_nodes(nodes: Sequence[TapeNode]) -> Collection[TapeNode]:
    """Those that start a mask, besides `where`. The `nodes` are in order."""
    if not any(reads_its_mask(each) for each in set(map(_primitive, nodes)) if each):  # as on most tapes
        return ()
    return selections((node.primitive, node, [edge[0] for edge in node.edges if edge]) for node in nodes)


def masked_backward(
    ap: Apply,
    node: TapeNode,
    terms: Terms,
    needed: tuple[bool, ...],
    masks: dict[TapeNode, Mask],
    pending: Collection[TapeNode],
    is_selection: bool,
) -> Sequence[Any]:
    """As `node.backward`. It moves the node's mask on to its operands, of which the `pending` ones have a cotangent."""
    assert isinstance(node, PrimitiveNode)
    primitive, mask, (operands, outputs) = node.primitive, masks.pop(node, None), node.saved_for(ap)
    gradients = masked_pull_back(ap, primitive, mask, terms[0], outputs, operands, needed, node.attrs)
    sources = [edge[0] if edge and gradient is not None else None for edge, gradient in zip(node.edges, gradients)]
    wanted = [
        bool(x and x.primitive and takes_masks(x.primitive) and (x in masks or x not in pending)) for x in sources
    ]
    found = operand_masks(ap, primitive, mask, terms[0][0].shape, operands, wanted, node.attrs, is_selection)
    for position, (source, own) in enumerate(zip(sources, found)):
        if source is not None:
            if source in pending or source in sources[:position]:
                own = union(ap, masks.pop(source, None), own)
            if own is not None:
                masks[source] = own
    return gradients


def unmask(node: TapeNode, gradients: Sequence[Any], masks: dict[TapeNode, Mask]) -> None:
    """A node without a mask depends on all of each operand."""
    for edge, gradient in zip(node.edges, gradients):
        if edge and gradient is not None:
            masks.pop(edge[0], None)
