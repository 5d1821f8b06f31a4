"""Compares compiled results with eager ones."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from stagejit.errors import VerificationError
from stagejit.verification.hooks import FirstNan, Jitter
from stagejit.verification.report import PERTURBED, element, quantity
from stagejit.verification.sandbox import FLOAT32
from stagejit.verification.subject import Orders, Point, Subject, Sweep

_FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE = 1e-4, 1e-10
# The random error of each rerun, in ulps. There are several, since each rerun falls on only one side of a nearby kink.
_JITTERS = (2, 2, 4, 4, 8, 8, 8, 8)
_ROUNDING_MARGIN = 4
# If rounding can move an array by more than this fraction of its magnitude, the comparison counts as skipped.
_MOST_ROUNDING = 0.01
_PLAIN_VALUES = (int, float, complex, str, bytes, np.generic, type(None))


class Agreement:
    """Compares one sweep at one point. Only where the results differ are float64 runs made, to rule out rounding."""

    def __init__(self, subject: Subject, point: Point, sweep: Sweep, check: str) -> None:
        self._subject, self._point, self._sweep, self._check = subject, point, sweep, check
        self._jittered: list[Orders] = []

    def require(self) -> None:
        compiled = self._subject.compiled(self._point, self._sweep)
        eager = self._subject.eager(self._point, self._sweep)
        if list(compiled[0]) != list(eager[0]):
            raise self._failure(0, f"compiled code gives {list(compiled[0])}, but eager code {list(eager[0])}")
        subject, overruled = self._subject, self._subject.report.overruled
        for order, (got, expected) in enumerate(zip(compiled, eager)):
            try:
                self._compare_order(order, got, expected)
            except VerificationError:
                # If eager code may be the wrong side, finite differences decide later. They check only the full sweep.
                is_judged = subject.is_eager_fallible and order and self._sweep == Sweep(subject.report.nderivs)
                if not is_judged or (overruled is not None and order >= overruled):
                    raise
                subject.report.overruled = order
                return Agreement(subject, self._point, self._sweep, self._check).require()

    def _compare_order(self, order: int, got: dict[str, Any], expected: dict[str, Any]) -> None:
        report, is_made = self._subject.report, []
        # An absent gradient is compared too, since its absence may be the mistake.
        for name in self._subject.variables(self._point) if order else expected:
            if order:
                absent = np.zeros_like(self._point[name])
                pair = got.get(name, absent), expected.get(name, absent)
                self._refuse_nan(order, name, *pair)
            else:
                pair = got[name], expected[name]
            if order != 1 or name in self._subject.differentiable:
                is_made.append(self._compare(order, name, *pair) and report.trusts_eager(order))
        for flag in is_made:
            report.count(order, self._check, flag)

    def _failure(self, order: int, problem: str) -> Exception:
        if self._check == PERTURBED:
            problem += ". This was on perturbed inputs, so look for a value that is frozen into the trace"
        return self._subject.report.failure(order, f"{self._sweep.description}{problem}")

    def _refuse_nan(self, order: int, name: str, got: np.ndarray, expected: np.ndarray) -> None:
        for side, gradient in (("eager", expected), ("compiled", got)):
            if (is_nan := np.isnan(gradient)).any():
                problem = f"{quantity(order, name)} is NaN in {side} code at {element(is_nan.argmax(), is_nan.shape)}"
                first = FirstNan()
                self._subject.eager(self._point, self._sweep._replace(depth=order), first)
                if side == "eager" and first.found:
                    problem += (
                        f". The first NaN was made by {first.found}. If that is in a branch that np.where discards, "
                        "give the branch a safe input too, as in np.where(ok, f(np.where(ok, x, 1)), other)"
                    )
                raise self._failure(order, problem)

    def _compare(self, order: int, name: str, got: Any, expected: Any) -> bool:
        """Whether the comparison could be made. Raises if it shows a mistake."""
        what = quantity(order, name)
        if _kind(got) != _kind(expected):
            raise self._failure(order, f"{what} is {_kind(got)} in compiled code, but {_kind(expected)} eagerly")
        if not isinstance(expected, np.ndarray):
            if isinstance(expected, _PLAIN_VALUES) and repr(got) != repr(expected):
                raise self._failure(order, f"{what} is {got!r} in compiled code, but {expected!r} eagerly")
            return isinstance(expected, _PLAIN_VALUES)
        excess = _distance(got, expected) - self._tolerance(expected)
        if (excess <= 0).all():
            return True

        exact: np.ndarray = self._exact[order].get(name, np.zeros(got.shape))
        excess = np.minimum(excess, _distance(got, exact) - self._tolerance(exact.astype(got.dtype)))
        rounding = _largest(_distance(expected, exact))
        for attempt in range(len(_JITTERS) + 1):
            if excess.max() <= _ROUNDING_MARGIN * rounding:
                is_zero = _largest(exact) <= _ROUNDING_MARGIN * rounding  # the exact value's terms may cancel
                return bool(is_zero or excess.max() <= _MOST_ROUNDING * _largest(exact))
            if attempt < len(_JITTERS):
                rounding = max(rounding, _largest(_distance(self._jitter(attempt)[order].get(name, exact), exact)))
        worst = excess.argmax()
        raise self._failure(
            order,
            f"{what} differs from eager. The worst is {element(worst, got.shape)}: compiled {got.flat[worst]!s}, "
            f"eager {expected.flat[worst]!s}, float64 {exact.flat[worst]!s}",
        )

    def _tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        if expected.dtype.kind != "f" or not expected.size:
            return 0.0
        size = np.where(np.isfinite(expected), abs(expected), 0).astype(float)
        is_coarse = self._subject.uses_float32 or expected.dtype == FLOAT32
        relative = _FLOAT32_TOLERANCE if is_coarse else _FLOAT64_TOLERANCE
        return relative * (size + size.mean()) + 16 * float(np.finfo(expected.dtype).smallest_subnormal)

    @cached_property
    def _exact(self) -> Orders:
        return self._subject.eager(self._point, self._sweep, wide=True)

    def _jitter(self, attempt: int) -> Orders:
        if attempt == len(self._jittered):
            ulp = float(np.finfo(FLOAT32 if self._subject.uses_float32 else float).eps)
            jitter = Jitter(_JITTERS[attempt] * ulp, self._subject.rng(f"jitter {attempt}"))
            self._jittered.append(self._subject.eager(self._point, self._sweep, jitter, wide=True))
        return self._jittered[attempt]


def _kind(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"


def _distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Zero between equal infinities or two NaNs, and infinite between a NaN and a number."""
    gap = abs(x.astype(float) - y.astype(float))
    if x.dtype.kind != "f":
        gap = np.maximum(gap, 1)  # large integers may be equal as floats
    return np.where((x == y) | ((x != x) & (y != y)), 0, np.where(np.isnan(gap), np.inf, gap))


def _largest(x: np.ndarray) -> float:
    return float(np.max(abs(x.astype(float)), where=np.isfinite(x), initial=0))
