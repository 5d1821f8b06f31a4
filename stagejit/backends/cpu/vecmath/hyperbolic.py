"""The hyperbolic functions, their inverses and the logistic sigmoid."""

import math

from stagejit.backends.cpu.assembly import Reg
from stagejit.backends.cpu.vecmath.exponential import LN2, LOG2_E, scaled_exp, split_multiple_of_ln2
from stagejit.backends.cpu.vecmath.floats import (
    at_most,
    by_width,
    clamp,
    exponent_bias,
    fraction_bits,
    magnitude,
    polynomial,
    power_of_two,
    round_product,
    sqrt,
    with_sign,
)
from stagejit.backends.cpu.vecmath.logarithm import log1p_parts

# h coth(h) = 1 + h^2 P(h^2) for |h| <= ln(2) / 4. Error 2.2e-9, 8.6e-19.
# It gives exp(2 h) = (h coth(h) + h) / (h coth(h) - h) with half the terms of a polynomial,
# and that division merges with the one that tanh and sigmoid need anyway.
_COTH = {
    32: (0.3333325, -0.02213375),
    64: (
        0.33333333333333204,
        -0.022222222221610015,
        0.0021164020225397672,
        -0.000211633932663441,
        2.1187009166737165e-05,
    ),
}

# sinh(a) = a + a^3 P(a^2) for |a| <= 1. Error 2.6e-8, 3.6e-19.
_SINH = {
    32: (0.16666718, 0.008330223, 0.00020376634),
    64: (
        0.16666666666666669,
        0.008333333333332912,
        0.0001984126984159469,
        2.755731910583932e-06,
        2.5052131225234538e-08,
        1.6056635875660352e-10,
        7.777454798162872e-13,
    ),
}


def tanh(x: Reg) -> Reg:
    """`u / (u + w d)`, which cannot exceed 1 and has no cancellation near zero.

    Here `|x| = n ln(2) / 2 + h`, `w = 2^-n`, `d = h coth(h) - h` and `u = h + (1 - w) d / 2`.
    """
    size = at_most(magnitude(x), by_width(x, 10, 20))
    minus_n, exponent = round_product(size, -2 * LOG2_E, exponent_bias(x))
    # One part of ln(2) is enough, because tanh flattens faster than the error grows.
    h = minus_n.fma(LN2 / 2, size)
    d = polynomial(h * h, _COTH[x.ty.bits]).fma(h, -1).fma(h, 1)
    w = power_of_two(exponent)
    u = w.fma(-0.5, 0.5).fma(d, h)
    return with_sign(u / w.fma(d, u), x)


def sigmoid(x: Reg) -> Reg:
    """`exp(x) / (exp(x) + 1)`, with both sides scaled up so that only the quotient can be subnormal."""
    headroom = 64
    clamped = clamp(x, by_width(x, -105, -747), by_width(x, 20, 40))
    r, exponent = split_multiple_of_ln2(clamped, exponent_bias(x) + headroom)
    in_terms_of_r = [term / 2 / 4**degree for degree, term in enumerate(_COTH[x.ty.bits])]
    square = r * r
    even = polynomial(square, in_terms_of_r).fma(square, 2)  # r coth(r / 2)
    numerator = (even + r) * power_of_two(exponent)
    return numerator / (even - r).fma(2.0**headroom, numerator)


def _half_exp(size: Reg) -> Reg:
    return scaled_exp(at_most(size, by_width(size, 90, 711)), -1)


def sinh(x: Reg) -> Reg:
    size = magnitude(x)
    half, square = _half_exp(size), x * x
    near_zero = (square * polynomial(square, _SINH[x.ty.bits])).fma(size, size)
    return with_sign((size < 1).select(near_zero, half - 0.25 / half), x)


def cosh(x: Reg) -> Reg:
    half = _half_exp(magnitude(x))
    return half + 0.25 / half


def _log1p_of_sum(first: Reg, second: Reg) -> Reg:
    """`log1p(first + second)`, for terms that converge as they grow.

    A huge `first` is used twice, as `second` may overflow.
    """
    huge = first > 2.0 ** (fraction_bits(first) + 2)
    exponent, rest = log1p_parts(huge.select(first, first + second))
    return huge.select(exponent + 1, exponent).fma(LN2, rest)


def asinh(x: Reg) -> Reg:
    square = x * x
    return with_sign(_log1p_of_sum(magnitude(x), square / (sqrt(square + 1) + 1)), x)


def acosh(x: Reg) -> Reg:
    excess = (x < 1).select(math.nan, x - 1)
    return _log1p_of_sum(excess, sqrt(excess.fma(excess, excess + excess)))


def atanh(x: Reg) -> Reg:
    size = magnitude(x)
    exponent, rest = log1p_parts((size + size) / (1 - size))
    return with_sign(exponent.fma(LN2, rest) * 0.5, x)
