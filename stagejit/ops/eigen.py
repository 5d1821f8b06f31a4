"""Eigenvalues and eigenvectors of symmetric matrices, each given by one triangle. The gradient is zero in the other.

A simple eigenvalue and its vector are smooth whatever the other eigenvalues do, but the vectors of a repeated one are
not even continuous. So the rules take their cotangent's mask (`ops/masking.py`), which says which eigenpairs are used,
and at no order do they differentiate any other. A cotangent's zeros can't say that: for `V @ diag(log(w)) @ V.T` at
the identity, every cotangent of an element off the diagonal is zero, and yet its gradient isn't.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from stagejit.ir.primitive import Apply, Attrs, Example, Family, Primitive
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import abs_, add, div, less_equal, mul, stop_gradient, sub, where
from stagejit.ops.linalg import POSITIVE_EXAMPLE, folded, on_matrices, product
from stagejit.ops.masking import Mask, RulesWithMasks
from stagejit.ops.movement import flipped
from stagejit.ops.reductions import max_
from stagejit.ops.shaping import filled, reshaped, sum_


def as_row(ap: Apply, x: Any) -> Any:
    return reshaped(ap, x, (*x.shape[:-1], 1, x.shape[-1]))


def column_sums(ap: Apply, x: Any) -> Any:
    """As a row. Of booleans, whether any is true."""
    return as_row(ap, ap(sum_, x, axes=(len(x.shape) - 2,)))


def only(ap: Apply, used: Any, columns: Any) -> Any:
    """Zeros the columns that aren't used. It does so by `where`, which gives the next order its mask."""
    return columns if used is None else ap(where, used, columns, 0)


def rounding_of(ap: Apply, magnitudes: Any, size: int) -> Any:
    """How far apart rounding may put equal eigenvalues of a matrix of `size` rows, given a row of their magnitudes."""
    largest = as_row(ap, ap(max_, magnitudes, axes=(len(magnitudes.shape) - 1,)))
    return ap(mul, largest, 4 * float(np.finfo(magnitudes.dtype).eps + size * np.finfo(np.float64).eps))


def reciprocal_gaps(ap: Apply, gaps: Any, rounding: Any) -> Any:
    """`1 / gaps`, with NaN for a gap that is zero to within `rounding`."""
    return ap(div, 1, ap(where, ap(less_equal, ap(abs_, gaps), rounding), math.nan, gaps))


def _inverse_gaps(ap: Apply, values: Any) -> Any:
    """`1 / (values[j] - values[i])` at (i, j): 0 on the diagonal, and NaN where the two agree to within rounding."""
    size = values.shape[-1]
    inverses = reciprocal_gaps(ap, ap(sub, values, flipped(ap, values)), rounding_of(ap, ap(abs_, values), size))
    return ap(where, np.eye(size, dtype=bool), 0, inverses)


def _resolved(ap: Apply, g: Any, a: Any, vectors: Any, basis: Any, inverse_gaps: Any) -> Any:
    """Column j is `S[j] @ g[:, j]`, where the reduced resolvent `S[j]` is the pseudo-inverse of `w[j] * I - a`.

    `vectors` has the eigenvectors that are used, and `basis` has all of them, without a gradient. The columns that
    aren't used are zero in `g`, in `vectors`, in `inverse_gaps` and so in the result.
    """
    coordinates = product(ap, flipped(ap, basis), ap(stop_gradient, g))
    value = product(ap, basis, ap(mul, coordinates, inverse_gaps))
    return ap(resolvent, value, g, a, vectors, basis, inverse_gaps)


class ResolventDerivative:
    """From `dS = S da S - (v da v) S S - S S da v v - v v da S S`, which names no eigenvector but the column's own.

    `resolved` applies the resolvents as `_resolved` does. `by_matrix(ap, x, y, a)` turns `x @ y.T`, the gradient by a
    symmetric matrix, into that by the operand `a` which stands for it.
    """

    def __init__(self, resolved: Callable[..., Any], by_matrix: Callable[..., Any]) -> None:
        self._resolved, self._by_matrix = resolved, by_matrix

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return needed[2], (False, needed[2], *[True] * (len(needed) - 2))

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        (cotangent,), (out,), (_, g, *system) = cotangents, outputs, operands
        vectors, by_g, by_a = system[1], self._resolved(ap, cotangent, *system), None

        def scaled(columns: Any, x: Any, y: Any) -> Any:
            return ap(mul, columns, column_sums(ap, ap(mul, x, y)))

        if needed[2]:
            twice = self._resolved(ap, ap(add, scaled(by_g, vectors, g), scaled(out, vectors, cotangent)), *system)
            along_vectors = self._by_matrix(ap, ap(add, twice, scaled(vectors, by_g, out)), vectors, system[0])
            by_a = ap(sub, self._by_matrix(ap, by_g, out, system[0]), along_vectors)
        return None, by_g if needed[1] else None, by_a, *[None] * (len(system) - 1)


def _resolvent_type(value: Any, *others: Any) -> Type:
    if len(value.shape) < 2 or value.shape[-2] != value.shape[-1] or any(x.shape != value.shape for x in others):
        raise ValueError("resolvent needs stacks of square matrices, all of one shape")
    if value.dtype.kind != "f" or any(x.dtype != value.dtype for x in others):
        raise TypeError("resolvent needs matrices of one floating-point dtype")
    return Type(value.dtype, value.shape)


# Its first operand, with the derivative of `_resolved`. Only that function applies it, and lowering removes it.
resolvent: Primitive = Primitive(
    "resolvent",
    Family.LIBRARY,
    _resolvent_type,
    lambda value, *_: value,
    ResolventDerivative(_resolved, lambda ap, x, y, _a: folded(ap, product(ap, x, flipped(ap, y)))),
    lowering=lambda ap, value, *_: value,
    cost=0,
    differs_forward=True,
    examples=(Example((POSITIVE_EXAMPLE, *[-POSITIVE_EXAMPLE] * 5), {}),),
)


def _through_values(ap: Apply, g: Any, vectors: Any, mask: Mask | None) -> Any:
    """The gradient by the whole matrix that comes from the eigenvalues' cotangent. It divides by no gap."""
    vectors = only(ap, mask and as_row(ap, mask.spread(ap, g.shape)), vectors)
    return product(ap, ap(mul, vectors, as_row(ap, g)), flipped(ap, vectors))


def _through_vectors(ap: Apply, g: Any, a: Any, values: Any, vectors: Any, mask: Mask | None) -> Any:
    """NaN if the vector of a repeated eigenvalue is used, since the limit there depends on more than `g` tells."""
    used = mask and column_sums(ap, mask.spread(ap, g.shape))
    kept = only(ap, used, vectors)
    inverse_gaps = only(ap, used, _inverse_gaps(ap, as_row(ap, ap(stop_gradient, values))))
    return product(ap, _resolved(ap, g, a, kept, ap(stop_gradient, vectors), inverse_gaps), flipped(ap, kept))


def _eigh_rule(ap: Apply, g: Any, out: Any, a: Any, masks: Sequence[Mask | None] = (None, None)) -> Any:
    (by_values, by_vectors), (values, vectors) = g, out
    if a.shape[-1] == 0:
        return filled(ap, 0, a)
    terms = [] if by_values is None else [_through_values(ap, by_values, vectors, masks[0])]
    terms += [] if by_vectors is None else [_through_vectors(ap, by_vectors, a, values, vectors, masks[1])]
    return folded(ap, reduce(partial(ap, add), terms))


def _eigh_upper_rule(ap: Apply, g: Any, out: Any, a: Any, masks: Sequence[Mask | None] = (None, None)) -> Any:
    return flipped(ap, _eigh_rule(ap, g, out, flipped(ap, a), masks))


def _eigenpairs(name: str, triangle: Literal["L", "U"], rule: Callable[..., Any]) -> Primitive:
    """Its results are the ascending eigenvalues, and the matrix whose columns are their eigenvectors."""
    evaluate = partial(np.linalg.eigh, UPLO=triangle)
    return on_matrices(name, lambda n: ((n,), (n, n)), evaluate, RulesWithMasks(rule), has_several_results=True)


eigh = _eigenpairs("eigh", "L", _eigh_rule)

# A primitive of its own, since `eigh` of the transpose would give the vectors other signs than NumPy does.
eigh_upper = _eigenpairs("eigh_upper", "U", _eigh_upper_rule)


def _eigvalsh_rule(ap: Apply, g: Any, _out: Any, a: Any, masks: Sequence[Mask | None] = (None,)) -> Any:
    return folded(ap, _through_values(ap, g, ap(eigh, a)[1], masks[0]))


# The eigenvalues alone, from the lower triangle. It is quicker than `eigh`.
eigvalsh = on_matrices("eigvalsh", lambda n: (n,), np.linalg.eigvalsh, RulesWithMasks(_eigvalsh_rule))
