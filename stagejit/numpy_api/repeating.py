"""Functions that repeat elements or shift them: tiles, padding and windows."""

import math
import operator
from collections import Counter
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from stagejit.eager.handle import Step
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.ir.layout import Span, along
from stagejit.ir.types import Shape, with_rank
from stagejit.numpy_api.arguments import as_array, as_tensor, known, sliced
from stagejit.numpy_api.registry import implements, require_default
from stagejit.numpy_api.shapes import as_sizes, read_only, span_of, view
from stagejit.numpy_api.taking import take, with_axis
from stagejit.ops.movement import pad, slice_, transpose
from stagejit.ops.shaping import broadcast, reshape, reshaped


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Tensor:
    x, counts = operand(as_array(A)), as_sizes(reps)
    pairs = list(zip(with_rank(counts, len(x.shape)), with_rank(x.shape, len(counts))))
    spaced = reshaped(record, x, tuple(n for _, size in pairs for n in (1, size)))
    return wrap(record(reshape, record(broadcast, spaced, shape=sum(pairs, ())), shape=tuple(map(math.prod, pairs))))


@implements(np.repeat)
def _repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    a, axis = with_axis(a, axis)
    if not isinstance(repeats, int | np.integer):
        return take(a, np.repeat(np.arange(operator.index(a.shape[axis])), known(repeats)), axis)
    shape, (count,) = shape_of(a), as_sizes(repeats)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    spaced = record(reshape, operand(a), shape=(*before, size, 1, *after))
    repeated = record(broadcast, spaced, shape=(*before, size, count, *after))
    return wrap(record(reshape, repeated, shape=(*before, size * count, *after)))


@implements(np.resize)
def _resize(a: Tensor, new_shape: Any) -> Tensor:
    shape = tuple(map(operator.index, as_sizes(new_shape)))
    if a.size == 0:
        return np.zeros_like(a, shape=shape)  # type: ignore[return-value]
    return take(a, np.arange(math.prod(shape)).reshape(shape), mode="wrap")


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes, first = list(range(len(xi))), next(x for x in xi if isinstance(x, Tensor))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines: Any = [
        as_tensor(x, first).reshape([-1 if each == axis else 1 for each in range(len(xi))]) for x, axis in zip(xi, axes)
    ]
    return tuple(x.copy() if copy else x for x in (lines if sparse else np.broadcast_arrays(*lines)))


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return _roll(a.reshape(-1), shift, 0).reshape(a.shape)
    totals: Counter[int] = Counter()
    pairs = np.broadcast(known(shift), normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    for distance, each in pairs:
        totals[int(each)] += int(distance)
    result = a
    for each, distance in totals.items():
        size = a.shape[each]
        cut = -distance if abs(distance) <= size or size == 0 else -distance % size
        result = np.concatenate([sliced(result, each, cut), sliced(result, each, stop=cut)], each)
    return a.copy() if result is a else result


def _pairs(values: Any, rank: int) -> list[tuple[Any, Any]]:
    """Broadcasts an argument of `np.pad` to one `(before, after)` pair for each axis."""
    table = np.broadcast_to(values, (rank, 2))
    return [(table[axis, 0], table[axis, 1]) for axis in range(rank)]


def _widths(pad_width: Any, rank: int) -> list[tuple[int, int]]:
    if isinstance(pad_width, dict):
        given = {normalize_axis_index(axis, rank): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(rank)]
    widths = np.asarray(known(pad_width))
    if widths.dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    return [(int(before), int(after)) for before, after in _pairs(widths, rank)]


def _between(x: Any, axis: int, widths: tuple[int, int], fills: Any) -> Any:
    before, after = (
        np.broadcast_to(fill, (*x.shape[:axis], width, *x.shape[axis + 1 :])) for fill, width in zip(fills, widths)
    )
    return np.concatenate([before, x, after], axis)


def _pad_constant(x: Any, widths: list[tuple[int, int]], values: Any) -> Any:
    values = as_array(values).astype(x.dtype, copy=False)
    if isinstance(values, np.ndarray) and not values.any() and not np.signbit(values).any():
        window = tuple(Span(before if size != 0 else 0, size) for size, (before, _) in zip(shape_of(x), widths))
        shape = tuple(size + sum(pair) for size, pair in zip(shape_of(x), widths))
        return wrap(record(pad, operand(x), window=window, shape=shape))
    for axis, fills in enumerate(_pairs(values, x.ndim)):
        x = _between(x, axis, widths[axis], fills)
    return x


def _pad_axis(x: Any, axis: int, widths: tuple[int, int], mode: str, is_odd: bool) -> Any:
    (before, after), size, skipped = widths, x.shape[axis], int(mode == "reflect")
    if size == 0:
        raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
    edges = sliced(x, axis, stop=1), sliced(x, axis, -1)
    if mode == "edge" or size == 1:
        return _between(x, axis, widths, edges)
    if max(widths) > size - skipped:
        require_default("pad, with padding wider than the array,", reflect_type=(is_odd, False))
        return take(x, np.pad(np.arange(operator.index(size)), widths, mode), axis)  # type: ignore[call-overload]
    if mode == "wrap":
        return _between(x, axis, widths, (sliced(x, axis, size - before), sliced(x, axis, stop=after)))
    inside = sliced(x, axis, skipped, before + skipped), sliced(x, axis, size - skipped - after, size - skipped)
    mirrored = [np.flip(part, axis) for part in inside]
    return _between(x, axis, widths, [2 * edge - part for edge, part in zip(edges, mirrored)] if is_odd else mirrored)


@implements(np.pad)
def _pad(
    array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None, reflect_type: str | None = None
) -> Tensor:
    require_default("pad", mode=(mode, "constant", "empty", "edge", "reflect", "symmetric", "wrap"))
    require_default("pad", reflect_type=(reflect_type, None, "even", "odd"))
    if (constant_values is not None and mode != "constant") or (reflect_type and mode not in ("reflect", "symmetric")):
        raise ValueError(f"unsupported keyword arguments for mode '{mode}'")
    widths, result = _widths(pad_width, array.ndim), array
    if mode in ("constant", "empty"):
        result = _pad_constant(array, widths, 0 if constant_values is None else constant_values)
    else:
        for axis, pair in enumerate(widths):
            result = _pad_axis(result, axis, pair, mode, reflect_type == "odd") if any(pair) else result
    return array.copy() if result is array else result


def _window_steps(shape: Shape, axis: int, width: int) -> tuple[list[Step], Shape]:
    """The view steps that make sliding windows along one axis, and the resulting shape.

    They lay copies of the axis end to end, and cut that into rows which are one element longer than the axis. Each row
    then starts one element further on than the row before.
    """
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if width > size:
        raise ValueError("window shape cannot be larger than input array shape")
    (count,) = as_sizes(size - width + 1)
    is_wide = width > count  # the two axes are interchangeable, and fewer copies are cheaper
    rows, columns = (count, width) if is_wide else (width, count)
    steps = []

    def then(primitive: Any, *sizes: int, **attrs: Any) -> None:
        nonlocal shape
        steps.append(Step(primitive, attrs or {"shape": (*before, *sizes, *after)}, shape))
        shape = (*before, *sizes, *after)

    then(reshape, 1, size)
    then(broadcast, rows + 1, size)
    then(reshape, (rows + 1) * size)
    then(slice_, rows * (size + 1), window=along(shape, axis, Span(0, rows * (size + 1))))
    then(reshape, rows, size + 1)
    then(slice_, rows, columns, window=along(shape, axis + 1, span_of(slice(columns), size + 1)))
    inner = axis + is_wide
    order = (*(each for each in range(len(shape)) if each != inner), inner)
    return [*steps, Step(transpose, {"axes": order}, shape)], (*before, count, *after, width)


@implements(sliding_window_view)
def _sliding_window_view(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    widths, shape, steps = as_sizes(window_shape), shape_of(x), []
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    if len(widths) != len(axes):
        raise ValueError(f"window_shape has {len(widths)} elements, but there are {len(axes)} axes to slide along")
    for each, width in zip(axes, widths):
        more, shape = _window_steps(shape, each, width)
        steps += more
    return view(x, [*steps, read_only(shape)])
