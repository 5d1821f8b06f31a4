"""From a traced graph, in which the tape has spelled out each backward pass, to one in which each is a single node."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stagejit.ir.graph import Graph, GraphBuilder, Node, Value
from stagejit.ir.primitive import Family
from stagejit.stages.modes.nodes import BackwardPass, CannotDeferError, gradient, traced_gradient
from stagejit.stages.passes import remove_dead_code


def passes_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.primitive is traced_gradient or node.primitive is gradient]


def _copied_values(graph: Graph) -> dict[Value, Value]:
    return {node.output: node.operands[0] for node in graph.nodes if node.primitive.is_identity}


def could_share_sweeps(graph: Graph) -> bool:
    """Whether anything is differentiated more than once. If not, one reverse pass is as cheap as one forward sweep."""
    originals, counts = _copied_values(graph), Counter[Value]()
    for backward in map(BackwardPass.of_node, passes_in(graph)):
        for target in backward.targets:
            while target in originals:
                target = originals[target]
            counts[target] += 1 if backward.axis is None else 2
    return max(counts.values(), default=0) > 1


class Prepared(NamedTuple):
    graph: Graph
    targets: dict[Value, int]  # with their numbers
    traced: dict[int, Node]  # by the `id` of each `gradient` node, the node that it was made from
    through_functions: set[Value]  # the first results of the passes that stay as they were traced


def _is_function(node: Node) -> bool:
    """Whether the node has a backward rule of its own making, as a `Function` and a loop have."""
    is_call = node.family is Family.CALL and not node.primitive.inlined and node.primitive is not gradient
    return is_call or node.family is Family.CONTROL


def _through_functions(graph: Graph) -> set[Value]:
    """The first result of each backward pass that goes through a `Function`, and so must stay as the tape ran it."""
    if not any(map(_is_function, graph.nodes)):
        return set()
    passes = {node.output: BackwardPass.of_node(node) for node in passes_in(graph)}
    bits = {x: 1 << at for at, x in enumerate({x for each in passes.values() for x in each.targets})}
    reached, crossed = dict(bits), dict[Value, int]()
    for node in graph.nodes:
        own_reached = own_crossed = 0
        for x in node.operands if node.primitive.derivative else ():
            own_reached, own_crossed = own_reached | reached.get(x, 0), own_crossed | crossed.get(x, 0)
        for x in node.outputs:
            reached[x], crossed[x] = own_reached | bits.get(x, 0), own_reached if _is_function(node) else own_crossed
    return {
        result
        for result, each in passes.items()
        if any(crossed.get(output, 0) & bits[target] for output in each.outputs for target in each.targets)
    }


def _with_gradient_nodes(graph: Graph, kept: set[Value]) -> tuple[Graph, dict[Value, Node]]:
    """Also gives, by the first result of each `gradient` node, the node that it replaces."""
    builder, traced = GraphBuilder(graph.stage, graph.inputs), {}

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.primitive is gradient:
            if node.output in kept:
                raise CannotDeferError
            traced[node.output] = node
        elif node.primitive is traced_gradient and node.output not in kept:
            traced[node.output] = node
            node, operands = node._replace(primitive=gradient), operands[len(node.outputs) :]
        elif node.primitive.inlined:
            return builder.inline(node.primitive.inlined(**node.attrs), operands)
        return builder.keep(node, operands)

    return remove_dead_code(builder.finish(builder.inline(graph, graph.inputs, step))), traced


def _with_original_targets(graph: Graph) -> Graph:
    """Takes a gradient by a copy to be one by the original, wherever the outputs use the original only as that copy.

    Each transform differentiates by a copy of its argument. Nested ones then come to have one target, so that their
    mixed partials are seen to be equal, and repeated evaluations of a function merge.
    """
    originals = _copied_values(graph)
    # Only a value that no rule reads as its own result can stand in for its copy.
    computed = {x for node in graph.nodes if node.primitive.derivative for x in node.outputs} - originals.keys()
    copied = set(originals.values()) - computed
    # Each use of such a value is a bit. `uses` has those of each value, and `history` those that lead to each.
    uses, history, own_use, nodes = dict[Value, int](), dict[Value, int](), dict[Value, int](), []
    for node in graph.nodes:
        operands = list(node.operands)
        count = len(node.outputs) if node.primitive is gradient else 0
        bits = 0
        for x in operands[count:] if node.primitive.derivative else ():
            bits |= history.get(x, 0)
            if x in copied:
                use = own_use.setdefault(node.output, 1 << len(own_use))
                uses[x], bits = uses.get(x, 0) | use, bits | use
        for at in range(count):
            while (original := originals.get(operands[at])) and original in copied:
                if bits & uses[original] != own_use[operands[at]]:
                    break
                operands[at] = original
        history.update(dict.fromkeys(node.outputs, bits))
        nodes.append(node._replace(operands=tuple(operands)))
    return Graph(graph.inputs, tuple(nodes), graph.outputs, graph.stage)


def prepare(graph: Graph) -> Prepared:
    kept = _through_functions(graph)
    graph, traced = _with_gradient_nodes(graph, kept)
    graph = _with_original_targets(graph)
    passes = [node for node in graph.nodes if node.primitive is gradient]
    targets = dict.fromkeys(x for node in passes for x in BackwardPass.of_node(node).targets)
    return Prepared(graph, {x: at for at, x in enumerate(targets)}, {id(x): traced[x.output] for x in passes}, kept)
