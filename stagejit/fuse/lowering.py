"""The passes that no longer need to preserve derivatives, only values."""

import math
from collections import defaultdict
from dataclasses import replace

from stagejit.eager.custom_gradient import custom_gradient
from stagejit.ir.graph import Graph, Value
from stagejit.ir.layout import Window, window_shape
from stagejit.ir.primitive import Family
from stagejit.ir.sizes import estimate
from stagejit.ops.movement import slice_, window_of_repeats
from stagejit.stages.passes import Simplifier, remove_dead_code, simplify


def lower(graph: Graph, optimize: bool) -> Graph:
    graph = remove_identities(graph)
    if not optimize:
        return remove_dead_code(graph)
    return push_slices(simplify(graph, pinned=(), sources=()))


def remove_identities(graph: Graph) -> Graph:
    """Drops the nodes that only steer gradients, such as `stop_gradient`. Their bodies pick an operand."""
    renamed: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        operands = tuple([renamed.get(x, x) for x in node.operands])
        if node.primitive is custom_gradient:
            renamed.update(zip(node.outputs, operands))
        elif node.primitive.cost == 0:
            renamed[node.output] = node.primitive.body(None, *operands)
        else:
            nodes.append(node._replace(operands=operands))
    return replace(graph, nodes=tuple(nodes), outputs=tuple(renamed.get(x, x) for x in graph.outputs))


def _only_sliced(graph: Graph) -> dict[Value, list[Window]]:
    """The elementwise results that are used only through slices, which take no more than the whole."""
    windows: dict[Value, dict[Window, None]] = defaultdict(dict)
    used_whole = set(graph.outputs)
    found = {}
    for node in reversed(graph.nodes):
        output = node.output
        # An empty window can't be pushed: a repeated operand would give its one element to it.
        if node.primitive is slice_ and output.type.size:
            windows[node.operands[0]][node.attrs["window"]] = None
        elif (
            node.family is Family.ELEMENTWISE
            and output not in used_whole
            and estimate(sum(math.prod(window_shape(each)) for each in windows[output])) <= estimate(output.type.size)
        ):
            found[output] = list(windows[output])
            for operand in node.operands:
                if operand.shape == output.shape:
                    windows[operand].update(windows[output])
                else:
                    used_whole.add(operand)
        else:
            used_whole.update(node.operands)
    return found


def push_slices(graph: Graph) -> Graph:
    """Slices operands instead of results, so that the work on both sides of a split can fuse."""
    pushed = _only_sliced(graph)
    if not pushed:
        return graph
    builder = Simplifier(graph)
    renamed: dict[Value, Value] = {}
    parts: dict[tuple[Value, Window], Value] = {}

    def part(value: Value, window: Window, of: Value) -> Value:
        if value in pushed:
            return parts[value, window]
        own = window if value.shape == of.shape else window_of_repeats(window, value.shape)
        return builder(slice_, renamed.get(value, value), window=own)

    for node in graph.nodes:
        if node.output in pushed:
            builder.origin = node.origin
            for window in pushed[node.output]:
                operands = tuple(part(x, window, node.output) for x in node.operands)
                parts[node.output, window] = builder.emit(node.primitive, operands, node.attrs)
        elif node.primitive is slice_ and node.operands[0] in pushed:
            renamed[node.output] = parts[node.operands[0], node.attrs["window"]]
        else:
            builder.copy(node, renamed)
    return remove_dead_code(builder.finish([renamed.get(x, x) for x in graph.outputs]))
