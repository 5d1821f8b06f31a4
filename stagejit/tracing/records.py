"""What a trace leaves: a graph, and how a call maps onto it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.context import Rewindable
from stagejit.eager.dynamic import Formula
from stagejit.eager.engine import history
from stagejit.eager.handle import Step
from stagejit.eager.tape import Edge, Leaf
from stagejit.eager.tensor import Tensor
from stagejit.ir.graph import Graph
from stagejit.ir.types import Shape
from stagejit.trees import Tree


class NeedsEagerError(Exception):
    """No graph can stand for this call."""


class Place(NamedTuple):
    """Among the leaves of the arguments: one axis of an array or, without an axis, a number."""

    leaf: int
    axis: int | None


class Input(NamedTuple):
    """An input of the graph is an operand, or an array that a formula gives on each call."""

    operand: int | None
    requires_grad: bool = False
    formula: Formula | None = None


class Result(NamedTuple):
    """A tensor that a call returns: one of its operands, or an output of the graph."""

    is_operand: bool
    position: int


class Computed(NamedTuple):
    """A number that a call returns, and that depends on its sizes or arguments."""

    formula: Any


class Update(NamedTuple):
    operand: int
    output: int
    recorded: bool  # False where the write was made under `no_grad`


class SharedView(NamedTuple):
    """A result that must go on seeing writes to `source`."""

    view: Result
    source: Result
    steps: tuple[Step, ...]
    detached: bool


class Assumption(NamedTuple):
    """About sizes and number arguments, and so checked before the stage runs."""

    formula: Formula
    holds: bool
    line: str


class Check(NamedTuple):
    """That an output has the value which Python was told. It is made before anything is committed."""

    output: int
    expected: np.ndarray
    line: str


class InnerGradient(NamedTuple):
    """A backward pass that visited the `reached` operands, for the gradient by `targets` or by every leaf."""

    reached: frozenset[int]
    targets: frozenset[int] | None

    def leaves_trace(self, edges: list[Edge | None]) -> bool:
        """Whether the pass would go on, through an operand's history, to something that it is after."""
        roots = [edge for index in self.reached if (edge := edges[index])]
        if self.targets is None:
            return not all(isinstance(node, Leaf) for node, _ in roots)
        targets = {edge for index in self.targets if (edge := edges[index])}
        earlier = history(roots, min(node.order for node, _ in targets))
        if any(edge in targets for node in earlier for edge in node.edges):
            return True
        feeding = {(node, index) for node, index in targets if index in node.feeding}
        onward = [*roots, *(edge for node in earlier for edge in node.edges if edge)]
        return any(edge[0] is target[0] and edge != target for edge in onward for target in feeding)


@dataclass(frozen=True)
class Traced:
    graph: Graph
    inputs: tuple[Input, ...]
    captured: tuple[Tensor, ...]
    tree: Tree | None
    leaves: tuple[Any, ...]  # of the returned value: a `Result`, a `Computed`, or something to pass through
    shapes: tuple[Shape, ...] = ()  # of the operands, which is where the symbols get their values
    numbers: frozenset[int] = frozenset()  # the leaves of the arguments that are read at run time
    assumptions: tuple[Assumption, ...] = ()
    computed: tuple[Formula, ...] = ()  # whether or not the result is used, since computing it may raise
    reshaped: tuple[int, ...] = ()  # operands that were taken to be contiguous
    checks: tuple[Check, ...] = ()
    generators: tuple[Rewindable, ...] = ()  # that the formulas draw from
    updates: tuple[Update, ...] = ()
    views: tuple[SharedView, ...] = ()
    started: tuple[int, ...] = ()  # the operands that the function makes require grad
    new_leaves: tuple[Result, ...] = ()  # the results that are made to require grad
    grads_read: tuple[tuple[int, int | None], ...] = ()  # an operand, and the operand that its `.grad` was
    grads_written: tuple[tuple[int, Result | None], ...] = ()
    gradients: tuple[InnerGradient, ...] = ()
    runs_backward: bool = False  # or asks what requires grad: the graph holds for no other choice of that

    @property
    def written(self) -> list[int]:
        """The operands whose data, `.grad` or `.requires_grad` a call changes."""
        return [*self.started, *(x.operand for x in self.updates), *(at for at, _ in self.grads_written)]
