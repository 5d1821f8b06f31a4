"""The root of a system of equations, by Powell's dogleg method on exact Jacobians."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.interception import is_intercepted
from stagejit.eager.tensor import Tensor
from stagejit.errors import UnsupportedError
from stagejit.func import jacrev, while_loop
from stagejit.modes import errstate
from stagejit.scipy._solving import (
    Report,
    as_real_tensor,
    delivered_like_scipy,
    nan_unless,
    or_raise,
    refuse_given,
    with_arguments,
)
from stagejit.tracing.implicit import searching, with_implicit_derivatives

_SEARCHING, _CONVERGED, _TOO_MANY_CALLS, _NO_PROGRESS = 0, 1, 2, 5  # as in MINPACK
_MESSAGES = {
    _CONVERGED: "The solution converged.",
    _TOO_MANY_CALLS: "The number of calls to function has reached maxfev.",
    _NO_PROGRESS: "The iteration is not making good progress.",
}
_XTOL, _FACTOR = 1.49012e-8, 100.0


class _Search(NamedTuple):
    x: Any
    residual: Any
    radius: Any  # of the region in which the linear model is trusted
    calls: Any
    status: Any


def _length(vector: Any) -> Any:
    return np.sqrt((vector * vector).sum())


def _dogleg(newton: Any, jacobian: Any, residual: Any, radius: Any) -> Any:
    """Where a path leaves the region. It goes down the model's slope to the lowest point, and then on to Newton's."""
    slope = residual @ jacobian
    lowest = -slope * (_length(slope) / _length(jacobian @ slope)) ** 2
    rest = newton - lowest
    along, spare = lowest @ rest, radius**2 - lowest @ lowest
    on_second_leg = lowest + rest * spare / (along + np.sqrt(along**2 + (rest @ rest) * spare))
    outside = np.where((spare > 0) & np.isfinite(along), on_second_leg, -slope * (radius / _length(slope)))
    return np.where(_length(newton) <= radius, newton, outside)


def _next_search(
    function: Callable[[Any], Any],
    jacobian_at: Callable[[Any], Any],
    search: _Search,
    xtol: float,
    floor: Any,
    most_calls: int,
) -> _Search:
    x, residual, radius = search[:3]
    jacobian, limits = jacobian_at(x), np.finfo(x.dtype)
    with errstate(all="ignore"):  # a step that isn't finite is turned down
        # A shift below the rounding error of each row keeps a singular Jacobian from raising.
        shift = float(limits.eps) * math.e * abs(jacobian).max(1) + limits.tiny**0.25 * ~jacobian.any(1)
        newton = -np.linalg.solve(jacobian + np.eye(x.shape[0], dtype=x.dtype) * shift, residual)
        step = _dogleg(newton, jacobian, residual, radius)
        trial = function(x + step)
        before, after, expected = (_length(each) for each in (residual, trial, residual + jacobian @ step))
        is_small = (_length(newton) <= xtol * (_length(x) + floor)) & (expected <= before / 2)
        quality = (1 - (after / before) ** 2) / (1 - (expected / before) ** 2)
    is_taken = (after < before) | (is_small & np.isfinite(after))
    size = np.where(np.isfinite(_length(step)), _length(step), 0)
    radius = np.where(quality > 0.75, np.maximum(radius, 2 * size), np.where(quality > 0.1, radius, size / 2))
    x, residual = np.where(is_taken, x + step, x), np.where(is_taken, trial, residual)
    is_stuck = ~(radius > float(limits.eps) * _length(x))
    failure = np.where(is_stuck, _NO_PROGRESS, np.where(search.calls + 1 < most_calls, _SEARCHING, _TOO_MANY_CALLS))
    return _Search(x, residual, radius, search.calls + 1, np.where(is_small | ~residual.any(), _CONVERGED, failure))


def _solve(name: str, fun: Callable[..., Any], x0: Any, args: Any, jac: Any, settings: dict[str, Any]) -> Report:
    if unknown := settings.keys() - {"xtol", "maxfev", "factor"}:
        raise UnsupportedError(f"{name} doesn't support the option {min(unknown)!r}")
    start, called = as_real_tensor(x0).flatten(), with_arguments(fun, args)
    is_paired = bool(jac) and not callable(jac)

    def as_residual(returned: Any) -> Tensor:
        if (residual := as_real_tensor(returned[0] if is_paired else returned).ravel()).shape != start.shape:
            raise TypeError(f"{name} needs as many equations as unknowns, but has {residual.size} for {start.size}")
        return residual

    def function(x: Tensor) -> Tensor:
        return as_residual(called(x.copy())).astype(start.dtype)

    def jacobian_at(x: Tensor) -> Tensor:
        if not jac:
            return jacrev(function)(x)
        given = called(x.copy())[1] if is_paired else with_arguments(jac, args)(x.copy())
        return as_real_tensor(given, start.dtype).reshape(start.shape * 2)

    with searching():
        residual = as_residual(called(start.copy()))
        start = start.astype(np.result_type(start.dtype, residual.dtype))
        xtol = settings.get("xtol", _XTOL)
        xtol = max(xtol, 4 * float(np.finfo(start.dtype).eps) if start.dtype == np.float64 else 1e-4)
        radius = settings.get("factor", _FACTOR) * np.maximum(_length(start), 1)
        # A root at 0 has no relative error. What counts as 0 scales with the start, which may be in tiny units.
        floor = xtol * np.where(start.any(), np.minimum(_length(start), 1), 1)
        most_calls = settings.get("maxfev") or 100 * (start.shape[0] + 1)
        last = while_loop(
            lambda search: search.status == _SEARCHING,
            lambda search: _next_search(function, jacobian_at, search, xtol, floor, most_calls),
            _Search(start, residual.astype(start.dtype), radius, 1, np.where(residual.any(), _SEARCHING, _CONVERGED)),
        )
    success = last.status == _CONVERGED
    found = with_implicit_derivatives(name, lambda x: nan_unless(success, function(x)), last.x)
    results = found, last.residual.detach(), success, last.status, last.calls
    return Report(
        _MESSAGES, **dict(zip(("x", "fun", "success", "status", "nfev"), delivered_like_scipy(results, x0, args)))
    )


def root(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str = "hybr",
    jac: Any = None,
    tol: float | None = None,
    callback: Any = None,
    options: dict[str, Any] | None = None,
) -> Report:
    """A root of as many equations as unknowns. If `.success` is false, the derivatives of `.x` are NaN."""
    refuse_given("root", callback=callback)
    if method.lower() != "hybr":
        raise UnsupportedError(f"root supports only the method 'hybr', not {method!r}")
    return _solve("root", fun, x0, args, jac, ({} if tol is None else {"xtol": tol}) | (options or {}))


def fsolve(
    func: Callable[..., Any],
    x0: Any,
    args: Any = (),
    fprime: Callable[..., Any] | None = None,
    full_output: bool = False,
    col_deriv: bool = False,
    xtol: float = _XTOL,
    maxfev: int = 0,
    band: Any = None,
    epsfcn: Any = None,
    factor: float = _FACTOR,
    diag: Any = None,
) -> Any:
    """As `root`, but gives only the root. If there is none, it warns or, compiled or under `vmap`, raises."""
    refuse_given("fsolve", full_output=full_output, col_deriv=col_deriv, band=band, epsfcn=epsfcn, diag=diag)
    report = _solve("fsolve", func, x0, args, fprime, {"xtol": xtol, "maxfev": maxfev, "factor": factor})
    if is_intercepted():
        return or_raise(as_real_tensor(report.x), Tensor(report.success), "convergence")
    if not report.success:
        warnings.warn(report.message, RuntimeWarning, stacklevel=2)
    return report.x
