"""Distributions of vectors."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.tensor import Tensor
from stagejit.modes import errstate
from stagejit.numpy_api.registry import require_default
from stagejit.scipy.linalg import solve_triangular
from stagejit.scipy.stats import _special as special
from stagejit.scipy.stats._continuous import norm
from stagejit.scipy.stats._univariate import Frozen, finished, in_common_dtype, unless
from stagejit.special import logsumexp


def _log_normal_density(deviations: Any, cov: Any) -> Any:
    """The components lie along the last axis of `deviations`."""
    factor, size = np.linalg.cholesky(cov), cov.shape[0]
    whitened = solve_triangular(factor, deviations.reshape(-1, size).T, lower=True, check_finite=False)
    squares = (whitened * whitened).sum(0).reshape(deviations.shape[:-1])
    return -0.5 * squares - (np.log(np.diagonal(factor)).sum() + size * math.log(2 * math.pi) / 2)


def _is_off_simplex(x: Any, axis: int, dtype: np.dtype) -> Any:
    return (x < 0).any(axis) | (abs(x.sum(axis) - 1) > max(1e-9, 100 * float(np.finfo(dtype).eps)))


class _MultivariateNormal:
    """The multivariate normal distribution, with `pdf` and `logpdf`. `cov` must be positive definite."""

    def __call__(self, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Frozen:
        return Frozen(self, mean, cov, allow_singular)

    def logpdf(self, x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
        require_default("multivariate_normal", allow_singular=(allow_singular, False))
        dtype, (x, centre, cov) = in_common_dtype(x, 0 if mean is None else mean, 1 if cov is None else cov)
        size = centre.size if mean is not None else cov.shape[0] if cov.ndim else 1
        if centre.ndim > 1 and size != 1:
            raise ValueError(f"Array 'mean' must be a vector of length {size}.")
        if cov.shape not in ((), (size,), (size, size)):
            raise ValueError(f"Dimension mismatch: 'cov' has shape {cov.shape}, but 'mean' has length {size}.")
        x = x[..., None] if not x.ndim or (x.ndim == 1 and size == 1) else x
        if x.shape[-1] not in (1, size):
            raise ValueError(f"the last axis of x has length {x.shape[-1]}, but the distribution has {size} components")
        deviations = x - (centre.reshape(-1) if mean is not None else np.zeros(size, dtype))
        matrix = cov if cov.ndim == 2 else cov * np.eye(size, dtype=dtype)
        return finished(_log_normal_density(deviations, matrix).squeeze(), dtype)

    def pdf(self, x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
        return np.exp(self.logpdf(x, mean, cov, allow_singular))


class _Dirichlet:
    """Dirichlet's distribution, with `pdf` and `logpdf`. Where SciPy rejects a value, a tensor gives NaN."""

    def __call__(self, alpha: Any) -> Frozen:
        return Frozen(self, alpha)

    def logpdf(self, x: Any, alpha: Any) -> Any:
        dtype, (x, alpha) = in_common_dtype(x, alpha, widen=True)
        if alpha.ndim != 1:
            raise ValueError(f"Parameter vector 'a' must be one dimensional, but a.shape = {alpha.shape}.")
        if x.ndim not in (1, 2) or alpha.shape[0] - x.shape[0] not in (0, 1):
            raise ValueError(f"x, of shape {x.shape}, must have as many rows as alpha has elements, or one fewer")
        if x.shape[0] != alpha.shape[0]:
            x = np.concatenate([x, 1 - x.sum(0, keepdims=True)])
        with errstate(all="ignore"):
            value = special.xlogy(alpha - 1, x.T).sum(-1) + special.gammaln(alpha.sum()) - special.gammaln(alpha).sum()
        faults = {"All parameters must be greater than 0": (alpha <= 0).any()}
        faults["The input vector 'x' must lie within the normal simplex"] = _is_off_simplex(x, 0, dtype)
        for message, fault in faults.items():
            if isinstance(fault, Tensor):
                value = np.where(fault, np.nan, value)
            elif np.any(fault):
                raise ValueError(message)
        return finished(value.squeeze(), dtype)

    def pdf(self, x: Any, alpha: Any) -> Any:
        return np.exp(self.logpdf(x, alpha))


class _Multinomial:
    """The multinomial distribution, with `pmf` and `logpmf`. Probabilities that don't sum to 1 give NaN."""

    def __call__(self, n: Any, p: Any) -> Frozen:
        return Frozen(self, n, p)

    def logpmf(self, x: Any, n: Any, p: Any) -> Any:
        dtype, (x, n, wide) = in_common_dtype(x, n, p, widen=True)
        if not x.ndim or not wide.ndim or x.shape[-1] != wide.shape[-1]:
            raise ValueError(f"x and p must have last axes of one length, but their shapes are {x.shape}, {wide.shape}")
        with errstate(all="ignore"):
            value = special.gammaln(n + 1) + (special.xlogy(x, wide) - special.gammaln(x + 1)).sum(-1)
        value = unless(((x < 0) | (x != np.floor(x))).any(-1) | (x.sum(-1) != n), -np.inf, value)
        return finished(unless((n < 0) | _is_off_simplex(wide, -1, in_common_dtype(p)[0]), np.nan, value), dtype)

    def pmf(self, x: Any, n: Any, p: Any) -> Any:
        return np.exp(self.logpmf(x, n, p))


multivariate_normal, dirichlet, multinomial = _MultivariateNormal(), _Dirichlet(), _Multinomial()


class gaussian_kde(Stateful):
    """A kernel density estimate, with `pdf` (or `evaluate`, or a call), `logpdf` and `integrate_box_1d`.

    It is differentiable by the data, the weights and a `bw_method` that is a tensor.
    """

    def __init__(self, dataset: Any, bw_method: Any = None, weights: Any = None) -> None:
        _, (dataset, shares) = in_common_dtype(dataset, 1 if weights is None else weights)
        self.dataset = np.atleast_2d(dataset)
        self.d, self.n = self.dataset.shape
        if self.n < 2 or self.d > self.n:
            raise ValueError(
                "`dataset` needs at least two samples, and as many as it has dimensions, one in each column"
            )
        if weights is not None and shares.shape != (self.n,):
            raise ValueError("`weights` input should be of length n")
        shares = shares * np.ones_like(self.dataset[0])
        self.weights = shares / shares.sum()
        self.neff = 1 / (self.weights * self.weights).sum()
        self.set_bandwidth("scott" if bw_method is None else bw_method)

    def _guarded_attributes(self) -> Iterable[str]:
        return ("dataset", "weights", "covariance", "neff", "d", "n")

    def scotts_factor(self) -> Any:
        return self.neff ** (-1 / (self.d + 4))

    def silverman_factor(self) -> Any:
        return (self.neff * (self.d + 2) / 4) ** (-1 / (self.d + 4))

    def set_bandwidth(self, bw_method: Any = None) -> None:
        if isinstance(bw_method, str) and bw_method in ("scott", "silverman"):
            self.factor = self.scotts_factor() if bw_method == "scott" else self.silverman_factor()
        elif isinstance(bw_method, str) or (not callable(bw_method) and np.ndim(bw_method)):
            raise ValueError("`bw_method` should be 'scott', 'silverman', a scalar or a callable.")
        elif bw_method is not None:
            self.factor = bw_method(self) if callable(bw_method) else bw_method
        centred = self.dataset - (self.dataset * self.weights).sum(1, keepdims=True)
        self.covariance = (centred * self.weights) @ centred.T * (self.factor**2 / (1 - 1 / self.neff))

    def logpdf(self, x: Any) -> Any:
        dtype, (points, dataset) = in_common_dtype(x, self.dataset)
        points = np.atleast_2d(points)
        if points.shape[0] != self.d and points.shape != (1, self.d):
            raise ValueError(f"points have dimension {points.shape[0]}, dataset has dimension {self.d}")
        deviations = points.reshape(self.d, -1).T[:, None] - dataset.T
        return finished(logsumexp(_log_normal_density(deviations, self.covariance), -1, self.weights), dtype)

    def pdf(self, x: Any) -> Any:
        return np.exp(self.logpdf(x))

    def evaluate(self, points: Any) -> Any:
        return self.pdf(points)

    __call__ = evaluate

    def integrate_box_1d(self, low: Any, high: Any) -> Any:
        if self.d != 1:
            raise ValueError("integrate_box_1d() only handles 1D pdfs")
        lower, upper = (norm.cdf(end, self.dataset[0], np.sqrt(self.covariance[0, 0])) for end in (low, high))
        return (self.weights * (upper - lower)).sum()
