"""The exponentials, and erf and erfc, which are computed through one."""

import math

from stagejit.backends.cpu.assembly import Reg
from stagejit.backends.cpu.vecmath.floats import (
    at_most,
    by_width,
    clamp,
    exponent_bias,
    magnitude,
    polynomial,
    power_of_two,
    round_product,
    with_sign,
)

LN2, LOG2_E = math.log(2), 1 / math.log(2)

# The first part is short enough that its product with any exponent is exact.
LN2_PARTS = {32: (0.693145751953125, 1.4286068e-06), 64: (0.693147180559663, 2.8235290563031577e-13)}

# expm1(r) = r + r^2 P(r) for |r| <= ln(2) / 2. Error 1.4e-8, 1.9e-17.
EXPM1 = {
    32: (0.49999997, 0.16666543, 0.041667502, 0.008366551, 0.001386461),
    64: (
        0.5000000000000006,
        0.16666666666666605,
        0.041666666666573586,
        0.008333333333379031,
        0.0013888888932414108,
        0.00019841269742954011,
        2.4801504375112136e-05,
        2.7557385264765724e-06,
        2.7626365292252976e-07,
        2.5061075060683643e-08,
    ),
}

# erfc(a) = exp(-a - a P(a)) for 0 <= a <= 4 (float32) or 6 (float64).
_LOG_ERFC = {
    32: (
        0.12837921,
        0.6366164,
        0.10281498,
        -0.019323273,
        0.00020781436,
        0.0012502881,
        -0.00038050223,
        4.0642008e-05,
    ),
    64: (
        0.1283791670955125,
        0.6366197723676104,
        0.10277260330010639,
        -0.019128446963844407,
        -0.00020919522298484163,
        0.001696210486518145,
        -0.0005901466374002198,
        2.5954699076381445e-05,
        6.429109559651769e-05,
        -2.932529006437528e-05,
        2.7980393002516115e-06,
        3.5625792904688616e-06,
        -2.428195216225222e-06,
        8.527522882935119e-07,
        -1.7363611444693963e-07,
        8.199699197803353e-09,
        7.832801929523167e-09,
        -3.164520864481732e-09,
        6.830406163561862e-10,
        -9.572405612906543e-11,
        8.741655961529043e-12,
        -4.765612816926071e-13,
        1.182591594036436e-14,
    ),
}

# (1 + 2a) exp(a^2) erfc(a) = 1 + u P(2u - 1), for u = a / (a + 2) (float32) or a / (a + 4) (float64). Chebyshev fits.
_SCALED_ERFC = {
    32: (
        0.55395675,
        -0.7394849,
        0.40742472,
        -0.07930823,
        -0.029125853,
        0.012957627,
        0.0043766606,
        -0.0015960626,
        -0.00089261297,
        -7.040734e-05,
    ),
    64: (
        0.465990237251105,
        -0.7452324709322299,
        0.7759917751374852,
        -0.6397976666280901,
        0.437719534554622,
        -0.2502538645588786,
        0.1175931329525018,
        -0.04325810185188195,
        0.010862633546966451,
        -0.0007986939125154794,
        -0.0007168515658757608,
        0.00031834040791103445,
        -1.7100635527722034e-05,
        -3.1707002322278966e-05,
        9.268684512042585e-06,
        2.1737841323924993e-06,
        -1.5866849052722586e-06,
        -9.775485155349126e-08,
        2.3363475160048305e-07,
        1.1543330999448253e-08,
        -2.771751591732678e-08,
        -5.55443486915545e-09,
    ),
}


def split_multiple_of_ln2(x: Reg, offset: int) -> tuple[Reg, Reg]:
    """Writes `x = n ln(2) + r` with `|r| <= ln(2) / 2`. Gives `r`, and `n + offset` as low bits."""
    high, low = LN2_PARTS[x.ty.bits]
    n, exponent = round_product(x, LOG2_E, offset)
    return n.fma(-low, n.fma(-high, x)), exponent


def scale_in_two_steps(x: Reg, doubly_biased_exponent: Reg) -> Reg:
    """Multiplies `x` by a power of two in two factors, since one factor can't reach the subnormals or infinity."""
    half = doubly_biased_exponent >> 1
    return x * power_of_two(half) * power_of_two(doubly_biased_exponent - half)


def clamp_to_exp_range(x: Reg) -> Reg:
    """Clamps `x` to limits beyond which `exp(x)` rounds to zero, or even `exp(x) / 2` overflows."""
    return clamp(x, by_width(x, -105, -747), by_width(x, 90, 711))


def _exp_near_zero(r: Reg) -> Reg:
    return polynomial(r, EXPM1[r.ty.bits]).fma(r * r, r + 1)


def _expm1_near_zero(r: Reg) -> Reg:
    return polynomial(r, EXPM1[r.ty.bits]).fma(r * r, r)


def scaled_exp(x: Reg, doublings: int) -> Reg:
    """`exp(x) * 2**doublings`, for `x` within the range of `clamp_to_exp_range`."""
    r, exponent = split_multiple_of_ln2(x, 2 * exponent_bias(x) + doublings)
    return scale_in_two_steps(_exp_near_zero(r), exponent)


def exp(x: Reg) -> Reg:
    return scaled_exp(clamp_to_exp_range(x), 0)


def exp2(x: Reg) -> Reg:
    x = clamp(x, by_width(x, -151, -1076), exponent_bias(x) + 1)
    n, exponent = round_product(x, 1, 2 * exponent_bias(x))
    return scale_in_two_steps(_exp_near_zero((x - n) * LN2), exponent)


def expm1(x: Reg) -> Reg:
    # Half the result is computed, because 2^n overflows before exp(x) does.
    r, exponent = split_multiple_of_ln2(clamp(x, -40, by_width(x, 89, 710)), exponent_bias(x) - 1)
    scale = power_of_two(exponent)
    half = scale.fma(_expm1_near_zero(r), scale - 0.5)
    return (magnitude(x) < 2.0**-60).select(x, half + half)


def erf(x: Reg) -> Reg:
    """`-expm1(log(erfc(|x|)))`: one formula that is accurate both near zero and in the tails."""
    size = at_most(magnitude(x), by_width(x, 4, 6))
    decay = size.fma(polynomial(size, _LOG_ERFC[x.ty.bits]), size)
    n, exponent = round_product(decay, -LOG2_E, exponent_bias(x))
    # One part of ln(2) is enough, because its error is scaled by 2^n.
    fraction = _expm1_near_zero(n.fma(-LN2, -decay))
    scale = power_of_two(exponent)
    return with_sign((-scale).fma(fraction, 1 - scale), x)


def erfc(x: Reg) -> Reg:
    size = at_most(magnitude(x), by_width(x, 10.25, 27.3))
    u = size / (size + by_width(x, 2, 4))
    scaled = u.fma(polynomial(u.fma(2, -1), _SCALED_ERFC[x.ty.bits]), 1) / size.fma(2, 1)
    # The exponential would magnify the square's rounding error, so that error is computed and corrected for. The square
    # of the leading half of the bits is exact.
    square, leading = size * size, (size.bitcast("u") & -int(by_width(x, 2**12, 2**27))).bitcast("f")
    rounding = (size - leading).fma(size + leading, leading * leading - square)
    r, exponent = split_multiple_of_ln2(-square, 2 * exponent_bias(x))
    tail = scale_in_two_steps(scaled.fma(_expm1_near_zero(r - rounding), scaled), exponent)
    return (x < 0).select(2 - tail, tail)
