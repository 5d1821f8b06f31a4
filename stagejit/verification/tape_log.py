"""Records the tape of one eager run, and the derivatives that the function takes on it.

A tape node keeps only the operands that its derivative reads. The log keeps all of them, so that the part of the tape
which a derivative covers can be computed again on other inputs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.engine import history
from stagejit.eager.tape import Edge, Leaf, PrimitiveNode, TapeNode
from stagejit.errors import user_line
from stagejit.ir.types import TAPE
from stagejit.ops.calls import custom_gradient
from stagejit.ops.eigen import resolvent
from stagejit.ops.singular import singular_resolvent
from stagejit.stages.implicit import implicit

# These attach a derivative to a value that was computed elsewhere, so their results don't move with their operands.
_RULES_WITHOUT_VALUES = (custom_gradient, resolvent, singular_resolvent, implicit)


class Operation(NamedTuple):
    """The data that went into one node of the tape, and the data that came out."""

    node: PrimitiveNode
    operands: Sequence[Any]
    results: Sequence[Any]


class Derivative(NamedTuple):
    """A derivative of the `roots` by the `targets`, which the user's code took at `line`."""

    roots: tuple[Edge, ...]
    targets: tuple[Edge, ...]
    forward_order: int  # the length of the series in a forward pass, and 0 for a backward pass
    line: str


class TapeLog:
    """The `TapeObserver` of a sandbox. `derivatives` are in the order in which they were taken, each of them once."""

    def __init__(self, operands: dict[str, np.ndarray]) -> None:
        """`operands` has the data of the call's arguments and captured tensors, by name."""
        self.operands = operands
        self.is_recording = True  # the replays run under the same interceptors, and must not be logged in turn
        self.derivatives: dict[tuple[frozenset[Edge], frozenset[Edge], int], Derivative] = {}
        self._operations: dict[TapeNode, Operation] = {}
        self._handle_makers: dict[int, Edge] = {}  # by the id of a handle on a `Function`'s private tape

    def note_node(
        self, node: PrimitiveNode, given: Sequence[Any], datas: Sequence[Any], results: Sequence[Any]
    ) -> None:
        if not self.is_recording:
            return
        # A bare ndarray belongs to the user, who may write to it later.
        operands = [data.copy() if type(x) is np.ndarray else data for x, data in zip(given, datas)]
        self._operations[node] = Operation(node, operands, results)
        self._handle_makers |= {id(x): (node, at) for at, x in enumerate(results) if x.dtype == TAPE.dtype}

    def note_derivative(self, roots: Sequence[Edge], targets: Collection[Edge] | None, forward_order: int = 0) -> None:
        if not self.is_recording:
            return
        if targets is None:
            targets = [(node, 0) for node in history(roots) if isinstance(node, Leaf)]
        in_order = tuple(sorted(targets, key=lambda edge: (edge[0].order, edge[1])))
        key = frozenset(roots), frozenset(targets), forward_order
        self.derivatives.setdefault(key, Derivative(tuple(dict.fromkeys(roots)), in_order, forward_order, user_line()))

    def sources(self, operation: Operation) -> list[Edge | None]:
        """The edge that each operand came from. The tape itself has none for a handle, since that has no gradient."""
        return [edge or self._handle_makers.get(id(x)) for edge, x in zip(operation.node.edges, operation.operands)]

    def between(self, targets: Collection[Edge], roots: Iterable[Edge]) -> tuple[list[Operation], bool]:
        """The operations on the paths from the targets to the roots, in order, and whether that is all of them.

        A path is cut at a node that can't be replayed, so its results count as constants.
        """
        oldest = min((node.order for node, _ in targets), default=0)
        sources: dict[TapeNode, Sequence[Edge | None]] = {}
        unvisited = [node for node, _ in roots]
        while unvisited:
            if (node := unvisited.pop()) not in sources and node.order > oldest:
                sources[node] = self.sources(self._operations[node]) if node in self._operations else node.edges
                unvisited += [edge[0] for edge in sources[node] if edge]
        dependent: dict[TapeNode, Operation] = {}
        is_complete = True
        for node in sorted(sources, key=attrgetter("order")):
            if any(edge and (edge in targets or edge[0] in dependent) for edge in sources[node]):
                if node in self._operations and node.primitive not in _RULES_WITHOUT_VALUES:
                    dependent[node] = self._operations[node]
                else:
                    is_complete = False
        return list(dependent.values()), is_complete
