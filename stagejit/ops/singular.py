"""The singular value decomposition, and the pseudo-inverse.

A singular value `s` of `a`, with its vectors `u` and `v`, is an eigenvalue of `[[0, a], [a.T, 0]]`, whose eigenvector
is `u` above `v`. So the rules are those of `ops/eigen.py`, and likewise differentiate only the pairs that are used.
That matrix is never formed. Its other eigenvalues are each `-s`, and zeros if `a` isn't square.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from stagejit.ir.primitive import Apply, Example, Family, Primitive, Rules
from stagejit.ir.sizes import estimate
from stagejit.ir.types import INT64, Shape, Type
from stagejit.ops.arithmetic import add, div, less, mul, or_, stop_gradient, sub, where
from stagejit.ops.eigen import ResolventDerivative, as_row, column_sums, only, reciprocal_gaps, rounding_of
from stagejit.ops.factorisations import TALL_EXAMPLE
from stagejit.ops.linalg import on_stacks, part, product, stacked
from stagejit.ops.masking import Mask, RulesWithMasks
from stagejit.ops.movement import flipped
from stagejit.ops.shaping import filled


def shorter(shape: Shape) -> int:
    """The number of singular values. Only the rows may be symbolic, and the trace then guards that they are more."""
    rows, columns = shape[-2:]
    return min(rows, columns) if isinstance(rows, int) else columns


def _halves(ap: Apply, x: Any, a: Any) -> tuple[Any, Any]:
    return part(ap, x, -2, 0, a.shape[-2]), part(ap, x, -2, a.shape[-2], x.shape[-2])


def _by_matrix(ap: Apply, x: Any, y: Any, a: Any) -> Any:
    (x_left, x_right), (y_left, y_right) = _halves(ap, x, a), _halves(ap, y, a)
    return ap(add, product(ap, x_left, flipped(ap, y_right)), product(ap, y_left, flipped(ap, x_right)))


def _resolved(ap: Apply, g: Any, a: Any, vectors: Any, basis: Any, *inverses: Any) -> Any:
    """As in `ops/eigen.py`. `basis` is `u` above `v`, and `inverses` are those of the gaps to each `s`, `-s` and 0."""
    bases, given = _halves(ap, basis, a), _halves(ap, ap(stop_gradient, g), a)
    coordinates = [product(ap, flipped(ap, x), y) for x, y in zip(bases, given)]
    alike, opposed = (ap(mul, ap(mul, ap(sign, *coordinates), x), 0.5) for sign, x in zip((add, sub), inverses))
    halves = []
    for sign, own, columns, along in zip((add, sub), bases, given, coordinates):
        halves.append(product(ap, own, ap(sign, alike, opposed)))
        if own.shape[-2] != own.shape[-1]:
            halves[-1] = ap(add, halves[-1], ap(mul, ap(sub, columns, product(ap, own, along)), inverses[2]))
    return ap(singular_resolvent, stacked(ap, -2, *halves), g, a, vectors, basis, *inverses)


def _resolvent_type(*operands: Any) -> Type:
    value, _, a, *_ = operands
    if len(a.shape) < 2:
        raise ValueError("singular_resolvent needs matrices")
    size = shorter(a.shape)
    tall = sum(a.shape[-2:]), size
    cores = tall, tall, a.shape[-2:], tall, tall, (size, size), (size, size), (1, size)
    if any((x.dtype, x.shape) != (value.dtype, a.shape[:-2] + core) for x, core in zip(operands, cores)):
        raise ValueError("the operands of singular_resolvent don't fit one decomposition")
    return Type(value.dtype, value.shape)


# Its first operand, with the derivative of `_resolved`. Only that function applies it, and lowering removes it.
singular_resolvent: Primitive = Primitive(
    "singular_resolvent",
    Family.LIBRARY,
    _resolvent_type,
    lambda value, *_: value,
    ResolventDerivative(_resolved, _by_matrix),
    lowering=lambda ap, value, *_: value,
    cost=0,
    differs_forward=True,
    examples=(Example(((5, 2), (5, 2), (3, 2), (5, 2), (5, 2), (2, 2), (2, 2), (1, 2)), {}, -0.5, 0.5),),
)


def _through_values(ap: Apply, g: Any, u: Any, v: Any, mask: Mask | None) -> Any:
    used = mask and as_row(ap, mask.spread(ap, g.shape))
    return product(ap, ap(mul, only(ap, used, u), as_row(ap, g)), flipped(ap, only(ap, used, v)))


def _through_vectors(ap: Apply, g: Any, a: Any, values: Any, basis: Any, rounding: Any, used: Any) -> Any:
    """NaN if the vectors of a repeated singular value are used. One that is zero counts as repeated."""
    gaps = ap(sub, values, flipped(ap, values)), ap(add, values, flipped(ap, values)), values
    alike, *others = (reciprocal_gaps(ap, each, rounding) for each in gaps)
    inverses = [only(ap, used, x) for x in (ap(where, np.eye(values.shape[-1], dtype=bool), 0, alike), *others)]
    kept = only(ap, used, basis)
    resolved = _resolved(ap, g, a, ap(mul, kept, math.sqrt(0.5)), ap(stop_gradient, basis), *inverses)
    return _by_matrix(ap, resolved, kept, a)


def _through_null_space(ap: Apply, g: Any, a: Any, null: Any, has_full_rank: Any, used: Any) -> Any:
    """For the columns that complete `u`, where `a` is tall. Only a lone one is determined by `a`, so others get NaN."""
    weight = ap(where, has_full_rank, np.array(1 if null.shape[-1] == 1 else math.nan, a.dtype), math.nan)
    rank = ap(where, has_full_rank, np.array(a.shape[-1], INT64), 0)
    along = product(ap, ap(pseudo_inverse, a, rank), ap(mul, g, only(ap, used, weight)))
    return product(ap, ap(mul, only(ap, used, null), -1), flipped(ap, along))


def _svd_rule(ap: Apply, g: Any, out: Any, a: Any, full: bool, masks: Sequence[Mask | None] = (None,) * 3) -> Any:
    size, sides = shorter(a.shape), [out[0], flipped(ap, out[2])]
    leading = [part(ap, x, -1, 0, size) for x in sides]
    terms = [] if g[1] is None else [_through_values(ap, g[1], leading[0], leading[1], masks[1])]
    if g[0] is None and g[2] is None:
        return terms[0]
    values = as_row(ap, ap(stop_gradient, out[1]))
    rounding = rounding_of(ap, values, max(map(estimate, a.shape[-2:])))
    cotangents, uses = [filled(ap, 0, x) for x in leading], []
    for side, (given, mask) in enumerate(zip(g[::2], masks[::2])):
        if given is None:
            continue
        turned = partial(flipped, ap) if side else lambda x: x
        used, count = mask and column_sums(ap, turned(mask.spread(ap, given.shape))), sides[side].shape[-1]
        cotangents[side] = part(ap, turned(given), -1, 0, size)
        uses.append(used if used is None else part(ap, used, -1, 0, size))
        if count != size:
            by_null, null, used = (
                x if x is None else part(ap, x, -1, size, count) for x in (turned(given), sides[side], used)
            )
            has_full_rank = ap(less, rounding, part(ap, values, -1, size - 1, size))
            terms.append(turned(_through_null_space(ap, by_null, turned(a), null, has_full_rank, used)))
    used = None if any(x is None for x in uses) else reduce(partial(ap, or_), uses)
    terms.append(
        _through_vectors(ap, stacked(ap, -2, *cotangents), a, values, stacked(ap, -2, *leading), rounding, used)
    )
    return reduce(partial(ap, add), terms)


def _svd_shapes(a: Shape, full: bool) -> list[Shape]:
    if (size := shorter(a)) == 0:
        raise ValueError("svd needs matrices that aren't empty")
    return [(a[0], a[0] if full else size), (size,), (a[1] if full else size, a[1])]


# `u`, the descending singular values, and `v.T`. With `full`, both sets of vectors are completed to a basis.
svd: Primitive = on_stacks(
    "svd",
    _svd_shapes,
    lambda a, full: np.linalg.svd(a, full),
    RulesWithMasks(_svd_rule),
    Example((TALL_EXAMPLE[:, :3].mT,), {"full": True}),
    takes_stacks=True,
    has_several_results=True,
)


def _svdvals_rule(ap: Apply, g: Any, _out: Any, a: Any, masks: Sequence[Mask | None] = (None,)) -> Any:
    if 0 in a.shape[-2:]:
        return filled(ap, 0, a)
    u, _, vt = ap(svd, a, full=False)
    return _through_values(ap, g, u, flipped(ap, vt), masks[0])


svdvals = on_stacks(
    "svdvals",
    lambda a: [(shorter(a),)],
    np.linalg.svdvals,
    RulesWithMasks(_svdvals_rule),
    Example((TALL_EXAMPLE,), {}),
    takes_stacks=True,
)


def truncated_inverse(ap: Apply, a: Any, rank: Any) -> Any:
    """The pseudo-inverse from the `rank` largest singular values, each of which must be simple to be differentiated."""
    u, values, vt = ap(svd, a, full=False)
    kept = ap(less, np.arange(values.shape[-1]), rank)
    scaled = ap(div, only(ap, kept, flipped(ap, vt)), ap(where, kept, as_row(ap, values), 1))
    return product(ap, scaled, flipped(ap, only(ap, kept, u)))


def _pseudo_inverse_type(a: Any, rank: Any) -> Type:
    if len(a.shape) < 2 or 0 in a.shape[-2:] or (rank.dtype, rank.shape) != (INT64, (*a.shape[:-2], 1, 1)):
        raise ValueError("pseudo_inverse needs matrices that aren't empty, and an integer for each")
    return Type(a.dtype, (*a.shape[:-2], a.shape[-1], a.shape[-2]))


def _evaluate_pseudo_inverse(a: np.ndarray, rank: np.ndarray) -> np.ndarray:
    u, values, vt = np.linalg.svd(a, full_matrices=False)
    return vt.mT / np.where(np.arange(values.shape[-1]) < rank, values[..., None, :], np.inf) @ u.mT


def _pseudo_inverse_rule(ap: Apply, g: Any, out: Any, a: Any, _rank: Any) -> Any:
    """Golub and Pereyra's formula, which names no singular vector. No product has the longer side twice."""
    if is_wide := shorter(a.shape) != a.shape[-1]:
        g, out, a = (flipped(ap, x) for x in (g, out, a))
    times, back = partial(product, ap), flipped(ap, out)
    square = times(g, back)
    by_range = times(flipped(ap, g), times(out, back))
    by_range = ap(sub, by_range, times(a, times(out, by_range)))
    by_kernel = ap(sub, flipped(ap, square), times(flipped(ap, square), times(out, a)))
    total = ap(add, by_range, times(back, ap(sub, by_kernel, square)))
    return flipped(ap, total) if is_wide else total


# The pseudo-inverse of a matrix that has, and keeps, the given rank. Its singular values may repeat.
pseudo_inverse: Primitive = Primitive(
    "pseudo_inverse",
    Family.LIBRARY,
    _pseudo_inverse_type,
    _evaluate_pseudo_inverse,
    Rules(_pseudo_inverse_rule, None),
    lowering=truncated_inverse,
    examples=(Example((TALL_EXAMPLE, np.array([[[2]], [[3]]])), {}),),  # each keeps every singular value
)
