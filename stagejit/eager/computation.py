"""How the tape computes an operation when no interceptor is running."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from stagejit.eager.context import IN_BACKWARD
from stagejit.eager.threaded import Threaded, apply_ufunc, multiply_matrices, summed
from stagejit.ir.evaluation import POOLED_ELEMENTS, as_arrays, evaluate
from stagejit.ir.primitive import Attrs, Primitive, with_typed_numbers
from stagejit.ir.types import Shape, Type
from stagejit.memory import empty
from stagejit.ops.arithmetic import by_squaring, integer_power
from stagejit.ops.contraction import matmul
from stagejit.ops.shaping import sum_

LARGE_ELEMENTS = 8192  # an operation whose operands are all smaller is a plain call of NumPy
_LARGE_PRODUCT = 1 << 19  # multiplications; OpenBLAS takes fewer on one thread


def compute(primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
    """As `evaluate`, but an operation on large ndarrays uses the threads.

    `verify` and the compiler call `evaluate` itself, so that what they compute depends on NumPy alone.
    """
    is_large = False
    for operand in operands:
        if type(operand) is ndarray:
            is_large = is_large or operand.size >= LARGE_ELEMENTS
        elif type(operand) is not int and type(operand) is not float:
            return evaluate(primitive, *operands, **attrs)
    if is_large:
        return compute_large(primitive, operands, attrs)
    result = primitive.evaluate(*operands, **attrs) if attrs else primitive.evaluate(*operands)
    return result if type(result) is ndarray else as_arrays(primitive, result)


@lru_cache(maxsize=1024)
def _result_type(primitive: Primitive, *types: tuple[np.dtype, Shape], **attrs: Any) -> Type:
    return primitive.infer(*map(Type._make, types), **attrs)


def _sum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """NumPy adds rows one by one. The gradient of a bias needn't keep that order, and is quicker as a product."""
    if IN_BACKWARD.get() and axes[-1] == len(axes) - 1 and x.flags.c_contiguous and x.dtype.kind == "f":
        rows = x.reshape(math.prod(x.shape[: len(axes)]), -1)
        if rows.shape[1] > 1 and (total := multiply_matrices(np.ones((1, len(rows)), x.dtype), rows)) is not None:
            return total.reshape(x.shape[len(axes) :])
    return summed(x, axes)


def compute_large(primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
    """`compute`, for ndarrays and numbers of which at least one has `LARGE_ELEMENTS`."""
    size, has_numbers, function = 0, False, primitive.evaluate
    for operand in operands:
        if type(operand) is not ndarray:
            has_numbers = True
        elif operand.size > size:
            size = operand.size
    if primitive is matmul:
        x, y = operands
        multiplications = x.size * y.shape[-1]
        is_large = (
            multiplications >= _LARGE_PRODUCT or max(size, multiplications // (x.shape[-1] or 1)) > POOLED_ELEMENTS
        )
        if is_large and (product := multiply_matrices(x, y)) is not None:
            return product
    else:
        is_large = size >= POOLED_ELEMENTS
    if is_large and primitive.takes_out:
        operands = with_typed_numbers(operands) if has_numbers else operands
        if type(function) is np.ufunc:
            return apply_ufunc(function, operands, None, primitive.infer)
        dtype, shape = _result_type(primitive, *[(x.dtype, x.shape) for x in operands], **attrs)
        function(*operands, **attrs, out=(out := empty(shape, dtype)).view(Threaded))
        return out
    if is_large and primitive is sum_:
        return _sum(*operands, **attrs)
    if is_large and primitive is integer_power and attrs["exponent"]:
        return by_squaring(lambda x, y: apply_ufunc(np.multiply, (x, y)), operands[0], attrs["exponent"])
    return as_arrays(primitive, function(*operands, **attrs))


def add_in_place(total: np.ndarray, term: np.ndarray) -> None:
    if total.size < POOLED_ELEMENTS:
        np.add(total, term, out=total)
    else:
        apply_ufunc(np.add, (total, term), total)
