"""Converts and checks arguments as SciPy does. An `overwrite_` argument only permits something, so it needs no code."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import scipy.linalg

from stagejit.eager.complex_tensor import is_complex, joined, parts_of
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, wrap
from stagejit.errors import UnsupportedError, user_line
from stagejit.ir.types import FLOAT64, broadcast_shapes
from stagejit.numpy_api.arguments import any_tensor, holds_tensor, real_or_complex
from stagejit.numpy_api.linalg import rows_and_columns, with_batch
from stagejit.ops.linalg import finite

_Function = TypeVar("_Function", bound=Callable[..., Any])


def or_scipys(function: _Function) -> _Function:
    """Calls SciPy's function of the same name instead, if no argument holds a tensor."""

    @wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        has_tensor = holds_tensor([args, list(kwargs.values())])
        return (function if has_tensor else getattr(scipy.linalg, function.__name__))(*args, **kwargs)

    return cast(_Function, either)


def tensors(*arguments: Any, check_finite: bool = False, beside: Any = None, takes_complex: bool = False) -> list[Any]:
    """The arguments as tensors of one inexact dtype, on the device of the first tensor or of `beside`."""
    arrays = list(map(real_or_complex, arguments))
    if not takes_complex and any(map(is_complex, arrays)):
        raise UnsupportedError(f"{user_line()}: this function of stagejit.scipy.linalg takes only real matrices")
    dtype = np.result_type(*[x.dtype if x.dtype.kind in "fc" else FLOAT64 for x in arrays])
    beside = next((x for x in arrays if isinstance(x, Tensor)), beside)
    converted = [any_tensor(x, beside).astype(dtype, copy=False) for x in arrays]
    return list(map(_checked_finite, converted)) if check_finite else converted


def _checked_finite(x: Any) -> Any:
    return joined(*map(_checked_finite, parts_of(x))) if is_complex(x) else wrap(record(finite, operand(x)))


def order_of(a: Any) -> int:
    """The number of rows of each square matrix."""
    if a.ndim < 2 or (size := rows_and_columns(a.shape))[0] != size[1]:
        raise np.linalg.LinAlgError(f"expected a square matrix, but the shape is {a.shape}")
    return size[0]


def as_columns(solver: Callable[[Any], Any], b: Any, rows: int) -> Any:
    """Applies `solver` to the right-hand side `b`, which it gets as a column if `b` is a vector."""
    if b.ndim == 0 or b.shape[-2:][0] != rows:
        raise ValueError(f"a right-hand side of shape {b.shape} is incompatible with a matrix of {rows} rows")
    return solver(b[:, None])[..., 0] if b.ndim == 1 else solver(b)


def one_batch(*matrices: Any) -> list[Any]:
    """The operands for these stacks of matrices, broadcast to one batch."""
    operands = list(map(operand, matrices))
    batch = broadcast_shapes(*[x.shape[:-2] for x in operands])
    return [with_batch(x, batch) for x in operands]
