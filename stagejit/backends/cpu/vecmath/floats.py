"""What the functions share: the float formats, bit tricks and polynomials.

Coefficient tables are keyed by the float's width and start with the constant term. They are minimax fits,
and the relative error beside each (float32, float64) is that of the rounded coefficients.
"""

from collections.abc import Sequence

from stagejit.backends.cpu.assembly import Operand, Reg

_LONGEST_CHAIN = 8


def fraction_bits(x: Reg) -> int:
    return 23 if x.ty.bits == 32 else 52


def exponent_bias(x: Reg) -> int:
    return 127 if x.ty.bits == 32 else 1023


def by_width(x: Reg, single: float, double: float) -> float:
    return single if x.ty.bits == 32 else double


def magnitude(x: Reg) -> Reg:
    return x.intrinsic("fabs")


def sqrt(x: Reg) -> Reg:
    return x.intrinsic("sqrt")


def with_sign(size: Reg, x: Reg) -> Reg:
    """`copysign`, one instruction shorter because `size` is not negative where `x` is positive."""
    return (size.bitcast("u") | (x.bitcast("u") & 1 << x.ty.bits - 1)).bitcast("f")


def at_most(x: Reg, limit: float) -> Reg:
    """Keeps NaN."""
    return x.like(limit).min(x)


def clamp(x: Reg, low: float, high: float) -> Reg:
    """Keeps NaN."""
    return at_most(x.like(low).max(x), high)


def round_product(x: Reg, factor: float, offset: int = 0) -> tuple[Reg, Reg]:
    """The integer nearest `x * factor`: as a float, and plus `offset` in the low bits of an integer.

    Adding a number whose ulp is 1 does both, and AVX2 has no conversion from float64 to int64.
    """
    shifter = 1.5 * 2 ** fraction_bits(x) + offset
    shifted = x + shifter if factor == 1 else x.fma(factor, shifter)
    return shifted - shifter, shifted.bitcast("u")


def power_of_two(biased_exponent: Reg) -> Reg:
    """Ignores the high bits that `round_product` leaves."""
    return (biased_exponent << fraction_bits(biased_exponent)).bitcast("f")


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """Long polynomials run as two interleaved chains, or latency would bound their speed."""
    if len(coefficients) <= _LONGEST_CHAIN:
        return _horner(x, coefficients)
    square = x * x
    rest = _horner(square, coefficients[2::2]).fma(x, _horner(square, coefficients[1::2]))
    return rest.fma(x, coefficients[0])


def _horner(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def choose(condition: Reg, like: Reg, chosen: Operand, other: Operand) -> Reg:
    """A `select` whose branches may both be plain numbers."""
    return condition.select(like.like(chosen), other)
