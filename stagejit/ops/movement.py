"""Primitives that move elements without computing on them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from stagejit.ir.graph import Rewriter, Value
from stagejit.ir.layout import Layout, Span, Window, along, whole, window_shape
from stagejit.ir.primitive import Apply, Attrs, Example, Family, Primitive, Rules
from stagejit.ir.sizes import UndecidedError
from stagejit.ir.types import Shape, Type
from stagejit.ops.shaping import broadcast, filled, unbroadcast


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def permuted(ap: Apply, x: Any, axes: Sequence[int]) -> Any:
    return x if list(axes) == sorted(axes) else ap(transpose, x, axes=tuple(axes))


def sliced(ap: Apply, x: Any, window: Window) -> Any:
    return ap(slice_, x, window=window)


def flipped(ap: Apply, x: Any) -> Any:
    """Each matrix of a stack, transposed."""
    rank = len(x.shape)
    return ap(transpose, x, axes=(1, 0) if rank == 2 else (*range(rank - 2), rank - 1, rank - 2))


def _transpose_type(x: Value, axes: tuple[int, ...]) -> Type:
    if sorted(axes) != list(range(len(x.shape))):
        raise ValueError("axes don't match array")
    return Type(x.dtype, tuple(x.shape[axis] for axis in axes))


def _rewrite_transpose(rw: Rewriter, x: Value, axes: tuple[int, ...]) -> Value | None:
    if list(axes) == sorted(axes):
        return x
    if rw.producer(x, broadcast):
        return rw(broadcast, rw(transpose, unbroadcast(rw, x), axes=axes), shape=_transpose_type(x, axes).shape)
    inner = rw.producer(x, transpose)
    return rw(transpose, *inner.operands, axes=tuple(inner.attrs["axes"][a] for a in axes)) if inner else None


transpose: Primitive = Primitive(
    "transpose",
    Family.VIEW,
    _transpose_type,
    lambda x, axes: x.transpose(axes),
    Rules(lambda ap, g, _out, _x, axes: ap(transpose, g, axes=axes if len(axes) == 2 else inverse(axes))),
    body=Layout.transposed,
    is_linear=True,
    rewrite=_rewrite_transpose,
    examples=(Example(((2, 3, 4),), {"axes": (1, 2, 0)}),),
)


@lru_cache(maxsize=1024)
def _slices(window: Window) -> tuple[Any, ...]:
    return (*(span.as_slice() for span in window), ...)


def _check_window(shape: Shape, window: Window) -> None:
    def fits(span: Span, size: int) -> bool:
        last = span.start + (span.length - 1) * span.step
        return span == Span(0, 0) or (span.length > 0 and span.step != 0 and 0 <= span.start < size > last >= 0)

    with suppress(UndecidedError):  # the trace's guards settle it
        if len(window) != len(shape) or not all(map(fits, window, shape)):
            raise IndexError(f"the window {window} does not lie within shape {shape}")


def _slice_type(x: Value, window: Window) -> Type:
    _check_window(x.shape, window)
    return Type(x.dtype, window_shape(window))


def window_of_repeats(window: Window, shape: Shape) -> Window:
    """What `window` of a broadcast takes from the array of `shape` that it repeats."""
    return tuple(Span(0, 1) if size == 1 else span for span, size in zip(window[len(window) - len(shape) :], shape))


def _rewrite_slice(rw: Rewriter, x: Value, window: Window) -> Value | None:
    result = Type(x.dtype, window_shape(window))
    if window == whole(x.shape):
        return x
    if rw.producer(x, broadcast):
        source = unbroadcast(rw, x)
        taken = rw(slice_, source, window=window_of_repeats(window, source.shape))
        return rw(broadcast, taken, shape=result.shape)
    assembled = rw.producer(x, pad) or rw.producer(x, concatenate)
    if assembled is None or result.size == 0:
        return None
    places = assembled.primitive.body(*assembled.operands, **assembled.attrs)
    touched = [(part, place) for part, place in zip(assembled.operands, places) if _may_meet(place, window)]
    if not touched:
        return filled(rw, 0, result)
    (part, place), *others = touched
    if place == window:
        return part
    if not others and all(map(_contains, place, window)):
        moved = tuple(span._replace(start=span.start - outer.start) for span, outer in zip(window, place))
        return rw(slice_, part, window=moved)
    return None


def _bounds(span: Span) -> list[int]:
    return sorted([span.start, span.start + (span.length - 1) * span.step])


def _may_meet(first: Window, second: Window) -> bool:
    return all(_bounds(a)[0] <= _bounds(b)[1] and _bounds(b)[0] <= _bounds(a)[1] for a, b in zip(first, second))


def _contains(outer: Span, inner: Span) -> bool:
    low, high = _bounds(inner)
    return outer.step == 1 and outer.start <= low and high < outer.start + outer.length


_EXAMPLE_WINDOW = (Span(3, 2, -2), Span(1, 3))

slice_: Primitive = Primitive(
    "slice",
    Family.VIEW,
    _slice_type,
    lambda x, window: x[_slices(window)],
    Rules(lambda ap, g, _out, _x, window: ap(pad, g, window=window, shape=_x.shape)),
    body=Layout.sliced,
    is_linear=True,
    rewrite=_rewrite_slice,
    examples=(Example(((4, 5),), {"window": _EXAMPLE_WINDOW}),),
)


def _pad_type(x: Value, window: Window, shape: Shape) -> Type:
    _check_window(shape, window)
    if x.shape != window_shape(window):
        raise ValueError(f"shape {x.shape} does not fill the window {window}")
    return Type(x.dtype, shape)


def _evaluate_pad(x: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    result = np.zeros(shape, x.dtype)
    result[_slices(window)] = x
    return result


# Zeros of `shape`, with the operand in `window`.
pad: Primitive = Primitive(
    "pad",
    Family.ASSEMBLY,
    _pad_type,
    _evaluate_pad,
    Rules(lambda ap, g, _out, _x, window, shape: ap(slice_, g, window=window)),
    body=lambda x, window, shape: [window],
    is_linear=True,
    rewrite=lambda rw, x, window, shape: x if window == whole(shape) else None,
    examples=(Example(((2, 3),), {"window": _EXAMPLE_WINDOW, "shape": (4, 5)}),),
)


def _concatenate_type(*parts: Any, axis: int) -> Type:
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if len(part.shape) != len(first.shape) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise ValueError(
                "all the input array dimensions except for the concatenation axis must match exactly, "
                f"but got shapes {first.shape} and {part.shape} for axis {axis}"
            )
        if part.dtype != first.dtype:
            raise TypeError("the parts differ in dtype")
    return Type(first.dtype, (*before, sum(part.shape[axis] for part in parts), *after))


def _concatenate_windows(*parts: Any, axis: int) -> list[Window]:
    lengths = [part.shape[axis] for part in parts]
    spans = [Span(start if length != 0 else 0, length) for start, length in zip(accumulate([0, *lengths]), lengths)]
    return [along(parts[0].shape, axis, span) for span in spans]


class _ConcatenateDerivative:
    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return False, (False,) * len(needed)

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        windows = _concatenate_windows(*operands, **attrs)
        return [ap(slice_, cotangents[0], window=w) if wanted else None for w, wanted in zip(windows, needed)]


_MOST_MERGED_PARTS = 32  # merging copies the list of parts, which must not become quadratic


def _rewrite_concatenate(rw: Rewriter, *parts: Value, axis: int) -> Value | None:
    if len(parts) > 1 and all(rw.producer(part, broadcast) for part in parts):
        sources, shape = [unbroadcast(rw, part) for part in parts], _concatenate_type(*parts, axis=axis).shape
        small = [size if any(x.shape[at] != 1 for x in sources) else 1 for at, size in enumerate(shape)]
        if any(size != shape[at] for at, size in enumerate(small) if at != axis):  # all repeat along another axis
            spread = [(*small[:axis], part.shape[axis], *small[axis + 1 :]) for part in parts]
            joined = rw(concatenate, *[rw(broadcast, x, shape=own) for x, own in zip(sources, spread)], axis=axis)
            return rw(broadcast, joined, shape=shape)
    merged: list[Value] = []
    for part in parts:
        inner = rw.producer(part, concatenate)
        if inner and inner.attrs["axis"] == axis and len(inner.operands) < _MOST_MERGED_PARTS:
            merged += inner.operands
        else:
            merged.append(part)
    if len(merged) == 1:
        return merged[0]
    return rw(concatenate, *merged, axis=axis) if len(merged) > len(parts) else None


concatenate: Primitive = Primitive(
    "concatenate",
    Family.ASSEMBLY,
    _concatenate_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    _ConcatenateDerivative(),
    body=_concatenate_windows,
    is_linear=True,
    rewrite=_rewrite_concatenate,
    examples=(Example(((2, 3), (2, 1), (2, 3)), {"axis": 1}),),
)


def join_adjacent_pads(rw: Rewriter, x: Value, y: Value) -> Value | None:
    """`x + y` as one array, where they pad neighbouring windows: the gradient of a split."""
    left, right = rw.producer(x, pad), rw.producer(y, pad)
    if left is None or right is None or x.shape != y.shape:
        return None
    left, right = sorted([left, right], key=lambda node: node.attrs["window"])
    first, second = left.attrs["window"], right.attrs["window"]
    differing = [axis for axis, (a, b) in enumerate(zip(first, second)) if a != b]
    if len(differing) != 1:
        return None
    (axis,) = differing
    a, b = first[axis], second[axis]
    if a.step != 1 or b.step != 1 or a.start + a.length != b.start:
        return None
    joined = rw(concatenate, *left.operands, *right.operands, axis=axis)
    window = (*first[:axis], Span(a.start, a.length + b.length), *first[axis + 1 :])
    return rw(pad, joined, window=window, shape=x.shape)
