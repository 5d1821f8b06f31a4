"""The matrix product."""

import numpy as np

from stagejit.ir.graph import Rewriter, Value
from stagejit.ir.primitive import Example, Family, Primitive, Rules
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import mul
from stagejit.ops.movement import flipped
from stagejit.ops.shaping import broadcast, filled, unbroadcast


def _matmul_type(x: Value, y: Value) -> Type:
    rank = len(x.shape)
    if rank not in (2, 3) or len(y.shape) != rank or x.shape[:-2] != y.shape[:-2] or x.shape[-1] != y.shape[-2]:
        raise ValueError(f"matmul: shapes {x.shape} and {y.shape} do not match")
    if x.dtype != y.dtype or x.dtype.kind == "b":
        raise TypeError("matmul needs numbers of one dtype")
    return Type(x.dtype, (*x.shape[:-1], y.shape[-1]))


def _evaluate_matmul(x: np.ndarray, y: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    # NumPy leaves BLAS, for a far slower loop, on outer products and on repeated elements.
    if x.shape[-1] == 1:
        return np.multiply(x, y, out=out)
    return np.matmul(x.copy() if 0 in x.strides else x, y.copy() if 0 in y.strides else y, out=out)


def _rewrite_matmul(rw: Rewriter, x: Value, y: Value) -> Value | None:
    if x.shape[-1] == 0:
        return filled(rw, 0, _matmul_type(x, y))
    if rw.producer(x, broadcast) and x.shape[-2] != 1 and (source := unbroadcast(rw, x)).shape[-2] == 1:
        row = rw(broadcast, source, shape=(*x.shape[:-2], 1, x.shape[-1]))  # all rows are the same, so one will do
        return rw(broadcast, rw(matmul, row, y), shape=_matmul_type(x, y).shape)
    return rw(mul, x, y) if x.shape[-1] == 1 else None


# Two matrices, or two stacks of equally many.
matmul: Primitive = Primitive(
    "matmul",
    Family.CONTRACTION,
    _matmul_type,
    _evaluate_matmul,
    Rules(
        lambda ap, g, _out, _x, y: ap(matmul, g, flipped(ap, y)),
        lambda ap, g, _out, x, _y: ap(matmul, flipped(ap, x), g),
    ),
    rewrite=_rewrite_matmul,
    linear_in=(0, 1),
    takes_out=True,
    examples=(Example(((5, 3), (3, 9)), {}), Example(((2, 3, 4), (2, 4, 2)), {}), Example(((3, 1), (1, 4)), {})),
)
