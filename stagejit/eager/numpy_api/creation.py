"""Functions that make a tensor like another."""

from typing import Any

import numpy as np

from stagejit.eager.numpy_api.registry import implements, require_default
from stagejit.eager.numpy_api.shapes import as_sizes
from stagejit.eager.numpy_api.ufuncs import as_dtype, weak_operand
from stagejit.eager.tape import owned, record
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.ir.types import supported
from stagejit.ops.arithmetic import cast, copy
from stagejit.ops.shaping import broadcast


@implements(np.copy)
def _copy(a: Tensor, order: str = "K") -> Tensor:
    require_default("copy", order=(order, "K", "C"))
    return wrap(record(copy, operand(a)))


@implements(np.astype)
def _astype(x: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    if x.dtype == np.dtype(dtype):
        return _copy(x) if copy else x
    return wrap(record(cast, operand(x), dtype=supported(np.dtype(dtype))))


@implements(np.full_like)
def _full_like(a: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    value = owned(as_dtype(weak_operand(fill_value), a.dtype if dtype is None else supported(np.dtype(dtype))))
    return wrap(record(broadcast, value, shape=shape_of(a) if shape is None else as_sizes(shape)))


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return _full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def _ones_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return _full_like(a, 1, dtype, shape=shape)


@implements(np.result_type)
def _result_type(*values: Any) -> np.dtype:
    return np.result_type(*[x.dtype if isinstance(x, Tensor) else x for x in values])
