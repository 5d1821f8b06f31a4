"""Runs a stage that stacks the values of loops whose counts depend on data, in storage that grows.

Each `counted_call` is inlined with some capacity, so the stage is one native call. If a loop then has more iterations
than that, the call stops. It is planned again with more room, which later calls keep, and starts over.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu.driver import NoRoomError
from stagejit.backends.interface import Executable, KernelCost
from stagejit.ir.graph import Graph, GraphBuilder, Node, Value, nested_nodes
from stagejit.ir.primitive import Family
from stagejit.ir.sizes import CAPACITY, estimate
from stagejit.stages.loops.counted_call import capacity_for, counted_call, with_capacity

_FIRST_BYTES, _MOST_FIRST_ROWS = 2 << 20, 1024


def _first_capacity(body: Graph) -> int:
    stacks = [x for node in body.nodes for x in node.outputs if CAPACITY in x.shape]
    row_bytes = sum(estimate(x.type.nbytes) for x in stacks) // estimate(CAPACITY)
    return max(2, min(_MOST_FIRST_ROWS, _FIRST_BYTES // (row_bytes + 1)))


def _inlined(graph: Graph, capacities: dict[Graph, int]) -> Graph:
    """`capacities` has one for the body of each `counted_call`."""

    @cache
    def inlined(graph: Graph) -> Graph:
        builder = GraphBuilder(graph.stage)

        def step(node: Node, operands: list[Value]) -> Sequence[Value]:
            if node.primitive is counted_call:
                body = node.attrs["body"]
                return builder.inline(inlined(with_capacity(body, capacities[body])), operands[1:])
            if node.family is Family.CONTROL:
                node = node._replace(attrs={**node.attrs, "body": inlined(node.attrs["body"])})
            return builder.copy(node, operands)

        return builder.finish(builder.inline(graph, [builder.input(x.type) for x in graph.inputs], step))

    return inlined(graph)


class GrowingExecutable:
    def __init__(self, graph: Graph, build: Callable[[Graph], Executable]) -> None:
        self._graph, self._build = graph, build
        bodies = [node.attrs["body"] for node in nested_nodes(graph.nodes) if node.primitive is counted_call]
        self._plan({body: _first_capacity(body) for body in bodies})

    def _plan(self, wanted: dict[Graph, int]) -> None:
        """A loop reports only its length, so no two capacities are left equal."""
        capacities: dict[Graph, int] = {}
        for body, capacity in wanted.items():
            while capacity in capacities.values():
                capacity += 1
            capacities[body] = capacity
        self._current = capacities, self._build(_inlined(self._graph, capacities))

    def run(self, *arrays: Any, sizes: tuple[int, ...] = ()) -> Sequence[Any]:
        while True:
            capacities, executable = self._current
            try:
                return executable.run(*arrays, sizes=sizes)
            except NoRoomError as error:
                if error.length not in capacities.values() or error.count <= error.length:
                    raise
                more = capacity_for(error.count + error.count // 4)
                self._plan({body: more if old == error.length else old for body, old in capacities.items()})
                TOTALS.native_calls -= 1  # it gave nothing

    def profile(self, *arrays: Any) -> list[KernelCost]:
        self.run(*arrays)
        return self._current[1].profile(*arrays)
