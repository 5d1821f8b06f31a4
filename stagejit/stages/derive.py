"""The one function that derives stage k+1 from the graph of stage k."""

from collections.abc import Collection, Sequence
from typing import Any

from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value
from stagejit.ops.arithmetic import add, where
from stagejit.ops.masking import Mask, masked_pull_back, operand_masks, passes_masks, union
from stagejit.stages.activity import backward_path, downstream, reads_of, selections_in


class _Backward:
    """A backward pass that is being built. It takes the `saved` values, and recomputes the others that it reads."""

    def __init__(self, graph: Graph, saved: Sequence[Value], active: set[Value]) -> None:
        self.graph, self.active = graph, active
        self.builder = GraphBuilder(graph.stage + 1)
        self._recalled = {value: self.builder.input(value.type) for value in saved}
        self._producers = {output: node for node in graph.nodes for output in node.outputs}
        self.selections = selections_in(graph) & active

    def recall(self, value: Value) -> Value:
        if value not in self._recalled and not isinstance(value, Constant):
            for operand in self._producers[value].operands:
                self.recall(operand)
            self.builder.copy(self._producers[value], self._recalled)
        return self._recalled.get(value, value)

    def needed(self, node: Node) -> tuple[bool, ...]:
        return tuple(x in self.active for x in node.operands)

    def arguments(self, node: Node) -> tuple[list[Any], list[Any]]:
        """The outputs and the operands of `node`, as its rules take them."""
        reads_outputs, reads = reads_of(node, self.needed(node))
        operands = [self.recall(x) if kept else x.type for x, kept in zip(node.operands, reads)]
        outputs = [self.recall(x) if reads_outputs else None for x in node.outputs]
        self.builder.origin = node.origin
        return outputs, operands

    def add_mask(self, masks: dict[Value, Mask | None], value: Value, mask: Mask | None) -> None:
        masks[value] = union(self.builder, masks[value], mask) if value in masks else mask

    def pass_masks(self, node: Node, masks: dict[Value, Mask | None]) -> None:
        needed, mask = self.needed(node), masks.get(node.output)
        found: Sequence[Mask | None] = [None] * len(needed)
        is_selection = node.output in self.selections
        if node.primitive is where or is_selection or (mask and passes_masks(node.primitive)):
            operands = self.arguments(node)[1]
            found = operand_masks(
                self.builder, node.primitive, mask, node.output.shape, operands, needed, node.attrs, is_selection
            )
        for operand, own, flag in zip(node.operands, found, needed):
            if flag:
                self.add_mask(masks, operand, own)

    def masks_from(self, results: Sequence[Value]) -> dict[Value, Mask | None]:
        """The elements of each value that the results depend on."""
        masks: dict[Value, Mask | None] = dict.fromkeys(results)
        for node in backward_path(self.graph, results, self.active)[0]:
            self.pass_masks(node, masks)
        return masks


def derive(
    graph: Graph, saved: Sequence[Value], seeded: Sequence[Value], targets: Collection[Value], results: Sequence[Value]
) -> tuple[GraphBuilder, dict[Value, Value]]:
    """The backward pass of `graph`, and in it the gradient by each of the `targets` that has one.

    Its inputs are the `saved` values, and then one term of a cotangent for each item of `seeded`.
    """
    backward = _Backward(graph, saved, downstream(graph, targets))
    builder = backward.builder
    cotangents: dict[Value, Value] = {}

    def accumulate(value: Value, term: Value) -> None:
        cotangents[value] = builder(add, cotangents[value], term) if value in cotangents else term

    for value, term in [(value, builder.input(value.type)) for value in seeded]:
        accumulate(value, term)
    # A later stage's cotangent for a saved value arrives without its mask, which this stage's graph implies.
    selects = bool(backward.selections) or any(node.primitive is where for node in graph.nodes)
    implied = backward.masks_from(results) if selects and not set(seeded) <= set(results) else {}
    masks = {value: implied.get(value) for value in seeded}
    for node in backward_path(graph, seeded, backward.active)[0]:
        given = [cotangents.get(output) for output in node.outputs]
        if not any(given):
            continue
        outputs, operands = backward.arguments(node)
        mask, needed = masks.get(node.output), backward.needed(node)
        for operand, gradient in zip(
            node.operands, masked_pull_back(builder, node.primitive, mask, given, outputs, operands, needed, node.attrs)
        ):
            if gradient is not None:
                accumulate(operand, gradient)
        if selects:
            backward.pass_masks(node, masks)
    return builder, {target: cotangents[target] for target in targets if target in cotangents}
