"""`t[index] = value`, `ufunc.at`, and the functions that write in place."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.conversions import array_cuts_gradient
from stagejit.eager.handle import put, read, write
from stagejit.eager.interception import is_tracing
from stagejit.eager.placement import placed_like
from stagejit.eager.tape import owned, record, stopped
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.errors import UnsupportedError
from stagejit.ir.primitive import Primitive
from stagejit.ir.types import Shape
from stagejit.numpy_api.arguments import anywhere, as_array, as_tensor, check_cast, holds_tensor, known, positions
from stagejit.numpy_api.direct_stores import stored_directly
from stagejit.numpy_api.indexing import Selection, flat_index, select, table_of
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.ufuncs import as_dtype, weak_operand
from stagejit.ops.arithmetic import add, copy, equal, less, overwrite, sub, where
from stagejit.ops.indexing import gather, scatter_add, scatter_max
from stagejit.ops.movement import inverse, permuted
from stagejit.ops.shaping import broadcast, reshaped

# Takes a table, a vector of row indices and one update for each index, and gives the updated table.
_Combine = Callable[[Any, Any, Any], Any]


def value_for(target: Tensor, value: Any, dtype: np.dtype | None = None) -> Any:
    """Converts `value` to an operand that can be stored in `target`.

    A scalar is moved to the device before it is broadcast.
    """
    value = as_dtype(weak_operand(as_array(value) if holds_tensor(value) else value), dtype or target.dtype)
    return value if value.shape else placed_like(owned(value), read(target))


def _stretched(value: Any, shape: Shape) -> Any:
    while len(value.shape) > len(shape) and value.shape[0] == 1:
        value = reshaped(record, value, value.shape[1:])
    try:
        return record(broadcast, value, shape=shape)
    except ValueError:
        raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {shape}") from None


def _scattered(old: Any, selection: Selection, value: Any, combine: _Combine) -> Any:
    table, rows = table_of(old, selection), flat_index(selection)
    shape, axes, count = rows.shape + table.shape[1:], selection.result_axes(len(rows.shape)), math.prod(rows.shape)
    updates = permuted(record, _stretched(value, tuple(shape[axis] for axis in axes)), inverse(axes))
    if count == 0:
        return record(copy, old)
    new = combine(table, reshaped(record, rows, (count,)), reshaped(record, updates, (count, *table.shape[1:])))
    axes = selection.table_axes
    new = permuted(record, reshaped(record, new, tuple(selection.shape[axis] for axis in axes)), inverse(axes))
    return put(record, old, selection.steps, new) if selection.steps else new


def _last_writers(rows: Any, count: int) -> Any:
    """For each of `count` rows, the position in `rows` of its last occurrence, or -1 if it has none."""
    writers = record(add, operand(positions(rows.shape[0])), 1)
    return record(sub, record(scatter_max, writers, rows, rows=count), 1)


def _replaced(table: Any, rows: Any, updates: Any) -> Any:
    """Assigns `updates` to `rows` of `table`.

    If a row is repeated, its last update wins, and only that gets a gradient.
    """
    column = table.shape[:1] + (1,) * (len(table.shape) - 1)
    if is_tracing() and type(rows.shape[0]) is int and rows.shape[0] == 1:
        # As in a loop's `out[i] = x`. The derivative then saves one index of each iteration, and not one for each row.
        every = operand(positions(table.shape[0]))
        is_written = record(equal, every, record(gather, every, rows))  # the gather checks the index's bounds
        return record(where, reshaped(record, is_written, column), updates, table)
    last = _last_writers(rows, table.shape[0])
    untouched = reshaped(record, record(less, last, 0), column)
    return record(where, untouched, table, record(gather, updates, last))


@implements("setitem")
def _setitem(x: Tensor, index: Any, value: Any) -> None:
    value = value_for(x, value)
    if stored_directly(x, index, value):
        return
    old = operand(x)
    is_mask = isinstance(index, Tensor | np.ndarray) and index.dtype.kind == "b"
    if is_mask and not value.shape and shape_of(index) == shape_of(x)[: index.ndim]:
        mask = reshaped(record, operand(index), shape_of(index) + (1,) * (x.ndim - index.ndim))
        new = record(where, mask, value, old)
    elif (selection := select(shape_of(x), index)).arrays:
        new = _scattered(old, selection, value, _replaced)
    else:
        new = put(record, old, selection.steps, _stretched(value, selection.shape))
    write(x, owned(new))


def plain(value: Any) -> Any:
    """Converts `value` for a write into an ndarray, and raises if that would lose a gradient."""
    if not isinstance(value, Tensor):
        return value
    if GRAD_ENABLED.get() and value.requires_grad:
        raise array_cuts_gradient()
    return value.numpy()


def _accumulated(primitive: Primitive, table: Any, rows: Any, updates: Any) -> Any:
    return record(primitive, table, record(scatter_add, updates, rows, rows=table.shape[0]))


def _extreme(is_max: bool, table: Any, rows: Any, updates: Any) -> Any:
    """Implements `np.maximum.at` and `np.minimum.at`. As in `max`, ties share the gradient equally."""
    size, width = math.prod(table.shape), math.prod(table.shape[1:])
    elements = reshaped(record, operand(positions(size)), (table.shape[0], width))
    parts = elements, record(gather, elements, rows), table, updates
    tensors: Any = [wrap(placed_like(owned(part), table)) for part in parts]
    places, values = np.concatenate(tensors[:2], None), np.concatenate(tensors[2:], None)
    # The values are scattered in sorted order, so the extreme one is written last. A NaN sorts last, and so wins.
    keys: Any = wrap(stopped(operand(values).data))
    order = np.argsort(keys if is_max else -keys if keys.dtype.kind == "f" else ~keys)
    best = keys[order[wrap(_last_writers(operand(places[order]), size))]]
    result = operand(best)
    if keys.dtype.kind == "f":
        chosen = (keys == best[places]) | (keys != keys)
        total, ties = (
            wrap(record(scatter_add, operand(x), operand(places), rows=size))
            for x in (np.where(chosen, values, 0), chosen.astype(keys.dtype))
        )
        result = record(overwrite, operand(total / ties), stopped(result.data))
    return reshaped(record, result, table.shape)


def _define_at(ufunc: np.ufunc, combine: _Combine) -> None:
    name = f"{ufunc.__name__}.at"

    @implements((ufunc, "at"))
    def at(a: Any, indices: Any, b: Any, /) -> None:
        b = as_array(b)
        if not isinstance(a, Tensor):
            items = indices if isinstance(indices, tuple) else (indices,)
            return ufunc.at(a, tuple(plain(item) for item in items), plain(b))
        dtype = ufunc.resolve_dtypes((a.dtype, b.dtype, None))[-1]
        if not (np.can_cast(dtype, a.dtype, "same_kind") or {a.dtype.kind, b.dtype.kind} == {"i", "u"}):
            raise UnsupportedError(f"{name} of {b.dtype} values into {a.dtype} is not supported; convert them first")
        if (selection := select(shape_of(a), indices)).arrays:
            write(a, owned(_scattered(operand(a), selection, value_for(a, b), combine)))
        else:
            a[indices] = ufunc(a[indices], b)
        return None


_define_at(np.add, partial(_accumulated, add))
_define_at(np.subtract, partial(_accumulated, sub))
_define_at(np.maximum, partial(_extreme, True))
_define_at(np.minimum, partial(_extreme, False))


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    x = as_array(x)
    if x.ndim != 1 or minlength < 0:
        raise ValueError("bincount takes a one-dimensional array, and a minlength that isn't negative")
    if x.size and x.dtype.kind == "f":
        raise TypeError(f"Cannot cast array data from {x.dtype!r} to dtype('int64') according to the rule 'safe'")
    x = x.astype(np.int64, copy=False)
    weights = np.ones_like(x) if weights is None else as_array(weights).astype(float, copy=False)
    if shape_of(weights) != shape_of(x):
        raise ValueError("The weights and list don't have the same length.")
    if anywhere(x < 0):
        raise ValueError("'list' argument must have no negative elements")
    # Where `minlength` holds every bin, one trace serves all data.
    length = int(known(x.max())) + 1 if anywhere(x >= minlength) else int(minlength)
    return wrap(record(scatter_add, operand(weights), operand(x), rows=length))


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, Tensor):
        return np.copyto(dst, plain(src), casting, plain(where))
    check_cast(np.result_type(dst.dtype, src) if type(src) in (int, float) else as_array(src).dtype, dst.dtype, casting)
    value = wrap(_stretched(value_for(dst, src), shape_of(dst)))
    dst[...] = value if where is True else np.where(where, value, dst)
    return None


def _fill_masked(function: Any, a: Any, mask: Any, values: Any, places: Callable[[Any], Any]) -> None:
    """Writes `values`, repeated as often as needed, into `a` where `mask` is true.

    `places` maps the flattened mask to the position in `values` that each element of `a` would take.
    """
    if not isinstance(a, Tensor):
        return function(a, plain(mask), plain(values))
    mask, values = as_array(mask).astype(bool).reshape(-1), wrap(value_for(a, values)).reshape(-1)
    if mask.size != a.size:
        raise ValueError("mask and data must be the same size")
    if values.size:
        taken = values[places(mask) % values.size].reshape(a.shape) if values.size > 1 else values[0]
        a[...] = np.where(mask.reshape(a.shape), taken, a)
    elif function is np.place and anywhere(mask):
        raise ValueError("Cannot insert from an empty array!")
    return None


@implements(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    _fill_masked(np.putmask, a, mask, values, lambda flat: positions(shape_of(flat)[0]))


@implements(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    _fill_masked(np.place, arr, mask, vals, lambda flat: np.cumsum(flat) - 1)


@implements(np.piecewise)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tensor:
    """As in NumPy, each function sees only its own elements."""
    conditions = as_array(condlist).astype(bool)
    x = as_tensor(x, conditions)
    conditions = list(conditions if conditions.ndim > min(x.ndim, 1) else conditions[None])
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.any(np.stack(conditions), 0))
    if len(funclist) != len(conditions):
        raise ValueError(f"with {len(conditions)} conditions, either as many functions or one more are expected")
    result: Any = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist):
        if not callable(piece):
            result[condition] = piece
        elif (own := x[condition]).size:
            result[condition] = piece(own, *args, **kw)
    return result
