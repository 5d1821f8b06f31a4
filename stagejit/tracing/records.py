"""What tracing produces: a graph, how a call's arguments and results map onto it, and a list of effects."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from stagejit.eager.dynamic import Formula
from stagejit.eager.handle import read
from stagejit.eager.interception import Rewindable
from stagejit.eager.tensor import Tensor
from stagejit.ir.graph import Graph
from stagejit.ir.types import Shape
from stagejit.tracing.effects import Draws, Effect, Precondition, ReadGrad, preconditions_of
from stagejit.trees import Tree

_E = TypeVar("_E", bound=Effect)


class NeedsEagerError(Exception):
    """No graph can stand for this call, so it has to run eagerly."""


class CannotRollError(NeedsEagerError):
    """No graph can stand for all runs of the body of a loop or a branch. The user is warned, since that costs most."""


class Place(NamedTuple):
    """Something in a call's flattened arguments that may vary: one axis of an array or, without an axis, a number."""

    leaf: int
    axis: int | None


class Input(NamedTuple):
    """Where an input of the graph comes from: an operand, or a formula that gives an array on each call."""

    operand: int | None
    requires_grad: bool = False
    formula: Formula | None = None


class Result(NamedTuple):
    """A tensor that leaves a call: one of its operands, or an output of the graph."""

    is_operand: bool
    position: int


class Computed(NamedTuple):
    """A number that a call returns, and that depends on its sizes or its number arguments."""

    formula: Any


@dataclass(frozen=True)
class Traced:
    """One trace of a function. Its *operands* are the arrays among the arguments, followed by the `captured` ones."""

    graph: Graph
    inputs: tuple[Input, ...]  # one for each input of the graph
    captured: tuple[Tensor, ...]
    shapes: tuple[Shape, ...]  # of the operands; a call reads the values of the symbolic sizes off these
    numbers: frozenset[int]  # the positions, among the flattened arguments, of the numbers that are read at run time
    tree: Tree | None  # the nesting of the returned value
    leaves: tuple[Any, ...]  # of the returned value: each a `Result`, a `Computed`, or an object to return as it is
    effects: tuple[Effect, ...]
    modes: tuple[str, ...] = ()  # for the user: how each inner gradient is taken and why, and which loops are unrolled

    def __post_init__(self) -> None:
        object.__setattr__(self, "effects", tuple(sorted(self.effects, key=attrgetter("rank"))))

    def with_effects(self, *effects: Effect) -> Traced:
        return replace(self, effects=(*self.effects, *effects))

    def effects_of(self, kind: type[_E]) -> list[_E]:
        return [effect for effect in self.effects if type(effect) is kind]

    def unaccepted_effect(self, accepted: Collection[type[Effect]]) -> Effect | None:
        """The first effect whose class isn't `accepted`. A subclass doesn't count, since it may do more."""
        return next((effect for effect in self.effects if type(effect) not in accepted), None)

    @cached_property
    def preconditions(self) -> list[Precondition]:
        return preconditions_of(self.effects)

    def broken_precondition(self, operands: Sequence[Any]) -> str | None:
        """Why the graph is wrong for these operands even if they pass the guards. A probe of a replay doesn't ask."""
        edges = [read(x).edge if isinstance(x, Tensor) else None for x in operands]
        return next((each.reason for each in self.preconditions if each.is_broken(operands, edges)), None)

    @property
    def generators(self) -> list[Rewindable]:
        """The random generators that a call draws from."""
        return [effect.generator for effect in self.effects_of(Draws)]

    @property
    def argument_count(self) -> int:
        """How many of the operands are arguments."""
        return len(self.shapes) - len(self.captured)

    @cached_property
    def grad_owners(self) -> dict[int, int]:
        """For each captured operand that a call takes from the `.grad` of an earlier operand, that earlier one."""
        reads = reversed(self.effects_of(ReadGrad))
        return {x.grad: x.operand for x in reads if x.grad is not None and x.grad > x.operand}
