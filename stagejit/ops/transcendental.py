"""Roots, powers, and the exponential and trigonometric functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from stagejit.ir.primitive import Apply, Primitive
from stagejit.ir.scalar import BodyBuilder, Scalar
from stagejit.ops.arithmetic import add, and_, div, equal, mul, neg, sub, where
from stagejit.ops.elementwise import elementwise

_POSITIVE, _INSIDE_UNIT = (0.3, 3.0), (-0.8, 0.8)


def _costly(name: str, evaluate: Callable[..., Any], *rules: Callable[..., Any], **fields: Any) -> Primitive:
    return elementwise(name, evaluate, *rules, cost=20, **fields)


def _one_plus_square(ap: Apply, x: Any) -> Any:
    return ap(add, ap(mul, x, x), 1)


def _one_minus_square(ap: Apply, x: Any) -> Any:
    return ap(sub, 1, ap(mul, x, x))


def _one_minus_square_near_one(ap: Apply, x: Any) -> Any:
    return ap(mul, ap(sub, 1, x), ap(add, x, 1))


def _evaluate_sigmoid(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """SciPy's own formula, which on all but small arrays NumPy's vector code runs several times as fast."""
    if x.size < 1024 or x.dtype.kind != "f":
        return scipy.special.expit(x, out=out)
    with np.errstate(over="ignore", under="ignore"):
        out = np.negative(x, out=out)
        return np.divide(1, np.add(np.exp(out, out=out), 1, out=out), out=out)


sqrt: Primitive = elementwise(
    "sqrt", np.sqrt, lambda ap, g, out, _x: ap(div, g, ap(mul, out, 2)), domain=_POSITIVE, cost=6
)
cbrt = _costly("cbrt", np.cbrt, lambda ap, g, out, _x: ap(div, g, ap(mul, ap(mul, out, out), 3)), domain=_POSITIVE)
hypot = _costly(
    "hypot",
    np.hypot,
    lambda ap, g, out, x, _y: ap(mul, g, ap(div, x, out)),
    lambda ap, g, out, _x, y: ap(mul, g, ap(div, y, out)),
)

exp = _costly("exp", np.exp, lambda ap, g, out, _x: ap(mul, g, out))
exp2 = _costly("exp2", np.exp2, lambda ap, g, out, _x: ap(mul, g, ap(mul, out, math.log(2))))
expm1 = _costly("expm1", np.expm1, lambda ap, g, _out, x: ap(mul, g, ap(exp, x)))
log = _costly("log", np.log, lambda ap, g, _out, x: ap(div, g, x), domain=_POSITIVE)
log2 = _costly("log2", np.log2, lambda ap, g, _out, x: ap(div, g, ap(mul, x, math.log(2))), domain=_POSITIVE)
log10 = _costly("log10", np.log10, lambda ap, g, _out, x: ap(div, g, ap(mul, x, math.log(10))), domain=_POSITIVE)
log1p = _costly("log1p", np.log1p, lambda ap, g, _out, x: ap(div, g, ap(add, x, 1)), domain=_POSITIVE)

tanh = _costly("tanh", np.tanh, lambda ap, g, out, _x: ap(mul, g, _one_minus_square(ap, out)))
sigmoid = _costly(
    "sigmoid", _evaluate_sigmoid, lambda ap, g, out, _x: ap(mul, g, ap(mul, out, ap(sub, 1, out))), takes_out=True
)
erf = _costly(
    "erf",
    scipy.special.erf,
    lambda ap, g, _out, x: ap(mul, g, ap(mul, ap(exp, ap(neg, ap(mul, x, x))), 2 / math.sqrt(math.pi))),
)
sinh: Primitive = _costly("sinh", np.sinh, lambda ap, g, _out, x: ap(mul, g, ap(cosh, x)))
cosh: Primitive = _costly("cosh", np.cosh, lambda ap, g, _out, x: ap(mul, g, ap(sinh, x)))
asinh = _costly("asinh", np.arcsinh, lambda ap, g, _out, x: ap(div, g, ap(hypot, x, 1)))
acosh = _costly(
    "acosh",
    np.arccosh,
    lambda ap, g, _out, x: ap(div, g, ap(mul, ap(sqrt, ap(sub, x, 1)), ap(sqrt, ap(add, x, 1)))),
    domain=(1.3, 3.0),
)
atanh = _costly(
    "atanh", np.arctanh, lambda ap, g, _out, x: ap(div, g, _one_minus_square_near_one(ap, x)), domain=_INSIDE_UNIT
)

sin: Primitive = _costly("sin", np.sin, lambda ap, g, _out, x: ap(mul, g, ap(cos, x)))
cos: Primitive = _costly("cos", np.cos, lambda ap, g, _out, x: ap(neg, ap(mul, g, ap(sin, x))))
tan = _costly("tan", np.tan, lambda ap, g, out, _x: ap(mul, g, _one_plus_square(ap, out)), domain=_INSIDE_UNIT)


def _asin_rule(ap: Apply, g: Any, _out: Any, x: Any) -> Any:
    return ap(div, g, ap(sqrt, _one_minus_square_near_one(ap, x)))


def _over_radius_squared(ap: Apply, side: Any, y: Any, x: Any) -> Any:
    radius = ap(hypot, y, x)  # the sum of the squares would overflow or underflow first
    return ap(div, ap(div, side, radius), radius)


asin = _costly("asin", np.arcsin, _asin_rule, domain=_INSIDE_UNIT)
acos = _costly("acos", np.arccos, lambda ap, g, _out, x: ap(neg, _asin_rule(ap, g, _out, x)), domain=_INSIDE_UNIT)
atan = _costly("atan", np.arctan, lambda ap, g, _out, x: ap(div, g, _one_plus_square(ap, x)))
atan2 = _costly(
    "atan2",
    np.arctan2,
    lambda ap, g, _out, y, x: ap(mul, g, _over_radius_squared(ap, x, y, x)),
    lambda ap, g, _out, y, x: ap(neg, ap(mul, g, _over_radius_squared(ap, y, y, x))),
)

# The sigmoid, with a derivative that stays accurate where it rounds to 1, at the price of a second evaluation.
_softplus_slope: Primitive = _costly(
    "softplus_slope",
    lambda x: scipy.special.expit(x),
    lambda ap, g, out, x: ap(mul, g, ap(mul, out, ap(_softplus_slope, ap(neg, x)))),
    body=lambda b, x: b("sigmoid", x),
)

# A primitive of its own, since the stable formula's kinks would spoil the derivatives where x equals y.
logaddexp = elementwise(
    "logaddexp",
    np.logaddexp,
    lambda ap, g, _out, x, y: ap(mul, g, ap(_softplus_slope, ap(sub, x, y))),
    lambda ap, g, _out, x, y: ap(mul, g, ap(_softplus_slope, ap(sub, y, x))),
    body=lambda b, x, y: b(
        "add",
        b("maximum", x, y),
        b("log1p", b("exp", b("select", b("eq", x, y), 0, b("neg", b("abs", b("sub", x, y)))))),
    ),
    cost=45,
)


def _power_base_rule(ap: Apply, g: Any, _out: Any, x: Any, y: Any) -> Any:
    # Only 0 ** 0 is guarded: guarding every zero exponent would spoil the mixed second derivative.
    lowered = ap(where, ap(and_, ap(equal, x, 0), ap(equal, y, 0)), 0, ap(sub, y, 1))
    return ap(mul, g, ap(mul, y, ap(power, x, lowered)))


def _power_exponent_rule(ap: Apply, g: Any, out: Any, x: Any, _y: Any) -> Any:
    return ap(mul, g, ap(mul, out, ap(log, ap(where, ap(equal, x, 0), 1, x))))


def _power_body(b: BodyBuilder, x: Scalar, y: Scalar) -> Scalar:
    if x.dtype.kind == "f":
        return b("pow", x, y)
    y = b("require", y, b("le", 0, y), dtype=y.dtype)
    result = b.literal(1, x.dtype)
    for bit in range(8 * x.dtype.itemsize):
        is_set = b("ne", b("and", b("shift_right", y, bit), 1), 0)
        result, x = b("select", is_set, b("mul", result, x), result), b("mul", x, x)
    return result


power: Primitive = elementwise(
    "pow", np.power, _power_base_rule, _power_exponent_rule, body=_power_body, domain=_POSITIVE, cost=60
)
