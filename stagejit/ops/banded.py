"""Banded systems, which are solved and differentiated in time that is linear in their size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import lapack

from stagejit.ir.graph import Rewriter, Value
from stagejit.ir.primitive import Apply, Example, Primitive
from stagejit.ir.types import Shape
from stagejit.ops.arithmetic import mul, neg, where
from stagejit.ops.batching import axis_moved
from stagejit.ops.indexing import gather
from stagejit.ops.library import shared_item
from stagejit.ops.linalg import JointRule, on_stacks, solved_by_one
from stagejit.ops.movement import permuted
from stagejit.ops.shaping import reshaped, sum_


def _shapes(bands: Shape, b: Shape, below: int, transposed: bool) -> list[Shape]:
    if bands[1] != b[0] or not 0 <= below < bands[0]:
        raise ValueError(
            f"bands of shape {bands}, {below} below the diagonal, don't fit a right-hand side of shape {b}"
        )
    return [b]


def _evaluate(bands: np.ndarray, b: np.ndarray, below: int, transposed: bool) -> np.ndarray:
    above = len(bands) - 1 - below
    factors, swaps, is_singular = lapack.dgbtrf(np.pad(bands, ((below, 0), (0, 0))), below, above)
    if is_singular:
        raise np.linalg.LinAlgError("singular matrix")
    return lapack.dgbtrs(factors, below, above, b, swaps, transposed)[0]


def _rule(
    ap: Apply, g: Any, out: Any, needed: Sequence[bool], bands: Any, _b: Any, below: int, transposed: bool
) -> Sequence[Any]:
    """The gradient by the matrix is an outer product, of which only the bands are computed."""
    by_b = ap(banded_solve, bands, g, below=below, transposed=not transposed)
    if not needed[0]:
        return None, by_b
    (*batch, count, size), (x, y) = bands.shape, (out, by_b) if transposed else (by_b, out)
    rows, rank = np.arange(size) + np.arange(below + 1 - count, below + 1)[:, None], len(batch)
    shifted = ap(gather, axis_moved(ap, x, rank, 0), rows.clip(0, max(size - 1, 0)))
    shifted = permuted(ap, shifted, (*range(2, rank + 2), 0, 1, rank + 2))
    total = ap(sum_, ap(mul, shifted, reshaped(ap, y, (*batch, 1, *y.shape[-2:]))), axes=(rank + 2,))
    return ap(where, (rows >= 0) & (rows < size), ap(neg, total), 0), by_b


def _rewrite(rw: Rewriter, bands: Value, b: Value, **attrs: Any) -> Value | None:
    shared = shared_item(rw, bands, 2)
    return shared and solved_by_one(rw, shared, b, banded_solve, **attrs)


_BANDS = np.array([[[9, 0.5, -1, 0.3], [3, 4, 0.2, 5], [1, -2, 0.7, 9], [0.4, 0.6, 9, 9]]])

# Solves `a @ x = b`, or the `transposed` system. Each row of the first operand is a diagonal of `a`, aligned by column.
# The highest comes first, and the last `below` lie below the main one. Raises `LinAlgError` if `a` is singular.
banded_solve: Primitive = on_stacks(
    "banded_solve",
    _shapes,
    _evaluate,
    JointRule(_rule),
    Example((_BANDS, (1, 4, 2)), {"below": 2, "transposed": False}),
    rewrite=_rewrite,
    linear_in=(1,),
)
