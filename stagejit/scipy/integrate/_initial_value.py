"""`solve_ivp` and `odeint`."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import scipy.integrate

from stagejit.eager.dynamic import current
from stagejit.eager.interception import is_intercepted
from stagejit.eager.tensor import Tensor
from stagejit.errors import TracingError, UnsupportedError
from stagejit.func import scan, while_loop
from stagejit.scipy._solving import Report, as_real_tensor, delivered_like_scipy, nan_unless, or_raise, refuse_given
from stagejit.scipy.integrate._runge_kutta import State, Stepper, solution_at

_TABLEAUX = {"RK45": scipy.integrate.RK45, "RK23": scipy.integrate.RK23}
_MESSAGES = {
    0: "The solver successfully reached the end of the integration interval.",
    -1: "Required step size is less than spacing between numbers.",
}
_ODEINT_TOLERANCE = 1.49012e-8
_SHORT_STEP = 1e-3


def _started(
    fun: Callable[[Any, Any], Any],
    start: Tensor,
    end: Tensor,
    y0: Any,
    method: str = "RK45",
    rtol: Any = 1e-3,
    atol: Any = 1e-6,
    max_step: Any = np.inf,
    first_step: Any = None,
) -> tuple[Stepper, State]:
    y = as_real_tensor(y0)
    if y.ndim != 1 or y.shape[0] == 0:
        raise ValueError("`y0` must be 1-dimensional, and not empty.")
    if not max_step > 0 or not (first_step is None or first_step > 0):
        raise ValueError("`max_step` and `first_step` must be positive.")
    if np.any(atol < np.zeros(())) or np.shape(atol) not in ((), y.shape):
        raise ValueError("`atol` must not be negative, and must be a number or have the shape of `y0`.")

    def function(t: Tensor, y: Tensor) -> Any:
        slope = as_real_tensor(fun(t.astype(y.dtype), y.copy()), y.dtype)
        if slope.size not in (1, y.size):
            raise ValueError(f"the function gives shape {current(slope.shape)} for a state of shape {current(y.shape)}")
        return np.broadcast_to(slope.ravel(), y.shape)

    rtol, atol = (as_real_tensor(x, y.dtype).detach() for x in (rtol, atol))
    rtol = np.maximum(rtol, float(np.finfo(y.dtype).eps) * (100 if y.dtype == np.float64 else 1))
    stepper = Stepper(function, _TABLEAUX[method], end, np.where(end < start, -1.0, 1.0), rtol, atol, max_step)
    return stepper, stepper.first_state(start, y, first_step)


def _at_times(stepper: Stepper, first: State, times: Any, most_tries: int = 0) -> tuple[State, Tensor]:
    """The last state, and a row of the solution for each time. The rows after a failure are NaN."""
    points = np.concatenate([first.t[None], times, stepper.end[None]])
    times = or_raise(times, np.all(stepper.direction * np.diff(points) >= 0), "times")

    # A step of length 0 would give no polynomial, and so no derivatives by the time.
    is_empty, short = stepper.end == first.t, _SHORT_STEP * np.maximum(abs(first.t.detach()) * _SHORT_STEP, 1)
    stepper = replace(stepper, end=stepper.end + is_empty * short)
    first = first._replace(size=np.where(is_empty, short, first.size))

    def advance(state: State, time: Tensor) -> tuple[State, Tensor]:
        def goes_on(now: State) -> Any:
            return stepper.is_before(now, time) & (now.tries < state.tries + most_tries if most_tries else True)

        last = while_loop(goes_on, stepper.tried, state)
        is_reached = stepper.direction * (time - last.t) <= 0
        return last._replace(has_failed=~is_reached), nan_unless(is_reached, solution_at(last, time))

    return scan(advance, first, times)


class _Ends:
    """The first and the last of `t` or `y` at the solver's own steps, whose number a graph can't know."""

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if self._ends.ndim == 2 and len(parts) == 1 and parts[0] is not Ellipsis:
            return _Ends(self._ends[index])
        if not (isinstance(parts[-1], int | np.integer) and parts[-1] in (0, -1)):
            self._refuse()
        return self._ends[index]

    def _refuse(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise TracingError(
            "in a compiled function or under vmap, solve_ivp can't return each of its steps. Pass t_eval, or take only "
            "the last one, as in sol.y[:, -1]."
        )

    __array__ = __array_ufunc__ = __array_function__ = __len__ = __iter__ = __getattr__ = _refuse


def _each_step(stepper: Stepper, state: State) -> tuple[State, Any, Any]:
    steps = [state]
    while stepper.is_before(state, stepper.end):
        state = stepper.tried(state)
        steps += [] if state.was_rejected else [state]
    return state, np.stack([x.t for x in steps]), np.stack([x.y for x in steps], 1)


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: str = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    **options: Any,
) -> Report:
    """Solves `dy/dt = fun(t, y, *args)` by "RK45" or "RK23", with `rtol`, `atol`, `max_step` and `first_step`."""
    refuse_given("solve_ivp", dense_output=dense_output, events=events)
    if method not in _TABLEAUX:
        raise UnsupportedError(f"solve_ivp supports the methods 'RK45' and 'RK23', not {method!r}")
    if unknown := options.keys() - {"rtol", "atol", "max_step", "first_step"}:
        raise UnsupportedError(f"solve_ivp doesn't support the option {min(unknown)!r}")
    start, end = (as_real_tensor(x, np.float64).reshape(()) for x in t_span)
    extra = () if args is None else tuple(args)
    stepper, first = _started(
        lambda t, y: fun(t, y[:, None] if vectorized else y, *extra), start, end, y0, method, **options
    )
    t: Any
    y: Any
    if t_eval is not None:
        if (t := as_real_tensor(t_eval, np.float64)).ndim != 1:
            raise ValueError("`t_eval` must be 1-dimensional.")
        last, rows = _at_times(stepper, first, t)
        y = rows.T
    elif is_intercepted():
        last = while_loop(lambda state: stepper.is_before(state, end), stepper.tried, first)
        t, y = np.stack([start, last.t]), np.stack([first.y, last.y], 1)
    else:
        last, t, y = _each_step(stepper, first)
    calls = 1 + (options.get("first_step") is None) + last.tries * stepper.tableau.n_stages
    results = t, y, ~last.has_failed, np.where(last.has_failed, -1, 0), calls
    t, y, success, status, calls = delivered_like_scipy(results, t_span, y0, t_eval, args)
    if t_eval is None and isinstance(y, Tensor) and is_intercepted():
        t, y = _Ends(t), _Ends(y)
    absent = dict.fromkeys(("sol", "t_events", "y_events"))
    return Report(_MESSAGES, t=t, y=y, success=success, status=status, nfev=calls, njev=0, nlu=0, **absent)


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    args: tuple[Any, ...] = (),
    Dfun: Any = None,
    col_deriv: int = 0,
    full_output: int = 0,
    ml: Any = None,
    mu: Any = None,
    rtol: Any = None,
    atol: Any = None,
    tcrit: Any = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    hmin: float = 0.0,
    ixpr: int = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: int = 0,
    tfirst: bool = False,
) -> Any:
    """The solution of `dy/dt = func(y, t, *args)` at each time, by "RK45". It is slow on stiff equations."""
    refuse_given("odeint", Dfun=Dfun, col_deriv=col_deriv, full_output=full_output, tcrit=tcrit is not None, hmin=hmin)
    refuse_given("odeint", ml=ml is not None, mu=mu is not None, ixpr=ixpr, mxhnil=mxhnil, printmessg=printmessg)
    refuse_given("odeint", mxordn=mxordn != 12, mxords=mxords != 5)
    if not isinstance(args, tuple):
        raise TypeError("Extra arguments must be in a tuple.")
    if (times := np.atleast_1d(as_real_tensor(t, np.float64))).ndim != 1 or times.shape[0] == 0:
        raise ValueError("The times must be a sequence that isn't empty.")
    rtol, atol = (_ODEINT_TOLERANCE if x is None else x for x in (rtol, atol))

    def fun(t: Tensor, y: Tensor) -> Any:
        return func(t, y, *args) if tfirst else func(y, t, *args)

    state = np.atleast_1d(as_real_tensor(y0))
    stepper, first = _started(fun, times[0], times[-1], state, "RK45", rtol, atol, hmax or np.inf, abs(h0) or None)
    last, rows = _at_times(stepper, first, times, mxstep)
    if not is_intercepted() and last.has_failed:
        warnings.warn(
            "The steps became too small or too many; the later rows are NaN.", scipy.integrate.ODEintWarning, 2
        )
    return delivered_like_scipy([rows], y0, t, args)[0]
