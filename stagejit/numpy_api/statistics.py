"""Variances, weighted averages, covariances, and the reductions that skip NaNs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stagejit.eager.tensor import Tensor, shape_of
from stagejit.numpy_api import reductions
from stagejit.numpy_api.arguments import anywhere, as_array, stored
from stagejit.numpy_api.norms import power_off_zero
from stagejit.numpy_api.reductions import count_of, divided, masked
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.ufuncs import with_cusp


def _root(variance: Any, deviations: Any) -> Any:
    """The standard deviation from the variance.

    As in PyTorch, its gradient is zero for constant data, so that the gradient of `x / (x.std() + eps)` is finite.
    """
    root = power_off_zero(variance, 0.5).astype(variance.dtype, copy=False)
    return with_cusp(root, deviations.astype(root.dtype, copy=False))


def _spread(is_root: bool, skips_nan: bool = False) -> Callable[..., Tensor]:
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Tensor:
        if correction is not None and ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        a = as_array(a)
        where = (a == a) & where if skips_nan else where
        centre = reductions.mean(a, axis, dtype, keepdims=True, where=where) if mean is None else as_array(mean)
        deviations = masked(a - centre, where, 0)
        total = np.sum(deviations**2, axis, dtype, keepdims=True)
        freedom = count_of(a, axis, True, where) - (ddof if correction is None else correction)
        if isinstance(freedom, int | float):
            freedom = 1.0 * max(freedom, 0)
        else:
            freedom = np.where(freedom > 0, freedom, np.nan if skips_nan else 0)
        variance = divided(total if total.dtype.kind == "f" or dtype else total.astype(float), freedom)
        result = _root(variance, deviations) if is_root else variance
        return stored(result if keepdims or not a.ndim else result.squeeze(axis), out)

    return spread


implements(np.var)(_spread(is_root=False))
implements(np.std)(_spread(is_root=True))
implements(np.nanvar)(_spread(is_root=False, skips_nan=True))
implements(np.nanstd)(_spread(is_root=True, skips_nan=True))


def _skipping_nan(function: Any) -> Callable[..., Tensor]:
    @wraps(function)
    def skipping(a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Tensor:
        a = as_array(a)
        return function(a, *args, where=(a == a) & where, **kwargs)

    return skipping


for _skipping, _plain in ((np.nansum, np.sum), (np.nanprod, np.prod), (np.nanmean, np.mean)):
    implements(_skipping)(_skipping_nan(_plain))


def _scan_skipping_nan(scan: Callable[..., Any], identity: int) -> Callable[..., Tensor]:
    return lambda a, axis=None, dtype=None, out=None: scan(masked(a, a == a, identity), axis, dtype, out)


implements(np.nancumsum)(_scan_skipping_nan(np.cumsum, 0))
implements(np.nancumprod)(_scan_skipping_nan(np.cumprod, 1))


def _nan_extremum(ufunc: np.ufunc) -> Callable[..., Tensor]:
    return lambda a, axis=None, out=None, keepdims=False: stored(ufunc.reduce(a, axis, keepdims=keepdims), out)


def _nan_position(function: Any, loser: float) -> Callable[..., Tensor]:
    def position(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
        if a.dtype.kind == "f":
            if a.size and anywhere(np.all(a != a, axis)):
                raise ValueError("All-NaN slice encountered")
            a = masked(a, a == a, loser)
        return function(a, axis, out, keepdims=keepdims)

    return position


implements(np.nanmax)(_nan_extremum(np.fmax))
implements(np.nanmin)(_nan_extremum(np.fmin))
implements(np.nanargmax)(_nan_position(np.argmax, -np.inf))
implements(np.nanargmin)(_nan_position(np.argmin, np.inf))


def _weights_for(a: Any, weights: Any, axis: Any) -> Any:
    if shape_of(weights) == shape_of(a):
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = normalize_axis_tuple(axis, a.ndim)
    if shape_of(weights) != tuple(shape_of(a)[each] for each in axes):
        raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
    index = tuple(slice(None) if each in axes else None for each in range(a.ndim))
    return weights.transpose(np.argsort(axes).tolist())[index]


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    if weights is None:
        result: Any = reductions.mean(a, axis, keepdims=keepdims)
        scale = count_of(a, axis)
    else:
        weights = _weights_for(a, as_array(weights), axis)
        dtype = np.result_type(a.dtype, weights.dtype, a.dtype if a.dtype.kind == "f" else float)
        scale = np.sum(weights, axis, dtype, keepdims=keepdims)
        if anywhere(scale == 0):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        result = np.sum(a.astype(dtype, copy=False) * weights, axis, keepdims=keepdims) / scale
    return (result, np.full_like(result, scale)) if returned else result


def _variables(x: Any, rowvar: bool) -> Any:
    if (x := as_array(x)).ndim > 2:
        raise ValueError("the observations have more than 2 dimensions")
    return np.atleast_2d(x if rowvar else x.T)


def _observation_weights(weights: Any, count: int, name: str) -> Any:
    weights = as_array(weights).astype(float)
    if weights.shape != (count,):
        raise RuntimeError(f"incompatible numbers of samples and {name}")
    if name == "fweights" and anywhere(weights != np.floor(weights)):
        raise TypeError("fweights must be integer")
    if anywhere(weights < 0):
        raise ValueError(f"{name} cannot be negative")
    return weights


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None and ddof % 1:
        raise ValueError("ddof must be integer")
    ddof = int(not bias) if ddof is None else ddof
    x = _variables(m, rowvar)
    if y is not None:  # NumPy takes a single row of y for one variable, whatever `rowvar` says
        x = np.concatenate([x, _variables(y, rowvar or np.shape(y)[:1] == (1,))])
    x = x.astype(float if dtype is None else dtype, copy=False)
    if fweights is None and aweights is None:
        centred = weighted = x - x.mean(1, keepdims=True)
        freedom = 1.0 * max(x.shape[1] - ddof, 0)
    else:
        frequency, importance = (
            1.0 if weights is None else _observation_weights(weights, x.shape[1], name)
            for weights, name in ((fweights, "fweights"), (aweights, "aweights"))
        )
        weights: Any = frequency * importance
        centred = x - np.average(x, 1, weights, keepdims=True).astype(x.dtype, copy=False)
        weighted = centred * weights
        freedom = np.maximum(weights.sum() - ddof * (weights * importance).sum() / weights.sum(), 0)
    return (centred @ weighted.T / freedom).squeeze()


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = _cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(np.diagonal(covariance))
    correlation = covariance / deviation[:, None] / deviation
    # A correlation exceeds 1 only by rounding, so the clipping is hidden from the gradient.
    return correlation + (np.clip(correlation, -1, 1) - correlation).detach()
