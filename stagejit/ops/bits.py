"""Operations on the bits of integers and floats."""

import math
from typing import Any

import numpy as np

from stagejit.ir.primitive import Example, Primitive
from stagejit.ir.scalar import BodyBuilder, Scalar
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import sign
from stagejit.ops.elementwise import elementwise, flat

_INTEGERS = (Example((np.arange(-7, 8) * 6, np.arange(15) * 5), {}),)


def unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _reread(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "fu" or dtype.itemsize < 4:
        raise TypeError(f"there is no bitcast of {dtype}")
    return unsigned(dtype) if dtype.kind == "f" else np.dtype(f"f{dtype.itemsize}")


def _bitcast_body(b: BodyBuilder, x: Scalar) -> Scalar:
    return b("bitcast", x, dtype=_reread(x.dtype))


# From a float to the unsigned integer with the same bits, or back.
bitcast = elementwise(
    "bitcast",
    lambda x: x.view(_reread(x.dtype)).copy(),
    body=_bitcast_body,
    infer=lambda x: Type(_reread(x.dtype), x.shape),
)


def _shift(name: str, ufunc: np.ufunc) -> Primitive:
    """As in NumPy, a count that is negative or beyond the width shifts every bit out."""

    def body(b: BodyBuilder, x: Scalar, count: Scalar) -> Scalar:
        last = 8 * x.dtype.itemsize - 1
        fits = b("eq", b("and", count, last), count)
        shifted = b(name, x, b("select", fits, count, last))
        return b("select", fits, shifted, b(name, shifted, 1))

    return elementwise(name, ufunc, body=body, cost=4, examples=_INTEGERS)


shift_left, shift_right = _shift("shift_left", np.left_shift), _shift("shift_right", np.right_shift)


def _gcd_body(b: BodyBuilder, x: Scalar, y: Scalar) -> Scalar:
    """Euclid's algorithm, unrolled. Taking the nearer multiple shrinks the worst case by 1 + sqrt(2) a step."""
    kept, divisor = (b("cast", b("abs", each), dtype=unsigned(x.dtype)) for each in (x, y))
    for _ in range(math.ceil(8 * x.dtype.itemsize / math.log2(1 + math.sqrt(2))) + 2):
        left = b("rem", kept, b("maximum", divisor, 1))
        kept, divisor = b("select", b("eq", divisor, 0), kept, divisor), b("minimum", left, b("sub", divisor, left))
    return b("cast", kept, dtype=x.dtype)


gcd = elementwise("gcd", np.gcd, body=_gcd_body, cost=500, examples=_INTEGERS)


def _copysign_rule(g: Any, out: Any, x: Any, _y: Any) -> Any:
    return g * (sign(x) * sign(out))


copysign = elementwise("copysign", np.copysign, _copysign_rule, flat)


def _nextafter_body(b: BodyBuilder, x: Scalar, y: Scalar) -> Scalar:
    start = b("select", b("eq", x, 0), b("copysign", 0, y), x)
    bits = _bitcast_body(b, start)
    grows = b("or", b("eq", x, 0), b("xor", b("lt", x, y), b("lt", x, 0)))
    moved = _bitcast_body(b, b("select", grows, b("add", bits, 1), b("sub", bits, 1)))
    differ = b("or", b("lt", x, y), b("lt", y, x))
    return b("select", differ, moved, b("select", b("ne", x, x), x, y))


nextafter = elementwise("nextafter", np.nextafter, lambda g, _out, _x, _y: g, flat, body=_nextafter_body, cost=12)
