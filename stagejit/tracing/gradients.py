"""Puts a node for each backward pass into the graph that is being traced (see `stages/modes/`)."""

from collections.abc import Collection, Sequence
from typing import Any

from stagejit.ir.graph import GraphBuilder, Node, Value
from stagejit.ops.arithmetic import copy, overwrite
from stagejit.stages.modes.nodes import FIRST_DEFERRED_ORDER, BackwardPass, gradient, traced_gradient


class GradientRecorder:
    """The methods take a `BackwardPass` whose targets are the tape's data, and whose other parts are graph values.

    inert: the tracer's set of the values from which no gradient reaches an input or a leaf.
    """

    def __init__(self, builder: GraphBuilder, inert: Collection[Value], may_defer: bool) -> None:
        self._builder, self._inert, self._may_defer = builder, inert, may_defer
        self.ambiguous: set[Value] = set()  # each of these shares its place on the tape with another value
        self._overwritten: dict[Value, Value] = {}  # by the value that took its place on the tape
        self._originals: dict[Value, Value] = {}  # of copies
        self._orders: dict[Value, dict[Value, int]] = {}  # how often each value is a derivative, by which target
        self._nodes_seen = 0

    def marked(self, datas: Sequence[Any], backward: BackwardPass) -> list[Any]:
        """The gradients that the tape has computed, each now as a result of a `traced_gradient` node if it can be."""
        targets = list(map(self._target, backward.targets))
        places = [at for at, data in enumerate(datas) if targets[at] and isinstance(data, Value)]
        if not places:
            return list(datas)
        backward = backward._replace(targets=[targets[at] for at in places])
        made = self._builder.emit(traced_gradient, (*(datas[at] for at in places), *backward.operands), backward.attrs)
        self.ambiguous.update(made)
        return list((dict(enumerate(datas)) | dict(zip(places, made))).values())

    def may_defer(self, backward: BackwardPass, is_forced: bool) -> bool:
        targets = list(map(self._target, backward.targets))
        if not (self._may_defer and targets and all(targets)):
            return False
        return is_forced or max(self._orders_of(backward._replace(targets=targets)).values()) >= FIRST_DEFERRED_ORDER

    def deferred(self, backward: BackwardPass) -> Sequence[Value]:
        """The results of a `gradient` node, for a pass that the tape doesn't run."""
        backward = backward._replace(targets=list(map(self._target, backward.targets)))
        made = self._builder.emit(gradient, backward.operands, backward.attrs)
        self.ambiguous.update(made)
        return made

    def _target(self, data: Any) -> Value | None:
        """The value whose uses in the graph are exactly those of a place on the tape, if there is one."""
        self._catch_up()
        while isinstance(data, Value) and data in self._overwritten:
            data = self._overwritten[data]
        return data if isinstance(data, Value) and data not in self._inert and data not in self.ambiguous else None

    def _orders_of(self, backward: BackwardPass) -> dict[Value, int]:
        orders = self._highest_orders(backward.outputs)
        originals = [self._originals.get(target, target) for target in backward.targets]
        return {target: orders.get(target, 0) + 1 for target in originals}

    def _highest_orders(self, values: Sequence[Value]) -> dict[Value, int]:
        known = [self._orders[x] for x in values if x in self._orders]
        if all(each is known[0] for each in known):  # as for most nodes, which then share one dict
            return known[0] if known else {}
        return {target: max(each.get(target, 0) for each in known) for each in known for target in each}

    def _catch_up(self) -> None:
        for node in self._builder.nodes[self._nodes_seen :]:
            self._follow(node)
        self._nodes_seen = len(self._builder.nodes)

    def _follow(self, node: Node) -> None:
        first = node.operands[0]
        if node.primitive is overwrite:
            self._overwritten[node.output] = first
        elif node.primitive is copy:
            self._originals[node.output] = self._originals.get(first, first)
        if node.primitive is traced_gradient or node.primitive is gradient:
            orders = self._orders_of(BackwardPass.of_node(node))
        else:
            orders = self._highest_orders(node.operands) if node.primitive.derivative else {}
        if orders:
            self._orders.update(dict.fromkeys(node.outputs, orders))
