"""What the functions share: the float formats, bit tricks and polynomials.

Coefficient tables are keyed by the float's width and start with the constant term. They are minimax fits,
and the relative error beside each (float32, float64) is that of the rounded coefficients.
"""

from collections.abc import Sequence

from stagejit.backends.cpu.assembly import Operand, Reg

_LONGEST_CHAIN = 5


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
    """The lesser of `x` and `limit`. A NaN stays a NaN."""
    return x.like(limit).min(x)


def clamp(x: Reg, low: float, high: float) -> Reg:
    """Limits `x` to the range from `low` to `high`. A NaN stays a NaN."""
    return at_most(x.like(low).max(x), high)


def round_product(x: Reg, factor: float, offset: int = 0) -> tuple[Reg, Reg]:
    """The integer nearest `x * factor`: as a float, and plus `offset` in the low bits of an integer.

    Adding a number whose ulp is 1 does both, and AVX2 has no conversion from float64 to int64.
    """
    shifter = 1.5 * 2 ** fraction_bits(x) + offset
    shifted = x + shifter if factor == 1 else x.fma(factor, shifter)
    return shifted - shifter, shifted.bitcast("u")


def power_of_two(biased_exponent: Reg) -> Reg:
    """The power of two with this biased exponent. It ignores the high bits that `round_product` leaves."""
    return (biased_exponent << fraction_bits(biased_exponent)).bitcast("f")


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """Estrin's scheme shortens the chain of dependent instructions, and Horner's rule finishes.

    High powers of an ordinary `x` would be subnormal, so float32 stops at the square and float64 at x^4.
    """
    terms = [x.like(coefficient) for coefficient in coefficients]
    for _level in range(x.ty.bits // 32):
        if len(terms) <= _LONGEST_CHAIN:
            break
        unpaired = terms[-1:] if len(terms) % 2 else []
        terms = [high.fma(x, low) for low, high in zip(terms[::2], terms[1::2])] + unpaired
        x = x * x
    total = terms.pop()
    for term in reversed(terms):
        total = total.fma(x, term)
    return total


def choose(condition: Reg, like: Reg, chosen: Operand, other: Operand) -> Reg:
    """A `select` whose branches may both be plain numbers."""
    return condition.select(like.like(chosen), other)
