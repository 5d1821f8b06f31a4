"""Passes from a graph to a simpler one with the same values and the same derivatives.

A user may ask for the gradient of one result with respect to another, and that depends on exactly which nodes use
the other. So a node that makes a result which requires grad is *pinned*: it is never merged, replaced or looked
through. Nor is an edge removed because its gradient is zero, since that would give None, or an error, where the
eager tape gives zeros.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from stagejit.ir.evaluation import evaluate_quietly
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value, by_content
from stagejit.ir.primitive import Attrs, Family, Primitive
from stagejit.ir.sizes import UndecidedError, symbols_in
from stagejit.ops.elementwise import before_broadcasting


def remove_dead_code(graph: Graph) -> Graph:
    live, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.operands)
            nodes.append(node)
    return replace(graph, nodes=tuple(reversed(nodes)))


def prune_unused_results(graph: Graph) -> Graph:
    """Tells each node that can save work by it which of its results are used."""
    if not any(node.primitive.pruned for node in graph.nodes):
        return graph
    used = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    nodes = [
        node._replace(attrs=pruned([x in used for x in node.outputs], node.attrs))
        if (pruned := node.primitive.pruned)
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))


def add_saved_results(graph: Graph, active: Collection[Value]) -> Graph:
    """Gives each node the further results that its derivative would rather read than recompute."""

    def saving(node: Node) -> Node:
        if node.primitive.saving is None or True not in (needed := tuple(x in active for x in node.operands)):
            return node
        attrs, _ = node.primitive.saving(needed, node.attrs)
        types = node.primitive.infer(*node.operands, **attrs)[len(node.outputs) :]
        return node._replace(attrs=attrs, outputs=(*node.outputs, *(Value(type, graph.stage) for type in types)))

    if not any(node.primitive.saving for node in graph.nodes):
        return graph
    return replace(graph, nodes=tuple(map(saving, graph.nodes)))


def inline_calls(graph: Graph) -> Graph:
    """Replaces each node that stands for a graph by the nodes of that graph."""
    if not any(node.primitive.inlined for node in graph.nodes):
        return graph
    builder = GraphBuilder(graph.stage, graph.inputs)

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        inlined = node.primitive.inlined
        return (
            builder.inline(inline_calls(inlined(**node.attrs)), operands) if inlined else builder.keep(node, operands)
        )

    return builder.finish(builder.inline(graph, graph.inputs, step))


def renumber(graph: Graph) -> Graph:
    """A copy that shares no value with `graph`, so that a listing numbers it in order of definition."""
    builder = GraphBuilder(graph.stage)
    return builder.finish(builder.inline(graph, [builder.input(value.type) for value in graph.inputs]))


class Simplifier(GraphBuilder):
    """A builder that simplifies each node as it is added, so one sweep reaches a fixed point."""

    def __init__(
        self, graph: Graph, merge: bool = True, fold: bool = True, rewrite: bool = True, sources: Iterable[Value] = ()
    ) -> None:
        super().__init__(graph.stage, graph.inputs)
        self._merges, self._folds, self._rewrites = merge, fold, rewrite
        self._made: dict[Any, Any] = {}
        self._producers: dict[Value, Node] = {}
        self._constants: dict[Any, Value] = {}
        self._canonical: dict[Value, Value] = {}
        # Each value has one bit for each source or pinned output that its gradient flows back to. A rewrite that
        # would change a value's bits would add or remove an edge of the tape, and is skipped.
        self._bits = (1 << position for position in count())
        self._reaches: dict[Value, int] = dict(zip(sources, self._bits))

    def producer(self, value: Value, primitive: Primitive) -> Node | None:
        node = self._producers.get(value)
        return node if node is not None and node.primitive is primitive else None

    def emit(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Any:
        if primitive.family is Family.CALL:  # it may have side effects, or a backward of its own
            return self.append(primitive, operands, attrs)
        operands = tuple([self._constant(x) if isinstance(x, Constant) else x for x in operands])
        if primitive.family is Family.CONTROL:
            return self._merged_loop(primitive, operands, attrs)
        key = (
            primitive,
            frozenset(operands) if primitive.commutative else operands,
            tuple([(name, by_content(value)) for name, value in sorted(attrs.items())]),
        )
        if self._merges and key in self._made:
            return self._made[key]
        if primitive.has_several_results:
            self._made[key] = self.append(primitive, operands, attrs)
            return self._made[key]
        result = self._folded(primitive, operands, attrs) or self._rewritten(primitive, operands, attrs)
        if result is None or self._reaches.get(result, 0) != self._reach(primitive, operands, result):
            result = self.append(primitive, operands, attrs)
            self._producers[result] = self.nodes[-1]
        self._made[key] = result
        return result

    def _merged_loop(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Any:
        """Bodies are large, so they are compared only between loops that have the same operands."""
        earlier = self._made.setdefault((primitive, operands), [])
        for known, results in earlier if self._merges else ():
            if all(by_content(known[name]) == by_content(value) for name, value in attrs.items()):
                return results
        earlier.append((attrs, self.append(primitive, operands, attrs)))
        return earlier[-1][1]

    def copy_pinned(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        """Like `copy`, but the node is kept as it is, and no later node is merged with it or looks through it."""
        self.origin = node.origin
        outputs = node.primitive.results(self.append(node.primitive, tuple(operands), node.attrs))
        for output in outputs:
            if output in self._reaches:
                self._reaches[output] |= next(self._bits)
        return outputs

    def append(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Any:
        """Adds the node as it is."""
        result = super().emit(primitive, operands, attrs)
        for output in self.nodes[-1].outputs:
            if reach := self._reach(primitive, operands, output):
                self._reaches[output] = reach
        return result

    def _reach(self, primitive: Primitive, operands: tuple[Value, ...], output: Value) -> int:
        reach = 0
        if self._reaches and primitive.derivative is not None and output.dtype.kind == "f":
            for operand in operands:
                reach |= self._reaches.get(operand, 0)
        return reach

    def _constant(self, value: Constant) -> Value:
        if value not in self._canonical:
            self._canonical[value] = self._constants.setdefault(by_content(value.array), value)
        return self._canonical[value]

    def _folded(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Value | None:
        arrays = [x.array for x in operands if isinstance(x, Constant)]
        if not self._folds or len(arrays) < len(operands):
            return None
        if symbols_in(attrs) or primitive.infer(*operands, **attrs).size > sum(array.size for array in arrays):
            return None  # a broadcast is cheaper to compute than to read
        return self._constant(Constant(np.array(evaluate_quietly(primitive, arrays, attrs), order="C")))

    def _rewritten(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Value | None:
        if not self._rewrites:
            return None
        is_elementwise = primitive.family is Family.ELEMENTWISE
        if is_elementwise and (smaller := before_broadcasting(self, primitive, operands, attrs)):
            return smaller
        try:
            return primitive.rewrite(self, *operands, **attrs) if primitive.rewrite else None
        except UndecidedError:  # it might not hold for every size
            return None


def _sweep(graph: Graph, builder: Simplifier, pinned: Collection[Value] | None) -> Graph:
    kept = set(graph.outputs if pinned is None else pinned)

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        return builder.copy(node, operands) if kept.isdisjoint(node.outputs) else builder.copy_pinned(node, operands)

    return builder.finish(builder.inline(graph, graph.inputs, step))


def merge_common_subexpressions(graph: Graph) -> Graph:
    return _sweep(graph, Simplifier(graph, fold=False, rewrite=False), None)


def fold_constants(graph: Graph) -> Graph:
    return _sweep(graph, Simplifier(graph, merge=False, rewrite=False), None)


def simplify(graph: Graph, pinned: Collection[Value] | None = None, sources: Iterable[Value] | None = None) -> Graph:
    """All of the above and each primitive's own rewrites.

    `sources` are the inputs that require grad. By default they all do, and every output is pinned.
    """
    graph = remove_dead_code(graph)
    builder = Simplifier(graph, sources=graph.inputs if sources is None else sources)
    return remove_dead_code(_sweep(graph, builder, pinned))
