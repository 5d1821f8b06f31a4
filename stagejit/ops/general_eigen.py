"""Eigenvalues and eigenvectors of real matrices that needn't be symmetric, as their real and imaginary parts.

As in LAPACK, each vector has length 1 and its largest element is real. The derivatives keep it so.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from stagejit.ir.primitive import Apply, Example, Primitive
from stagejit.ops.arithmetic import abs_, add, and_, cast, div, equal, less_equal, mul, neg, or_, sub, where
from stagejit.ops.eigen import as_row, column_sums, only, rounding_of
from stagejit.ops.linalg import on_stacks, order_of, part, product, solve, stacked
from stagejit.ops.masking import Mask, RulesWithMasks
from stagejit.ops.movement import flipped
from stagejit.ops.reductions import max_
from stagejit.ops.shaping import filled
from stagejit.ops.transcendental import hypot

_Parts = Sequence[Any]  # the real and the imaginary part
_EXAMPLE = Example(
    (np.array([[[1, -2, 0.3], [1.5, 0.5, 0.1], [0.2, 0.7, 3]], [[4, 1, 0.3], [0.6, 1, 0.2], [0.9, 0.4, -2]]]),), {}
)


def _times(ap: Apply, multiply: Any, x: _Parts, y: _Parts) -> _Parts:
    return ap(sub, multiply(x[0], y[0]), multiply(x[1], y[1])), ap(add, multiply(x[0], y[1]), multiply(x[1], y[0]))


def _adjoint(ap: Apply, x: _Parts) -> _Parts:
    return flipped(ap, x[0]), ap(neg, flipped(ap, x[1]))


def _from_eigenbasis(ap: Apply, vectors: _Parts, x: _Parts) -> Any:
    """The real part of `inv(vectors.H) @ x`, from a real system of twice the size."""
    real, imaginary = _adjoint(ap, vectors)
    system = stacked(ap, -2, stacked(ap, -1, real, ap(neg, imaginary)), stacked(ap, -1, imaginary, real))
    return part(ap, ap(solve, system, stacked(ap, -2, *x)), -2, 0, real.shape[-1])


def _without_scaling(ap: Apply, g: _Parts, vectors: _Parts) -> _Parts:
    """The cotangent of the vectors before their length and phase were fixed."""
    along, across = (column_sums(ap, x) for x in _times(ap, partial(ap, mul), (vectors[0], ap(neg, vectors[1])), g))
    real_sizes = ap(where, ap(equal, vectors[1], 0), ap(abs_, vectors[0]), 0)
    largest = as_row(ap, ap(max_, real_sizes, axes=(len(real_sizes.shape) - 2,)))
    is_anchor = ap(and_, ap(equal, real_sizes, largest), ap(equal, vectors[1], 0))
    anchors = column_sums(ap, ap(cast, is_anchor, dtype=along.dtype))
    turn = ap(where, is_anchor, ap(div, ap(div, across, anchors), ap(where, is_anchor, vectors[0], 1)), 0)
    real, imaginary = (ap(sub, x, ap(mul, vector, along)) for x, vector in zip(g, vectors))
    return real, ap(sub, imaginary, turn)


def _gaps(ap: Apply, values: _Parts) -> tuple[_Parts, Any]:
    """`values[j] - values[i]` at (i, j), and whether that is zero to within rounding."""
    rows = [as_row(ap, x) for x in values]
    gaps = [ap(sub, x, flipped(ap, x)) for x in rows]
    return gaps, ap(less_equal, ap(hypot, *gaps), rounding_of(ap, ap(hypot, *rows), values[0].shape[-1]))


def _nan_if_defective(ap: Apply, values: _Parts, vectors: _Parts, masks: Sequence[Mask | None]) -> Any:
    """For each matrix 1, or NaN if an eigenvalue of a Jordan block is used, whose derivative would be finite but wrong.

    The left eigenvectors of such a block are huge. Those of the repeated eigenvalues are summed with unequal weights,
    so that they don't cancel.
    """
    size, dtype = values[0].shape[-1], values[0].dtype
    chosen = column_sums(ap, ap(and_, _gaps(ap, values)[1], ~np.eye(size, dtype=bool)))
    if all(masks):
        uses = [mask.spread(ap, values[0].shape) for mask in masks if mask]
        chosen = ap(and_, chosen, as_row(ap, reduce(partial(ap, or_), uses)))
    weights = flipped(ap, ap(where, chosen, np.sqrt(2 + np.arange(size)).astype(dtype), 0))
    total = column_sums(ap, ap(abs_, _from_eigenbasis(ap, vectors, (weights, weights))))
    return ap(where, ap(less_equal, total, size * float(np.finfo(dtype).eps) ** -0.5), np.ones((), dtype), math.nan)


def _inverse_gaps(ap: Apply, values: _Parts, used: Any) -> _Parts:
    """The conjugate of `1 / (values[j] - values[i])` at (i, j): NaN for a repeated eigenvalue whose vector is used."""
    (gaps, is_repeated), diagonal = _gaps(ap, values), np.eye(values[0].shape[-1], dtype=bool)
    length = ap(hypot, ap(where, is_repeated, 1, gaps[0]), gaps[1])
    inverses = [ap(where, is_repeated, math.nan, ap(div, ap(div, x, length), length)) for x in gaps]
    return [only(ap, used, ap(where, diagonal, 0, x)) for x in inverses]


def _eig_rule(ap: Apply, g: Any, out: Any, _a: Any, masks: Sequence[Mask | None] = (None,) * 4) -> Any:
    if _a.shape[-1] == 0:
        return filled(ap, 0, _a)
    given = [filled(ap, 0, like) if x is None else x for x, like in zip(g, out)]
    vectors, adjoint = out[2:], _adjoint(ap, out[2:])
    rows = _times(ap, partial(ap, mul), [flipped(ap, as_row(ap, x)) for x in given[:2]], adjoint)
    if uses := [mask and mask.spread(ap, x.shape) for x, mask in zip(g[2:], masks[2:]) if x is not None]:
        used = None if any(x is None for x in uses) else column_sums(ap, reduce(partial(ap, or_), uses))
        coordinates = _times(ap, partial(product, ap), adjoint, _without_scaling(ap, given[2:], vectors))
        mixing = _times(ap, partial(ap, mul), coordinates, _inverse_gaps(ap, out[:2], used))
        rows = [ap(add, *pair) for pair in zip(rows, _times(ap, partial(product, ap), mixing, adjoint))]
    gradient = _from_eigenbasis(ap, vectors, rows)
    if value_masks := [mask for x, mask in zip(g[:2], masks) if x is not None]:
        return ap(mul, gradient, _nan_if_defective(ap, out[:2], vectors, value_masks))
    return gradient


def _parts(*arrays: np.ndarray) -> list[np.ndarray]:
    return [each for x in arrays for each in (x.real, x.imag)]


eig: Primitive = on_stacks(
    "eig",
    lambda a: [(order_of(a),), a[:1], a, a],
    lambda a: _parts(*np.linalg.eig(a)),
    RulesWithMasks(_eig_rule),
    _EXAMPLE,
    takes_stacks=True,
    has_several_results=True,
)
