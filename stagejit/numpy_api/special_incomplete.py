"""The regularised incomplete gamma and beta functions, differentiable by every argument.

The tail that lies away from the mode is integrated, in the logarithm or the logit of the variable, and the other is its
complement. In those variables the integrand is smooth and log-concave, so one fixed rule of quadrature serves for all
parameters. The first term of the tail's series is taken out, which raises a small shape parameter above 1.
"""

from typing import Any

import numpy as np
import scipy.special
from scipy.special import gammaln

from stagejit.numpy_api.expansions import DECAY, integral, special
from stagejit.numpy_api.special_gamma import STIRLING_FROM, betaln, stirling_error
from stagejit.numpy_api.ufuncs import where


def _reach(slope: Any, curvature: Any) -> Any:
    """Where `slope * u + curvature * u**2 / (2 + u)`, a lower bound on an integrand's decay, equals `DECAY`."""
    linear, quadratic = 2 * slope - DECAY, slope + curvature
    return 4 * DECAY / (linear + np.hypot(linear, np.sqrt(quadratic) * (8 * DECAY) ** 0.5))


def _stirling_form(a: Any, x: Any) -> Any:
    """`log(x**a * exp(-x) / gamma(a))` for large `a`, without the leading terms, which would cancel."""
    excess = (x - a) / a
    logarithm = where(excess > -0.5, np.log1p(excess), np.log(x / a))
    return a * (logarithm - excess) + np.log(a / (2 * np.pi)) / 2 - stirling_error(a)


def _gamma_tail(a: Any, x: Any) -> tuple[Any, Any]:
    """One of the two tails, and whether it is the lower."""
    is_lower = x <= a + 1
    sign, power = where(is_lower, -1.0, 1.0), where(is_lower, -1 - a, a)
    fixed_a, fixed_x = a.detach(), x.detach()
    length = _reach(abs(fixed_x - abs(power.detach())), fixed_x)
    for _ in range(2):  # the upper tail falls faster than the bound says
        length = where(is_lower, length, np.log1p((DECAY + fixed_a * length) / fixed_x))
    area = integral(lambda u, power, sign, x: np.exp(power * u - x * np.expm1(sign * u)), length, power, sign, x)
    # A true power keeps the derivatives right at and near 0.
    is_large = (a >= STIRLING_FROM) & (x > 0)
    exponent = where(is_large, _stirling_form(a, x) - np.log(a), -x - gammaln(a + 1))
    term = where(is_large | (x > 1e4), 1, x**a) * np.exp(exponent)
    return where((x == np.inf) | (a == np.inf), 0, term * where(is_lower, 1 + x * area, a * area)), is_lower


def _incomplete_gamma(a: Any, x: Any, wants_lower: bool) -> Any:
    tail, is_lower = _gamma_tail(a, x)
    excess = tail.detach() - 1
    tail = tail - where((excess > 0) | (is_lower & (a == 0)), excess, 0)  # a rounding error, for `a` near 0
    is_valid = (a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & (a < np.inf)))
    return where(is_valid, where(is_lower == wants_lower, tail, 1 - tail), np.nan)


def _beta_tail(a: Any, b: Any, x: Any) -> tuple[Any, Any]:
    """As `_gamma_tail`, for `x` up to 1/2."""
    total = a + b + 1
    is_lower = x * (total + 1) < a + 1
    sign, power = where(is_lower, -1.0, 1.0), where(is_lower, -1 - a, a)
    fixed_a, fixed_x, fixed_total = a.detach(), x.detach(), total.detach()
    length = _reach(abs(fixed_total * fixed_x - abs(power.detach())), fixed_total * fixed_x * (1 - fixed_x))
    for _ in range(2):
        tighter = np.log1p(np.expm1((DECAY + fixed_a * length) / fixed_total) / fixed_x)
        length = where(is_lower, length, np.minimum(length, tighter))

    def integrand(u: Any, power: Any, sign: Any, total: Any, x: Any) -> Any:
        return np.exp(power * u - total * np.log1p(x * np.expm1(sign * u)))

    area = integral(integrand, length, power, sign, total, x)
    is_large = (a >= STIRLING_FROM) & (x > 0)
    exponent = where(is_large, a * np.log(x), 0) + b * np.log1p(-x) - betaln(a, b)
    term = where(is_large, 1, x**a) * np.exp(where((x == 0) & (exponent > 700), 0, exponent))
    return term * (1 + (a + b) * where(is_lower, x, 1 - x) * area) / where(is_lower, a, b), is_lower


def _incomplete_beta(a: Any, b: Any, x: Any, wants_lower: bool) -> Any:
    is_mirrored = x > 0.5
    tail, is_lower = _beta_tail(where(is_mirrored, b, a), where(is_mirrored, a, b), where(is_mirrored, 1 - x, x))
    value = where((is_lower != is_mirrored) == wants_lower, tail, 1 - tail)
    # As in SciPy, a parameter that is 0 or infinite puts all of the mass at one end.
    at_zero, at_one = (a == 0) | (b == np.inf), (b == 0) | (a == np.inf)
    is_past = where(at_zero, x > 0, x == 1)
    value = where(at_zero | at_one, where(is_past == wants_lower, 1.0, 0.0), value)
    return where((a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_zero & at_one), value, np.nan)


special(scipy.special.gammainc)(lambda a, x: _incomplete_gamma(a, x, True))
special(scipy.special.gammaincc)(lambda a, x: _incomplete_gamma(a, x, False))
special(scipy.special.betainc)(lambda a, b, x: _incomplete_beta(a, b, x, True))
special(scipy.special.betaincc)(lambda a, b, x: _incomplete_beta(a, b, x, False))
