"""Finds what, in the body of a scan, can add straight into one of its sums, with no buffer between."""

from collections import Counter
from collections.abc import Iterable

from stagejit.fuse.loop_ir import View
from stagejit.ir.graph import Graph, Node, Value
from stagejit.ir.layout import Layout
from stagejit.ir.primitive import Family


def _can_accumulate(node: Node) -> bool:
    combines = node.family in (Family.REDUCTION, Family.SCATTER) and node.primitive.body == "add"
    return combines or node.family is Family.CONTRACTION


def _is_flip(node: Node) -> bool:
    return node.primitive.body is Layout.transposed and node.attrs["axes"] in ((1, 0), (0, 2, 1))


def _only_gathers_terms(node: Node) -> bool:
    is_addition = node.primitive.is_addition and node.operands[0].shape == node.operands[1].shape
    return is_addition or _is_flip(node) or node.primitive.body is Layout.reshaped


class Terms:
    """Takes the outputs that are summed apart, through additions and views that nothing else uses.

    direct: the products, reductions and scatters that add into a sum, each with its place there.
    others: the remaining terms, which are added element by element.
    skipped: the values that then needn't be computed.
    """

    def __init__(self, graph: Graph, sums: Iterable[tuple[Value, View]]) -> None:
        self.direct: dict[Value, View] = {}
        self.others: list[tuple[Value, View]] = []
        self.skipped: set[Value] = set()
        pending = list(sums)
        nodes = _leading_to_accumulation(graph) if pending else {}
        for value, target in pending:
            node = nodes.get(value)
            if node and _can_accumulate(node):
                self.direct[value] = target
            elif node and (layout := _layout_of_operands(node, target)):
                self.skipped.add(value)
                pending += [(x, View(target.buffer, layout)) for x in node.operands]
            else:
                self.others.append((value, target))


def _leading_to_accumulation(graph: Graph) -> dict[Value, Node]:
    uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.operands)])
    found: dict[Value, Node] = {}
    for node in graph.nodes:
        leads = _can_accumulate(node) or (_only_gathers_terms(node) and any(x in found for x in node.operands))
        if leads and uses[node.output] == 1:
            found[node.output] = node
    return found


def _layout_of_operands(node: Node, target: View) -> Layout | None:
    """Where the operands of an addition or a view lie, if its result lies at `target`. A product needs a dense axis."""
    if node.primitive.is_addition or _is_flip(node):
        return target.flipped().layout if _is_flip(node) else target.layout
    return Layout.dense(node.operands[0].shape) if target.layout == Layout.dense(node.output.shape) else None
