"""The product of a constant `scipy.sparse` matrix and a tensor, as a gather and a scatter over the stored entries."""

from typing import Any

import numpy as np
from scipy.sparse import spmatrix

from stagejit.eager.complex_tensor import joined, real_tensors
from stagejit.eager.conversions import sparse_operand
from stagejit.eager.tape import record
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, operand, wrap
from stagejit.errors import UnsupportedError
from stagejit.ir.types import INT64
from stagejit.numpy_api.arguments import as_array
from stagejit.numpy_api.on_data import is_gradient_at_stake
from stagejit.ops.indexing import scatter_add


def sparse_product(matrix: Any, x: Any, is_on_left: bool) -> Any:
    """`matrix @ x`, or else `x @ matrix`."""
    x = as_array(x)
    if matrix.ndim > 2:
        raise UnsupportedError("a tensor can't be multiplied by a sparse array of more than two dimensions")
    if x.ndim == 0:
        raise ValueError("Scalar operands are not allowed, use '*' instead")
    entries = matrix.copy().tocoo(copy=False)  # converting the original would cache flags in it, and fail its guard
    axis = max(x.ndim - 2, 0) if is_on_left else x.ndim - 1
    summed = matrix.ndim - 1 if is_on_left else 0  # the matrix's axis that meets that axis of `x`
    if matrix.shape[summed] != x.shape[axis]:
        shapes = (matrix.shape, x.shape) if is_on_left else (x.shape, matrix.shape)
        raise ValueError(f"matmul: dimension mismatch between shapes {shapes[0]} and {shapes[1]}")
    terms = np.moveaxis(x, axis, 0)[entries.coords[summed]] * entries.data.reshape(-1, *[1] * (x.ndim - 1))
    if matrix.ndim == 1:
        return terms.sum(0, terms.dtype)
    places, count = entries.coords[1 - summed].astype(INT64), matrix.shape[1 - summed]
    parts = [wrap(record(scatter_add, operand(part), places, rows=int(count))) for part in real_tensors(terms)]
    sums: Any = joined(*parts) if parts[1:] else parts[0]
    return np.moveaxis(sums, 0, axis).copy() if axis else sums


def _scaled(ufunc: np.ufunc, x: Any, y: Any) -> Any:
    """`x * y` or `x / y`, where one is a tensor and the other a sparse matrix.

    A scalar that needs no gradient, such as a grid's spacing, scales the matrix.
    """
    is_on_left = isinstance(y, Tensor)
    matrix, tensor = (x, y) if is_on_left else (y, x)
    if tensor.ndim and ufunc is np.multiply and isinstance(matrix, spmatrix):  # to which `*` is the matrix product
        return sparse_product(matrix, tensor, is_on_left)
    if tensor.ndim or is_gradient_at_stake([tensor]) or (ufunc is np.divide and not is_on_left):
        raise sparse_operand()
    tensor._note_conversion()
    number = tensor._observed()[()]
    return matrix * number if ufunc is np.multiply else matrix / number


IMPLEMENTATIONS["sparse"] = _scaled
