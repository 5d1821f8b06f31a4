"""The fixed point of an iteration."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.eager.tensor import Tensor
from stagejit.func import while_loop
from stagejit.scipy._solving import as_real_tensor, delivered_like_scipy, or_raise
from stagejit.tracing.implicit import searching, with_implicit_derivatives


def _extrapolated(first: Tensor, second: Tensor, third: Tensor) -> Any:
    """Aitken's estimate of the limit of three iterates, element by element."""
    bend = third - 2 * second + first
    return np.where(bend != 0, first - (second - first) ** 2 / np.where(bend != 0, bend, 1), third)


def fixed_point(
    func: Callable[..., Any], x0: Any, args: Any = (), xtol: float = 1e-8, maxiter: int = 500, method: str = "del2"
) -> Any:
    """The `x` at which `func(x, *args)` equals `x`. Unlike "iteration", "del2" accelerates the search."""
    if method not in ("del2", "iteration"):
        raise ValueError(f"method must be 'del2' or 'iteration', not {method!r}")
    start, maxiter = as_real_tensor(x0), operator.index(maxiter)

    def iterate(x: Tensor) -> Tensor:
        return as_real_tensor(func(x.copy(), *args))

    def step(state: tuple[Tensor, Any, Any]) -> tuple[Tensor, Any, Any]:
        x, _, count = state
        new: Any = iterate(x)
        new = np.broadcast_to(_extrapolated(x, new, iterate(new)) if method == "del2" else new, x.shape).astype(x.dtype)
        return new, np.all(abs(new - x) < tolerance * np.where(x != 0, abs(x), 1)), count + 1

    with searching():
        first = iterate(start)  # as in SciPy, the function's result may widen the shape and the dtype
        start = start + np.zeros_like(first)
        tolerance = xtol if start.dtype == np.float64 else max(xtol, 8 * float(np.finfo(start.dtype).eps))
        found, converged, _ = while_loop(lambda state: ~state[1] & (state[2] < maxiter), step, (start, False, 0))
        found = or_raise(found, converged, "convergence")
    found = with_implicit_derivatives("fixed_point", lambda x: iterate(x).astype(x.dtype) - x, found)
    return delivered_like_scipy([found], x0, args)[0]
