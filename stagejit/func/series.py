"""`jet`: many derivatives along one path, by Taylor mode."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.eager.handle import read
from stagejit.eager.tape import Var
from stagejit.eager.tensor import wrap
from stagejit.func.conventions import delivered
from stagejit.func.linearised import Linearised


def _order_of(primals: Any, series: Any) -> int:
    usage = "as in jet(f, (x,), ((x1, x2, x3),))"
    if not isinstance(primals, tuple | list):
        raise TypeError(f"the primals of jet must be a tuple of arguments, {usage}")
    if not isinstance(series, tuple | list) or not all(isinstance(terms, tuple | list) for terms in series):
        raise TypeError(
            f"the series of jet must be a tuple that has a tuple or a list of terms for each primal, {usage}"
        )
    if len(series) != len(primals) or not primals:
        raise ValueError(f"jet needs one series for each primal, but has {len(series)} for {len(primals)}, {usage}")
    if len(lengths := set(map(len, series))) > 1:
        raise ValueError(f"every series of jet must have the same number of terms, not {list(map(len, series))}")
    return lengths.pop()


def _factorials(order: int, arrays: Sequence[Var]) -> list[float]:
    """The factors between derivatives and Taylor coefficients. One that overflowed would give inf or NaN silently."""
    for dtype in {x.dtype for x in arrays}:
        if math.factorial(order) > float(np.finfo(dtype).max):
            raise ValueError(
                f"jet can't give derivatives of order {order} in {dtype}, which can't hold the factorial of {order}. "
                "Pass factorial_scaled=False to work with Taylor coefficients."
            )
    return [float(math.factorial(k)) for k in range(1, order + 1)]


def _scaled(terms: Sequence[Var], factor: float) -> Sequence[Var]:
    return terms if factor == 1 else [read(wrap(x) * factor) for x in terms]


def jet(fun: Callable[..., Any], primals: Any, series: Any, factorial_scaled: bool = True) -> tuple[Any, Any]:
    """Gives `fun(*primals)` and its derivatives along a path through the primals. The work is polynomial in the order.

    `series` has, for each primal, the path's first, second and further derivatives, each nested as the primal is. The
    second result is nested as the first, with a list of equally many derivatives in place of each array. With
    `factorial_scaled=False`, both hold Taylor coefficients instead: the k-th derivative divided by k factorial.
    """
    if not callable(fun):
        raise TypeError(f"jet takes a function, not {type(fun).__name__}")
    order = _order_of(primals, series)
    run = Linearised(lambda given: fun(*given), tuple(primals))
    factors = _factorials(order, run.inputs.vars + run.outputs.vars) if factorial_scaled else [1.0] * order
    given = [
        _scaled(run.inputs.matched(terms, f"term {k} of series"), 1 / factor)
        for k, (terms, factor) in enumerate(zip(zip(*series), factors))
    ]
    found = [_scaled(run.outputs.completed(terms), factor) for terms, factor in zip(run.push_series(given), factors)]
    by_output = [[wrap(terms[at]) for terms in found] for at in range(len(run.outputs.vars))]
    return delivered((run.value(), run.outputs.nested(by_output)), (primals, series), (primals, series))
