"""Reductions, scans and matrix products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit import special
from stagejit.eager.dynamic import for_user
from stagejit.eager.tensor import shape_of
from stagejit.interop.torch.operators.pointwise import pointwise, scaled
from stagejit.interop.torch.operators.table import along_an_axis, cast, lowers, positions, require, with_flat_slope
from stagejit.ir.types import Type
from stagejit.numpy_api.ufuncs import with_cusp


def _axes(x: Any, dims: Any) -> tuple[int, ...] | None:
    """ATen's `dims` as NumPy's `axis`. In ATen an empty list means all axes."""
    return None if dims in (None, []) or not x.ndim else (dims,) if isinstance(dims, int) else tuple(dims)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def lowering(out: Type, x: Any, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return function(cast(x, out.dtype), _axes(x, dims)).reshape(out.shape)

    return lowering


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum sum.dim_IntList": np.sum,
    "nansum": lambda x, axes: np.where(x != x, 0, x).sum(axes),
    "mean mean.dim": np.mean,
    "prod prod.dim_int": lambda x, axes: with_flat_slope(x).prod(axes),
    "amax max": np.max,
    "amin min": np.min,
    "any any.dim": np.any,
    "all all.dim": np.all,
    "logsumexp": special.logsumexp,
}
for _names, _function in _REDUCTIONS.items():
    lowers(_names)(_reduction(_function))


def first_extremum(x: Any, axis: int, extremum: Callable[..., Any]) -> tuple[Any, Any]:
    """The value and the position of the first of any ties, which gets all of the gradient."""
    data, places = x.detach(), positions(shape_of(x), axis)
    found = (data == extremum(data, axis, keepdims=True)) | (data != data)
    first = np.where(found, places, np.iinfo(np.int64).max).min(axis, keepdims=True)
    return np.where(places == first, x, cast(0, x.dtype)).sum(axis), np.squeeze(first, axis)


def _register_extremum(name: str, extremum: Callable[..., Any]) -> None:
    @lowers(f"{name}.dim")
    @along_an_axis
    def with_position(out: list[Type], x: Any, dim: int, keepdim: bool = False) -> Any:
        return [y.reshape(out[0].shape) for y in first_extremum(x, dim, extremum)]

    @lowers(f"arg{name}")
    def position(out: Type, x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        return first_extremum(x.reshape(-1) if dim is None or not x.ndim else x, dim or 0, extremum)[1].reshape(
            out.shape
        )


_register_extremum("max", np.max)
_register_extremum("min", np.min)


@lowers("aminmax")
def _extremes(out: list[Type], x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return [_reduction(extremum)(out[0], x, dim) for extremum in (np.min, np.max)]


def _root(total: Any, terms: Any, order: Any = 2) -> Any:
    """The root of `total`, which is a sum of powers of `terms` with the summed axes kept.

    At zero its gradient is zero, as in PyTorch. The `where` that makes it so would also give a smooth function of the
    root, such as its square, a wrong second derivative of zero there. `with_cusp` makes that NaN instead.
    """
    root: Any = np.where(total == 0, 0, np.where(total == 0, 1, total) ** (1 / order))
    return with_cusp(root, terms)


@lowers("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
def _norm(out: Type, x: Any, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x, axes, order = cast(x, out.dtype), _axes(x, dims), 2 if order is None else order
    require(order >= 1 or order == -math.inf, f"a norm of order {order}")
    if abs(order) == math.inf:
        return (np.max if order > 0 else np.min)(abs(x), axes).reshape(out.shape)
    total = ((x if order == 2 else abs(x)) ** order).sum(axes, keepdims=True)
    return (total if order == 1 else _root(total, x, order)).reshape(out.shape)


lowers("dist")(lambda out, x, y, order=2: _norm(out, cast(x, out.dtype) - cast(y, out.dtype), order))


@lowers("var.correction")
def _variance(out: Type, x: Any, dims: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return np.var(x, _axes(x, dims), ddof=1 if correction is None else correction).reshape(out.shape)


@lowers("std.correction")
def _deviation(out: Type, x: Any, dims: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    mean = x.mean(_axes(x, dims), keepdims=True)
    return _root(_variance(Type(out.dtype, shape_of(mean)), x, dims, correction), x - mean).reshape(out.shape)


def _with_mean(spread: Callable[..., Any]) -> Callable[..., Any]:
    return lambda out, x, dims=None, **how: (spread(out[0], x, dims, **how), _reduction(np.mean)(out[1], x, dims))


lowers("var_mean.correction")(_with_mean(_variance))
lowers("std_mean.correction")(_with_mean(_deviation))


@lowers("_weight_norm_interface")
def _weight_norm(out: list[Type], direction: Any, length: Any, dim: int = 0) -> Any:
    norm = np.sqrt((direction**2).sum(tuple(a for a in range(direction.ndim) if a != dim), keepdims=True))
    return direction * (length / norm), norm.detach().reshape(out[1].shape)


def softmax(x: Any, axis: int, zero_if_masked: bool = False) -> Any:
    top = x.detach().max(axis, keepdims=True)  # the result doesn't depend on the shift, at any order
    if not zero_if_masked:
        return (weights := np.exp(x - top)) / weights.sum(axis, keepdims=True)
    weights = np.exp(x - np.where(top == -np.inf, 0, top))
    return weights / np.where(top == -np.inf, 1, weights.sum(axis, keepdims=True))


@pointwise("_log_softmax")
def _log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    shifted = x - x.detach().max(dim, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


pointwise("_softmax")(lambda x, dim, half_to_float: softmax(x, dim))
pointwise("_safe_softmax")(lambda x, dim, dtype=None: softmax(x, dim, zero_if_masked=True))
pointwise("cumsum")(lambda x, dim, dtype=None: np.cumsum(x, dim).reshape(shape_of(x)))
pointwise("cumprod")(lambda x, dim, dtype=None: np.cumprod(x, dim).reshape(shape_of(x)))


@lowers("mm bmm")
def product(out: Type, x: Any, y: Any) -> Any:
    require(x.dtype == y.dtype, "a product of different dtypes")
    return x @ y


@lowers("addmm")
def _add_product(out: Type, bias: Any, x: Any, y: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    require(bias.dtype == x.dtype and beta != 0, "this use of addmm")
    return scaled(product(out, x, y), alpha) + scaled(bias, beta)


@lowers("addbmm")
def _add_products(out: Type, bias: Any, x: Any, y: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    rows, columns = out.shape
    return _add_product(out, bias, np.swapaxes(x, 0, 1).reshape((rows, -1)), y.reshape((-1, columns)), beta, alpha)


@lowers("_cdist_forward")
def _distances(out: Type, x: Any, y: Any, order: Any, mode: Any) -> Any:
    return _norm(out, x[..., :, None, :] - y[..., None, :, :], order, -1)


@lowers("_pdist_forward")
def _pairwise_distances(out: Type, x: Any, order: Any = 2) -> Any:
    first, second = np.triu_indices(int(count_of(x, [0])), 1)
    return _norm(out, x[first] - x[second], order, -1)


def count_of(x: Any, axes: Any) -> Any:
    return for_user(math.prod(shape_of(x)[axis] for axis in axes))
