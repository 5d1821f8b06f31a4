"""Dense linear algebra on stacks of square matrices. As in NumPy, float32 is computed in float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.ir.graph import Rewriter, Value
from stagejit.ir.layout import Span, along
from stagejit.ir.primitive import PRIMITIVES, Apply, Attrs, Derivative, Example, Primitive, Rules
from stagejit.ir.types import Shape, Type
from stagejit.modes import errstate
from stagejit.ops.arithmetic import add, mul, neg, where
from stagejit.ops.contraction import matmul
from stagejit.ops.elementwise import elementwise
from stagejit.ops.library import routine, shared_item
from stagejit.ops.movement import concatenate, flipped, inverse, sliced, transpose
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


def on_stacks(
    name: str,
    core_shapes: Callable[..., Sequence[Shape | Type]],
    evaluate: Callable[..., Any],
    derivative: Derivative,
    *examples: Example,
    takes_stacks: bool = False,
    **fields: Any,
) -> Primitive:
    """Declares a routine on stacks of matrices of any shape.

    `core_shapes` takes the shape of each operand's matrices, and the attributes. It gives the shape of each result for
    one matrix, or its `Type` if the dtype isn't the operands'. `evaluate` gets matrices in float64 that aren't empty,
    one at a time unless it `takes_stacks`.
    """
    has_several_results = fields.get("has_several_results", False)

    def infer(a: Any, *others: Any, **attrs: Any) -> Any:
        if a.dtype.kind != "f":
            raise TypeError(f"{name} needs floating-point matrices")
        cores = core_shapes(*[x.shape[-2:] for x in (a, *others)], **attrs)
        pairs = [core if isinstance(core, Type) else (a.dtype, core) for core in cores]
        types = tuple([Type(dtype, a.shape[:-2] + shape) for dtype, shape in pairs])
        return types if has_several_results else types[0]

    def evaluate_all(*stacks: np.ndarray, **attrs: Any) -> Any:
        results = [np.zeros(x.shape, x.dtype) for x in primitive.results(infer(*stacks, **attrs))]
        if all(x.size for x in stacks):
            for index in [...] if takes_stacks else np.ndindex(stacks[0].shape[:-2]):
                found = evaluate(*[x[index].astype(np.float64, copy=False) for x in stacks], **attrs)
                for result, each in zip(results, primitive.results(found)):
                    result[index] = each
        return tuple(results) if has_several_results else results[0]

    primitive = routine(name, 2, infer, evaluate_all, derivative, *examples, **fields)
    return primitive


def order_of(shape: Shape, *others: int) -> int:
    """The number of rows of a square matrix, which the sizes `others` must equal too."""
    if any(size != shape[0] for size in (shape[1], *others)):
        raise ValueError(f"a matrix of shape {shape} must be square, and fit the other operands")
    return shape[0]


def part(ap: Apply, x: Any, axis: int, start: int, stop: int) -> Any:
    """Some of the rows (`axis` is -2) or columns (-1) of each matrix."""
    window = along(x.shape, len(x.shape) + axis, Span(start, stop - start))
    return x if stop - start == x.shape[axis] else sliced(ap, x, window)


def stacked(ap: Apply, axis: int, *parts: Any) -> Any:
    """Matrices above one another (`axis` is -2) or side by side (-1)."""
    return ap(concatenate, *parts, axis=len(parts[0].shape) + axis)


def identities(ap: Apply, like: Any) -> Any:
    return ap(broadcast, np.eye(*like.shape[-2:], dtype=like.dtype), shape=like.shape)


def product(ap: Apply, x: Any, y: Any) -> Any:
    if len(x.shape) <= 3:
        return ap(matmul, x, y)
    stacks = [reshaped(ap, each, (math.prod(x.shape[:-2]), *each.shape[-2:])) for each in (x, y)]
    return reshaped(ap, ap(matmul, *stacks), (*x.shape[:-1], y.shape[-1]))


def inverted(ap: Apply, a: Any) -> Any:
    return ap(solve, a, identities(ap, a))


def lower_half(ap: Apply, x: Any) -> Any:
    """The lower triangle, with its diagonal halved."""
    size = x.shape[-1]
    return ap(where, np.tri(size, dtype=bool), ap(where, np.eye(size, dtype=bool), ap(mul, x, 0.5), x), 0)


def folded(ap: Apply, g: Any) -> Any:
    """From the gradient by a symmetric matrix, that by the lower triangle which stands for it."""
    return lower_half(ap, ap(add, g, flipped(ap, g)))


def solved_by_one(ap: Apply, a: Any, b: Any, solver: Primitive | None = None, **attrs: Any) -> Any:
    """A whole stack of right-hand sides shares one call of `solver`, by default `solve`."""
    rank = len(b.shape)
    axes = (rank - 2, *range(rank - 2), rank - 1)
    moved = ap(transpose, b, axes=axes)
    solution = ap(solver or solve, a, reshaped(ap, moved, (moved.shape[0], math.prod(moved.shape[1:]))), **attrs)
    return ap(transpose, reshaped(ap, solution, moved.shape), axes=inverse(axes))


class JointRule:
    """A derivative whose gradients share their work, as those of a solution by its matrix and its right-hand side do.

    `rule(ap, g, out, needed, *operands, **attrs)` gives them all. The last operand is the right-hand side, which isn't
    read, and the result is read only for the gradient by another operand.
    """

    def __init__(self, rule: Callable[..., Sequence[Any]]) -> None:
        self._rule = rule

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return any(needed[:-1]), (*[True] * (len(needed) - 1), False)

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        gradients = self._rule(ap, cotangents[0], outputs[0], needed, *operands, **attrs)
        return [gradient if flag else None for gradient, flag in zip(gradients, needed)]


def _solve_rule(ap: Apply, g: Any, out: Any, needed: Sequence[bool], a: Any, _b: Any) -> Sequence[Any]:
    by_b = ap(solve, flipped(ap, a), g)
    return product(ap, ap(neg, by_b), flipped(ap, out)) if needed[0] else None, by_b


def _rewrite_solve(rw: Rewriter, a: Value, b: Value) -> Value | None:
    shared = shared_item(rw, a, 2)
    return shared and solved_by_one(rw, shared, b)


# Raises `LinAlgError` if a matrix is singular.
solve: Primitive = on_matrices(
    "solve",
    lambda n, k: (n, k),
    np.linalg.solve,
    JointRule(_solve_rule),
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


def _checked(x: np.ndarray) -> np.ndarray:
    if not np.isfinite(x).all():
        raise ValueError("array must not contain infs or NaNs")
    return x


def _finite_type(x: Value) -> Type:
    if x.dtype.kind != "f":
        raise TypeError("finite needs floating-point numbers")
    return x.type


def _rewrite_finite(rw: Rewriter, x: Value) -> Value | None:
    """A check before a transpose leaves that a view."""
    if node := rw.producer(x, transpose):
        return rw(transpose, rw(finite, *node.operands), **node.attrs)
    node = rw.producer(x, PRIMITIVES["cholesky"])  # no element of the factor is above the root of the matrix's largest
    source = node and (rw.producer(node.operands[0], transpose) or node).operands[0]
    return x if rw.producer(source or x, finite) else None


# The identity, which raises `ValueError` at an infinity or a NaN. It is SciPy's `check_finite`, in a form that fuses.
finite: Primitive = elementwise(
    "finite",
    _checked,
    lambda g, _out, _x: g,
    body=lambda b, x: b("require", x, b("eq", b("sub", x, x), 0), dtype=x.dtype),
    infer=_finite_type,
    rewrite=_rewrite_finite,
    examples=(Example((POSITIVE_EXAMPLE,), {}),),
)
