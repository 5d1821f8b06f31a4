"""`checked`, by which a solver raises an error that depends on data, in compiled code too."""

from typing import Any

import numpy as np

from stagejit.ir.graph import Value
from stagejit.ir.primitive import Example
from stagejit.ir.types import BOOL, Type, broadcast_shapes
from stagejit.ops.elementwise import elementwise

# By the name that a graph and a file hold.
FAILURES: dict[str, tuple[type[Exception], str]] = {
    "bracket": (ValueError, "f(a) and f(b) must have different signs"),
    "nan": (ValueError, "The function value is NaN; solver cannot continue."),
    "convergence": (RuntimeError, "Failed to converge within maxiter iterations."),
    "quadrature": (RuntimeError, "The integral didn't reach its tolerance within `limit` subintervals."),
    "times": (ValueError, "The times must be sorted in the direction of integration, and lie within its span."),
}


def _checked_type(x: Value, holds: Value, failure: str) -> Type:
    if holds.dtype != BOOL:
        raise TypeError("a check takes a boolean")
    return Type(x.dtype, broadcast_shapes(x.shape, holds.shape))


def _evaluate(x: Any, holds: Any, failure: str) -> np.ndarray:
    if not np.all(holds):
        kind, message = FAILURES[failure]
        raise kind(message)
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, holds.shape))


# Its first operand, unless the second is false anywhere.
checked = elementwise(
    "checked",
    _evaluate,
    lambda ap, g, _out, _x, _holds, failure: g,
    None,
    body=lambda b, x, holds, failure: b("require", x, holds, dtype=x.dtype),
    infer=_checked_type,
    examples=(Example(((3, 5), np.ones(5, bool)), {"failure": "bracket"}),),
)
