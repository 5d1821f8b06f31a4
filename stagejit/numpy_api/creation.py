"""Functions that make a tensor like another, or from a few numbers."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.eager.dynamic import Dynamic, as_size, for_user
from stagejit.eager.placement import on_device, placed_like
from stagejit.eager.tape import owned, record
from stagejit.eager.tensor import Tensor, converted, operand, shape_of, wrap
from stagejit.ir.types import supported
from stagejit.numpy_api.arguments import anywhere, as_array, check_cast, holds_tensor, known, positions
from stagejit.numpy_api.assignment import value_for
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.shapes import as_sizes
from stagejit.ops.arithmetic import copy
from stagejit.ops.movement import transpose
from stagejit.ops.shaping import broadcast


def _made(value: Any, order: str | None, device: str | None = None) -> Tensor:
    """Wraps `value` as a new tensor. Fortran order is represented as the transposed view of a tensor in C order."""
    if order not in ("C", "F", "A", "K", None):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    value = value if device is None else on_device(owned(value), device)
    if order == "F":
        return wrap(record(transpose, value, axes=tuple(reversed(range(len(value.shape)))))).T
    return wrap(value)


@implements(np.copy)
def _copy(a: Tensor, order: str = "K") -> Tensor:
    return _made(record(copy, operand(a)), order)


@implements(np.astype)
def _astype(
    x: Tensor, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True, device: str | None = None
) -> Tensor:
    x, dtype = x if device is None else x.to(device), supported(np.dtype(dtype))
    if x.dtype == dtype:
        return _copy(x, order) if copy or order == "F" else x
    check_cast(x.dtype, dtype, "unsafe" if casting == "same_value" else casting)
    result = _made(converted(operand(x), dtype), order)
    if casting == "same_value" and anywhere(_differs(result, x)):
        raise ValueError(f"could not cast 'same_value' {x.dtype} to {dtype}: an element would change")
    return result


def _differs(result: Any, source: Any) -> Any:
    """Where a cast has changed the value of an element.

    Comparing the two directly would round large integers. Casting back avoids that, but would hide a wrap to the other
    sign, so the signs are compared as well.
    """
    with np.errstate(all="ignore"):
        changed = (result.astype(source.dtype) != source) | ((result < 0) != (source < 0))
    return changed & (result == result)  # a NaN that stays a NaN is not a change


@implements(np.full_like)
def _full_like(
    a: Tensor, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None, device: str | None = None
) -> Tensor:
    value = owned(value_for(a, fill_value, None if dtype is None else supported(np.dtype(dtype))))
    shape = shape_of(a) if shape is None else as_sizes(shape)
    return _made(record(broadcast, placed_like(value, operand(a)), shape=shape), order, device)


def _filled_like(number: int) -> Callable[..., Tensor]:
    def like(a: Tensor, dtype: Any = None, order: str = "K", *, shape: Any = None, device: str | None = None) -> Tensor:
        return _full_like(a, number, dtype, order, shape=shape, device=device)

    return like


implements(np.zeros_like)(_filled_like(0))
implements(np.ones_like)(_filled_like(1))


@implements(np.empty_like)
def _empty_like(
    prototype: Tensor, dtype: Any = None, order: str = "K", *, shape: Any = None, device: str | None = None
) -> Tensor:
    return _full_like(prototype, 0, dtype, order, shape=shape, device=device)


# NumPy calls the functions from here to `_arange` only when they are given `like=tensor`.


@implements(np.array)
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0) -> Tensor:
    if not holds_tensor(object) and type(object) is not Dynamic:
        if copy is False:
            raise ValueError("Unable to avoid copy while creating a tensor from an array")
        object, copy = wrap(as_array(np.array(object, dtype))), None
    x = as_array(object)
    result = _astype(x, x.dtype if dtype is None else dtype, order, copy=bool(copy))
    if copy is False and result is not object:
        raise ValueError("Unable to avoid copy while creating an array as requested")
    return result[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else result


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: str = "K", *, copy: bool | None = None) -> Tensor:
    return _array(a, dtype, copy=copy, order=order)


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: str | None = None) -> Tensor:
    return _made(record(broadcast, operand(_array(fill_value, dtype)), shape=as_sizes(shape)), order, device)


def _filled(number: float) -> Callable[..., Tensor]:
    def new(shape: Any, dtype: Any = None, order: str = "C", *, device: str | None = None) -> Tensor:
        return _full(shape, number, dtype, order, device=device)

    return new


implements(np.zeros, np.empty)(_filled(0.0))
implements(np.ones)(_filled(1.0))


@implements(np.eye)
def _eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = float, order: str = "C", *, device: str | None = None
) -> Tensor:
    rows, columns = map(positions, as_sizes((N, N if M is None else M)))
    return _made(operand((rows[:, None] + k == columns).astype(dtype)), order, device)


implements(np.identity)(lambda n, dtype=None: _eye(n, dtype=dtype))
implements(np.tri)(lambda N, M=None, k=0, dtype=float: np.tril(_full((N, N if M is None else M), 1.0, dtype), k))


@implements(np.arange)
def _arange(*bounds: Any, dtype: Any = None, **named_bounds: Any) -> Tensor:
    if 1 <= len(bounds) <= 3 and not named_bounds and all(isinstance(x, int) for x in bounds):
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        step = operator.index(step)
        if step and (count := ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)) > 1:
            counts = _array(positions(as_size(count)))
            return _array(counts if len(bounds) == 1 else counts * step + start, dtype, copy=None)
    given = [*bounds, *named_bounds.values()]
    if any(isinstance(x, Tensor) and x.requires_grad for x in given):
        raise TypeError("arange has no gradient by its bounds; use linspace, or .detach() them")
    return _array(np.arange(*map(known, bounds), dtype=dtype, **{name: known(x) for name, x in named_bounds.items()}))


@implements(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Any:
    if (num := for_user(as_size(num))) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    start, stop = (x if isinstance(x, int | float) else as_array(x) for x in (start, stop))
    common = np.result_type(*[getattr(x, "dtype", 1.0) for x in (start, stop)], 1.0)
    start, stop = (x if isinstance(x, int | float) else x.astype(common, copy=False) for x in (start, stop))
    distance, parts = stop - start, num - 1 if endpoint else num
    step = distance / parts if parts > 0 else np.nan
    counts = positions(*as_sizes(num))[(slice(None),) + (None,) * getattr(distance, "ndim", 0)]
    counts = counts if isinstance(distance, Tensor) else _asarray(counts)
    result = counts.astype(common) * (step if parts > 0 else distance) + start
    if endpoint and num > 1:
        result = np.where(counts == parts, stop, result)
    if dtype is not None:
        result = (np.floor(result) if np.dtype(dtype).kind in "iu" else result).astype(dtype)
    result = np.moveaxis(result if device is None else result.to(device), 0, axis)
    return (result, step) if retstep else result


@implements(np.logspace)
def _logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Any:
    if np.ndim(base):
        start, stop, base = np.broadcast_arrays(*map(as_array, (start, stop, base)))
    result = np.moveaxis(np.power(base, _linspace(start, stop, num, endpoint)), 0, axis)
    return result if dtype is None else result.astype(dtype)


@implements(np.geomspace)
def _geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Any:
    start, stop = (as_array(x).astype(float, copy=False) for x in (start, stop))
    if anywhere((start == 0) | (stop == 0)):
        raise ValueError("Geometric sequence cannot include zero")
    result = start * np.exp(_linspace(0, np.log(stop / start), num, endpoint))
    if endpoint and num > 1:
        result[-1] = stop
    result = np.moveaxis(result, 0, axis)
    return result if dtype is None else result.astype(dtype)


@implements(np.result_type)
def _result_type(*values: Any) -> np.dtype:
    return np.result_type(*[x.dtype if isinstance(x, Tensor) else x for x in values])


implements(np.can_cast)(lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting))
