"""The call that is being verified. It can be run and differentiated at any point, compiled or eagerly."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stagejit.errors import VerificationError
from stagejit.verification.hooks import Hook
from stagejit.verification.report import DIFFERENCES, Report, quantity
from stagejit.verification.sandbox import FLOAT32

# A point to run at: by name, a value for each operand, and for any cotangent that is to require grad.
Point = dict[str, np.ndarray]
# What a run gives: the outputs by name, and then for each order the gradients by input, without those that are absent.
Orders = list[dict[str, Any]]

LOSS = "the loss"


class Sweep(NamedTuple):
    """`depth` backward passes in a row. Each differentiates a randomly weighted sum of what the one before gave."""

    depth: int
    unused: frozenset[str] = frozenset()  # the outputs that get no cotangent
    description: str = ""
    compiles_passes: bool = False  # whether each backward pass runs as one stage, as it does once it has repeated


def cotangent_name(output: str) -> str:
    return f"the cotangent of {output}"


class EagerSubject(ABC):
    """A function of named arrays that can be run and differentiated eagerly, which is all finite differences need."""

    _operands: Mapping[str, Any]
    given: Point
    differentiable: list[str]

    def __init__(self, report: Report) -> None:
        self.report = report
        self._cotangents: dict[tuple[int, str], np.ndarray] = {}

    @abstractmethod
    def eager(self, point: Point, sweep: Sweep, *hooks: Hook, wide: bool = False, stops: Hook | None = None) -> Orders:
        """The results of the function's own Python, in float64 if `wide`.

        The hook `stops` sees only the call's operations. The other hooks see those of the backward passes too.
        """

    @abstractmethod
    def _is_tracked(self, value: Any) -> bool:
        """Whether the value is a tensor that requires grad."""

    @abstractmethod
    def _gradients(self, ends: list[Any], leaves: list[Any], cotangents: list[Any], is_recorded: bool) -> Any:
        """One backward pass, which gives a gradient or None for each leaf."""

    @abstractmethod
    def _data(self, value: Any) -> Any:
        """A tensor's array, or any other value itself."""

    @abstractmethod
    def count_difference(self, order: int, is_made: bool) -> None:
        """Counts one comparison with finite differences in the report."""

    @abstractmethod
    def wrong_gradient(self, order: int, name: str, worst: str) -> VerificationError:
        """The error for a gradient by `name` that finite differences contradict. `worst` describes an element."""

    def _shape(self, value: Any) -> tuple[int, ...]:
        """The shape of `_data(value)`."""
        return tuple(value.shape)

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.report.seed, zlib.crc32(purpose.encode())])

    def weights(self, purpose: str, shape: tuple[int, ...]) -> np.ndarray:
        """Random weights that are exact in float32. None is near zero, so that every element counts."""
        draws = self.rng(purpose).uniform(-1, 1, shape)
        return np.asarray(draws + np.copysign(0.5, draws), FLOAT32)

    def cotangent(self, order: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """What the backward pass of this order sends to the array `name` of the order before."""
        if (order, name) not in self._cotangents:
            self._cotangents[order, name] = self.weights(f"cotangent {order} {name}", shape)
        return self._cotangents[order, name]

    def variables(self, point: Point) -> list[str]:
        """The names to differentiate by: the operands that require grad, and the point's cotangents."""
        return [name for name in point if name in self.differentiable or name not in self._operands]

    def _differentiate(self, outputs: dict[str, Any], leaves: dict[str, Any], sweep: Sweep) -> Orders:
        orders = [outputs]
        ends = {name: x for name, x in outputs.items() if name not in sweep.unused}
        for order in range(1, sweep.depth + 1):
            ends = {name: x for name, x in ends.items() if self._is_tracked(x)}
            if ends and leaves:
                cotangents = [
                    leaves.get(cotangent_name(name) if order == 1 else "", self.cotangent(order, name, self._shape(x)))
                    for name, x in ends.items()
                ]
                found = self._gradients(list(ends.values()), list(leaves.values()), cotangents, order < sweep.depth)
                ends = {name: x for name, x in zip(leaves, found) if x is not None}
            orders.append(ends if leaves else {})
        return [{name: self._data(x) for name, x in each.items()} for each in orders]


class Subject(EagerSubject):
    """The interface through which the checks run a call, whether it is on our tape or on PyTorch's."""

    uses_float32: bool
    compiles_passes = False  # whether its tape can run a whole backward pass as one stage
    is_eager_fallible = False  # whether finite differences may overrule eager code, as `Report.overruled` records

    @abstractmethod
    def compiled(self, point: Point, sweep: Sweep) -> Orders:
        """The results of compiled code."""

    def check_inner_gradients(self, point: Point, label: str) -> None:
        """Checks the gradients that the call takes inside itself, if it takes them on our tape."""

    def count_difference(self, order: int, is_made: bool) -> None:
        self.report.count(order, DIFFERENCES, is_made)

    def wrong_gradient(self, order: int, name: str, worst: str) -> VerificationError:
        advice = (
            "Eager code has the same mistake, so look at any Function's backward: it must use differentiable "
            "operations on saved inputs or outputs"
            if self.report.trusts_eager(order)
            else "Compiled code differs from eager code too"
        )
        return self.report.failure(order, f"{quantity(order, name)} differs from finite differences. {worst}. {advice}")

    def _never_hit(self, reason: str) -> VerificationError:
        return self.report.failure(0, f"the call never hit the cache, so no compiled code was checked: {reason}")
