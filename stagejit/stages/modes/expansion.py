"""Turns the nodes that stand for derivatives into ordinary ones: forward sweeps, or reverse passes over those."""

from bisect import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stagejit.ir.graph import Graph, Node, Value
from stagejit.ir.primitive import Attrs, Family, Primitive
from stagejit.ops.arithmetic import copy
from stagejit.ops.batching import Batch, axis_moved, inline_batched
from stagejit.ops.shaping import filled
from stagejit.stages.derive import derive
from stagejit.stages.modes.cost import CHEAPER_IN_REVERSE, node_cost
from stagejit.stages.modes.nodes import BackwardPass, TargetBuilder, differential, gradient
from stagejit.stages.modes.operators import Operator, SweepPlan, operator_of, plan_sweeps
from stagejit.stages.modes.sweeps import TaylorSweeps
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.saving import values_read


class Budget(NamedTuple):
    cost: float  # of running the graph
    nodes: int  # which bounds the time that it takes to compile


class OverBudgetError(Exception):
    """The graph that is being built is already worse than the one that it was to replace. The message says how."""


class _BudgetedBuilder(TargetBuilder):
    def __init__(self, graph: Graph, budget: Budget) -> None:
        super().__init__(graph)
        self._budget, self._cost = budget, 0.0

    def append(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Any:
        made = super().append(primitive, operands, attrs)
        self._cost += node_cost(self.nodes[-1])
        if self._cost > self._budget.cost:
            raise OverBudgetError(CHEAPER_IN_REVERSE)
        if len(self.nodes) > self._budget.nodes:
            raise OverBudgetError("forward mode would be much slower to compile")
        return made


def _reverse_pass(builder: TargetBuilder, backward: BackwardPass) -> list[Value]:
    bits = sum({1 << builder.numbers[target] for target in backward.targets})
    path = builder.path(backward.outputs, lambda x: builder.dependence(x) & bits)
    active = {x for node in path for x in (*node.operands, *node.outputs) if builder.dependence(x) & bits}
    path = [node for node in path if not active.isdisjoint(node.operands)]
    saved = values_read(path[::-1], active)
    derived, found, _ = derive(Graph((), tuple(path), ()), saved, backward.outputs, backward.targets, backward.outputs)
    graph = remove_dead_code(derived.finish([found.get(x) or filled(derived, 0, x) for x in backward.targets]))
    if backward.axis is None:
        return builder.inline(graph, [*saved, *backward.cotangents])
    cotangents = [axis_moved(builder, x, backward.axis, 0) for x in backward.cotangents]
    flags = [False] * len(saved) + [True] * len(cotangents)
    results = inline_batched(builder, backward.passes, graph, [*saved, *cotangents], flags)
    return [axis_moved(builder, Batch(builder, backward.passes).spread(*x), 0, backward.axis) for x in results]


def plan(graph: Graph) -> tuple[SweepPlan, dict[int, Operator], dict[Value, int]]:
    """Also gives the operator of each `differential` node by its `id`, and the numbers that they give their weights."""
    numbers: dict[Value, int] = {}
    operators: dict[int, Operator] = {}
    for node in reversed(graph.nodes):
        if node.primitive is differential:
            own = [0, *(numbers.setdefault(x, len(numbers) + 1) for x in node.operands[1:])]
            operators[id(node)] = operator_of(x._replace(weight=own[x.weight]) for x in node.attrs["operator"])
    return plan_sweeps(set(operators.values())), operators, numbers


def _chunks(graph: Graph, swept: dict[Value, int]) -> dict[Value, int]:
    """For each node's first result, the highest number of a `swept` target that leads to it.

    A node that no such target leads to goes with its earliest user.
    """
    reached = dict(swept)
    for node in graph.nodes:
        if numbers := [reached[x] for x in (*node.operands, *node.outputs) if x in reached]:
            reached.update(dict.fromkeys(node.outputs, max(numbers)))
    last, needed_in, chunks = max(swept.values(), default=0), dict[Value, int](), {}
    for node in reversed(graph.nodes):
        chunk = chunks[node.output] = reached.get(node.output, min(needed_in.get(x, last) for x in node.outputs))
        for x in node.operands:
            needed_in[x] = min(chunk, needed_in.get(x, last))
    return chunks


def _layer_by_layer(graph: Graph, swept: dict[Value, int], reverse_pass_of: Callable[[Value], int]) -> Graph:
    """Orders the nodes by how many matrix products lead to them.

    Sweeps are built one after another, with a product between each one's loops. In this order, the loops of all
    sweeps through one layer come together, and so they fuse and read the layer's slopes once.

    A program that works in chunks does so to bound its memory. So the work on one target comes before that on the
    next, and the reverse passes stay in order too.
    """
    if any(node.primitive.runs_in_python for node in graph.nodes):  # whose side effects must keep their order
        return graph
    depths: dict[Value, int] = {}
    chunks, places = _chunks(graph, swept), {}
    for node in graph.nodes:
        depth, is_product = max(depths.get(x, 0) for x in node.operands), node.family is Family.CONTRACTION
        depths.update(dict.fromkeys(node.outputs, depth + is_product))
        places[node.output] = chunks[node.output], reverse_pass_of(node.output), depth, is_product
    return replace(graph, nodes=tuple(sorted(graph.nodes, key=lambda node: places[node.output])))


def expand(graph: Graph, targets: dict[Value, int], results: Collection[int], budget: Budget) -> Graph:
    """`graph` without `differential` and `gradient` nodes."""
    builder = _BudgetedBuilder(graph, budget)
    planned, operators, numbers = plan(graph)
    sweeps = TaylorSweeps(builder, planned.separate)
    pass_ends: list[int] = []  # the position after each reverse pass

    def step(node: Node, operands: list[Value], is_pinned: bool) -> Sequence[Value]:
        if node.primitive is differential:
            sweeps.weights.update(zip(map(numbers.__getitem__, node.operands[1:]), operands[1:]))
            operator = operators[id(node)]
            found = sweeps.derivative(operands[0], operator) or filled(builder, 0, node.output)
            return [sweeps.named(found, operands[0], operator)]
        if node.primitive is gradient:
            gradients = _reverse_pass(builder, BackwardPass.of(operands, **node.attrs))
            pass_ends.append(len(builder.nodes))
            return [builder.append(copy, (x,), {}) for x in gradients] if is_pinned else gradients
        return builder.copy_node(node, operands, is_pinned)

    expanded = remove_dead_code(builder.finish(builder.rebuild(graph, targets, results, step)))
    directions = {each for operator in operators.values() for term in operator for each in term.partial}
    swept = {builder.targets[each.target]: each.target for each in directions}
    boundaries = pass_ends[:-1]  # what follows the last pass may fuse with it
    return _layer_by_layer(expanded, swept, lambda x: bisect(boundaries, builder.positions[x]))
