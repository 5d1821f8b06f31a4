"""The one function that derives stage k+1 from the graph of stage k."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value
from stagejit.ir.types import BOOL, Type
from stagejit.ops.arithmetic import add
from stagejit.ops.masking import CarriesMasks, Mask, masked_pull_back, operand_masks, passes_masks, starts_masks, union
from stagejit.stages.activity import backward_path, downstream, reads_of
from stagejit.stages.masks import selections_in


class DerivativeBuilder:
    """Builds a derivative of `graph` that takes the `saved` values, and recomputes the others that it reads."""

    def __init__(
        self, graph: Graph, saved: Sequence[Value], active: set[Value], selections: Collection[Value] = ()
    ) -> None:
        self.graph, self.active, self.selections = graph, active, selections
        self.builder = GraphBuilder(graph.stage + 1)
        self._recalled = {value: self.builder.input(value.type) for value in saved}
        self._producers = {output: node for node in graph.nodes for output in node.outputs}

    def recall(self, value: Value) -> Value:
        """A value of the forward graph, as the backward graph has it."""
        recalled, pending = self._recalled, [value]  # a stack, since a checkpoint recomputes chains of any length
        while pending:
            if pending[-1] in recalled or isinstance(pending[-1], Constant):
                pending.pop()
                continue
            node = self._producers[pending[-1]]
            if missing := [x for x in node.operands if x not in recalled and not isinstance(x, Constant)]:
                pending += reversed(missing)
            else:
                recalled.update(zip(node.outputs, self.builder.copy(node, [recalled.get(x, x) for x in node.operands])))
        return recalled.get(value, value)

    def needed(self, node: Node) -> tuple[bool, ...]:
        return tuple(x in self.active for x in node.operands)

    def arguments(self, node: Node) -> tuple[list[Any], list[Any]]:
        """The results and the operands of `node`, as its rules take them."""
        reads_outputs, reads = reads_of(node, self.needed(node))
        operands = [self.recall(x) if kept else x.type for x, kept in zip(node.operands, reads)]
        outputs = [self.recall(x) if reads_outputs else None for x in node.outputs]
        self.builder.origin = node.origin
        return outputs, operands

    def pass_masks(self, node: Node, masks: dict[Value, Mask | None]) -> None:
        """Adds the masks that `node` gives to its operands' cotangents."""
        needed, mask = self.needed(node), masks.get(node.output)
        found: Sequence[Mask | None] = [None] * len(needed)
        is_selection = node.output in self.selections
        if passes_masks(node.primitive) and (mask or is_selection or starts_masks(node.primitive, node.attrs)):
            operands = self.arguments(node)[1]
            found = operand_masks(
                self.builder, node.primitive, mask, node.output.shape, operands, needed, node.attrs, is_selection
            )
        for operand, own, flag in zip(node.operands, found, needed):
            if flag:
                self.add_mask(operand, own, masks)

    def add_mask(self, value: Value, mask: Mask | None, masks: dict[Value, Mask | None]) -> None:
        """Notes the mask of one more term of a cotangent."""
        masks[value] = union(self.builder, masks[value], mask) if value in masks else mask

    def masks_from(self, results: Sequence[Value]) -> dict[Value, Mask | None]:
        """For each value, the elements that the `results` depend on."""
        masks: dict[Value, Mask | None] = dict.fromkeys(results)
        for node in backward_path(self.graph, results, self.active)[0]:
            self.pass_masks(node, masks)
        return masks


def keeping_masks(outputs: Sequence[Value], seeded: Sequence[int], masked: Collection[int]) -> tuple[int, ...]:
    """Those of the `masked` positions whose masks hold. A value that is several outputs needs one on every term."""
    unmasked = {outputs[position] for position in seeded if position not in masked}
    return tuple(position for position in seeded if outputs[position] not in unmasked)


class Derived(NamedTuple):
    """A backward pass, whose graph the caller finishes with the outputs that it wants."""

    builder: GraphBuilder
    gradients: dict[Value, Value]  # of the targets that have one
    masks: dict[Value, Mask]  # of those gradients that have one


def derive(
    graph: Graph,
    saved: Sequence[Value],
    seeded: Sequence[Value],
    targets: Collection[Value],
    results: Sequence[Value],
    masked: Sequence[Value] = (),
    read: Collection[Value] = (),
) -> Derived:
    """The backward pass of `graph`, from the cotangents of the `seeded` values to the gradients of the `targets`.

    Its inputs are the `saved` values, one term of a cotangent for each item of `seeded`, and a boolean mask for each
    item of `masked`. `results` are the outputs that the user sees, as opposed to those that are only saved. `read` are
    the inputs whose masks go on, outside this graph, to a rule that reads them.
    """
    active = downstream(graph, targets)
    backward = DerivativeBuilder(graph, saved, active, selections_in(graph, read) & active)
    builder = backward.builder
    cotangents: dict[Value, Value] = {}

    def accumulate(value: Value, term: Value) -> None:
        cotangents[value] = builder(add, cotangents[value], term) if value in cotangents else term

    terms = [builder.input(value.type) for value in seeded]
    given_masks: dict[Value, Mask | None] = {}
    for value in masked:
        backward.add_mask(value, Mask(builder.input(Type(BOOL, value.shape))), given_masks)
    for value, term in zip(seeded, terms):
        accumulate(value, term)
    has_masks = bool(masked or backward.selections) or any(starts_masks(x.primitive, x.attrs) for x in graph.nodes)
    # PyTorch's tape and JAX's carry no masks, so a later stage's cotangent for a saved value may arrive without its
    # own. It is zero wherever the results don't depend on that value, which this graph can tell.
    implied = backward.masks_from(results) if has_masks and not set(seeded) <= {*results, *masked} else {}
    masks = {value: given_masks.get(value) or implied.get(value) for value in seeded}
    for node in backward_path(graph, seeded, active)[0]:
        given = [cotangents.get(output) for output in node.outputs]
        if not any(given):
            continue
        outputs, operands = backward.arguments(node)
        own_masks, needed = [masks.get(output) for output in node.outputs], backward.needed(node)
        arguments = own_masks, given, outputs, operands, needed, node.attrs
        if isinstance(derivative := node.primitive.derivative, CarriesMasks):
            for operand, gradient, mask in zip(node.operands, *derivative.masked_pull_back(builder, *arguments)):
                if gradient is not None:
                    accumulate(operand, gradient)
                    backward.add_mask(operand, mask, masks)
            continue
        for operand, gradient in zip(node.operands, masked_pull_back(builder, node.primitive, *arguments)):
            if gradient is not None:
                accumulate(operand, gradient)
        if has_masks:
            backward.pass_masks(node, masks)
    found = {target: cotangents[target] for target in targets if target in cotangents}
    return Derived(builder, found, {target: mask for target in found if (mask := masks.get(target))})
