"""The QR and LU factorisations, of matrices with at least as many rows as columns. Their derivatives need full rank."""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from stagejit.ir.primitive import Apply, Example, Primitive, Rules
from stagejit.ir.types import Shape, Type
from stagejit.ops.arithmetic import add, cast, equal, neg, sub, where
from stagejit.ops.library import routine
from stagejit.ops.linalg import identities, on_stacks, part, product, solve, stacked
from stagejit.ops.movement import flipped
from stagejit.ops.shaping import filled, reshaped
from stagejit.ops.triangular import substituted, triangle

_PIVOTS = np.dtype(np.int32)
TALL_EXAMPLE = np.array([[[1, 0.3], [2.5, -1], [-0.2, 1.7], [0.6, 0.4]], [[-2, 1], [0.6, 0.1], [0.9, 0.4], [1, 2.5]]])


def _check_tall(shape: Shape) -> None:
    if not shape[0] >= shape[1] > 0:
        raise ValueError(f"a matrix of shape {shape} must have some columns, and at least as many rows")


def _qr_shapes(a: Shape, full: bool) -> list[Shape]:
    _check_tall(a)
    return [(a[0], a[0]) if full else a, (a[1], a[1])]


def _evaluate_qr(a: np.ndarray, full: bool) -> Any:
    q, r = np.linalg.qr(a, "complete" if full else "reduced")
    return q, r[..., : a.shape[-1], :]


def _through_complement(ap: Apply, g: Any, q: Any) -> Any:
    """Carries the cotangent `g` of the columns that complete the basis to the leading columns `q`.

    A product of n Householder reflections differs from the identity by a matrix of rank n. So the further columns are
    the identity's plus `(q - I) @ z`, and their being orthogonal to `q` determines `z`.
    """
    rows, columns = q.shape[-2:]
    moved = ap(sub, q, identities(ap, q))
    top = part(ap, moved, -2, 0, columns)
    z = ap(solve, flipped(ap, top), flipped(ap, part(ap, q, -2, columns, rows)))
    h = flipped(ap, ap(solve, top, product(ap, flipped(ap, moved), g)))
    return ap(add, product(ap, g, flipped(ap, z)), stacked(ap, -2, ap(neg, product(ap, z, h)), h))


def _qr_rule(ap: Apply, g: Any, out: Any, _a: Any, full: bool) -> Any:
    (by_q, by_r), (rows, columns) = g, _a.shape[-2:]
    q, r = part(ap, out[0], -1, 0, columns), out[1]
    if by_q is not None and full and rows > columns:
        further = _through_complement(ap, part(ap, by_q, -1, columns, rows), q)
        by_q = ap(add, part(ap, by_q, -1, 0, columns), further)
    mixed = filled(ap, 0, r) if by_r is None else product(ap, r, flipped(ap, triangle(ap, by_r, False)))
    if by_q is not None:
        mixed = ap(sub, mixed, product(ap, flipped(ap, by_q), q))
    total = product(ap, q, ap(where, np.tri(columns, dtype=bool), mixed, flipped(ap, mixed)))
    return substituted(ap, r, total if by_q is None else ap(add, total, by_q), False, transposed=True, right=True)


# The orthonormal columns, which `full` completes to a basis, and the square upper triangle.
qr = on_stacks(
    "qr",
    _qr_shapes,
    _evaluate_qr,
    Rules(_qr_rule),
    Example((TALL_EXAMPLE,), {"full": True}),
    takes_stacks=True,
    has_several_results=True,
)


def _order_type(swaps: Any) -> Type:
    if swaps.dtype != _PIVOTS:
        raise TypeError("pivots must be 32-bit integers")
    return Type(swaps.dtype, swaps.shape)


def _evaluate_order(swaps: np.ndarray) -> np.ndarray:
    size = swaps.shape[-1]
    if ((swaps < 0) | (swaps >= size)).any():
        raise IndexError(f"a pivot is out of bounds for a matrix of {size} rows")
    orders = np.empty_like(swaps)
    for index in np.ndindex(swaps.shape[:-1]):
        order = list(range(size))
        for row, other in enumerate(swaps[index].tolist()):
            order[row], order[other] = order[other], order[row]
        orders[index] = order
    return orders


# Where each row comes from, once every row in turn has been swapped with the one that its pivot names.
pivot_order = routine(
    "pivot_order", 1, _order_type, _evaluate_order, None, Example((np.array([[2, 2, 2], [1, 1, 2]], _PIVOTS),), {})
)


def permutation_matrix(ap: Apply, swaps: Any, dtype: np.dtype) -> Any:
    """The `p` of `a = p @ l @ u`."""
    *batch, rows = swaps.shape
    order = reshaped(ap, ap(pivot_order, swaps), (*batch, 1, rows))
    return ap(cast, ap(equal, order, np.arange(rows, dtype=_PIVOTS)[:, None]), dtype=dtype)


def unit_lower(ap: Apply, packed: Any) -> Any:
    return ap(where, np.tri(packed.shape[-2], packed.shape[-1], k=-1, dtype=bool), packed, identities(ap, packed))


def _lu_shapes(a: Shape) -> list[Shape | Type]:
    _check_tall(a)
    return [a, Type(_PIVOTS, a[:1])]


def _evaluate_lu(a: np.ndarray) -> Any:
    packed, swaps, _ = lapack.dgetrf(a)
    return packed, np.concatenate([swaps, np.arange(len(swaps), len(a))])


def _lu_rule(ap: Apply, g: Any, out: Any, _a: Any) -> Any:
    (by_packed, _), (packed, swaps), (rows, columns) = g, out, _a.shape[-2:]
    if by_packed is None:
        return filled(ap, 0, _a)
    square, by_square = (part(ap, x, -2, 0, columns) for x in (packed, by_packed))
    low, by_upper, by_rest = unit_lower(ap, square), by_square, []
    if rows > columns:  # the further rows of `l` are those of `a`, divided by `u`
        by_rest = [substituted(ap, square, part(ap, by_packed, -2, columns, rows), False, True, True)]
        by_upper = ap(sub, by_upper, product(ap, flipped(ap, part(ap, packed, -2, columns, rows)), by_rest[0]))
    below = product(ap, flipped(ap, low), triangle(ap, by_square, True, diagonal=False))
    above = product(ap, triangle(ap, by_upper, False), flipped(ap, triangle(ap, square, False)))
    middle = ap(where, np.tri(columns, k=-1, dtype=bool), below, above)
    by_top = substituted(ap, low, substituted(ap, square, middle, False, True, True), True, transposed=True)
    return product(ap, permutation_matrix(ap, swaps, _a.dtype), stacked(ap, -2, by_top, *by_rest))


# Both factors in one matrix, as LAPACK packs them, and each row's pivot. A singular matrix has factors too.
lu: Primitive = on_stacks(
    "lu", _lu_shapes, _evaluate_lu, Rules(_lu_rule), Example((TALL_EXAMPLE,), {}), has_several_results=True
)
