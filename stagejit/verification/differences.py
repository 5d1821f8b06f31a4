"""Compares each order's gradients with float64 central differences of the order before."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import norm

from stagejit.verification.hooks import Decisions, Hook, Jitter, StoppedValues
from stagejit.verification.report import element
from stagejit.verification.sandbox import widened
from stagejit.verification.subject import EagerSubject, Orders, Point, Sweep

_TOLERANCE = 1e-6
# They are tried in turn. The short steps fit between kinks, and the long one makes a change that is above rounding.
_STEPS = (1e-6, 1e-8, 1e-9, 1e-4)
# A gradient is reported as wrong only if its error is this many times the finite difference's own uncertainty.
_UNCERTAINTY_MARGIN = 1e3
_ROUNDING_MARGIN = 10
_EPSILON = float(np.finfo(float).eps)


class _Slope(NamedTuple):
    """The slope along one direction: `claimed` by the gradient, and `measured` by a central difference."""

    direction: np.ndarray
    step: float
    claimed: float
    measured: float
    size: float  # the norm of the terms that add up to `claimed`, which may cancel
    bend: float  # how much the forward and the backward difference disagree

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured)

    @property
    def agrees(self) -> bool:
        return bool(np.isfinite(self.error)) and self.error <= _TOLERANCE * max(self.size, abs(self.measured))


class Differences:
    """Checks every order at one point, with the same shifted runs. `label` seeds the random directions."""

    def __init__(self, subject: EagerSubject, point: Point, depth: int, label: str) -> None:
        self._subject, self._depth, self._label = subject, depth, label
        self._point = {name: widened(x) for name, x in point.items()}
        self._stops = StoppedValues()
        self._centre = subject.eager(self._point, Sweep(depth), wide=True, stops=self._stops.remember)

    def require(self) -> None:
        unsettled: list[tuple[int, str, list[_Slope]]] = []
        for name in self._subject.variables(self._point):
            if self._point[name].size:
                # Nothing depends on a cotangent until the first backward pass has used it.
                first = 1 if name in self._subject.differentiable else 2
                unsettled += [(order, name, slopes) for order, slopes in self._disagreements(name, first).items()]
        for order, name, slopes in sorted(unsettled, key=lambda each: each[0]):
            self._subject.count_difference(order, self._judge(order, name, slopes))

    def _disagreements(self, name: str, first: int) -> dict[int, list[_Slope]]:
        """Tries steps until each order has agreed once. For an order that never did, gives all of its slopes."""
        pending: dict[int, list[_Slope]] = {order: [] for order in range(first, self._depth + 1)}
        for attempt, (direction, step) in enumerate(itertools.product(self._directions(name), _STEPS)):
            if not pending:
                break
            for order, slope in self._slopes(name, direction, step, list(pending)).items():
                # A step that is too short to change anything would confirm any gradient of zero.
                if slope.agrees and (slope.size or not attempt):
                    self._subject.count_difference(order, True)
                    del pending[order]
                else:
                    pending[order].append(slope)
        return pending

    def _directions(self, name: str) -> Iterator[np.ndarray]:
        """The first suits inputs of ordinary size. The second is in proportion to each element, to stay in a domain."""
        size = abs(self._point[name])
        size = np.where(np.isfinite(size), size, 0)
        weights = self._subject.weights(f"direction {self._label} {name}", size.shape)
        yield np.asarray(weights * np.maximum(size, 1))
        yield np.asarray(weights * np.where(size > 0, size, size.mean() or 1))

    def _shifted(self, name: str, shift: np.ndarray, depth: int, *hooks: Hook) -> Orders:
        point = self._point | {name: np.asarray(self._point[name] + shift)}
        return self._subject.eager(point, Sweep(depth), *hooks, wide=True, stops=self._stops.held())

    def _slopes(self, name: str, direction: np.ndarray, step: float, orders: list[int]) -> dict[int, _Slope]:
        ahead, behind = (self._shifted(name, sign * step * direction, max(orders) - 1) for sign in (1, -1))
        slopes = {}
        for order in orders:
            rise, fall = self._change(order, ahead), self._change(order, behind)
            terms = self._centre[order].get(name, 0) * direction
            measured, bend = float((rise - fall).sum()) / (2 * step), _length(rise + fall) / step
            slopes[order] = _Slope(direction, step, float(terms.sum()), measured, _length(terms), bend)
        return slopes

    def _weighted(self, order: int, arrays: Iterable[tuple[str, Any]]) -> np.ndarray:
        """The terms of the sum that this order differentiates."""
        terms = [np.ravel(x * self._subject.cotangent(order, name, x.shape)) for name, x in arrays]
        return np.concatenate([np.zeros(0), *terms])

    def _differentiated(self, order: int) -> list[tuple[str, np.ndarray]]:
        return [(name, x) for name, x in self._centre[order - 1].items() if is_float_array(x)]

    def _change(self, order: int, run: Orders) -> np.ndarray:
        """How each weighted term differs from the centre's. An unchanged element gives 0, even if it is infinite."""
        pairs = [(name, x, run[order - 1][name]) for name, x in self._differentiated(order)]
        return self._weighted(order, [(name, np.where(x == y, 0, widened(y) - widened(x))) for name, x, y in pairs])

    @cached_property
    def _jittered(self) -> list[Orders]:
        jitter = Jitter(2 * _EPSILON, self._subject.rng("jitter"))
        return [self._subject.eager(self._point, Sweep(self._depth), jitter, wide=True) for _ in range(3)]

    def _rounding(self, order: int, name: str, slope: _Slope) -> float:
        """How far apart rounding alone could put the claimed and the measured slope."""
        gradient = self._centre[order].get(name, 0)
        in_values = max(_length(self._change(order, run)) for run in self._jittered)
        in_values += _EPSILON * _length(self._weighted(order, self._differentiated(order)))
        in_gradient = max(_length((run[order].get(name, 0) - gradient) * slope.direction) for run in self._jittered)
        return _ROUNDING_MARGIN * (in_values / slope.step + in_gradient)

    def _crosses_kink(self, order: int, name: str, slope: _Slope) -> bool:
        sides = {sign: Decisions() for sign in (-1, 0, 1)}
        for sign, decisions in sides.items():
            self._shifted(name, sign * slope.step * slope.direction, order, decisions)
        return len({decisions.digest for decisions in sides.values()}) > 1

    def _judge(self, order: int, name: str, slopes: list[_Slope]) -> bool:
        """Whether slopes that never agreed are as close as rounding allows. Raises if the gradient is to blame."""
        slopes = [slope for slope in slopes if np.isfinite(slope.error)]
        for short, long in itertools.combinations(sorted(slopes, key=lambda slope: slope.step), 2):
            if short.direction is not long.direction or long.error <= self._rounding(order, name, long):
                continue
            # A large bend reveals a kink inside a `Function`, whose comparisons no hook sees.
            uncertainty = max(abs(short.measured - long.measured), min(short.bend, long.bend))
            if long.error > _UNCERTAINTY_MARGIN * uncertainty and not self._crosses_kink(order, name, short):
                raise self._subject.wrong_gradient(order, name, self._worst_element(order, name, long))
        if not slopes:
            return False
        sharpest = max(slopes, key=lambda slope: slope.step)
        return sharpest.error <= self._rounding(order, name, sharpest)

    def _worst_element(self, order: int, name: str, slope: _Slope) -> str:
        """Describes the worst element. Bisection finds it, by keeping the half with the larger error."""
        shape, positions = slope.direction.shape, np.arange(slope.direction.size)

        def along(part: np.ndarray) -> _Slope:
            direction = np.zeros(shape)
            direction.flat[part] = slope.direction.flat[part]
            return self._slopes(name, direction, slope.step, [order])[order]

        while len(positions) > 1:
            # Whole halves may cancel, so the last few elements are tried one by one.
            parts = np.array_split(positions, len(positions) if len(positions) <= 16 else 2)
            positions = max(parts, key=lambda part: along(part).error / _length(slope.direction.flat[part]))
        worst, unit = along(positions), slope.direction.flat[positions[0]]
        return (
            f"The worst found is {element(positions[0], shape)}: the derivative rules give "
            f"{worst.claimed / unit + 0:.8g}, finite differences {worst.measured / unit + 0:.8g}"
        )


def is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _length(x: Any) -> float:
    """Unlike NumPy's norm, this neither overflows nor underflows."""
    return float(norm(np.ravel(x), check_finite=False))
