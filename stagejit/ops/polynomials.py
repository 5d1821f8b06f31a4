"""A polynomial with fixed coefficients, as one node. However long a series is, its derivatives stay small graphs."""

from typing import Any

from stagejit.ir.primitive import Apply, Example, Primitive
from stagejit.ops.arithmetic import mul
from stagejit.ops.elementwise import elementwise
from stagejit.ops.formulas import body_of, evaluation_of, polynomial


def _type(x: Any, coefficients: tuple[float, ...]) -> Any:
    if len(coefficients) < 2:
        raise ValueError("a power series needs at least two coefficients")
    return x.type


def _rule(ap: Apply, g: Any, _out: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    slopes = tuple(power * coefficient for power, coefficient in enumerate(coefficients))[1:]
    return ap(mul, g, ap(power_series, x, coefficients=slopes) if slopes[1:] else slopes[0])


# The constant term comes first.
power_series: Primitive = elementwise(
    "power_series",
    evaluation_of(polynomial),
    _rule,
    body=body_of(polynomial),
    infer=_type,
    is_unbounded=True,
    cost=60,
    examples=(Example(((3, 5),), {"coefficients": (1.0, -0.5, 0.25)}),),
)
