"""Powers and roots."""

import math

from stagejit.backends.cpu.assembly import F32, F64, Reg
from stagejit.backends.cpu.vecmath import libm
from stagejit.backends.cpu.vecmath.exponential import (
    EXPM1,
    LN2_PARTS,
    LOG2_E,
    clamp_to_exp_range,
    scale_in_two_steps,
    scaled_exp,
)
from stagejit.backends.cpu.vecmath.floats import (
    choose,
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
from stagejit.backends.cpu.vecmath.logarithm import log, split_exponent

# 2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2) for |s| <= 3 - sqrt(8), in float64. Error 7.7e-23.
_ATANH_TAIL = (
    0.3999999999999998,
    0.28571428571443835,
    0.2222222221779031,
    0.1818181884410311,
    0.15384558407259913,
    0.13336265839785852,
    0.11675743524563806,
    0.11982139683617625,
)
_TWO_THIRDS_PARTS = (2 / 3, 2.0**-53 / 3)

# cbrt(w) = P(w) for sqrt(1/8) <= w <= sqrt(8). Error 7.1e-4.
_CBRT_ESTIMATE = (0.4150841, 1.0525683, -0.7613225, 0.3870652, -0.1044729, 0.011278024)


def _exact_sum(larger: Reg, smaller: Reg) -> tuple[Reg, Reg]:
    """The rounded sum and its error."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _exact_product(left: Reg, right: Reg) -> tuple[Reg, Reg]:
    """The rounded product and its error."""
    product = left * right
    return product, left.fma(right, -product)


def _precise_log(x: Reg) -> tuple[Reg, Reg]:
    """`log(x)` to about 64 bits, as a sum of two float64. The second is junk if the first is not finite."""
    significand, exponent = split_exponent(x)
    f = significand - 1
    reciprocal = 1 / (significand + 1)
    s = f * reciprocal
    s_low = (-s).fma(f, s.fma(-2, f)) * reciprocal

    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    cubic, cubic_low = _exact_product(cube, x.like(_TWO_THIRDS_PARTS[0]))
    low = square_low.fma(s, cube_low).fma(_TWO_THIRDS_PARTS[0], cubic_low)
    low = s_low.fma(square.fma(square + 1, 1) * 2, low)  # times the derivative of 2 atanh(s)
    low = cube.fma(square.fma(polynomial(square, _ATANH_TAIL), _TWO_THIRDS_PARTS[1]), low)

    ln2_high, ln2_low = LN2_PARTS[64]
    linear, linear_error = _exact_sum(exponent * ln2_high, s + s)
    high, cubic_error = _exact_sum(linear, cubic)
    high, low = _exact_sum(high, exponent.fma(ln2_low, low) + (linear_error + cubic_error))
    return (magnitude(exponent) < math.inf).select(high, exponent), low


def _precise_exp(high: Reg, low: Reg) -> Reg:
    """`exp(high + low)`. Its error is barely over half an ulp, so a result that is representable comes out exact."""
    clamped = clamp_to_exp_range(high)
    n, exponent = round_product(clamped, LOG2_E, 2 * exponent_bias(high))
    ln2_high, ln2_low = LN2_PARTS[64]
    r, r_low = _exact_sum(n.fma(-ln2_high, clamped), n.fma(-ln2_low, clamped.eq(high).select(low, 0)))
    head, head_error = _exact_sum(r.like(1), r)
    tail = polynomial(r, EXPM1[64]).fma(r * r, r_low.fma(head, head_error))
    return scale_in_two_steps(head + tail, exponent)


def _power_of_size(size: Reg, y: Reg) -> Reg:
    """`exp(y log(size))`. The exponential magnifies the error of its argument, so that is computed with extra bits."""
    if size.ty.bits == 32:
        return scaled_exp(clamp(y.to(F64) * log(size.to(F64)), -110, 110), 0).to(F32)
    log_high, log_low = _precise_log(size)
    high, low = _exact_product(y, log_high)
    return _precise_exp(high, y.fma(log_low, low))


def _is_fractional(x: Reg) -> Reg:
    return x.intrinsic("trunc").ne(x)


@libm.without_fma("pow")
def power(x: Reg, y: Reg) -> Reg:
    size, fractional = magnitude(x), _is_fractional(y)
    result = (size.eq(1) | y.eq(0)).select(1, _power_of_size(size, y))
    odd = ~fractional & _is_fractional(y * 0.5)
    result = odd.select(with_sign(result, x), result)
    return (fractional & (x < 0) & (size < math.inf)).select(math.nan, result)


def hypot(x: Reg, y: Reg) -> Reg:
    x, y = magnitude(x), magnitude(y)
    # Scaling by a power of two keeps the squares in range, and costs no accuracy.
    limit, step = 2.0 ** (exponent_bias(x) * 2 // 5), 2.0 ** (exponent_bias(x) * 3 // 4)
    larger = x.max(y)
    scale = (larger > limit).select(1 / step, choose(larger < 1 / limit, x, step, 1))
    inverse = ((2 * exponent_bias(x) << fraction_bits(x)) - scale.bitcast("u")).bitcast("f")
    scaled_x, scaled_y = x * scale, y * scale
    result = sqrt(scaled_x.fma(scaled_x, scaled_y * scaled_y)) * inverse
    return (x.eq(math.inf) | y.eq(math.inf)).select(math.inf, result)


def cbrt(x: Reg) -> Reg:
    significand, exponent = split_exponent(magnitude(x))
    third, root_exponent = round_product(exponent, 1 / 3, exponent_bias(x))
    _, leftover_exponent = round_product(third.fma(-3, exponent), 1, exponent_bias(x))
    cube = significand * power_of_two(leftover_exponent)
    root = polynomial(cube, _CBRT_ESTIMATE)
    for _step in range(x.ty.bits // 32):  # each of Halley's steps triples the correct digits
        residual = (root * root).fma(-root, cube)
        root = root.fma(residual / residual.fma(-2, cube * 3), root)
    return (magnitude(exponent) < math.inf).select(with_sign(root * power_of_two(root_exponent), x), x)
