"""Rounding, and division that rounds."""

import numpy as np

from stagejit.ir.scalar import BodyBuilder, Scalar
from stagejit.ops.elementwise import elementwise, flat

floor = elementwise("floor", np.floor, flat)
ceil = elementwise("ceil", np.ceil, flat)
trunc = elementwise("trunc", np.trunc, flat)
rint = elementwise("rint", np.rint, flat)


def _rounded_up(b: BodyBuilder, left: Scalar, y: Scalar) -> Scalar:
    """Whether the truncating division that left `left` over lies above the floor."""
    return b("and", b("ne", left, 0), b("xor", b("lt", left, 0), b("lt", y, 0)))


def _is_minus_one(b: BodyBuilder, y: Scalar) -> Scalar:
    return b("and", b("eq", y, -1), b("lt", y, 0))


def _safe_divisor(b: BodyBuilder, y: Scalar) -> Scalar:
    """The processor traps on a divisor of 0, and on -1 under the least integer. NumPy gives 0, and wraps."""
    return b("select", b("or", b("eq", y, 0), _is_minus_one(b, y)), 1, y)


def _integer_divmod(b: BodyBuilder, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    by_zero, negates, divisor = b("eq", y, 0), _is_minus_one(b, y), _safe_divisor(b, y)
    quotient, left = b("div", x, divisor), b("rem", x, divisor)
    adjust = _rounded_up(b, left, y)
    quotient = b("select", adjust, b("sub", quotient, 1), quotient)
    quotient = b("select", by_zero, 0, b("select", negates, b("neg", x), quotient))
    return quotient, b("select", adjust, b("add", left, y), left)


def _float_divmod(b: BodyBuilder, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    left, ratio = b("rem", x, y), b("div", x, y)
    adjust = _rounded_up(b, left, y)
    nearly_whole = b("div", b("sub", x, left), y)
    nearly_whole = b("select", adjust, b("sub", nearly_whole, 1), nearly_whole)
    below = b("floor", nearly_whole)
    quotient = b("select", b("lt", 0.5, b("sub", nearly_whole, below)), b("add", below, 1), below)
    quotient = b("select", b("eq", nearly_whole, 0), b("copysign", 0, ratio), quotient)
    left = b("select", b("eq", left, 0), b("copysign", 0, y), b("select", adjust, b("add", left, y), left))
    return b("select", b("eq", y, 0), ratio, quotient), left


def _divmod(b: BodyBuilder, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    return (_float_divmod if x.dtype.kind == "f" else _integer_divmod)(b, x, y)


floor_divide = elementwise(
    "floor_divide", np.floor_divide, flat, flat, body=lambda b, x, y: _divmod(b, x, y)[0], cost=40
)
remainder = elementwise(
    "remainder",
    np.remainder,
    lambda g, _out, _x, _y: g,
    lambda g, _out, x, y: -(g * floor_divide(x, y)),
    body=lambda b, x, y: _divmod(b, x, y)[1],
    cost=40,
)


def _fmod_body(b: BodyBuilder, x: Scalar, y: Scalar) -> Scalar:
    return b("rem", x, y if x.dtype.kind == "f" else _safe_divisor(b, y))


fmod = elementwise(
    "fmod",
    np.fmod,
    lambda g, _out, _x, _y: g,
    lambda g, out, x, y: g * rint((out - x) / y),
    body=_fmod_body,
    cost=40,
)
