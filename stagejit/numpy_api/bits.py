"""Ufuncs that take a number apart: its sign, its exponent, its fraction, its bits and its factors."""

from typing import Any

import numpy as np

from stagejit.eager.tensor import Tensor
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.ufuncs import applied, composed, where
from stagejit.ops.arithmetic import overwrite
from stagejit.ops.bits import bitcast, unsigned


@implements(np.signbit)
def _signbit(x: Tensor) -> Any:
    return applied(bitcast, x) >= 1 << 8 * x.itemsize - 1 if x.dtype.kind == "f" else x < 0


@composed(np.spacing)
def _spacing(x: Tensor) -> Tensor:
    fixed = x.detach()
    step = np.nextafter(fixed, where(fixed < 0, -np.inf, np.array(np.inf, x.dtype))) - fixed
    return applied(overwrite, np.sign(x), step)  # with the zero gradient of a step function


@composed(np.modf)
def _modf(x: Tensor) -> tuple[Any, Any]:
    return np.fmod(where(np.isinf(x), np.sign(x), x), 1), np.trunc(x)


@composed(np.ldexp)
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """Multiplies by three powers of two, which together span the whole range of exponents.

    Only the last product can round, since the first two steps stop short of the subnormal numbers.
    """
    info = np.finfo(x.dtype)
    least, most, short = info.minexp, info.maxexp - 1, info.minexp + info.nmant + 1

    def power_of_two(n: Any) -> Tensor:
        return applied(bitcast, (n + most).astype(unsigned(x.dtype)) << info.nmant)

    for _ in range(2):
        step = where(exponent < least, short, (exponent > most).astype(exponent.dtype) * most)
        x, exponent = x * power_of_two(step), exponent - step
    return x * power_of_two(np.minimum(np.maximum(exponent, least), most))


@composed(np.frexp)
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    info, size = np.finfo(x.dtype), abs(x.detach())
    is_subnormal = size < info.tiny
    normal = size * where(is_subnormal, np.array(2.0**info.nmant, x.dtype), 1)
    biased = (applied(bitcast, normal) >> info.nmant).astype(np.intc)
    exponent = where(is_subnormal, biased - info.nmant, biased) + info.minexp
    exponent = where((size > 0) & (size < np.inf), exponent, 0)
    return _ldexp(x, -exponent), exponent


def _magnitude(x: Tensor) -> Tensor:
    return abs(x).astype(unsigned(x.dtype))


@composed(np.lcm)
def _lcm(x: Tensor, y: Tensor) -> Tensor:
    first, second = _magnitude(x), _magnitude(y)
    return (first // np.maximum(np.gcd(first, second), 1) * second).astype(x.dtype)


@composed(np.bitwise_count)
def _bitwise_count(x: Tensor) -> Tensor:
    """Counts set bits in parallel, by adding neighbouring fields of 1, 2, 4 and more bits until one field is left."""
    counts, width = _magnitude(x), 8 * x.itemsize
    for level in range(width.bit_length() - 1):
        field = 1 << level
        low_fields = ((1 << width) - 1) // ((1 << field) + 1)
        counts = (counts & low_fields) + (counts >> field & low_fields)
    return counts.astype(np.uint8)
