"""How the tape computes an operation when no interceptor is running."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from stagejit.eager.threaded import Threaded, apply_ufunc, summed
from stagejit.ir.evaluation import POOLED_ELEMENTS, as_arrays, evaluate
from stagejit.ir.primitive import Attrs, Family, Primitive, with_typed_numbers
from stagejit.ir.types import Shape, Type
from stagejit.memory import empty

LARGE_ELEMENTS = 8192  # an operation whose operands are all smaller is a plain call of NumPy
LARGE_PRODUCT = 1 << 17  # multiplications

_CONTRACTION, _REDUCTION = Family.CONTRACTION, Family.REDUCTION  # looking up a member of an enum is slow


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


def compute_large(primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
    """`compute`, for ndarrays and numbers of which at least one has `LARGE_ELEMENTS`."""
    size, has_numbers, function = 0, False, primitive.evaluate
    for operand in operands:
        if type(operand) is not ndarray:
            has_numbers = True
        elif operand.size > size:
            size = operand.size
    if primitive.family is _CONTRACTION:
        is_large = operands[0].size * operands[1].shape[-1] >= LARGE_PRODUCT
    else:
        is_large = size >= POOLED_ELEMENTS
    if is_large and primitive.takes_out:
        operands = with_typed_numbers(operands) if has_numbers else operands
        if type(function) is np.ufunc:
            return apply_ufunc(function, operands)
        dtype, shape = _result_type(primitive, *[(x.dtype, x.shape) for x in operands], **attrs)
        function(*operands, **attrs, out=(out := empty(shape, dtype)).view(Threaded))
        return out
    if is_large and primitive.family is _REDUCTION and primitive.body == "add":
        return summed(*operands, **attrs)
    return as_arrays(primitive, function(*operands, **attrs))


def add_in_place(total: np.ndarray, term: np.ndarray) -> None:
    if total.size < POOLED_ELEMENTS:
        np.add(total, term, out=total)
    else:
        apply_ufunc(np.add, (total, term), total)
