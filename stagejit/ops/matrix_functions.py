"""The exponential and the square root of a matrix, and Sylvester's equation, which is the square root's derivative."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from numpy.linalg import LinAlgError
from scipy.linalg import lapack

from stagejit.ir.primitive import Apply, Example, Primitive, Rules
from stagejit.ir.types import Shape
from stagejit.ops.arithmetic import abs_, div, equal, mul, neg, stop_gradient, where
from stagejit.ops.linalg import POSITIVE_EXAMPLE, JointRule, on_stacks, order_of, part, product, stacked
from stagejit.ops.movement import flipped
from stagejit.ops.reductions import max_
from stagejit.ops.shaping import filled, reshaped

ROUNDING = 4 * float(np.finfo(np.float64).eps)  # for each row, as a share of the largest element
MOST_GROWTH = 1e12  # of the elements of a square root, beyond which they come from a division by zero


def _square(a: Shape) -> list[Shape]:
    return [(order_of(a), a[1])]


def _exponential_slope(ap: Apply, a: Any, direction: Any) -> Any:
    """The derivative of the exponential is the upper right block of that of `[[a, direction], [0, a]]`."""
    *batch, size, _ = a.shape
    if size == 0:
        return direction
    # The block is linear in the direction. A large one would only add squarings, each of which costs accuracy.
    scale = ap(max_, ap(abs_, ap(stop_gradient, direction)), axes=(len(batch), len(batch) + 1))
    scale = reshaped(ap, ap(where, ap(equal, scale, 0), 1, scale), (*batch, 1, 1))
    blocks = stacked(ap, -2, stacked(ap, -1, a, ap(div, direction, scale)), stacked(ap, -1, filled(ap, 0, a), a))
    return ap(mul, part(ap, part(ap, ap(expm, blocks), -2, 0, size), -1, size, 2 * size), scale)


expm: Primitive = on_stacks(
    "expm",
    _square,
    scipy.linalg.expm,
    Rules(lambda ap, g, _out, a: _exponential_slope(ap, flipped(ap, a), g)),
    Example((POSITIVE_EXAMPLE / 4,), {}),
    takes_stacks=True,
    tangent=lambda ap, tangents, _out, a: _exponential_slope(ap, a, tangents[0]),
)


def _schur(a: np.ndarray) -> Any:
    if not np.isfinite(a).all():
        raise LinAlgError("Array must not contain infs or NaNs")
    return scipy.linalg.schur(a, check_finite=False)


def _sylvester_shapes(a: Shape, b: Shape, c: Shape) -> list[Shape]:
    return [(order_of(a, c[0]), order_of(b, c[1]))]


def _evaluate_sylvester(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    (s, u), (t, v) = _schur(a), _schur(b)
    x, scale, is_singular = lapack.dtrsyl(s, t, u.T @ c @ v)
    if is_singular:
        raise LinAlgError(
            "Singular matrix: in a @ x + x @ b = c, two eigenvalues of a and b add up to zero. "
            "That is so for the derivative of sqrtm at a singular matrix."
        )
    return u @ (x / scale) @ v.T


def _sylvester_rule(ap: Apply, g: Any, out: Any, needed: Sequence[bool], a: Any, b: Any, _c: Any) -> Sequence[Any]:
    by_c = ap(sylvester, flipped(ap, a), flipped(ap, b), g)
    by_a = product(ap, ap(neg, by_c), flipped(ap, out)) if needed[0] else None
    return by_a, product(ap, flipped(ap, out), ap(neg, by_c)) if needed[1] else None, by_c


# Solves `a @ x + x @ b = c`. Raises `LinAlgError` if the solution isn't unique.
sylvester: Primitive = on_stacks(
    "sylvester",
    _sylvester_shapes,
    _evaluate_sylvester,
    JointRule(_sylvester_rule),
    Example((POSITIVE_EXAMPLE, POSITIVE_EXAMPLE[::-1, 1:, 1:], (2, 3, 2)), {}),
    linear_in=(2,),
)


def _evaluate_sqrtm(a: np.ndarray) -> np.ndarray:
    """Takes the root of the real Schur form in place, one block of one or two columns at a time.

    SciPy's own turns complex where rounding leaves an eigenvalue of a semidefinite matrix just below zero.
    """
    (root, basis), size, start = _schur(a), len(a), 0
    largest = abs(root).max()
    while start < size:
        stop = start + (2 if start + 1 < size and root[start + 1, start] else 1)
        block, above = root[start:stop, start:stop], root[:start, start:stop]
        if len(block) == 2:  # its eigenvalues are `block[0, 0]` plus and minus `imaginary`
            imaginary = math.sqrt(abs(block[0, 1])) * math.sqrt(abs(block[1, 0]))
            real = np.sqrt(complex(block[0, 0], imaginary)).real
            block[...] = np.where(np.eye(2, dtype=bool), real, block / (2 * real))
        elif block[0, 0] < -ROUNDING * size * largest:
            raise LinAlgError("the matrix has a negative eigenvalue, so its square root isn't real")
        else:
            block[...] = math.sqrt(abs(block[0, 0]))
        if start:
            x, scale, _ = lapack.dtrsyl(root[:start, :start], block, above)
            above[...] = x / scale
        start = stop
    if abs(root).max() > MOST_GROWTH * math.sqrt(largest):
        raise LinAlgError("the matrix is singular, and has no square root to within rounding")
    return basis @ root @ basis.T


# The root whose eigenvalues lie in the right half of the plane. Raises `LinAlgError` if that isn't real.
sqrtm = on_stacks(
    "sqrtm",
    _square,
    _evaluate_sqrtm,
    Rules(lambda ap, g, out, _a: ap(sylvester, flipped(ap, out), flipped(ap, out), g)),
    Example((POSITIVE_EXAMPLE,), {}),
)
