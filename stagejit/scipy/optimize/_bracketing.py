"""The root of a function of one variable, by Brent's method (Algorithms for Minimization without Derivatives, 1973)."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.tensor import Tensor
from stagejit.func import while_loop
from stagejit.modes import errstate
from stagejit.scipy._solving import Report, as_real_tensor, delivered_like_scipy, nan_unless, or_raise, with_arguments
from stagejit.tracing.implicit import searching, with_implicit_derivatives

_LEAST_RTOL = 4 * float(np.finfo(np.float64).eps)


class _Point(NamedTuple):
    x: Any
    f: Any


class _Search(NamedTuple):
    best: _Point
    other: _Point  # the end of the bracket at which the function has the other sign
    previous: _Point
    step: Any
    step_before: Any
    iterations: Any


def _chosen(condition: Any, first: _Point, second: _Point) -> _Point:
    return _Point(*(np.where(condition, x, y) for x, y in zip(first, second)))


def _with_best_first(search: _Search) -> _Search:
    best, other, swaps = search.best, search.other, abs(search.other.f) < abs(search.best.f)
    previous = _chosen(swaps, best, search.previous)
    return search._replace(best=_chosen(swaps, other, best), other=_chosen(swaps, best, other), previous=previous)


def _interpolated_step(search: _Search) -> Any:
    """To where the secant is zero or, with three distinct points, the parabola that gives `x` as a function of `f`."""
    best, other, previous = search[:3]
    with errstate(all="ignore"):  # a step that isn't finite is turned down
        slope = (previous.x - best.x) / (previous.f - best.f)
        bend = ((other.x - previous.x) / (other.f - previous.f) - slope) / (other.f - best.f)
        return -best.f * np.where(previous.x == other.x, slope, slope - previous.f * bend)


def _next_search(f: Callable[[Any], Any], search: _Search, tolerance: Any) -> _Search:
    best, other, previous = search[:3]
    half, guess = (other.x - best.x) / 2, _interpolated_step(search)
    # Interpolation must stay well inside the bracket, and at least halve the step every second time.
    is_inside = (np.sign(guess) == np.sign(half)) & (2 * abs(guess) < 3 * abs(half) - tolerance)
    is_quick = (2 * abs(guess) < abs(search.step_before)) & (abs(search.step_before) > tolerance)
    interpolates = is_inside & is_quick & (abs(best.f) < abs(previous.f))
    step, step_before = np.where(interpolates, guess, half), np.where(interpolates, search.step, half)
    x = best.x + np.where(abs(step) > tolerance, step, np.copysign(tolerance, half))
    new = _Point(x, f(x))
    crosses = np.sign(new.f) != np.sign(best.f)
    step, step_before = (np.where(crosses, x - best.x, each) for each in (step, step_before))
    return _with_best_first(_Search(new, _chosen(crosses, best, other), best, step, step_before, search.iterations + 1))


def brentq(
    f: Callable[..., Any],
    a: Any,
    b: Any,
    args: Any = (),
    xtol: float = 2e-12,
    rtol: float = _LEAST_RTOL,
    maxiter: int = 100,
    full_output: bool = False,
    disp: bool = True,
) -> Any:
    """A root of `f` between `a` and `b`, where its signs differ. For many at once, use `sj.func.vmap`."""
    if xtol <= 0 or rtol < _LEAST_RTOL or operator.index(maxiter) < 0:
        raise ValueError(f"xtol must be positive, rtol at least {_LEAST_RTOL:g}, and maxiter not negative")
    ends, function = [as_real_tensor(x) for x in (a, b)], with_arguments(f, args)
    if any(x.size != 1 for x in ends):
        raise TypeError("the ends of the bracket must be single numbers; for many roots, use sj.func.vmap")
    dtype = np.result_type(*(x.dtype for x in ends))

    def residual(x: Tensor) -> Tensor:
        return as_real_tensor(function(x.copy()), dtype).reshape(())

    def checked_residual(x: Tensor) -> Tensor:
        value = residual(x)
        return or_raise(value, ~np.isnan(value), "nan")

    def tolerance(search: _Search) -> Any:
        return (xtol + max(rtol, 4 * float(np.finfo(dtype).eps)) * abs(search.best.x)) / 2

    def has_converged(search: _Search) -> Any:
        return (search.best.f == 0) | (abs(search.other.x - search.best.x) / 2 < tolerance(search))

    with searching():
        left, right = (_Point(x, checked_residual(x)) for x in (end.astype(dtype).reshape(()) for end in ends))
        right = right._replace(x=or_raise(right.x, np.sign(left.f) * np.sign(right.f) <= 0, "bracket"))
        last = while_loop(
            lambda search: ~has_converged(search) & (search.iterations < maxiter),
            lambda search: _next_search(checked_residual, search, tolerance(search)),
            _with_best_first(_Search(right, left, left, right.x - left.x, right.x - left.x, 0)),
        )
        converged = has_converged(last)
        found = or_raise(last.best.x, converged, "convergence") if disp else last.best.x
    found = with_implicit_derivatives("brentq", lambda x: nan_unless(converged, residual(x)), found)
    counts = converged, np.where(converged, 0, -2), last.iterations, last.iterations + 2
    found, converged, status, iterations, calls = delivered_like_scipy((found, *counts), a, b, args)
    if not full_output:
        return found
    fields = {"root": found, "converged": converged, "iterations": iterations, "function_calls": calls}
    return found, _RootReport({0: "converged", -2: "convergence error"}, status=status, method="brentq", **fields)


class _RootReport(Report):
    @property
    def flag(self) -> str:
        return self["message"]
