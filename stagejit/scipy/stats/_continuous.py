"""Continuous distributions of one variable. `_univariate.py` says what a subclass must give."""

import math
from typing import Any

import numpy as np

from stagejit.numpy_api.expansions import integral
from stagejit.scipy.stats import _special as special
from stagejit.scipy.stats._univariate import Continuous, Symmetric, from_powers, log_one_minus_exp, unless

_LOG_2, _LOG_PI = math.log(2), math.log(math.pi)
_LOG_ROOT_TWO_PI = (_LOG_2 + _LOG_PI) / 2
_POSITIVE = (0.0, np.inf)


def _log1p_square(x: Any) -> Any:
    return np.where(abs(x) < 1e9, np.log1p(x * x), 2 * np.log(abs(x)))


class _Norm(Symmetric):
    """The normal distribution."""

    def _log_density(self, x: Any) -> Any:
        return -0.5 * x * x - _LOG_ROOT_TWO_PI

    _cdf, _logcdf, _ppf = special.ndtr, special.log_ndtr, special.ndtri


class _Cauchy(Symmetric):
    """Cauchy's distribution."""

    def _log_density(self, x: Any) -> Any:
        return -_LOG_PI - _log1p_square(x)

    def _cdf(self, x: Any) -> Any:
        return np.arctan2(1, -x) / np.pi

    def _ppf(self, q: Any) -> Any:
        tail = np.where(q < 0.5, -1 / np.tan(np.pi * q), 1 / np.tan(np.pi * (1 - q)))
        return np.where(abs(q - 0.5) < 0.25, np.tan(np.pi * (q - 0.5)), tail)


class _Laplace(Symmetric):
    """Laplace's distribution."""

    def _log_density(self, x: Any) -> Any:
        return -abs(x) - _LOG_2

    def _cdf(self, x: Any) -> Any:
        return np.where(x > 0, 1 - np.exp(-x) / 2, np.exp(x) / 2)

    def _logcdf(self, x: Any) -> Any:
        return np.where(x > 0, np.log1p(np.exp(-x) / -2), x - _LOG_2)

    def _ppf(self, q: Any) -> Any:
        return np.where(q > 0.5, -np.log(2 * (1 - q)), np.log(2 * q))


class _Logistic(Symmetric):
    """The logistic distribution."""

    def _log_density(self, x: Any) -> Any:
        return special.log_expit(x) + special.log_expit(-x)

    def _cdf(self, x: Any) -> Any:
        return np.exp(special.log_expit(x))  # unlike that of `expit`, its slope stays accurate in the upper tail

    _logcdf, _ppf = special.log_expit, special.logit


class _T(Symmetric):
    """Student's t distribution. It has no `ppf` or `isf`."""

    def _log_density(self, x: Any, df: Any) -> Any:
        root = np.sqrt(df)
        finite = -special.betaln(df / 2, 0.5) - np.log(root) - (df + 1) / 2 * _log1p_square(x / root)
        return unless(df == np.inf, norm._log_density(x), finite)

    def _cdf(self, x: Any, df: Any) -> Any:
        square = x * x
        is_near = square < df
        a, b = np.where(is_near, 0.5, df / 2), np.where(is_near, df / 2, 0.5)
        share = np.where(is_near, square, df) / (df + square)
        tail = np.where(is_near, special.betaincc(a, b, share), special.betainc(a, b, share)) / 2
        # The tail is a function of the square, and so hides the derivatives at 0.
        area = integral(lambda u, df: np.exp(np.log1p(u * u / df) * (df + 1) / -2), x, df, count=12)
        central = 0.5 + area * self._density(0.0, df)
        finite = np.where(4 * square < np.minimum(df, 1), central, np.where(x < 0, tail, 1 - tail))
        return unless(df == np.inf, special.ndtr(x), finite)


class _Gennorm(Symmetric):
    """The generalised normal distribution. It has no `ppf` or `isf`."""

    def _log_density(self, x: Any, beta: Any) -> Any:
        return -_LOG_2 - special.gammaln(1 + 1 / beta) - np.where(x < 0, -x, x) ** beta

    def _cdf(self, x: Any, beta: Any) -> Any:
        size, k = np.where(x < 0, -x, x), np.arange(12)
        # Near 0 the series of the density is integrated, since the tail hides the derivatives there.
        powers = beta[..., None] * k + 1
        area = (size[..., None] ** powers / powers * ((-1) ** k / special.factorial(k))).sum(-1)
        central = 0.5 - area / (2 * special.gamma(1 + 1 / beta))
        tail = np.where(size**beta < 0.2, central, special.gammaincc(1 / beta, size**beta) / 2)
        return np.where(x < 0, tail, 1 - tail)


class _Uniform(Continuous):
    """The uniform distribution from `loc` to `loc + scale`."""

    _bounds = (0.0, 1.0)

    def _log_density(self, x: Any) -> Any:
        return 0 * x

    def _cdf(self, x: Any) -> Any:
        return x

    def _sf(self, x: Any) -> Any:
        return 1 - x

    _ppf = _cdf


class _FromSurvival(Continuous):
    """A distribution that is given by `_logsf`, and by `_at_log_survival`, which inverts that."""

    _at_log_survival: Any

    def _sf(self, x: Any, *shapes: Any) -> Any:
        return np.exp(self._logsf(x, *shapes))

    def _cdf(self, x: Any, *shapes: Any) -> Any:
        return -np.expm1(self._logsf(x, *shapes))

    def _logcdf(self, x: Any, *shapes: Any) -> Any:
        return log_one_minus_exp(self._logsf(x, *shapes))

    def _ppf(self, q: Any, *shapes: Any) -> Any:
        return self._at_log_survival(np.log1p(-q), *shapes)

    def _isf(self, q: Any, *shapes: Any) -> Any:
        return self._at_log_survival(np.log(q), *shapes)


class _Expon(_FromSurvival):
    """The exponential distribution."""

    _bounds = _POSITIVE

    def _log_density(self, x: Any) -> Any:
        return -x

    _logsf = _at_log_survival = _log_density


class _Pareto(_FromSurvival):
    """Pareto's distribution."""

    _bounds = (1.0, np.inf)

    def _log_density(self, x: Any, b: Any) -> Any:
        return np.log(b) - (b + 1) * np.log(x)

    def _logsf(self, x: Any, b: Any) -> Any:
        return -b * np.log(x)

    def _at_log_survival(self, logarithm: Any, b: Any) -> Any:
        return np.exp(-logarithm / b)


class _WeibullMin(_FromSurvival):
    """Weibull's distribution."""

    _bounds = _POSITIVE

    def _log_density(self, x: Any, c: Any) -> Any:
        return np.log(c) + special.xlogy(c - 1, x) - x**c

    def _density(self, x: Any, c: Any) -> Any:
        return from_powers(self._log_density(x, c), np.log(c) - x**c, (x, c - 1))

    def _logsf(self, x: Any, c: Any) -> Any:
        return -(x**c)

    def _at_log_survival(self, logarithm: Any, c: Any) -> Any:
        return (-logarithm) ** (1 / c)


class _GumbelL(_FromSurvival):
    """Gumbel's distribution of a minimum."""

    def _log_density(self, x: Any) -> Any:
        return np.where(x == np.inf, -np.inf, x - np.exp(x))

    def _logsf(self, x: Any) -> Any:
        return -np.exp(x)

    def _logcdf(self, x: Any) -> Any:
        return np.where(x < 0, x + np.log(special.exprel(-np.exp(x))), log_one_minus_exp(-np.exp(x)))

    def _at_log_survival(self, logarithm: Any) -> Any:
        return np.log(-logarithm)


def _mirrored(formula: Any) -> Any:
    return lambda _self, x: formula(-x)


gumbel_l = _GumbelL()


class _GumbelR(Continuous):
    """Gumbel's distribution of a maximum."""

    _log_density = _mirrored(gumbel_l._log_density)
    _cdf, _sf = _mirrored(gumbel_l._sf), _mirrored(gumbel_l._cdf)
    _logcdf, _logsf = _mirrored(gumbel_l._logsf), _mirrored(gumbel_l._logcdf)

    def _ppf(self, q: Any) -> Any:
        return -gumbel_l._isf(q)

    def _isf(self, q: Any) -> Any:
        return -gumbel_l._ppf(q)


class _Gamma(Continuous):
    """The gamma distribution. It has no `ppf` or `isf`."""

    _bounds = _POSITIVE

    def _log_density(self, x: Any, a: Any) -> Any:
        return special.xlogy(a - 1, x) - x - special.gammaln(a)

    def _density(self, x: Any, a: Any) -> Any:
        return from_powers(self._log_density(x, a), -x - special.gammaln(a), (x, a - 1))

    def _cdf(self, x: Any, a: Any) -> Any:
        return special.gammainc(a, x)

    def _sf(self, x: Any, a: Any) -> Any:
        return special.gammaincc(a, x)


class _Chi2(Continuous):
    """The chi-squared distribution. It has no `ppf` or `isf`."""

    _bounds = _POSITIVE

    def _log_density(self, x: Any, df: Any) -> Any:
        return gamma._log_density(x / 2, df / 2) - _LOG_2

    def _density(self, x: Any, df: Any) -> Any:
        return gamma._density(x / 2, df / 2) / 2

    def _cdf(self, x: Any, df: Any) -> Any:
        return special.gammainc(df / 2, x / 2)

    def _sf(self, x: Any, df: Any) -> Any:
        return special.gammaincc(df / 2, x / 2)


class _AboveZero(Continuous):
    """A distribution whose formulas don't hold at 0 itself, where the density and all of its derivatives vanish."""

    def _support(self, *shapes: Any) -> tuple[Any, Any]:
        return np.finfo(shapes[0].dtype).tiny, np.inf


class _Invgamma(_AboveZero):
    """The inverse gamma distribution. It has no `ppf` or `isf`."""

    def _log_density(self, x: Any, a: Any) -> Any:
        return -(a + 1) * np.log(x) - 1 / x - special.gammaln(a)

    def _cdf(self, x: Any, a: Any) -> Any:
        return special.gammaincc(a, 1 / x)

    def _sf(self, x: Any, a: Any) -> Any:
        return special.gammainc(a, 1 / x)


def _of_logarithm(formula: Any) -> Any:
    return lambda _self, x, s: formula(np.log(x) / s)


norm = _Norm()


class _Lognorm(_AboveZero):
    """The log-normal distribution."""

    def _log_density(self, x: Any, s: Any) -> Any:
        return norm._log_density(np.log(x) / s) - np.log(x) - np.log(s)

    _cdf, _sf, _logcdf, _logsf = map(_of_logarithm, (norm._cdf, norm._sf, norm._logcdf, norm._logsf))

    def _ppf(self, q: Any, s: Any) -> Any:
        return np.exp(s * special.ndtri(q))

    def _isf(self, q: Any, s: Any) -> Any:
        return np.exp(-s * special.ndtri(q))


class _Halfnorm(Continuous):
    """The half-normal distribution."""

    _bounds = _POSITIVE

    def _log_density(self, x: Any) -> Any:
        return norm._log_density(x) + _LOG_2

    def _cdf(self, x: Any) -> Any:
        return special.erf(x * 0.5**0.5)

    def _sf(self, x: Any) -> Any:
        return special.erfc(x * 0.5**0.5)

    def _logsf(self, x: Any) -> Any:
        return np.where(x < 1, np.log1p(-self._cdf(x)), special.log_ndtr(-x) + _LOG_2)

    def _ppf(self, q: Any) -> Any:
        return special.erfinv(q) * 2**0.5

    def _isf(self, q: Any) -> Any:
        return special.erfcinv(q) * 2**0.5


class _Halfcauchy(Continuous):
    """The half-Cauchy distribution."""

    _bounds = _POSITIVE

    def _log_density(self, x: Any) -> Any:
        return cauchy._log_density(x) + _LOG_2

    def _cdf(self, x: Any) -> Any:
        return np.arctan(x) * (2 / np.pi)

    def _sf(self, x: Any) -> Any:
        return 2 * cauchy._sf(x)

    def _ppf(self, q: Any) -> Any:
        return np.where(q < 0.5, np.tan(np.pi / 2 * q), self._isf(1 - q))

    def _isf(self, q: Any) -> Any:
        return cauchy._isf(q / 2)


class _Beta(Continuous):
    """The beta distribution. It has no `ppf` or `isf`."""

    _bounds = (0.0, 1.0)

    def _log_density(self, x: Any, a: Any, b: Any) -> Any:
        return special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b)

    def _density(self, x: Any, a: Any, b: Any) -> Any:
        return from_powers(self._log_density(x, a, b), -special.betaln(a, b), (x, a - 1), (1 - x, b - 1))

    def _cdf(self, x: Any, a: Any, b: Any) -> Any:
        return special.betainc(a, b, x)

    def _sf(self, x: Any, a: Any, b: Any) -> Any:
        return special.betaincc(a, b, x)


def _log_normal_mass(low: Any, high: Any) -> Any:
    """`log(ndtr(high) - ndtr(low))`, from the lower tail, where it is accurate. An infinite end has no gradient."""
    is_mirrored = low > -high
    low, high = np.where(is_mirrored, -high, low), np.where(is_mirrored, -low, high)
    whole = np.where(high == np.inf, 0.0, special.log_ndtr(high))
    return np.where(low == -np.inf, whole, whole + log_one_minus_exp(special.log_ndtr(low) - whole))


class _Truncnorm(Continuous):
    """The normal distribution between `a` and `b`, in units of `scale` from `loc`. It has no `ppf` or `isf`."""

    def _is_valid(self, a: Any, b: Any) -> Any:
        return a < b

    def _support(self, a: Any, b: Any) -> tuple[Any, Any]:
        return a, b

    def _located(self, z: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
        return z, z <= low, z >= high

    def _log_density(self, x: Any, a: Any, b: Any) -> Any:
        return norm._log_density(x) - _log_normal_mass(a, b)

    def _logcdf(self, x: Any, a: Any, b: Any) -> Any:
        total = _log_normal_mass(a, b)
        lower = _log_normal_mass(a, x) - total
        return np.where(lower < -0.7, lower, np.log1p(-np.exp(_log_normal_mass(x, b) - total)))

    def _logsf(self, x: Any, a: Any, b: Any) -> Any:
        return self._logcdf(-x, -b, -a)

    def _cdf(self, x: Any, a: Any, b: Any) -> Any:
        return np.exp(self._logcdf(x, a, b))

    def _sf(self, x: Any, a: Any, b: Any) -> Any:
        return self._cdf(-x, -b, -a)


class _Vonmises(Continuous):
    """Von Mises's distribution, whose density repeats along the whole line. It has only `pdf` and `logpdf`."""

    def _is_valid(self, kappa: Any) -> Any:
        return kappa >= 0

    def _log_density(self, x: Any, kappa: Any) -> Any:
        scaled = unless(kappa == 0, special.i0(kappa) * np.exp(-kappa), special.i0e(kappa))  # `i0e` has a kink at 0
        return -2 * kappa * np.sin(x / 2) ** 2 - np.log(2 * np.pi * scaled)


class _Wrapcauchy(Continuous):
    """Cauchy's distribution, wrapped round a circle. It has only `pdf` and `logpdf`."""

    _bounds = (0.0, 2 * np.pi)

    def _is_valid(self, c: Any) -> Any:
        return (c > 0) & (c < 1)

    def _log_density(self, x: Any, c: Any) -> Any:
        return np.log((1 - c) * (1 + c) / (2 * np.pi * ((1 - c) ** 2 + 4 * c * np.sin(x / 2) ** 2)))


beta, cauchy, chi2, expon, gamma, gennorm = _Beta(), _Cauchy(), _Chi2(), _Expon(), _Gamma(), _Gennorm()
gumbel_r, halfcauchy, halfnorm, invgamma, laplace = _GumbelR(), _Halfcauchy(), _Halfnorm(), _Invgamma(), _Laplace()
logistic, lognorm, pareto, t, truncnorm, uniform = _Logistic(), _Lognorm(), _Pareto(), _T(), _Truncnorm(), _Uniform()
vonmises, weibull_min, wrapcauchy = _Vonmises(), _WeibullMin(), _Wrapcauchy()

__all__ = [name for name, value in globals().items() if isinstance(value, Continuous)]
