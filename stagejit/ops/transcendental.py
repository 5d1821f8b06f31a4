"""Roots, powers, and the exponential and trigonometric functions.

A rule is differentiated in its turn, so its form matters beyond its value: no later order may subtract
nearly equal terms, or multiply zero by infinity, where the true derivative is an ordinary number.
"""

import math
from collections.abc import Callable
from itertools import count, takewhile
from typing import Any

import numpy as np
import scipy.special

from stagejit.ir.primitive import Example, Primitive
from stagejit.ir.scalar import BodyBuilder, Scalar
from stagejit.modes import errstate
from stagejit.ops.arithmetic import mul, where
from stagejit.ops.elementwise import elementwise, type_with_order
from stagejit.ops.formulas import body_of, evaluation_of, polynomial

_POSITIVE, _INSIDE_UNIT = (0.3, 3.0), (-0.8, 0.8)


def _costly(name: str, evaluate: Callable[..., Any], *rules: Callable[..., Any] | None, **fields: Any) -> Primitive:
    return elementwise(name, evaluate, *rules, cost=20, **fields)


def _by_formula(name: str, formula: Callable[..., Any], *rules: Callable[..., Any] | None, **fields: Any) -> Primitive:
    return elementwise(name, evaluation_of(formula), *rules, body=body_of(formula), **fields)


def _one_minus_square(x: Any) -> Any:
    return 1 - x * x


def _one_minus_square_near_one(x: Any) -> Any:
    """The product is accurate near 1, but its derivative cancels near 0."""
    product = (1 - x) * (x + 1)
    return where(abs(x) < 0.5, _one_minus_square(x), product)


def _evaluate_sigmoid(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """SciPy's own formula, which on all but small arrays NumPy's vector code runs several times as fast."""
    if x.size < 1024 or x.dtype.kind != "f":
        return scipy.special.expit(x, out=out)
    with errstate(over="ignore", under="ignore"):
        out = np.negative(x, out=out)
        return np.divide(1, np.add(np.exp(out, out=out), 1, out=out), out=out)


sqrt: Primitive = elementwise("sqrt", np.sqrt, lambda g, out, _x: g / (out * 2), domain=_POSITIVE, cost=6)
cbrt = _costly("cbrt", np.cbrt, lambda g, out, _x: g / out / (out * 3), domain=_POSITIVE)


def _direction_formula(x: Any, y: Any) -> Any:
    longer = np.maximum(abs(x), abs(y))
    x, y = (np.where(abs(side) == longer, np.sign(side), side / longer) for side in (x, y))
    return x / np.sqrt(np.maximum(x * x + y * y, 1))


def _over_radius(numerator: Any, x: Any, y: Any) -> Any:
    """For a numerator that is 0 at the origin, where the result is 0 too."""
    radius = hypot(x, y)
    return numerator / where(radius == 0, 1, radius)


def _turn(g: Any, x: Any, y: Any) -> Any:
    """`g * x / (x**2 + y**2)`, without the squares, which would overflow or underflow first."""
    return g * _over_radius(_direction(x, y), x, y)


# `x / hypot(x, y)`. The quotient rule would cancel where one side is much the longer.
_direction: Primitive = _by_formula(
    "direction",
    _direction_formula,
    lambda g, _out, x, y: _turn(g * _direction(y, x), y, x),
    lambda g, out, x, y: -_turn(g * out, y, x),
    cost=30,
)
hypot: Primitive = _costly(
    "hypot",
    np.hypot,
    lambda g, _out, x, y: g * _direction(x, y),
    lambda g, _out, x, y: g * _direction(y, x),
)

exp = _costly("exp", np.exp, lambda g, out, _x: g * out)
exp2 = _costly("exp2", np.exp2, lambda g, out, _x: g * (out * math.log(2)))
expm1 = _costly("expm1", np.expm1, lambda g, _out, x: g * exp(x))
log = _costly("log", np.log, lambda g, _out, x: g / x, domain=_POSITIVE)
log2 = _costly("log2", np.log2, lambda g, _out, x: g * (1 / math.log(2)) / x, domain=_POSITIVE)
log10 = _costly("log10", np.log10, lambda g, _out, x: g * (1 / math.log(10)) / x, domain=_POSITIVE)
log1p = _costly("log1p", np.log1p, lambda g, _out, x: g / (x + 1), domain=_POSITIVE)

tanh = _costly("tanh", np.tanh, lambda g, out, _x: g * _one_minus_square(out))
sigmoid = _costly("sigmoid", _evaluate_sigmoid, lambda g, out, _x: g * (out * (1 - out)), takes_out=True)


def _bell(g: Any, x: Any, height: float) -> Any:
    x = where(abs(x) > 30, 30, x)  # the bell is 0 here, and later orders multiply it by powers of x
    return g * (exp(-(x * x)) * height)


erf = _costly("erf", scipy.special.erf, lambda g, _out, x: _bell(g, x, 2 / math.sqrt(math.pi)))
erfc = _costly("erfc", scipy.special.erfc, lambda g, _out, x: _bell(g, x, -2 / math.sqrt(math.pi)))
sinh: Primitive = _costly("sinh", np.sinh, lambda g, _out, x: g * cosh(x))
cosh: Primitive = _costly("cosh", np.cosh, lambda g, _out, x: g * sinh(x))
asinh = _costly("asinh", np.arcsinh, lambda g, _out, x: g / hypot(x, 1))
acosh = _costly(
    "acosh",
    np.arccosh,
    lambda g, _out, x: g / sqrt(x - 1) / sqrt(x + 1),
    domain=(1.3, 3.0),
)
atanh = _costly("atanh", np.arctanh, lambda g, _out, x: g / _one_minus_square_near_one(x), domain=_INSIDE_UNIT)

sin: Primitive = _costly("sin", np.sin, lambda g, _out, x: g * cos(x))
cos: Primitive = _costly("cos", np.cos, lambda g, _out, x: -(g * sin(x)))
tan = _costly("tan", np.tan, lambda g, out, _x: g * (out * out + 1), domain=_INSIDE_UNIT)


def _asin_rule(g: Any, _out: Any, x: Any) -> Any:
    return g / sqrt(_one_minus_square_near_one(x))


def _atan_rule(g: Any, _out: Any, x: Any) -> Any:
    radius = hypot(x, 1)  # with `1 + x * x`, later orders would underflow long before their results do
    return g / radius / radius


asin = _costly("asin", np.arcsin, _asin_rule, domain=_INSIDE_UNIT)
acos = _costly("acos", np.arccos, lambda g, _out, x: -_asin_rule(g, _out, x), domain=_INSIDE_UNIT)
atan = _costly("atan", np.arctan, _atan_rule)
atan2 = _costly(
    "atan2",
    np.arctan2,
    lambda g, _out, y, x: _turn(g, x, y),
    lambda g, _out, y, x: -_turn(g, y, x),
)


def _sinc_formula(x: Any, order: int) -> Any:
    """Taylor's series near 0. Further out, where it is stable, the recurrence from `x * sinc(x) = sin(x)`."""
    if not order:
        return np.where(x == 0, 1, np.sin(x) / x)
    reach, odd = 1 + 0.4 * order, order % 2
    powers = takewhile(lambda j: reach**j / math.factorial(j) > 1e-18, count(odd, 2))
    # In units of `reach`, the coefficients stay within the range of float32.
    weights = [(-1) ** ((j + order) // 2) * reach**j / math.factorial(j) / (j + order + 1) for j in powers]
    scaled = x / reach
    near, far = polynomial(scaled * scaled, weights), np.sin(x) / x
    for n in range(1, order + 1):
        wave = np.cos(x) if n % 2 else np.sin(x)
        far = ((wave if n % 4 < 2 else -wave) - n * far) / x
    return np.where(abs(x) < reach, near * scaled if odd else near, far)


# A derivative of `sin(x) / x`.
sinc: Primitive = _by_formula(
    "sinc",
    _sinc_formula,
    lambda ap, g, _out, x, order: ap(mul, g, ap(sinc, x, order=order + 1)),
    infer=type_with_order,
    cost=60,
    examples=(Example(((3, 5),), {"order": 0}, -4.0, 4.0),),
)

# The sigmoid, with a derivative that stays accurate where it rounds to 1, at the price of a second evaluation.
_softplus_slope: Primitive = _costly(
    "softplus_slope",
    lambda x: scipy.special.expit(x),
    lambda g, out, x: g * (out * _softplus_slope(-x)),
    body=lambda b, x: b("sigmoid", x),
)

# `x - y`, but equal infinities are a tie like any other.
gap = _by_formula(
    "gap",
    lambda x, y: np.where(x == y, 0, x - y),
    lambda g, _out, _x, _y: g,
    lambda g, _out, _x, _y: -g,
    cost=3,
)

# A primitive of its own, since the stable formula's kinks would spoil the derivatives where x equals y.
logaddexp = elementwise(
    "logaddexp",
    np.logaddexp,
    lambda g, _out, x, y: g * _softplus_slope(gap(x, y)),
    lambda g, _out, x, y: g * _softplus_slope(gap(y, x)),
    body=lambda b, x, y: b(
        "add",
        b("maximum", x, y),
        b("log1p", b("exp", b("select", b("eq", x, y), 0, b("neg", b("abs", b("sub", x, y)))))),
    ),
    cost=45,
)

# PyTorch's softplus, which is `x` itself above an `edge`, and its slope. Written with `where`, each order of derivative
# would cost a dozen selections. At the edge the slope is taken from the left, and the curvature from the right.
softplus = _by_formula(
    "softplus",
    lambda x, edge: np.where(x > edge, x, np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))),
    lambda g, _out, x, edge: g * _softplus_gate(x, edge),
    None,
    cost=45,
)
_softplus_gate: Primitive = _costly(
    "softplus_gate",
    lambda x, edge: np.where(x > edge, 1, scipy.special.expit(x)),
    lambda g, out, x, edge: g * (where(x >= edge, 0, out) * (1 - out)),
    None,
    body=lambda b, x, edge: b("select", b("lt", edge, x), 1, b("sigmoid", x)),
)


def _power_exponent_rule(g: Any, out: Any, x: Any, _y: Any) -> Any:
    return g * (out * log(where(x == 0, 1, x)))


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
    "pow",
    np.power,
    lambda g, _out, x, y: g * _monomial(y, x, y - 1),
    _power_exponent_rule,
    body=_power_body,
    domain=_POSITIVE,
    cost=60,
)

# `factor * x ** y`, which is 0 where the factor is, even if the power is infinite: a polynomial's derivatives end.
_monomial: Primitive = _by_formula(
    "monomial",
    lambda factor, x, y: factor * np.power(np.where(factor == 0, 1, x), y),
    lambda g, _out, _factor, x, y: g * power(x, y),
    lambda g, _out, factor, x, y: g * _monomial(factor * y, x, y - 1),
    lambda g, out, _factor, x, _y: _power_exponent_rule(g, out, x, _y),
    domain=(0.5, 1.5),
    cost=60,
)
