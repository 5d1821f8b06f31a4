"""The trigonometric functions and their inverses."""

import math

from stagejit.backends.cpu.assembly import Reg
from stagejit.backends.cpu.vecmath import libm
from stagejit.backends.cpu.vecmath.floats import (
    by_width,
    choose,
    clamp,
    fraction_bits,
    magnitude,
    polynomial,
    round_product,
    sqrt,
    with_sign,
)

_PI_PARTS = {
    32: (3.1415927, -8.742278e-08, -3.430249e-15),
    64: (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33),
}

# sin(r) = r + r^3 P(r^2) for |r| <= 1.62 (float32) or 1.58 (float64). Error 7e-8, 1e-16,
# nearly all from raising the last term so that the peaks, which are clamped, come out as exactly 1.
# This interval and the next are a little wide, because the rounded 1 / pi can pick the neighbouring multiple.
_SIN = {
    32: (-0.16666658, 0.008333025, -0.00019806194, 2.5984984e-06),
    64: (
        -0.16666666666666666,
        0.008333333333333203,
        -0.00019841269841210544,
        2.7557319211162678e-06,
        -2.505210686224532e-08,
        1.6058938691886863e-10,
        -7.642955256461066e-13,
        2.720749435191073e-15,
    ),
}

# r cot(r) = 1 + r^2 P(r^2) for |r| <= 0.83 (float32) or 0.79 (float64). Error 1.1e-8, 6.7e-18.
_COT = {
    32: (-0.3333329, -0.02222816, -0.0020913754, -0.00025258813),
    64: (
        -0.33333333333333465,
        -0.02222222222213971,
        -0.002116402118189488,
        -0.0002116401926442649,
        -2.1377913316169108e-05,
        -2.16399075972071e-06,
        -2.2017776185706243e-07,
        -2.0999465708732856e-08,
        -3.113353972367447e-09,
    ),
}

# atan(t) = t + t^3 P(t^2) for |t| <= 1. Error 1.7e-8, 2e-17.
# The last float64 term is adjusted so that atan(1) rounds to pi / 4.
_ATAN = {
    32: (
        -0.33333153,
        0.19993769,
        -0.14211023,
        0.1066588,
        -0.075519525,
        0.043208793,
        -0.01636605,
        0.0029202239,
    ),
    64: (
        -0.3333333333333307,
        0.1999999999995177,
        -0.14285714282589457,
        0.11111111007379736,
        -0.09090907008397915,
        0.07692279895149585,
        -0.06666404468923574,
        0.058805300527436676,
        -0.0525352777416705,
        0.047223514698048565,
        -0.04219251167041479,
        0.03664330539836621,
        -0.02990596592109456,
        0.021987333473162358,
        -0.013902807203425448,
        0.007198039317720196,
        -0.0028856843387311494,
        0.0008315845359978888,
        -0.00015221625750295198,
        1.3230487185066117e-05,
    ),
}

# asin(t) = t + t^3 P(t^2) for |t| <= 1/2. Error 5.0e-9, 1.5e-17.
_ASIN = {
    32: (0.16666754, 0.07495253, 0.04547591, 0.024152815, 0.042210512),
    64: (
        0.16666666666665383,
        0.07500000000342924,
        0.044642856823570005,
        0.030381959327950875,
        0.02237175359737151,
        0.017359770049642977,
        0.013884608408905574,
        0.012173217062163537,
        0.006511110712684878,
        0.019573231132173696,
        -0.0162930558184071,
        0.0319582936512611,
    ),
}


def _odd_series(t: Reg, square: Reg, table: dict[int, tuple[float, ...]]) -> Reg:
    return polynomial(square, table[t.ty.bits]).fma(square * t, t)


def _subtract_turns(size: Reg, count: Reg, unit: float) -> Reg:
    """`size - count * unit * pi`, where `unit` is a power of two."""
    for part in _PI_PARTS[size.ty.bits]:
        size = count.fma(-unit * part, size)
    return size


def _flip_where_odd(value: Reg, count: Reg) -> Reg:
    return (value.bitcast("u") ^ count << value.ty.bits - 1).bitcast("f")


def _times_sign(value: Reg, x: Reg) -> Reg:
    return (value.bitcast("u") ^ x.bitcast("u") & 1 << x.ty.bits - 1).bitcast("f")


def _sin_near_zero(r: Reg) -> Reg:
    # Rounding errors would otherwise carry the peaks past 1.
    return clamp(_odd_series(r, r * r, _SIN), -1, 1)


def _defer_huge_arguments(result: Reg, name: str, x: Reg, size: Reg) -> Reg:
    """Recomputes huge arguments with the C library, since three parts of pi can't reduce them accurately."""
    return libm.replace_lanes(result, size > by_width(x, 2.0**20, 2.0**45), name, x)


@libm.without_fma("sin")
def sin(x: Reg) -> Reg:
    size = magnitude(x)
    half_turns, parity = round_product(size, 1 / math.pi)
    result = _flip_where_odd(_sin_near_zero(_subtract_turns(size, half_turns, 1)), parity)
    return _defer_huge_arguments(_times_sign(result, x), "sin", x, size)


@libm.without_fma("cos")
def cos(x: Reg) -> Reg:
    """`(-1)^k sin((k + 1/2) pi - |x|)`, where `k = floor(|x| / pi)`."""
    size, shifter = magnitude(x), 2.0 ** fraction_bits(x)
    # Floats just below the shifter are 1/2 apart: the addend is exact, but small sums need rounding up.
    shifted = size.fma(1 / math.pi, shifter - 0.5).max(shifter)
    r = _subtract_turns(-size, shifted - (shifter - 0.5), -1)
    return _defer_huge_arguments(_flip_where_odd(_sin_near_zero(r), shifted.bitcast("u")), "cos", x, size)


@libm.without_fma("tan")
def tan(x: Reg) -> Reg:
    size = magnitude(x)
    quarter_turns, parity = round_product(size, 2 / math.pi)
    r = _subtract_turns(size, quarter_turns, 0.5)
    square = r * r
    r_cot_r = polynomial(square, _COT[x.ty.bits]).fma(square, 1)
    odd = (parity & 1).ne(0)
    result = odd.select(-r_cot_r, r) / odd.select(r, r_cot_r)
    return _defer_huge_arguments(_times_sign(result, x), "tan", x, size)


def _half_pi_minus(angle: Reg) -> Reg:
    high, low, _ = _PI_PARTS[angle.ty.bits]
    return high / 2 - (angle - low / 2)


def _reduced_asin(size: Reg) -> tuple[Reg, Reg]:
    """Whether `size` is below 1/2, and `asin(size)` if so. Otherwise `acos(size) / 2`."""
    small = size < 0.5
    square = small.select(size * size, size.fma(-0.5, 0.5))
    return small, _odd_series(small.select(size, sqrt(square)), square, _ASIN)


def asin(x: Reg) -> Reg:
    small, angle = _reduced_asin(magnitude(x))
    return with_sign(small.select(angle, _half_pi_minus(angle + angle)), x)


def acos(x: Reg) -> Reg:
    small, angle = _reduced_asin(magnitude(x))
    signed = with_sign(angle, x)
    return small.select(_half_pi_minus(signed), signed.fma(2, choose(x < 0, x, math.pi, 0)))


def _first_quadrant_angle(ratio: Reg, steep: Reg) -> Reg:
    """`atan(ratio)` for a ratio in [0, 1], or its complement where `steep` holds."""
    angle = _odd_series(ratio, ratio * ratio, _ATAN)
    return steep.select(_half_pi_minus(angle), angle)


def atan(x: Reg) -> Reg:
    size = magnitude(x)
    steep = size > 1
    return with_sign(_first_quadrant_angle(steep.select(1 / size, size), steep), x)


def atan2(y: Reg, x: Reg) -> Reg:
    rise, run = magnitude(y), magnitude(x)
    steep = rise > run
    ratio = steep.select(run, rise) / steep.select(rise, run)
    # 0 / 0 counts as 0, and inf / inf as 1.
    ratio = rise.eq(run).select(choose(run.eq(0), x, 0, 1), ratio)
    angle = _first_quadrant_angle(ratio, steep)
    return with_sign((x.bitcast("i") < 0).select(math.pi - angle, angle), y)
