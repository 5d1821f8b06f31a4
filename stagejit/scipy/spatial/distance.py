"""Distances between all pairs of points. Each function gives SciPy's own result when no argument is a tensor."""

import inspect
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.spatial.distance

from stagejit.errors import UnsupportedError
from stagejit.func import vmap
from stagejit.numpy_api.arguments import anywhere, as_array, as_tensor, floating, holds_tensor, real_array, stored
from stagejit.numpy_api.norms import power_off_zero
from stagejit.numpy_api.on_data import tensors_in

__all__ = ["cdist", "pdist", "squareform"]

# Each metric reduces the last axis of `u` and `v`, whose other axes broadcast.


def _weighted(terms: Any, w: Any) -> Any:
    return (terms if w is None else terms * w).sum(-1)


def _minkowski(u: Any, v: Any, *, p: float = 2, w: Any = None) -> Any:
    if not p > 0:
        raise ValueError("p must be greater than 0")
    if w is None:
        return np.linalg.norm(u - v, p, axis=-1)
    if p == math.inf:
        return np.linalg.norm((u - v) * (w > 0), p, axis=-1)
    if getattr(w, "requires_grad", False) and anywhere(w == 0):  # the root of such a weight has an infinite slope
        terms = (u - v) ** p if p % 2 == 0 else power_off_zero(abs(u - v), p)
        return power_off_zero(_weighted(terms, w), 1 / p)
    return np.linalg.norm((u - v) * w ** (1 / p), p, axis=-1)


def _cosine(u: Any, v: Any, *, w: Any = None) -> Any:
    distance = 1 - _weighted(u * v, w) / (np.sqrt(_weighted(u * u, w)) * np.sqrt(_weighted(v * v, w)))
    # It leaves the interval only by rounding, so the clipping is hidden from the gradient.
    return distance + (np.clip(distance, 0, 2) - distance).detach()


def _mean(x: Any, w: Any) -> Any:
    return x.mean(-1) if w is None else _weighted(x, w) / w.sum()


def _correlation(u: Any, v: Any, *, w: Any = None) -> Any:
    return _cosine(u - _mean(u, w)[..., None], v - _mean(v, w)[..., None], w=w)


def _canberra(u: Any, v: Any, *, w: Any = None) -> Any:
    scale = abs(u) + abs(v)
    return _weighted(abs(u - v) / (scale + (scale == 0)), w)


_METRICS: dict[str, Callable[..., Any]] = {
    "braycurtis": lambda u, v, *, w=None: _weighted(abs(u - v), w) / _weighted(abs(u + v), w),
    "canberra": _canberra,
    "chebyshev": lambda u, v, *, w=None: _minkowski(u, v, p=math.inf, w=w),
    "cityblock": lambda u, v, *, w=None: _weighted(abs(u - v), w),
    "correlation": _correlation,
    "cosine": _cosine,
    "euclidean": lambda u, v, *, w=None: _minkowski(u, v, w=w),
    "hamming": lambda u, v, *, w=None: _mean((u != v).astype(u.dtype), w),
    "mahalanobis": lambda u, v, *, VI: power_off_zero((((u - v) @ VI) * (u - v)).sum(-1), 0.5),
    "minkowski": _minkowski,
    "seuclidean": lambda u, v, *, V: np.linalg.norm((u - v) / np.sqrt(V), axis=-1),
    "sqeuclidean": lambda u, v, *, w=None: _weighted((u - v) ** 2, w),
}


def _named_metric(name: str, samples: list[Any], options: dict[str, Any]) -> Callable[[Any, Any], Any]:
    """The metric with its options, whose defaults may depend on the `samples`."""
    if not isinstance(name, str):
        raise TypeError("metric must be a string identifier or a function")
    if (name := name.lower()) not in _METRICS:
        raise UnsupportedError(f"the metric {name!r} is not supported on tensors; these are: {', '.join(_METRICS)}")
    if unknown := options.keys() - list(inspect.signature(_METRICS[name]).parameters)[2:]:
        raise TypeError(f"the metric {name!r} takes no argument {', '.join(sorted(unknown))}")
    options, width = {key: x for key, x in options.items() if x is not None}, samples[0].shape[1]
    if name == "seuclidean" and "V" not in options:
        options["V"] = np.concatenate(samples).var(0, ddof=1)
    if name == "mahalanobis" and "VI" not in options:
        if (points := np.concatenate(samples)).shape[0] <= width:
            raise ValueError(f"the covariance of {points.shape[0]} points in {width} dimensions is singular; give VI")
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(points.T)))
    for key, shape in {"w": (width,), "V": (width,), "VI": (width, width)}.items():
        if key in options:
            options[key] = real_array(options[key]).astype(samples[0].dtype, copy=False)
            if options[key].shape != shape:
                raise ValueError(f"{key} must have the shape {shape}, but it has {options[key].shape}")
    if "w" in options and anywhere(options["w"] < 0):
        raise ValueError("Input weights should be all non-negative")
    return partial(_METRICS[name], **options)


def _points(arrays: list[Any], options: dict[str, Any]) -> list[Any]:
    """The arrays as floating-point tensors of one dtype, with a point in each row."""
    beside = next(tensors_in([*arrays, *options.values()]))
    points = [floating(as_tensor(x, beside)) for x in arrays]
    if any(x.ndim != 2 for x in points):
        raise ValueError("the points must be the rows of a 2-dimensional array")
    return [x.astype(np.result_type(*points), copy=False) for x in points]


def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Any:
    """The distance from each row of `XA` to each row of `XB`. Where two points coincide, its gradient is zero."""
    if not holds_tensor([XA, XB, out, *kwargs.values()]):
        return scipy.spatial.distance.cdist(XA, XB, metric, out=out, **kwargs)
    a, b = _points([XA, XB], {**kwargs, "out": out})
    if a.shape[1] != b.shape[1]:
        raise ValueError("XA and XB must have the same number of columns (i.e. feature dimension.)")
    if callable(metric):
        return stored(vmap(vmap(partial(metric, **kwargs), (None, 0)), (0, None))(a, b), out)
    return stored(_named_metric(metric, [a, b], kwargs)(a[:, None], b), out)


def pdist(X: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Any:
    """The distance between rows `i` and `j` of `X` for each `i < j`, as a vector. See `cdist`."""
    if not holds_tensor([X, out, *kwargs.values()]):
        return scipy.spatial.distance.pdist(X, metric, out=out, **kwargs)
    (x,) = _points([X], {**kwargs, "out": out})
    first, second = np.triu_indices(len(x), 1)
    distance = vmap(partial(metric, **kwargs)) if callable(metric) else _named_metric(metric, [x], kwargs)
    return stored(distance(x[first], x[second]), out)


def squareform(X: Any, force: str = "no", checks: bool = True) -> Any:
    """Turns the vector that `pdist` gives into a symmetric matrix, or such a matrix into the vector."""
    if not holds_tensor(X):
        return scipy.spatial.distance.squareform(X, force, checks)
    x = as_array(X)
    if x.ndim not in (1, 2):
        raise ValueError(f"The first argument must be one or two dimensional array. It has {x.ndim} dimensions")
    if force.lower() == ("tovector" if x.ndim == 1 else "tomatrix"):
        raise ValueError(f"Forcing {force!r} but input X is not a distance {'matrix' if x.ndim == 1 else 'vector'}.")
    if x.ndim == 1:  # SciPy lays out the positions, of which 0 stands for the diagonal
        places = scipy.spatial.distance.squareform(np.arange(1, len(x) + 1))
        return np.concatenate([np.zeros_like(x, shape=1), x])[places]
    if x.shape[0] != x.shape[1]:
        raise ValueError("The matrix argument must be square.")
    if checks and anywhere(x != x.T):
        raise ValueError("Distance matrix 'X' must be symmetric.")
    if checks and anywhere(x.diagonal() != 0):
        raise ValueError("Distance matrix 'X' diagonal must be zero.")
    return x[np.triu_indices(operator.index(x.shape[0]), 1)]
