"""Calls of a ufunc that have keywords, or that go through one of its methods."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stagejit.eager.conversions import unsupported
from stagejit.eager.dynamic import current
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, operand, store
from stagejit.ir.types import BOOL, supported
from stagejit.modes import errstate
from stagejit.numpy_api.arguments import stored
from stagejit.numpy_api.on_data import are_constants, call_on_data
from stagejit.numpy_api.registry import implements, require_default
from stagejit.numpy_api.special import log_sum_exp
from stagejit.numpy_api.ufuncs import as_dtype, given_dtype, tensors_of, weak_operand, where


def _is_scipys(ufunc: np.ufunc) -> bool:
    return getattr(np, ufunc.__name__, None) is not ufunc


def _call(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outs = kwargs.pop("out", (None,) * ufunc.nout)
    if method == "outer" and ufunc in IMPLEMENTATIONS:
        x, y = tensors_of([operand(each) for each in inputs])
        method, inputs = "__call__", (x.reshape(x.shape + (1,) * y.ndim), y)
    name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
    implementation = IMPLEMENTATIONS.get(ufunc if method == "__call__" else (ufunc, method))
    if implementation is None:
        raise unsupported(f"the ufunc {name}", _is_scipys(ufunc))
    if method == "__call__" and ufunc.signature is None:
        return _elementwise(ufunc, inputs, outs, **kwargs)
    return stored(implementation(*inputs, **kwargs), outs[0])


def _on_constants(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """SciPy's own result for a call of its ufunc that tensors refuse, if the operands are constants. Otherwise None."""
    if _is_scipys(ufunc) and "out" not in kwargs and are_constants(inputs):
        return call_on_data(getattr(ufunc, method), inputs, kwargs)
    return None


IMPLEMENTATIONS["ufunc"], IMPLEMENTATIONS["ufunc on constants"] = _call, _on_constants


def _loop(ufunc: np.ufunc, values: list[Any], outs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """The dtypes that the operands are converted to. A call on empty arrays lets NumPy validate the options."""
    given = [given_dtype(x) for x in values]
    samples = [current(x) if isinstance(kind, type) else np.empty(0, kind) for x, kind in zip(values, given)]
    with errstate(all="ignore"):
        ufunc(*samples, out=tuple(None if out is None else np.empty(0, out.dtype) for out in outs), **options)
    if options["dtype"] is None:
        return ()
    signature = (None,) * ufunc.nin + (np.dtype(options["dtype"]),) * ufunc.nout
    # SciPy's ufuncs use one dtype for all of their operands, so `resolve_dtypes` isn't asked.
    if _is_scipys(ufunc):
        return signature[-1:] * ufunc.nin
    return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature, casting="unsafe")[: ufunc.nin]


def _elementwise(
    ufunc: np.ufunc,
    inputs: Any,
    outs: tuple[Any, ...],
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    signature: Any = None,
    **masking: Any,
) -> Any:
    require_default(ufunc.__name__, order=(order, "K", "C"), subok=(subok, True), signature=(signature, None))
    values = [weak_operand(x) for x in inputs]
    if loop := _loop(ufunc, values, outs, {"dtype": dtype, "casting": casting}):
        values = [as_dtype(x, supported(each)) for x, each in zip(values, loop)]
    inputs = tensors_of(values)
    if not any(isinstance(x, Tensor) for x in inputs):  # only `out` or `where` is a tensor
        inputs[0] = Tensor(inputs[0])
    mask = masking.get("where", True)
    results = IMPLEMENTATIONS[ufunc](*inputs) if mask is True else _masked(ufunc, inputs, mask)
    delivered = []
    for result, out in zip(results if ufunc.nout > 1 else [results], outs):
        result = result if out is None else result.astype(out.dtype, copy=False)
        if mask is not True:  # without `out`, NumPy leaves these elements uninitialised
            result = where(mask, result, np.zeros((), result.dtype) if out is None else out)
        delivered.append(result if out is None else store(out, result, ufunc))
    return tuple(delivered) if ufunc.nout > 1 else delivered[0]


def _masked(ufunc: np.ufunc, inputs: list[Any], mask: Any) -> Any:
    """Applies `ufunc` with ones in place of the elements outside `mask`, which then cause no error or NaN gradient."""
    if operand(mask).dtype != BOOL:
        raise TypeError(f"the argument where of {ufunc.__name__} must be boolean")
    with errstate(all="ignore"):
        return IMPLEMENTATIONS[ufunc](*[where(mask, x, True) if isinstance(x, Tensor) else x for x in inputs])


def _reduction(ufunc: np.ufunc, compute: Callable[[Tensor, Any, bool], Any]) -> None:
    def reduce(array: Tensor, axis: Any = 0, dtype: Any = None, keepdims: bool = False) -> Any:
        result_dtype = ufunc.reduce(np.ones(1, array.dtype), dtype=dtype).dtype
        return compute(array.astype(supported(result_dtype), copy=False), axis, keepdims)

    implements((ufunc, "reduce"))(reduce)


def _skipping_nan(extremum: Callable[..., Any], loser: float, a: Tensor, axis: Any, keepdims: bool) -> Any:
    if a.dtype.kind != "f":
        return extremum(a, axis, keepdims=keepdims)
    found = extremum(where(a == a, a, loser), axis, keepdims=keepdims)
    return where((a == a).any(axis, keepdims=keepdims), found, np.nan)


def _log2_sum_exp2(a: Tensor, axis: Any, keepdims: bool) -> Any:
    return log_sum_exp(a * math.log(2), axis, keepdims) / math.log(2)


def by_halving(ufunc: np.ufunc, a: Any, axis: Any, keepdims: bool) -> Any:
    """Implements `ufunc.reduce` as a tree of pairwise calls, for a ufunc that is associative and commutative."""
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [i for i in range(a.ndim) if i not in axes]
    shape, count = [a.shape[i] for i in kept], operator.index(math.prod(a.shape[i] for i in axes))
    rows = a.transpose(*axes, *kept).reshape((count, *shape))
    if ufunc.identity is not None or not count:  # NumPy starts from the identity, and raises where it needs one
        rows = np.concatenate([np.full_like(a, ufunc.reduce(np.empty(0, a.dtype)), shape=(1, *shape)), rows])
    while (half := len(rows) // 2) > 0:
        rows = np.concatenate([ufunc(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows.reshape([1 if i in axes else size for i, size in enumerate(a.shape)] if keepdims else shape).copy()


for _ufunc in (np.hypot, np.gcd, np.lcm, np.bitwise_and, np.bitwise_or, np.bitwise_xor):
    _reduction(_ufunc, partial(by_halving, _ufunc))
_reduction(np.logaddexp, log_sum_exp)
_reduction(np.logaddexp2, _log2_sum_exp2)
_reduction(np.fmax, partial(_skipping_nan, np.max, -np.inf))
_reduction(np.fmin, partial(_skipping_nan, np.min, np.inf))
_reduction(np.logical_xor, lambda a, axis, keepdims: a.sum(axis, keepdims=keepdims) % 2 == 1)
