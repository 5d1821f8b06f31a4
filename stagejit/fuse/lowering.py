"""The passes that no longer need to preserve derivatives, only values."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from stagejit.fuse.scans import has_control_flow, prune_scans, tidy_scans, with_bodies
from stagejit.ir.graph import Graph, GraphBuilder, Node, Value
from stagejit.ir.layout import Layout, Window, window_shape
from stagejit.ir.primitive import Attrs, Family, Primitive
from stagejit.ir.sizes import estimate
from stagejit.ops.movement import sliced, window_of_repeats
from stagejit.stages.passes import Simplifier, inline_calls, remove_dead_code, simplify


def lower(graph: Graph, optimize: bool) -> Graph:
    """The graph that a back end compiles."""
    graph = apply_lowerings(inline_calls(graph))
    if has_control_flow(graph):
        graph = with_bodies(prune_scans(graph), lower, optimize)
        if optimize:  # simplifying first shows which operands are the same, and may leave more results unused
            graph = prune_scans(tidy_scans(simplify(graph, pinned=(), sources=())))
    if not optimize:
        return remove_dead_code(graph)
    graph = simplify(graph, pinned=(), sources=())
    return push_slices(graph)


class _Lowerer(GraphBuilder):
    def emit(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Any:
        if primitive.lowering:
            return primitive.lowering(self, *operands, **attrs)
        return super().emit(primitive, operands, attrs)

    def copy(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        return super().copy(node, operands) if node.primitive.lowering else self.keep(node, operands)


def apply_lowerings(graph: Graph) -> Graph:
    """Replaces each primitive that has a `lowering`. Most only steer gradients, as `stop_gradient` does, and vanish."""
    builder = _Lowerer(graph.stage, graph.inputs)
    return builder.finish(builder.inline(graph, graph.inputs))


def _takes_window(node: Node) -> bool:
    return node.primitive.body is Layout.sliced


def _only_sliced(graph: Graph) -> dict[Value, list[Window]]:
    """The elementwise results that are used only through slices, which take no more than the whole."""
    windows: dict[Value, dict[Window, None]] = defaultdict(dict)
    used_whole = set(graph.outputs)
    found = {}
    for node in reversed(graph.nodes):
        output = node.output
        # An empty window can't be pushed: a repeated operand would give its one element to it.
        if _takes_window(node) and output.type.size:
            windows[node.operands[0]][node.attrs["window"]] = None
        elif (
            node.family is Family.ELEMENTWISE
            and not node.primitive.runs_in_python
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

    def part(value: Value, copied: Any, window: Window, of: Value) -> Value:
        if value in pushed:
            return copied[window]
        return sliced(builder, copied, window if value.shape == of.shape else window_of_repeats(window, value.shape))

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        """A value that is only ever sliced becomes a dict, which has its part for each window."""
        if node.output in pushed:
            parts = {}
            for window in pushed[node.output]:
                builder.origin = node.origin
                taken = [part(x, copied, window, node.output) for x, copied in zip(node.operands, operands)]
                (parts[window],) = builder.copy(node, taken)
            return [parts]
        if _takes_window(node) and node.operands[0] in pushed:
            return [operands[0][node.attrs["window"]]]
        return builder.copy(node, operands)

    return remove_dead_code(builder.finish(builder.inline(graph, graph.inputs, step)))
