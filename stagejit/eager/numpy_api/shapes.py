"""Functions that rearrange elements. Those that give a view in NumPy give one here."""

import math
import operator
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.dynamic import as_size
from stagejit.eager.handle import Step, follow, is_contiguous, local, read, read_in_mode, share, steps_copy
from stagejit.eager.numpy_api.registry import implements, require_default
from stagejit.eager.numpy_api.ufuncs import promoted
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.ir.layout import Span, along
from stagejit.ir.sizes import Size
from stagejit.ir.types import Shape
from stagejit.ops import movement, shaping


def view(x: Tensor, steps: Sequence[Step]) -> Tensor:
    result = wrap(follow(record, read_in_mode(x), steps))
    share(result, local(x), steps, detached=not GRAD_ENABLED.get() and read(x).edge is not None)
    return result


def span_of(selection: slice, size: int) -> Span:
    start, stop = (None if x is None else as_size(x) for x in (selection.start, selection.stop))
    if not any(isinstance(x, Size) for x in (start, stop, size)):
        taken = range(*selection.indices(size))
        return Span(taken.start, len(taken), taken.step if len(taken) > 1 else 1) if taken else Span(0, 0)
    # The same rules, in comparisons that a trace can guard.
    step = 1 if selection.step is None else operator.index(selection.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Any) -> Any:
        return default if bound is None else min(max(bound + size if bound < 0 else bound, low), high)

    start, stop = (clamped(start, low), clamped(stop, high)) if step > 0 else (clamped(start, high), clamped(stop, low))
    length = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    if length > 1:
        return Span(start, length, step)
    return Span(start, 1) if length > 0 else Span(0, 0)


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_size, shape)) if isinstance(shape, Iterable) else (as_size(shape),)


def as_sizes(shape: Any) -> Shape:
    """A shape given in full, with no -1 to be inferred."""
    sizes = as_shape(shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"negative dimensions are not allowed, but the shape is {sizes}")
    return sizes


@implements(np.shape)
def _shape(a: Tensor) -> Shape:
    return a.shape


@implements(np.ndim)
def _ndim(a: Tensor) -> int:
    return a.ndim


@implements(np.size)
def _size(a: Tensor, axis: int | None = None) -> int:
    return math.prod(a.shape) if axis is None else a.shape[axis]


@implements(np.reshape)
def reshape(a: Tensor, shape: Any, order: str = "C") -> Tensor:
    require_default("reshape", order=(order, "C"))
    asked, size = as_shape(shape), math.prod(shape_of(a))
    known = math.prod(n for n in asked if n != -1)
    shape = tuple(size // known if n == -1 and known != 0 else n for n in asked)
    if asked.count(-1) > 1 or math.prod(shape) != size or any(n < 0 for n in shape):
        raise ValueError(f"cannot reshape array of size {size} into shape {asked}")
    steps = [Step(shaping.reshape, {"shape": shape}, shape_of(a))]
    if steps_copy(local(a), steps):
        return wrap(record(shaping.reshape, operand(a), shape=shape))
    return view(a, steps)


@implements(np.ravel)
def _ravel(a: Tensor, order: str = "C") -> Tensor:
    flat = reshape(a, a.size, order)
    return flat if is_contiguous(local(a)) else flat.copy()


@implements(np.expand_dims)
def _expand_dims(a: Tensor, axis: Any) -> Tensor:
    rank = a.ndim + len(as_shape(axis))
    added, sizes = normalize_axis_tuple(axis, rank), iter(shape_of(a))
    return reshape(a, [1 if position in added else next(sizes) for position in range(rank)])


@implements(np.squeeze)
def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    ones = [position for position, size in enumerate(shape_of(a)) if size == 1]
    dropped = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return reshape(a, [size for position, size in enumerate(shape_of(a)) if position not in dropped])


@implements(np.transpose)
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    return view(a, [Step(movement.transpose, {"axes": order}, shape_of(a))])


@implements(np.swapaxes)
def _swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose)
def _matrix_transpose(x: Tensor) -> Tensor:
    return _swapaxes(x, -1, -2)


@implements(np.moveaxis)
def _moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    sources, destinations = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@implements(np.broadcast_to)
def _broadcast_to(array: Tensor, shape: Any) -> Tensor:
    return view(array, [Step(shaping.broadcast, {"shape": as_sizes(shape)}, shape_of(array))])


@implements(np.flip)
def _flip(m: Tensor, axis: Any = None) -> Tensor:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if position in axes else 1) for position in range(m.ndim))]


@implements(np.array_split)
def _array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    shape = shape_of(ary)
    axis = normalize_axis_index(axis, len(shape))
    if np.ndim(indices_or_sections):
        cuts = [0, *indices_or_sections, shape[axis]]
    elif (sections := int(indices_or_sections)) > 0:
        length, longer = shape[axis] // sections, operator.index(shape[axis] % sections)
        cuts = [part * length + min(part, longer) for part in range(sections + 1)]
    else:
        raise ValueError("number sections must be larger than 0.")
    windows = [along(shape, axis, span_of(slice(start, stop), shape[axis])) for start, stop in pairwise(cuts)]
    return [view(ary, [Step(movement.slice_, {"window": window}, shape)]) for window in windows]


@implements(np.split)
def _split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = _array_split(ary, indices_or_sections, axis)
    if np.ndim(indices_or_sections) == 0 and shape_of(parts[0]) != shape_of(parts[-1]):
        raise ValueError("array split does not result in an equal division")
    return parts


def _join(parts: Sequence[Any], axis: int) -> Tensor:
    axis = normalize_axis_index(axis, len(parts[0].shape))
    return wrap(record(movement.concatenate, *promoted(parts), axis=axis))


def _reshaped_operands(arrays: Any, new_shape: Any) -> list[Any]:
    return [shaping.reshaped(record, x, new_shape(x.shape)) for x in map(operand, arrays)]


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0) -> Tensor:
    if axis is None:
        return _join(_reshaped_operands(arrays, lambda shape: (math.prod(shape),)), 0)
    return _join(list(map(operand, arrays)), axis)


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0) -> Tensor:
    if len(set(map(shape_of, arrays))) > 1:
        raise ValueError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, np.ndim(arrays[0]) + 1)
    return _join(_reshaped_operands(arrays, lambda shape: (*shape[:axis], 1, *shape[axis:])), axis)


@implements(np.hstack)
def _hstack(tup: Any) -> Tensor:
    parts = _reshaped_operands(tup, lambda shape: shape or (1,))
    return _join(parts, min(1, len(parts[0].shape) - 1))


@implements(np.vstack)
def _vstack(tup: Any) -> Tensor:
    return _join(_reshaped_operands(tup, lambda shape: (1,) * (2 - len(shape)) + shape), 0)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Tensor:
    return _join(_reshaped_operands(tup, lambda shape: shape + (1,) * (2 - len(shape))), 1)
