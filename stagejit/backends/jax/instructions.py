"""Renders scalar instructions on whole arrays, so that XLA computes what they say."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from stagejit.ir.graph import Node
from stagejit.ir.scalar import BodyBuilder, Instruction
from stagejit.modes import errstate

_AS_IN_LAX = (
    *("neg", "sub", "rem", "lt", "le", "eq", "ne", "shift_left", "sqrt", "cbrt", "pow"),
    *("exp", "expm1", "log", "erf", "erfc", "tanh", "asinh", "acosh", "sin", "cos", "tan", "asin", "acos", "atan"),
    "atan2",
)
# XLA would merge these with the instruction that reads them: log(exp(x)) into x, or a product and a sum into
# one rounding. It decides that kernel by kernel, so a recomputed value would differ from the original.
_MERGEABLE = frozenset({"add", "sub", "mul", "div", "sqrt", "exp", "pow", "cast"})


def _is_float(x: Any) -> bool:
    return x.dtype.kind == "f"


def _sealed(x: Any) -> Any:
    """`x` behind a select that neither XLA nor LLVM optimises across. XLA removes its own barriers before it fuses."""
    return lax.select(lax.ne(x, x), lax.full_like(x, np.nan), x)


def _divide(x: Any, y: Any) -> Any:
    # The select hides a constant or broadcast divisor, which XLA would turn into a product with its reciprocal.
    return lax.div(x, lax.select(lax.ne(x, x), x, y) if _is_float(x) else y)


def _cast(x: Any, dtype: np.dtype) -> Any:
    if _is_float(x) and dtype.kind in "iu" and dtype.itemsize < 8 and dtype != np.int32:
        x = lax.convert_element_type(x, np.int64 if dtype.itemsize == 4 else np.int32)  # wraps as NumPy does
    return x != 0 if dtype.kind == "b" else lax.convert_element_type(x, dtype)


# XLA's own forms of the next five lose up to nine bits.


def _log1p(x: Any) -> Any:
    rounded = _sealed(1 + x)
    corrected = _sealed(lax.log(rounded) * _sealed(x / _sealed(rounded - 1)))
    return jnp.where((rounded == 1) | (x == np.inf), x, corrected)


def _log2(x: Any) -> Any:
    fraction, exponent = jnp.frexp(x * math.sqrt(0.5))
    scaled = jnp.ldexp(x, -exponent)  # near 1, and exactly 1 for a power of two
    return jnp.where(jnp.isfinite(fraction) & (fraction > 0), lax.log(scaled), lax.log(x)) / math.log(2) + exponent


def _half_exponentials(x: Any) -> tuple[Any, Any]:
    root = _sealed(lax.exp(0.5 * abs(x)))  # since exp(x) overflows before its half does
    return _sealed(_sealed(0.5 * root) * root), _sealed(0.5 * lax.exp(-abs(x)))


def _sinh(x: Any) -> Any:
    return jnp.where(abs(x) < 1, lax.sinh(x), jnp.copysign(lax.sub(*_half_exponentials(x)), x))


def _cosh(x: Any) -> Any:
    return jnp.where(abs(x) < 1, lax.cosh(x), lax.add(*_half_exponentials(x)))


def _atanh(x: Any) -> Any:
    return jnp.copysign(0.5 * _log1p(2 * abs(x) / (1 - abs(x))), x)


def _rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if _is_float(x) else x


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _AS_IN_LAX},
    "add": lambda x, y: x | y if x.dtype.kind == "b" else lax.add(x, y),
    "mul": lambda x, y: x & y if x.dtype.kind == "b" else lax.mul(x, y),
    "div": _divide,
    "select": lax.select,
    "abs": lambda x: x if x.dtype.kind in "ub" else lax.abs(x),
    "maximum": lax.max,
    "minimum": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "shift_right": jnp.right_shift,
    "copysign": jnp.copysign,
    "floor": _rounding(lax.floor),
    "ceil": _rounding(lax.ceil),
    "trunc": _rounding(jnp.trunc),
    "rint": _rounding(partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN)),
    "hypot": jnp.hypot,
    "sigmoid": lax.logistic,
    "exp2": lambda x: lax.pow(lax.select(lax.ne(x, x), x, lax.full_like(x, 2)), x),
    "log10": jnp.log10,
    "log2": _log2,
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "atanh": _atanh,
}


def _literal(number: float, dtype: np.dtype) -> np.ndarray:
    with errstate(over="ignore"):
        return np.array(number).astype(dtype)


def elementwise(node: Node, operands: Sequence[Any], require: Callable[[Any], None]) -> Any:
    builder = BodyBuilder()
    loads = [builder.add(Instruction("load", x.dtype, immediate=at)) for at, x in enumerate(node.operands)]
    result = node.primitive.body(builder, *loads, **node.attrs)
    values: list[Any] = []
    for op, dtype, positions, immediate in builder.positions:
        args = [values[at] for at in positions]
        if op in ("load", "literal"):
            value = broadcast(
                operands[int(immediate)] if op == "load" else _literal(immediate, dtype), node.output.shape
            )
        elif op == "require":
            value = args[0]
            require(args[1])
        elif op == "cast":
            value = _cast(args[0], dtype)
        elif op == "bitcast":
            value = lax.bitcast_convert_type(args[0], dtype)
        else:
            value = OPERATIONS[op](*args)
        values.append(_sealed(value) if op in _MERGEABLE and dtype.kind == "f" else value)
    return values[result.position]


def broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    if x.shape == shape and not isinstance(x, np.ndarray):
        return x
    return lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))
