"""Differences, quadrature, convolution and polynomials."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from stagejit.errors import UnsupportedError
from stagejit.numpy_api.arguments import as_array, floating, real_or_complex, sliced
from stagejit.numpy_api.registry import implements


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    a = as_array(a)
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not None or append is not None:
        parts, edge = [as_array(x) for x in (prepend, a, append) if x is not None], list(a.shape)
        edge[axis] = 1
        a = np.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis)
    subtract = operator.ne if a.dtype.kind == "b" else operator.sub
    for _ in range(n):
        a = subtract(sliced(a, axis, 1), sliced(a, axis, stop=-1))
    return a


@implements(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    flat = as_array(ary).reshape(-1)
    parts = [x for x in (to_begin, flat[1:] - flat[:-1], to_end) if x is not None]
    return np.concatenate(parts, None, dtype=flat.dtype)


@implements(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    if p.dtype.kind != "f":
        raise UnsupportedError("unwrap of a tensor of integers is not supported; convert with .astype first")
    axis, half = normalize_axis_index(axis, p.ndim), period / 2
    steps = np.diff(p, axis=axis, prepend=sliced(p, axis, stop=1))
    turns = np.sign(steps) * np.ceil(abs(steps) / period - 0.5)  # a step of half a period keeps its sign
    return p - np.cumsum(np.where(abs(steps) < (half if discont is None else discont), 0, turns), axis) * period


def _slope(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """`np.gradient` along one axis. `spacing` is either a constant step or the coordinates of the samples."""
    if f.shape[axis] <= edge_order:
        raise ValueError("Shape of array too small to calculate a numerical gradient")
    rise = np.diff(f, axis=axis)
    if np.ndim(spacing) == 0:
        slopes = rise / spacing
        inside = (sliced(f, axis, 2) - sliced(f, axis, stop=-2)) / (2.0 * spacing)
        first_share = last_share = 0.5
    else:
        if np.shape(spacing) != (f.shape[axis],):
            raise ValueError("distances must be scalars, or 1d and as long as the corresponding dimension")
        steps = np.diff(floating(spacing))
        steps = steps[(slice(None),) + (None,) * (f.ndim - axis - 1)]
        slopes, share = rise / steps, steps[:-1] / (steps[:-1] + steps[1:])
        # The slope of the parabola through three neighbours is a weighted mean of its two chords' slopes.
        inside = (1 - share) * sliced(slopes, axis, stop=-1) + share * sliced(slopes, axis, 1)
        first_share, last_share = share[:1], 1 - share[-1:]
    first, last = sliced(slopes, axis, stop=1), sliced(slopes, axis, -1)
    if edge_order == 2:
        first = first + first_share * (first - sliced(slopes, axis, 1, 2))
        last = last + last_share * (last - sliced(slopes, axis, -2, -1))
    return np.concatenate([first, inside, last], axis, dtype=f.dtype)


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = floating(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = [x if isinstance(x, int | float) else as_array(x) for x in varargs or [1.0]]
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order not in (1, 2):
        raise ValueError("'edge_order' must be 1 or 2")
    slopes = tuple(_slope(f, each, spacing, edge_order) for each, spacing in zip(axes, spacings))
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_array(y)
    own = normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = as_array(x)
        dx = np.diff(x)[(slice(None),) + (None,) * (y.ndim - own - 1)] if x.ndim == 1 else np.diff(x, axis=axis)
    return (dx * (sliced(y, own, 1) + sliced(y, own, stop=-1)) / 2.0).sum(axis)


def _vectors(*arrays: Any) -> list[Any]:
    vectors = [np.atleast_1d(as_array(x)) for x in arrays]
    if any(x.ndim != 1 or x.size == 0 for x in vectors):
        raise ValueError("both arrays must be one-dimensional, and not empty")
    return vectors


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    a, v = _vectors(a, v)
    a, v = (v, a) if v.size > a.size else (a, v)
    n, m = a.size, v.size
    if mode == "valid":
        return v[::-1] @ sliding_window_view(a, m).T
    # Row i of the products must be shifted right by i before the rows are summed. Padding the rows, and then reshaping
    # to rows that are one element shorter, does that.
    products = np.pad(v[:, None] * a, ((0, 0), (0, m)))
    full = products.reshape(-1)[: m * (n + m - 1)].reshape(m, n + m - 1).sum(0, products.dtype)
    return full if mode == "full" else full[(m - 1) // 2 : (m - 1) // 2 + n]


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _vectors(a, v)
    return _convolve(v, a[::-1], mode)[::-1] if v.size > a.size else _convolve(a, v[::-1], mode)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = real_or_complex(x)
    result = np.zeros_like(x)
    for coefficient in real_or_complex(p):
        result = result * x + coefficient
    return result


def _aligned(*polynomials: Any) -> list[Any]:
    arrays = [np.atleast_1d(as_array(p)) for p in polynomials]
    return [np.pad(p, (max(map(len, arrays)) - len(p), 0)) for p in arrays]


implements(np.polyadd)(lambda a1, a2: operator.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: operator.sub(*_aligned(a1, a2)))


@implements(np.polyder)
def _polyder(p: Any, m: int = 1) -> Any:
    if m < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@implements(np.vander)
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    if x.ndim != 1 or (N is not None and N < 0):
        raise ValueError("x must be a one-dimensional array, and N must not be negative")
    x = x.astype(np.promote_types(x.dtype, int), copy=False)
    count, powers = len(x) if N is None else operator.index(N), [np.ones_like(x)]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return np.stack(powers if increasing else powers[::-1], 1)[:, :count]
