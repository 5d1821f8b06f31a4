"""Triangular systems and Cholesky's factorisation. Each reads one triangle, so its gradient is zero in the other."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import blas

from stagejit.ir.graph import Rewriter, Value
from stagejit.ir.primitive import Apply, Example, Primitive, Rules
from stagejit.ir.types import Shape
from stagejit.ops.arithmetic import neg, where
from stagejit.ops.library import shared_item
from stagejit.ops.linalg import (
    POSITIVE_EXAMPLE,
    JointRule,
    folded,
    lower_half,
    on_matrices,
    on_stacks,
    order_of,
    product,
    solved_by_one,
)
from stagejit.ops.movement import flipped, transpose
from stagejit.ops.shaping import reshaped


def triangle(ap: Apply, x: Any, lower: bool, diagonal: bool = True) -> Any:
    """One triangle of each matrix, with or without the diagonal, and zeros elsewhere."""
    below = np.tri(x.shape[-2], x.shape[-1], k=0 if lower == diagonal else -1, dtype=bool)
    return ap(where, below, x, 0) if lower else ap(where, below, 0, x)


def substituted(ap: Apply, a: Any, b: Any, lower: bool, transposed: bool = False, right: bool = False) -> Any:
    """Applies `triangular_solve`. A single matrix `a` may serve a whole stack `b`, which is then one solve."""
    attrs = {"lower": lower, "transposed": transposed, "right": right}
    if len(a.shape) == len(b.shape):
        return ap(triangular_solve, a, b, **attrs)
    if not right and b.shape[-1] == 1:  # a stack of columns is a matrix of rows, without a copy
        return reshaped(ap, substituted(ap, a, reshaped(ap, b, b.shape[:-1]), lower, not transposed, True), b.shape)
    if not right:
        return solved_by_one(ap, a, b, triangular_solve, **attrs)
    rows = reshaped(ap, b, (math.prod(b.shape[:-1]), b.shape[-1]))
    return reshaped(ap, ap(triangular_solve, a, rows, **attrs), b.shape)


def _by_substitution(a: Any, b: Any, lower: bool, transposed: bool, right: bool) -> Any:
    """`triangular_solve` with one step for each row, on a whole stack at once."""
    if transposed != right:
        a, lower = a.swapaxes(-1, -2), not lower
    x, size = (b.swapaxes(-1, -2) if right else b).copy(), a.shape[-1]
    for k in range(size) if lower else reversed(range(size)):
        known = slice(k) if lower else slice(k + 1, size)
        x[..., k, :] = (x[..., k, :] - (a[..., k, known, None] * x[..., known, :]).sum(-2)) / a[..., k, k, None]
    return x.swapaxes(-1, -2) if right else x


def _evaluate(a: np.ndarray, b: np.ndarray, lower: bool, transposed: bool, right: bool) -> np.ndarray:
    if not (diagonal := a.diagonal(0, -2, -1)).all():
        raise np.linalg.LinAlgError(
            f"singular matrix: resolution failed at diagonal {np.argwhere(diagonal == 0)[0, -1]}"
        )
    if math.prod(a.shape[:-2]) > 4 * a.shape[-1]:
        return _by_substitution(a, b, lower, transposed, right)
    x = np.empty(b.shape)
    for index in np.ndindex(a.shape[:-2]):  # BLAS reads C order as the transpose, so this copies no matrix
        x[index] = blas.dtrsm(1.0, a[index].T, b[index].T, not right, not lower, transposed).T
    return x


def _shapes(a: Shape, b: Shape, lower: bool, transposed: bool, right: bool) -> list[Shape]:
    order_of(a, b[right])
    return [b]


def _rule(
    ap: Apply, g: Any, out: Any, needed: Sequence[bool], a: Any, _b: Any, lower: bool, transposed: bool, right: bool
) -> Sequence[Any]:
    by_b = substituted(ap, a, g, lower, not transposed, right)
    if not needed[0]:
        return None, by_b
    x, y = (by_b, out) if transposed == right else (out, by_b)
    whole = product(ap, flipped(ap, x), y) if right else product(ap, x, flipped(ap, y))
    return triangle(ap, ap(neg, whole), lower), by_b


def _is_flip(rw: Rewriter, x: Value) -> bool:
    node, rank = rw.producer(x, transpose), len(x.shape)
    return node is not None and node.attrs["axes"][-2:] == (rank - 1, rank - 2)


def _rewrite(rw: Rewriter, a: Value, b: Value, lower: bool, transposed: bool, right: bool) -> Value | None:
    """A routine's operands must be dense, so a transpose that becomes an attribute saves a copy."""
    if shared := shared_item(rw, a, 2):
        return substituted(rw, shared, b, lower, transposed, right)
    if _is_flip(rw, a):
        return substituted(rw, flipped(rw, a), b, not lower, not transposed, right)
    if _is_flip(rw, b):
        return flipped(rw, substituted(rw, a, flipped(rw, b), lower, not transposed, not right))
    return None


def _batching(batch: Any, operands: Sequence[Any], flags: Sequence[bool], attrs: Any) -> Any:
    a, b = operands
    is_shared = not flags[0] and len(a.shape) == 2
    return substituted(batch.ap, a if is_shared else batch.spread(a, flags[0]), batch.spread(b, flags[1]), **attrs)


_COLUMNS = POSITIVE_EXAMPLE[::-1, :, :2]

# Solves `t @ x = b`, or with `right`, `x @ t = b`. `t` is the `lower` or the upper triangle of `a`, which is then
# `transposed` or not. Raises `LinAlgError` if the diagonal has a zero.
triangular_solve: Primitive = on_stacks(
    "triangular_solve",
    _shapes,
    _evaluate,
    JointRule(_rule),
    Example((POSITIVE_EXAMPLE, _COLUMNS), {"lower": True, "transposed": False, "right": False}),
    Example((POSITIVE_EXAMPLE, _COLUMNS.mT), {"lower": False, "transposed": False, "right": True}),
    takes_stacks=True,
    rewrite=_rewrite,
    batching=_batching,
    linear_in=(1,),
)


def _cholesky_rule(ap: Apply, g: Any, out: Any, _a: Any) -> Any:
    middle = lower_half(ap, product(ap, flipped(ap, out), g))
    return folded(ap, substituted(ap, out, substituted(ap, out, middle, True, right=True), True, transposed=True))


# The lower factor. Raises `LinAlgError` if a matrix is not positive definite.
cholesky = on_matrices("cholesky", lambda n: (n, n), np.linalg.cholesky, Rules(_cholesky_rule))
