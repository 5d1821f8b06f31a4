"""The logarithms."""

import math

from stagejit.backends.cpu.assembly import Reg, Variable
from stagejit.backends.cpu.vecmath.exponential import LN2, LOG2_E
from stagejit.backends.cpu.vecmath.floats import (
    by_width,
    choose,
    exponent_bias,
    fraction_bits,
    polynomial,
    with_sign,
)

# 2 atanh(s) = 2 s + s^3 P(s^2) for |s| <= 3 - sqrt(8). Error 8.2e-10, 1.2e-18.
_ATANH = {
    32: (0.66666776, 0.3997757, 0.2987135),
    64: (
        0.6666666666666735,
        0.3999999999940986,
        0.2857142874349597,
        0.22222198454847875,
        0.1818357073383641,
        0.15313879846549888,
        0.14797725769880932,
    ),
}

# The first part is short enough that its product with any exponent is exact.
_LOG10_2_PARTS = {32: (0.301025390625, 4.605039e-06), 64: (0.30102999566383914, 1.42050232272661e-13)}
_LOG10_E = math.log10(math.e)


def _is_abnormal(x: Reg) -> Reg:
    """Whether `x` is anything but a positive normal number, in one comparison."""
    # Incrementing the exponent carries that of infinity into the sign, and that of -infinity out of it.
    step = 1 << fraction_bits(x)
    return x.bitcast("i") + step < 2 * step


def _log_outside_domain(x: Reg) -> Reg:
    """The logarithm of an `x` that is zero, negative, infinite or NaN."""
    return (x > 0).select(x, choose(x.eq(0), x, -math.inf, math.nan))


def _exponent_origin(x: Reg) -> float:
    """What `_split_normal` subtracts to get the true exponent."""
    return 2.0 ** fraction_bits(x) + exponent_bias(x)


def _split_normal(x: Reg, origin: Reg) -> tuple[Reg, Reg]:
    """Splits a normal `x` into significand and exponent. The significand is in [sqrt(1/2), sqrt(2)) for any bits."""
    width = fraction_bits(x)
    one, root_half = exponent_bias(x) << width, int(by_width(x, 0x3F3504F3, 0x3FE6A09E667F3BCD))
    bits = x.bitcast("u") + (one - root_half)
    significand = ((bits & (1 << width) - 1) + root_half).bitcast("f")
    # Placing an integer in the low bits of the float 2^width turns it into a float without a conversion instruction.
    exponent = (bits >> width | one + (width << width)).bitcast("f") - origin
    return significand, exponent


def split_exponent(x: Reg) -> tuple[Reg, Reg]:
    """Writes `x = m 2^e` with `sqrt(1/2) <= m < sqrt(2)`. Where `log(x)` is not finite, `e` holds it."""
    normal, origin = Variable(x), Variable(x.like(_exponent_origin(x)))
    abnormal = _is_abnormal(x)
    with x.fn.when(abnormal.any(), rare=True):
        boost = fraction_bits(x)
        subnormal = (x > 0) & (x < 1)
        adjusted = subnormal.select(_exponent_origin(x) + boost, -_log_outside_domain(x))
        normal.set(abnormal.select(x * 2.0**boost, x))
        origin.set(abnormal.select(adjusted, origin.get()))
    return _split_normal(normal.get(), origin.get())


def _correction_factors(f: Reg) -> tuple[Reg, Reg]:
    """Gives `s` and `t` with `log1p(f) = f + s t`. The exact leading term hides the error of `s`."""
    s = f / (f + 2)
    square = s * s
    return s, square.fma(polynomial(square, _ATANH[f.ty.bits]), -f)


def _log1p_near_zero(f: Reg) -> Reg:
    s, t = _correction_factors(f)
    return s.fma(t, f)


def log(x: Reg) -> Reg:
    significand, exponent = split_exponent(x)
    return exponent.fma(LN2, _log1p_near_zero(significand - 1))


def log2(x: Reg) -> Reg:
    significand, exponent = split_exponent(x)
    return _log1p_near_zero(significand - 1).fma(LOG2_E, exponent)


def log10(x: Reg) -> Reg:
    """Adds the small terms first, so that powers of ten come out exact."""
    significand, exponent = split_exponent(x)
    high, low = _LOG10_2_PARTS[x.ty.bits]
    f = significand - 1
    s, t = _correction_factors(f)
    return exponent.fma(high, f.fma(_LOG10_E, (s * t).fma(_LOG10_E, exponent * low)))


def log1p_parts(x: Reg) -> tuple[Reg, Reg]:
    """Gives `e` and `y` with `log1p(x) = e ln(2) + y`."""
    total = x + 1
    argument, origin = Variable(x), Variable(x.like(_exponent_origin(x)))
    abnormal = _is_abnormal(total)
    with x.fn.when(abnormal.any(), rare=True):
        argument.set(abnormal.select(0, x))
        origin.set(abnormal.select(-_log_outside_domain(total), origin.get()))
    x = argument.get()
    total = x + 1
    significand, exponent = _split_normal(total, origin.get())
    # f = x 2^-e + (2^-e - 1) keeps the bits that x + 1 loses. 2^-e is not always normal, but 4 times it is.
    shift = total.bitcast("u") - significand.bitcast("u")
    scaled_x, scaled_four = ((value.bitcast("u") - shift).bitcast("f") for value in (x, x.like(4)))
    return exponent, _log1p_near_zero(scaled_x + scaled_four.fma(0.25, -1))


def log1p(x: Reg) -> Reg:
    exponent, rest = log1p_parts(x)
    return with_sign(exponent.fma(LN2, rest), x)
