"""Distributions of one integer. `_univariate.py` says what a subclass must give."""

from typing import Any

import numpy as np

from stagejit.scipy.stats import _special as special
from stagejit.scipy.stats._univariate import Discrete, from_powers, log_one_minus_exp


def _is_count(n: Any) -> Any:
    return (n >= 0) & (n == np.floor(n))


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


def _log_choices(n: Any, k: Any) -> Any:
    return -np.log1p(n) - special.betaln(n - k + 1, k + 1)


class _Bernoulli(Discrete):
    """Bernoulli's distribution."""

    _bounds = (0.0, 1.0)

    def _is_valid(self, p: Any) -> Any:
        return _is_probability(p)

    def _log_density(self, k: Any, p: Any) -> Any:
        return special.xlogy(k, p) + special.xlog1py(1 - k, -p)

    def _density(self, k: Any, p: Any) -> Any:
        return k * p + (1 - k) * (1 - p)

    def _cdf(self, k: Any, p: Any) -> Any:
        return 1 - self._sf(k, p)

    def _sf(self, k: Any, p: Any) -> Any:
        return p * (1 - k)

    def _ppf(self, q: Any, p: Any) -> Any:
        return np.where(q == 0, -1.0, np.where((q > 1 - p) | (q == 1), 1.0, 0.0))


class _Binom(Discrete):
    """The binomial distribution. It has no `ppf` or `isf`."""

    def _is_valid(self, n: Any, p: Any) -> Any:
        return _is_count(n) & _is_probability(p)

    def _support(self, n: Any, _p: Any) -> tuple[Any, Any]:
        return 0.0, n

    def _log_density(self, k: Any, n: Any, p: Any) -> Any:
        return _log_choices(n, k) + special.xlogy(k, p) + special.xlog1py(n - k, -p)

    def _density(self, k: Any, n: Any, p: Any) -> Any:
        return from_powers(self._log_density(k, n, p), _log_choices(n, k), (p, k), (1 - p, n - k))

    def _cdf(self, k: Any, n: Any, p: Any) -> Any:
        return special.betaincc(k + 1, n - k, p)

    def _sf(self, k: Any, n: Any, p: Any) -> Any:
        return special.betainc(k + 1, n - k, p)


class _Betabinom(Discrete):
    """The beta-binomial distribution. It has only `pmf` and `logpmf`."""

    def _is_valid(self, n: Any, a: Any, b: Any) -> Any:
        return _is_count(n) & (a > 0) & (b > 0)

    def _support(self, n: Any, _a: Any, _b: Any) -> tuple[Any, Any]:
        return 0.0, n

    def _log_density(self, k: Any, n: Any, a: Any, b: Any) -> Any:
        return _log_choices(n, k) + special.betaln(k + a, n - k + b) - special.betaln(a, b)


class _Nbinom(Discrete):
    """The negative binomial distribution. It has no `ppf` or `isf`."""

    def _is_valid(self, n: Any, p: Any) -> Any:
        return (n > 0) & (p > 0) & (p <= 1)

    def _log_density(self, k: Any, n: Any, p: Any) -> Any:
        return n * np.log(p) + special.xlog1py(k, -p) - np.log(n + k) - special.betaln(n, k + 1)

    def _density(self, k: Any, n: Any, p: Any) -> Any:
        log_factor = n * np.log(p) - np.log(n + k) - special.betaln(n, k + 1)
        return from_powers(self._log_density(k, n, p), log_factor, (1 - p, k))

    def _cdf(self, k: Any, n: Any, p: Any) -> Any:
        return special.betainc(n, k + 1, p)

    def _sf(self, k: Any, n: Any, p: Any) -> Any:
        return special.betaincc(n, k + 1, p)


class _Geom(Discrete):
    """The geometric distribution, of the number of trials. It has no `ppf` or `isf`."""

    _bounds = (1.0, np.inf)

    def _is_valid(self, p: Any) -> Any:
        return (p > 0) & (p <= 1)

    def _log_density(self, k: Any, p: Any) -> Any:
        return special.xlog1py(k - 1, -p) + np.log(p)

    def _density(self, k: Any, p: Any) -> Any:
        return from_powers(self._log_density(k, p), np.log(p), (1 - p, k - 1))

    def _logsf(self, k: Any, p: Any) -> Any:
        return k * np.log1p(-p)

    def _logcdf(self, k: Any, p: Any) -> Any:
        return log_one_minus_exp(self._logsf(k, p))

    def _sf(self, k: Any, p: Any) -> Any:
        return np.exp(self._logsf(k, p))

    def _cdf(self, k: Any, p: Any) -> Any:
        return -np.expm1(self._logsf(k, p))


class _Poisson(Discrete):
    """Poisson's distribution. It has no `ppf` or `isf`."""

    def _is_valid(self, mu: Any) -> Any:
        return mu >= 0

    def _log_density(self, k: Any, mu: Any) -> Any:
        return special.xlogy(k, mu) - mu - special.gammaln(k + 1)

    def _density(self, k: Any, mu: Any) -> Any:
        return from_powers(self._log_density(k, mu), -mu - special.gammaln(k + 1), (mu, k))

    def _cdf(self, k: Any, mu: Any) -> Any:
        return special.gammaincc(k + 1, mu)

    def _sf(self, k: Any, mu: Any) -> Any:
        return special.gammainc(k + 1, mu)


bernoulli, betabinom, binom, geom, nbinom, poisson = (
    _Bernoulli(),
    _Betabinom(),
    _Binom(),
    _Geom(),
    _Nbinom(),
    _Poisson(),
)

__all__ = [name for name, value in globals().items() if isinstance(value, Discrete)]
