"""Dense linear algebra on stacks of square matrices. As in NumPy, float32 is computed in float64.

`cholesky` reads only the lower triangle, so its gradient is zero above it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.ir.graph import Rewriter, Value
from stagejit.ir.primitive import Apply, Attrs, Derivative, Example, Primitive, Rules
from stagejit.ir.types import Type
from stagejit.modes import errstate
from stagejit.ops.arithmetic import add, mul, neg, where
from stagejit.ops.contraction import matmul
from stagejit.ops.library import routine, shared_item
from stagejit.ops.movement import flipped, inverse, transpose
from stagejit.ops.shaping import broadcast, filled, reshaped, sum_

POSITIVE_EXAMPLE = np.array(
    [[[2, 0.3, -0.4], [0.5, 3, 0.1], [-0.2, 0.7, 5]], [[4, 1, 0], [-0.6, 1, 0.2], [0.9, 0.4, 2.5]]]
)
_EXAMPLES = Example((POSITIVE_EXAMPLE,), {}), Example(((3, 1, 1),), {}, 1.0, 2.0)


def on_matrices(
    name: str,
    core_shape: Callable[..., Any],
    evaluate: Callable[..., Any],
    derivative: Derivative,
    examples: tuple[Example, ...] = _EXAMPLES,
    has_several_results: bool = False,
    **fields: Any,
) -> Primitive:
    """Declares a routine on a stack of square matrices.

    `core_shape` takes each operand's number of columns, and gives the result's shape for one matrix. For a routine
    with several results, it gives a tuple of shapes.
    """

    def infer(a: Any, *others: Any) -> Any:
        if a.dtype.kind != "f":
            raise TypeError(f"{name} needs floating-point matrices")
        if any(x.shape[-2] != a.shape[-1] for x in (a, *others)):
            raise ValueError(f"{name}: the matrix must be square, and any other must have as many rows")
        core = core_shape(*[x.shape[-1] for x in (a, *others)])
        if has_several_results:
            return tuple(Type(a.dtype, a.shape[:-2] + each) for each in core)
        return Type(a.dtype, a.shape[:-2] + core)

    return routine(name, 2, infer, evaluate, derivative, *examples, has_several_results=has_several_results, **fields)


def product(ap: Apply, x: Any, y: Any) -> Any:
    if len(x.shape) <= 3:
        return ap(matmul, x, y)
    stacks = [reshaped(ap, each, (math.prod(x.shape[:-2]), *each.shape[-2:])) for each in (x, y)]
    return reshaped(ap, ap(matmul, *stacks), (*x.shape[:-1], y.shape[-1]))


def inverted(ap: Apply, a: Any) -> Any:
    return ap(solve, a, ap(broadcast, np.eye(a.shape[-1], dtype=a.dtype), shape=a.shape))


def _lower_half(ap: Apply, x: Any) -> Any:
    """The lower triangle, with its diagonal halved."""
    size = x.shape[-1]
    return ap(where, np.tri(size, dtype=bool), ap(where, np.eye(size, dtype=bool), ap(mul, x, 0.5), x), 0)


def folded(ap: Apply, g: Any) -> Any:
    """From the gradient by a symmetric matrix, that by the lower triangle which stands for it."""
    return _lower_half(ap, ap(add, g, flipped(ap, g)))


class _SolveDerivative:
    """Both gradients come from one solution of the transposed system."""

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return needed[0], (True, False)

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        by_b = ap(solve, flipped(ap, operands[0]), cotangents[0])
        by_a = product(ap, ap(neg, by_b), flipped(ap, outputs[0])) if needed[0] else None
        return by_a, by_b if needed[1] else None


def solved_by_one(ap: Apply, a: Any, b: Any) -> Any:
    """A whole stack of right-hand sides shares one factorisation."""
    rank = len(b.shape)
    axes = (rank - 2, *range(rank - 2), rank - 1)
    moved = ap(transpose, b, axes=axes)
    solution = ap(solve, a, reshaped(ap, moved, (moved.shape[0], math.prod(moved.shape[1:]))))
    return ap(transpose, reshaped(ap, solution, moved.shape), axes=inverse(axes))


def _rewrite_solve(rw: Rewriter, a: Value, b: Value) -> Value | None:
    shared = shared_item(rw, a, 2)
    return shared and solved_by_one(rw, shared, b)


# Raises `LinAlgError` if a matrix is singular.
solve: Primitive = on_matrices(
    "solve",
    lambda n, k: (n, k),
    np.linalg.solve,
    _SolveDerivative(),
    (Example((POSITIVE_EXAMPLE, POSITIVE_EXAMPLE[::-1, :, :2]), {}), Example(((3, 1, 1), (3, 1, 2)), {}, 1.0, 2.0)),
    rewrite=_rewrite_solve,
    linear_in=(1,),
    inverts=product,
)


def cofactors_by_elimination(xp: Any, a: Any) -> Any:
    """Right at any rank, since it never divides by a pivot that is zero. `xp` is NumPy or a library like it."""
    size = a.shape[-1]
    row = xp.arange(size)[:, None]
    both = xp.concatenate([a, xp.broadcast_to(xp.eye(size, dtype=a.dtype), a.shape)], axis=-1)
    for k in range(size - 1):
        best = xp.argmax(xp.where(row >= k, abs(both[..., k : k + 1]), -1), axis=-2)[..., None]
        top = xp.take_along_axis(both, best, axis=-2)
        both = xp.where(row == k, top, xp.where(row == best, -both[..., k : k + 1, :], both))  # keeps the determinant
        pivot = top[..., k : k + 1]
        both = both - xp.where(row > k, both[..., k : k + 1] / xp.where(pivot == 0, 1, pivot), 0) * top
    upper, adjugate = xp.triu(both[..., :size]), both[..., size:]
    for k in reversed(range(size)):
        column = upper[..., k : k + 1]
        others = column[..., k : k + 1, :] * adjugate - column * adjugate[..., k : k + 1, :]
        adjugate = xp.where(row == k, adjugate, others)
    return xp.swapaxes(adjugate, -1, -2)


def _evaluate_cofactor(a: np.ndarray) -> np.ndarray:
    """However small a pivot is, it cancels between a determinant and an inverse that share their factors."""
    wide = a.astype(np.float64, copy=False)
    with errstate(all="ignore"):
        scale = np.linalg.det(wide)[..., None, None]
        regular = (abs(scale) > 1e-150) & (abs(scale) < 1e150)
        result = scale * np.linalg.inv(np.where(regular, wide, np.eye(a.shape[-1]))).mT
        if (rest := ~regular[..., 0, 0]).any():
            result[rest] = cofactors_by_elimination(np, wide[rest])
    return result.astype(a.dtype, copy=False)


def _cofactor_rule(ap: Apply, g: Any, _out: Any, a: Any) -> Any:
    """`sum(g * cofactor(a))` is the sum over j of the determinant of `a` with column j taken from `g`.

    That takes n times the work of the formula with an inverse, which loses every digit near a singular matrix.
    """
    *batch, size, _ = a.shape
    replaced = np.eye(size, dtype=bool)[:, None, :]
    stack = ap(where, replaced, *[reshaped(ap, x, (*batch, 1, size, size)) for x in (g, a)])
    return ap(sum_, ap(where, replaced, 0, ap(cofactor, stack)), axes=(len(batch),))


# The gradient of the determinant: the transposed adjugate. Its Jacobian is a Hessian, and so is its own transpose.
cofactor: Primitive = on_matrices(
    "cofactor",
    lambda n: (n, n),
    _evaluate_cofactor,
    Rules(_cofactor_rule),
    tangent=lambda ap, tangents, out, a: _cofactor_rule(ap, tangents[0], out, a),
)
det = on_matrices(
    "det",
    lambda n: (),
    np.linalg.det,
    Rules(lambda ap, g, _out, a: ap(mul, reshaped(ap, g, (*g.shape, 1, 1)), ap(cofactor, a))),
)


def _slogdet_rule(ap: Apply, g: Any, _out: Any, a: Any) -> Any:
    _, by_logarithm = g  # the sign is a step function
    if by_logarithm is None:
        return filled(ap, 0, a)
    return ap(mul, reshaped(ap, by_logarithm, (*by_logarithm.shape, 1, 1)), flipped(ap, inverted(ap, a)))


# The sign of the determinant, and the logarithm of its absolute value.
slogdet = on_matrices("slogdet", lambda n: ((), ()), np.linalg.slogdet, Rules(_slogdet_rule), has_several_results=True)


def _cholesky_rule(ap: Apply, g: Any, out: Any, _a: Any) -> Any:
    upper = flipped(ap, out)
    half_solved = ap(solve, upper, _lower_half(ap, product(ap, upper, g)))
    return folded(ap, ap(solve, upper, flipped(ap, half_solved)))


# The lower factor. Raises `LinAlgError` if a matrix is not positive definite.
cholesky = on_matrices("cholesky", lambda n: (n, n), np.linalg.cholesky, Rules(_cholesky_rule))
