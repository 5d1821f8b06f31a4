"""Arithmetic, comparisons, selection and casts."""

from functools import reduce
from typing import Any

import numpy as np

from stagejit.ir.graph import Constant, Rewriter, Value
from stagejit.ir.primitive import Apply, Example, Primitive
from stagejit.ir.scalar import BodyBuilder, Scalar
from stagejit.ir.types import BOOL, FLOAT64, Type, broadcast_shapes, supported
from stagejit.ops.elementwise import boolean_type, elementwise, flat, is_number, same_type
from stagejit.ops.movement import join_adjacent_pads
from stagejit.ops.shaping import broadcast

_INTEGERS = (Example((np.arange(-7, 8), np.arange(15) % 4), {}),)


def _rewrite_mul(rw: Rewriter, x: Value, y: Value) -> Value | None:
    return x if is_number(y, 1) else y if is_number(x, 1) else None


def _rewrite_div(rw: Rewriter, x: Value, y: Value) -> Value | None:
    """Dividing by a power of two is an exact multiplication."""
    if isinstance(y, Constant) and not y.shape:
        fraction, exponent = np.frexp(y.array)
        if abs(fraction) == 0.5 and abs(exponent) < 100:
            return rw(mul, x, 1 / float(y.array))
    return None


def _rewrite_neg(rw: Rewriter, x: Value) -> Value | None:
    inner = rw.producer(x, neg)
    return inner.operands[0] if inner else None


add: Primitive = elementwise(
    "add",
    np.add,
    lambda g, _out, _x, _y: g,
    lambda g, _out, _x, _y: g,
    rewrite=join_adjacent_pads,
    is_addition=True,
    is_linear=True,
    commutative=True,
)
sub: Primitive = elementwise("sub", np.subtract, lambda g, _out, _x, _y: g, lambda g, _out, _x, _y: -g, is_linear=True)
mul: Primitive = elementwise(
    "mul",
    np.multiply,
    lambda g, _out, _x, y: g * y,
    lambda g, _out, x, _y: g * x,
    rewrite=_rewrite_mul,
    linear_in=(0, 1),
    commutative=True,
)
div: Primitive = elementwise(
    "div",
    np.divide,
    lambda g, _out, _x, y: g / y,
    lambda g, out, _x, y: -(g * (out / y)),
    domain=(0.5, 2.0),
    cost=4,
    rewrite=_rewrite_div,
    linear_in=(0,),
    inverts=lambda ap, divisor, quotient: ap(mul, divisor, quotient),
)
neg: Primitive = elementwise("neg", np.negative, lambda g, _out, _x: -g, rewrite=_rewrite_neg, is_linear=True)

less = elementwise("lt", np.less, infer=boolean_type)
less_equal = elementwise("le", np.less_equal, infer=boolean_type)
equal = elementwise("eq", np.equal, infer=boolean_type, commutative=True)
not_equal = elementwise("ne", np.not_equal, infer=boolean_type, commutative=True)
and_ = elementwise("and", np.bitwise_and, commutative=True, examples=_INTEGERS)
or_ = elementwise("or", np.bitwise_or, commutative=True, examples=_INTEGERS)
xor = elementwise("xor", np.bitwise_xor, commutative=True, examples=_INTEGERS)
not_ = elementwise("not", np.invert, examples=(Example((np.arange(-3, 4),), {}),))


def _where_type(condition: Value, x: Value, y: Value) -> Type:
    if condition.dtype != BOOL:
        raise TypeError("the condition must be boolean")
    return Type(same_type(x, y).dtype, broadcast_shapes(condition.shape, x.shape, y.shape))


where: Primitive = elementwise(
    "where",
    np.where,
    None,
    lambda g, _out, condition, _x, _y: where(condition, g, 0),
    lambda g, _out, condition, _x, _y: where(condition, 0, g),
    body=lambda b, *operands: b("select", *operands),
    infer=_where_type,
    selects=True,
    is_linear=True,
    examples=(Example((np.arange(5) % 2 == 0, (3, 5), (3, 1)), {}),),
)

cast: Primitive = elementwise(
    "cast",
    lambda x, dtype: x.astype(dtype),
    lambda ap, g, _out, _x, dtype: ap(cast, g, dtype=_x.dtype),
    body=lambda b, x, dtype: b("cast", x, dtype=dtype),
    infer=lambda x, dtype: Type(supported(dtype), x.shape),
    rewrite=lambda rw, x, dtype: x if x.dtype == dtype else None,
    is_linear=True,
    examples=(Example(((3, 5),), {"dtype": FLOAT64}),),
)

# The identity, with no derivative.
stop_gradient = elementwise("stop_gradient", lambda x: x, lowering=lambda ap, x: x, cost=0, stops_gradient=True)

# A new value that equals its operand, and whose gradient can be asked for separately.
copy = elementwise(
    "copy",
    lambda x: x,
    lambda g, _out, _x: g,
    lowering=lambda ap, x: x,
    cost=0,
    rewrite=lambda rw, x: x,
    is_identity=True,
    is_linear=True,
)


def _newer(ap: Any, old: Any, new: Any) -> Any:
    """The two differ in shape once the simplifier has looked through a broadcast of one of them."""
    return new if new.shape == old.shape else ap(broadcast, new, shape=broadcast_shapes(old.shape, new.shape))


# The second operand's value with the first one's history, which is what a write under `no_grad` leaves.
overwrite: Primitive = elementwise(
    "overwrite",
    lambda old, new: _newer(lambda _broadcast, x, shape: np.broadcast_to(x, shape), old, new),
    lambda g, _out, _old, _new: g,
    None,
    lowering=_newer,
    batching=lambda batch, operands, flags, _attrs: batch.ap(overwrite, *map(batch.spread, operands, flags)),
    cost=0,
    examples=(Example((np.arange(3), np.ones(3, int)), {}),),
)


def _sign_body(b: BodyBuilder, x: Scalar) -> Scalar:
    zero_or_nan = b("abs", x)
    return b("select", b("lt", 0, x), 1, b("select", b("lt", x, 0), -1, zero_or_nan))


sign = elementwise("sign", np.sign, flat, body=_sign_body, cost=4)
abs_ = elementwise("abs", np.absolute, lambda g, _out, x: g * sign(x), is_unbounded=True)


def _share(g: Any, loses: Any, x: Any, y: Any) -> Any:
    """All of `g` for the winner, and half of it for each side of a tie."""
    return where(loses, 0, where(x == y, g * 0.5, g))


maximum = elementwise(
    "maximum",
    np.maximum,
    lambda g, _out, x, y: _share(g, x < y, x, y),
    lambda g, _out, x, y: _share(g, x > y, x, y),
    cost=3,
    selects=True,
)
minimum = elementwise(
    "minimum",
    np.minimum,
    lambda g, _out, x, y: _share(g, x > y, x, y),
    lambda g, _out, x, y: _share(g, x < y, x, y),
    cost=3,
    selects=True,
)


def by_squaring(multiply: Any, x: Any, exponent: int) -> Any:
    squares = [x]
    for _ in range(exponent.bit_length() - 1):
        squares.append(multiply(squares[-1], squares[-1]))
    return reduce(multiply, [square for bit, square in enumerate(squares) if exponent >> bit & 1])


def _integer_power_rule(ap: Apply, g: Any, _out: Any, x: Any, exponent: int) -> Any:
    if exponent == 0:
        return flat(ap, g, _out, x)
    if exponent == 1:
        return g
    lower = x if exponent == 2 else ap(integer_power, x, exponent=exponent - 1)
    return ap(mul, g, ap(mul, lower, exponent))


def _integer_power_tangent(ap: Apply, tangents: Any, out: Any, x: Any, exponent: int) -> Any:
    return _integer_power_rule(ap, tangents[0], out, x, exponent) if exponent else None


# `x ** exponent` for a fixed exponent that is not negative.
integer_power: Primitive = elementwise(
    "integer_power",
    lambda x, exponent: by_squaring(np.multiply, x, exponent) if exponent else np.ones_like(x),
    _integer_power_rule,
    body=lambda b, x, exponent: (
        by_squaring(lambda p, q: b("mul", p, q), x, exponent) if exponent else b.literal(1, x.dtype)
    ),
    tangent=_integer_power_tangent,
    is_unbounded=True,
    cost=2,
    examples=tuple(Example(((3, 5),), {"exponent": exponent}) for exponent in (0, 1, 2, 5)),
)
