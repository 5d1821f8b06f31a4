"""Cumulative sums and products."""

import operator
from typing import Any

import numpy as np

from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, converted, operand, wrap
from stagejit.ir.primitive import Primitive
from stagejit.ir.types import supported
from stagejit.numpy_api.arguments import stored
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.taking import with_axis
from stagejit.ops.movement import transpose
from stagejit.ops.sequences import cumprod, cumsum


def along_axis(primitive: Primitive, x: Any, axis: int) -> Tensor:
    """Applies along `axis` a primitive that works on the last axis."""
    axes = list(range(len(x.shape)))
    if axis == axes[-1]:
        return wrap(record(primitive, x))
    axes[axis], axes[-1] = axes[-1], axis
    return wrap(record(transpose, record(primitive, record(transpose, x, axes=tuple(axes))), axes=tuple(axes)))


def _define(primitive: Primitive, ufunc: np.ufunc, function: Any, array_api_function: Any) -> None:
    @implements(function)
    def scan(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
        a, axis = with_axis(a, axis)
        x = converted(operand(a), supported(ufunc.accumulate(np.empty(0, a.dtype), dtype=dtype).dtype))
        if primitive is cumprod and x.dtype.kind == "f":
            # The derivative of `cumprod` is an unrolled doubling scan, so the length must be made concrete.
            operator.index(x.shape[axis])
        return stored(along_axis(primitive, x, axis), out)

    @implements(array_api_function)
    def cumulative(
        x: Any, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and np.ndim(x) > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        result: Any = scan(x, axis, dtype)
        if include_initial:
            shape = list(result.shape)
            shape[axis or 0] = 1
            result = np.concatenate([np.full_like(result, ufunc.identity, shape=shape), result], axis or 0)
        return stored(result, out)

    @implements((ufunc, "accumulate"))
    def accumulate(array: Any, axis: int | None = 0, dtype: Any = None) -> Tensor:
        if np.ndim(array) == 0:
            raise TypeError("cannot accumulate on a scalar")
        if axis is None and np.ndim(array) > 1:
            raise ValueError("accumulate does not allow multiple axes")
        return scan(array, axis, dtype)


_define(cumsum, np.add, np.cumsum, np.cumulative_sum)
_define(cumprod, np.multiply, np.cumprod, np.cumulative_prod)
