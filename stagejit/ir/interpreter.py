"""The one interpreter. Evaluating, copying, simplifying, batching and rendering a graph are each a `Step` for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagejit.ir.graph import Graph, Node, Value
    from stagejit.ir.primitive import Apply

# Takes a node and what its operands stand for, and gives what each of its results stands for.
Step = Callable[["Node", list[Any]], Iterable[Any]]


def _constants_array(constant: Any) -> Any:
    return constant.array


class Interpreter:
    """Maps the values of a graph to things of any kind: arrays, the values of another graph, values on a tape.

    A graph doesn't define its constants, so `constant` says what one stands for. By default that is its array.
    """

    def __init__(self, step: Step, constant: Callable[[Any], Any] = _constants_array) -> None:
        self._step, self._constant = step, constant
        self.known: dict[Value, Any] = {}

    def read(self, values: Iterable[Value]) -> list[Any]:
        known = self.known
        return [known[x] if x in known else self._constant(x) for x in values]

    def advance(self, node: Node) -> None:
        self.known.update(zip(node.outputs, self._step(node, self.read(node.operands))))

    def run(self, graph: Graph, inputs: Iterable[Any], frees: bool = False) -> list[Any]:
        """What the graph's outputs stand for. With `frees`, each value is dropped after its last use."""
        self.known.update(zip(graph.inputs, inputs))
        last_use = {x: node for node in graph.nodes for x in node.operands} if frees else {}
        last_use.update(dict.fromkeys(graph.outputs))  # type: ignore[arg-type]
        for node in graph.nodes:
            self.advance(node)
            for x in node.operands if frees else ():
                if last_use[x] is node:
                    self.known.pop(x, None)
        return self.read(graph.outputs)


def apply_graph(ap: Apply, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Applies each primitive of `graph` through `ap`, as a rule that spelled the graph out would."""

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        return node.primitive.results(ap(node.primitive, *operands, **node.attrs))

    return Interpreter(step).run(graph, inputs)


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes the items at `positions` from a sequence, without running Python code for each."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))
