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

LARGE_FACTOR = 4096  # elements; a product does enough with each to be worth the threads sooner than other operations


def compute(primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
    """As `evaluate`, but an operation on large ndarrays uses the threads.

    `verify` and the compiler call `evaluate` itself, so that what they compute depends on NumPy alone.
    """
    size = 0
    for operand in operands:
        if type(operand) is ndarray:
            if operand.size > size:
                size = operand.size
        elif type(operand) is not int and type(operand) is not float:
            return evaluate(primitive, *operands, **attrs)
    if size >= LARGE_FACTOR and (size >= POOLED_ELEMENTS or primitive.family is Family.CONTRACTION):
        return compute_large(primitive, operands, attrs)
    result = primitive.evaluate(*operands, **attrs)
    return result if type(result) is ndarray else as_arrays(primitive, result)


@lru_cache(maxsize=1024)
def _result_type(primitive: Primitive, *types: tuple[np.dtype, Shape], **attrs: Any) -> Type:
    return primitive.infer(*map(Type._make, types), **attrs)


def compute_large(primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Any:
    if not primitive.takes_out:
        if primitive.family is Family.REDUCTION and primitive.body == "add":
            return summed(*operands, **attrs)
        return as_arrays(primitive, primitive.evaluate(*operands, **attrs))
    for operand in operands:
        if type(operand) is not ndarray:
            operands = with_typed_numbers(operands)
    dtype, shape = _result_type(primitive, *[(x.dtype, x.shape) for x in operands], **attrs)
    out = empty(shape, dtype)
    if type(primitive.evaluate) is np.ufunc:
        apply_ufunc(primitive.evaluate, operands, out)
    else:
        primitive.evaluate(*operands, **attrs, out=out.view(Threaded))
    return out
