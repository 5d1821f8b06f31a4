"""Keeps the tip of a cone, such as a norm at zero, from hiding the curvature of a smooth function of it.

The cone's derivatives count as 0 at its tip. But `norm(x) ** 2` is smooth, and its Hessian there is the limit of a
vanishing cotangent times an unbounded curvature, which no rule can find. So where the cotangent is 0, a second
derivative along a direction that leaves the tip is NaN. Along one that stays, as on the diagonal of a matrix of
distances, it is truly 0.
"""

from typing import Any

import numpy as np

from stagejit.ir.graph import Value
from stagejit.ir.primitive import Apply, Example, Primitive
from stagejit.ir.scalar import BodyBuilder, Scalar
from stagejit.ir.types import Type, broadcast_shapes
from stagejit.ops.arithmetic import add, cast, equal, mul, not_equal, or_, sub
from stagejit.ops.elementwise import checked_order, elementwise, same_type

# What is added to the cone's value, its gradient, its Hessian times `x`, and its slope along a direction, for `jvp`.
# All are 0, except the third where the gate is 0 and `x` isn't.
VALUE, _GRADIENT, _CURVATURE, _SLOPE = range(4)


def _type(gate: Value, x: Value, order: int) -> Type:
    checked_order(order)
    return same_type(gate, x)


def _evaluate(gate: np.ndarray, x: np.ndarray, order: int) -> np.ndarray:
    zeros = np.zeros(broadcast_shapes(gate.shape, x.shape), x.dtype)
    return np.where((gate == 0) & (x != 0), np.nan, zeros) if order == _CURVATURE else zeros


def _body(b: BodyBuilder, gate: Scalar, x: Scalar, order: int) -> Scalar:
    zero = b.literal(0, x.dtype)
    return b("select", b("and", b("eq", gate, 0), b("ne", x, 0)), np.nan, zero) if order == _CURVATURE else zero


def gate_of(ap: Apply, x: Any) -> Any:
    """0 where `x` is and 1 elsewhere, with no history."""
    return ap(cast, ap(not_equal, x, 0), dtype=x.dtype)


def _rule(ap: Apply, g: Any, _out: Any, gate: Any, x: Any, order: int) -> Any:
    if order == VALUE:  # the gate takes the cotangent's history too, since `jvp` differentiates by that
        return ap(cusp, ap(add, gate, ap(mul, g, ap(sub, 1, gate))), x, order=_GRADIENT)
    if order == _SLOPE:  # its direction leaves the tip, so even a cotangent of 0 may hide a curvature
        g = ap(add, g, ap(sub, 1, gate_of(ap, g)))
    return ap(cusp, gate_of(ap, gate), g, order=_CURVATURE)


def _gate_rule(ap: Apply, g: Any, _out: Any, gate: Any, x: Any, order: int) -> Any:
    is_harmless = ap(or_, ap(not_equal, gate, 0), ap(equal, g, 0))
    return ap(cusp, ap(cast, is_harmless, dtype=g.dtype), x, order=_SLOPE)


def _tangent(ap: Apply, tangents: Any, out: Any, gate: Any, x: Any, order: int) -> Any:
    """The rules above are not linear in `g`, so the forward rule is not the same as they are."""
    _, direction = tangents
    if direction is None:
        return None
    if order == VALUE:
        return _gate_rule(ap, direction, out, gate, x, order)
    return ap(cusp, gate_of(ap, gate), direction, order=_CURVATURE)


cusp: Primitive = elementwise(
    "cusp",
    _evaluate,
    _gate_rule,
    _rule,
    body=_body,
    infer=_type,
    differs_forward=True,
    tangent=_tangent,
    examples=tuple(Example(((3, 1), (3, 5)), {"order": order}, 0.5, 2.0) for order in (VALUE, _CURVATURE)),
)
