"""What all distributions of one variable share: arguments, location and scale, and the values outside the support.

A distribution is a subclass that gives formulas for its standard form, each taking the variable and then the shape
parameters. They need hold only inside the support: `np.where` keeps what they give elsewhere out of every derivative.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from inspect import Parameter, Signature, signature
from typing import Any

import numpy as np

from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.dynamic import Dynamic
from stagejit.eager.jumps import INTEGRATION, check_jump
from stagejit.eager.tensor import Tensor, edges_of, wrap
from stagejit.errors import UnsupportedError, user_frame
from stagejit.ir.types import FLOAT64
from stagejit.modes import errstate
from stagejit.numpy_api.arguments import real_array
from stagejit.numpy_api.ufuncs import as_dtype, weak_operand


def in_common_dtype(*values: Any, widen: bool = False) -> tuple[np.dtype, list[Any]]:
    """The floating dtype of a result, and the values as tensors or ndarrays of it or, with `widen`, of float64."""
    given = [x if type(x) in (int, float, Dynamic) else real_array(x) for x in values]
    dtype = np.result_type(*[getattr(x, "dtype", 0.0) if type(x) is not Dynamic else 0.0 for x in given], 0.0)
    working = FLOAT64 if widen else dtype
    return dtype, [
        wrap(as_dtype(weak_operand(x), working)) if isinstance(x, Tensor | Dynamic) else np.asarray(x, working)
        for x in given
    ]


def finished(value: Any, dtype: np.dtype) -> Any:
    """As in SciPy, a result without tensors and without axes is a scalar."""
    return value.astype(dtype, copy=False) if isinstance(value, Tensor) else np.asarray(value, dtype)[()]


def unless(condition: Any, replacement: Any, value: Any) -> Any:
    """`np.where`, which costs nothing if the condition is known to be false, as it is for most constant parameters."""
    if not isinstance(condition, Tensor) and not np.any(condition) and not np.ndim(condition):
        return value
    return np.where(condition, replacement, value)


def log_one_minus_exp(x: Any) -> Any:
    return np.where(x > -0.7, np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def from_powers(logarithm: Any, log_factor: Any, *powers: tuple[Any, Any]) -> Any:
    """`exp(logarithm)`, which equals `exp(log_factor)` times `base ** exponent` for each of the `powers`.

    Where a power is 0, the logarithm is infinite and would make every derivative NaN, so the product is used there.
    """
    vanishes, product = np.False_, np.exp(np.minimum(log_factor, 700))  # an overflow would turn the 0 into NaN
    for base, exponent in powers:
        vanishes, product = vanishes | ((base == 0) & (exponent > 0)), product * base**exponent
    return unless(vanishes, product, np.exp(logarithm))


class Frozen(Stateful):
    """A distribution with its parameters. Its methods take only the variable."""

    def __init__(self, dist: Any, *args: Any, **kwds: Any) -> None:
        self.dist, self.args, self.kwds = dist, args, kwds

    def _guarded_attributes(self) -> Iterable[str]:
        return ("dist", "args", "kwds")

    def _apply(self, method: str, x: Any) -> Any:
        return getattr(self.dist, method)(x, *self.args, **self.kwds)

    def pdf(self, x: Any) -> Any:
        return self._apply("pdf", x)

    def logpdf(self, x: Any) -> Any:
        return self._apply("logpdf", x)

    def pmf(self, k: Any) -> Any:
        return self._apply("pmf", k)

    def logpmf(self, k: Any) -> Any:
        return self._apply("logpmf", k)

    def cdf(self, x: Any) -> Any:
        return self._apply("cdf", x)

    def logcdf(self, x: Any) -> Any:
        return self._apply("logcdf", x)

    def sf(self, x: Any) -> Any:
        return self._apply("sf", x)

    def logsf(self, x: Any) -> Any:
        return self._apply("logsf", x)

    def ppf(self, q: Any) -> Any:
        return self._apply("ppf", q)

    def isf(self, q: Any) -> Any:
        return self._apply("isf", q)


class _Univariate:
    """The formulas are `_log_density`, whose parameters name the shapes, and those below that a subclass replaces."""

    _log_density: Callable[..., Any]
    _placement: dict[str, int]  # the parameters that follow the shapes, with their defaults
    _bounds: tuple[float, float] = (-np.inf, np.inf)

    def _is_valid(self, *shapes: Any) -> Any:
        """By default, each shape parameter must be positive."""
        valid = np.True_
        for shape in shapes:
            valid = valid & (shape > 0)
        return valid

    def _support(self, *_shapes: Any) -> tuple[Any, Any]:
        return self._bounds

    def _density(self, x: Any, *shapes: Any) -> Any:
        return np.exp(self._log_density(x, *shapes))

    def _missing(self, methods: str) -> UnsupportedError:
        return UnsupportedError(f"the distribution {type(self).__name__[1:].lower()} has no {methods} for tensors")

    def _cdf(self, *_arguments: Any) -> Any:
        raise self._missing("cdf or sf")

    def _sf(self, *_arguments: Any) -> Any:
        raise self._missing("cdf or sf")

    def _logcdf(self, x: Any, *shapes: Any) -> Any:
        lower = self._cdf(x, *shapes)
        return np.where(lower < 0.5, np.log(lower), np.log1p(-self._sf(x, *shapes)))

    def _logsf(self, x: Any, *shapes: Any) -> Any:
        upper = self._sf(x, *shapes)
        return np.where(upper < 0.5, np.log(upper), np.log1p(-self._cdf(x, *shapes)))

    def _ppf(self, *_arguments: Any) -> Any:
        raise self._missing("ppf or isf")

    def _isf(self, q: Any, *shapes: Any) -> Any:
        return self._ppf(1 - q, *shapes)

    @cached_property
    def __signature__(self) -> Signature:
        shapes = list(signature(self._log_density).parameters)[1:]
        defaults = {**dict.fromkeys(shapes, Parameter.empty), **self._placement}
        return Signature([Parameter(x, Parameter.POSITIONAL_OR_KEYWORD, default=y) for x, y in defaults.items()])

    def __call__(self, *args: Any, **kwds: Any) -> Frozen:
        self.__signature__.bind(*args, **kwds)
        return Frozen(self, *args, **kwds)

    def _evaluate(self, compute: Callable[..., Any], x: Any, args: Any, kwds: Any) -> Any:
        """Calls `compute(x, loc, scale, *shapes)`, and gives NaN where the parameters are invalid."""
        bound = self.__signature__.bind(*args, **kwds)
        bound.apply_defaults()
        given = dict(bound.arguments)
        placement = given.pop("loc"), given.pop("scale", 1)
        # Shape parameters bring differences of large logarithms, for which float32 has too few digits.
        dtype, (x, loc, scale, *shapes) = in_common_dtype(x, *placement, *given.values(), widen=bool(given))
        with errstate(all="ignore"):
            value = compute(x, loc, unless(scale <= 0, np.nan, scale), *shapes)
            return finished(unless(~self._is_valid(*shapes), np.nan, value), dtype)

    def _is_outside(self, z: Any, *shapes: Any) -> Any:
        low, high = self._support(*shapes)
        is_bounded = any(type(end) is not float or abs(end) < np.inf for end in (low, high))
        return (z < low) | (z > high) | (abs(z) == np.inf) if is_bounded else False

    def _cumulative(self, formula: Callable[..., Any], ends: tuple[float, float], x: Any, args: Any, kwds: Any) -> Any:
        def compute(x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
            z, is_below, is_above = self._located((x - loc) / scale, *self._support(*shapes))
            return np.where(is_below, ends[0], np.where(is_above, ends[1], formula(z, *shapes)))

        return self._evaluate(compute, x, args, kwds)

    def _located(self, z: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
        """The argument of the cumulative formulas, and whether all of the mass lies above or below it."""
        return z, (z < low) | (z == -np.inf), (z > high) | (z == np.inf)

    def _quantile(self, formula: Callable[..., Any], q: Any, args: Any, kwds: Any) -> Any:
        def compute(q: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
            return np.where((q >= 0) & (q <= 1), loc + scale * formula(q, *shapes), np.nan)

        return self._evaluate(compute, q, args, kwds)

    def cdf(self, x: Any, *args: Any, **kwds: Any) -> Any:
        return self._cumulative(self._cdf, (0.0, 1.0), x, args, kwds)

    def logcdf(self, x: Any, *args: Any, **kwds: Any) -> Any:
        return self._cumulative(self._logcdf, (-np.inf, 0.0), x, args, kwds)

    def sf(self, x: Any, *args: Any, **kwds: Any) -> Any:
        return self._cumulative(self._sf, (1.0, 0.0), x, args, kwds)

    def logsf(self, x: Any, *args: Any, **kwds: Any) -> Any:
        return self._cumulative(self._logsf, (0.0, -np.inf), x, args, kwds)

    def ppf(self, q: Any, *args: Any, **kwds: Any) -> Any:
        return self._quantile(self._ppf, q, args, kwds)

    def isf(self, q: Any, *args: Any, **kwds: Any) -> Any:
        return self._quantile(self._isf, q, args, kwds)


class Continuous(_Univariate):
    _placement = {"loc": 0, "scale": 1}  # noqa: RUF012

    def _standardised(self, x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
        """A density may jump at an edge of its support, so within an integrator an edge that moves is warned of."""
        if integration := INTEGRATION.get():
            ends = [end for end in self._support(*shapes) if isinstance(end, Tensor) or np.isfinite(end)]
            places = [loc + scale * end if isinstance(end, Tensor) or end else loc for end in ends]
            check_jump(integration, edges_of(places), user_frame())
        return (x - loc) / scale

    def logpdf(self, x: Any, *args: Any, **kwds: Any) -> Any:
        def compute(x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
            z = self._standardised(x, loc, scale, *shapes)
            return unless(self._is_outside(z, *shapes), -np.inf, self._log_density(z, *shapes) - np.log(scale))

        return self._evaluate(compute, x, args, kwds)

    def pdf(self, x: Any, *args: Any, **kwds: Any) -> Any:
        def compute(x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
            z = self._standardised(x, loc, scale, *shapes)
            return np.where(self._is_outside(z, *shapes) | (abs(z) == np.inf), 0.0, self._density(z, *shapes) / scale)

        return self._evaluate(compute, x, args, kwds)


class Symmetric(Continuous):
    """A distribution whose upper tail mirrors the lower."""

    def _sf(self, x: Any, *shapes: Any) -> Any:
        return self._cdf(-x, *shapes)

    def _logsf(self, x: Any, *shapes: Any) -> Any:
        return self._logcdf(-x, *shapes)

    def _isf(self, q: Any, *shapes: Any) -> Any:
        return -self._ppf(q, *shapes)


class Discrete(_Univariate):
    """Its `_log_density` is the logarithm of the mass at an integer."""

    _placement = {"loc": 0}  # noqa: RUF012
    _bounds = (0.0, np.inf)

    def _located(self, z: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
        return np.floor(z), z < low, z >= high

    def _mass(self, formula: Callable[..., Any], of_none: float, k: Any, args: Any, kwds: Any) -> Any:
        def compute(k: Any, loc: Any, _scale: Any, *shapes: Any) -> Any:
            z = k - loc
            return unless(self._is_outside(z, *shapes) | (np.floor(z) < z), of_none, formula(z, *shapes))

        return self._evaluate(compute, k, args, kwds)

    def logpmf(self, k: Any, *args: Any, **kwds: Any) -> Any:
        return self._mass(self._log_density, -np.inf, k, args, kwds)

    def pmf(self, k: Any, *args: Any, **kwds: Any) -> Any:
        return self._mass(self._density, 0.0, k, args, kwds)
