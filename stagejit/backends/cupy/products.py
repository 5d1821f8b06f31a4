"""Matrix products: cuBLAS for floats, and a generated reduction for the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cupy import cublas
from stagejit.fuse.loop_ir import COLUMNS, INNER, ROWS, Access, Buffer, Loop, Product, copy_loop, product_as_loop
from stagejit.ir.layout import Layout

_INT_LIMIT = 1 << 31  # cuBLAS takes extents as C ints


class _Matrix(NamedTuple):
    """A stack of matrices, as cuBLAS reads them."""

    access: Access
    transposed: bool
    leading: int


def _as_matrix(access: Access, shape: tuple[int, ...], outer: int, inner: int) -> _Matrix | None:
    """Describes an operand as cuBLAS takes it.

    Gives None unless one axis has unit stride, and the lines along that axis don't overlap.
    """
    for transposed, (across, along) in enumerate([(outer, inner), (inner, outer)]):
        leading = access.strides[across] if shape[across] > 1 else shape[along]
        is_line = access.strides[along] == 1 or shape[along] == 1
        if is_line and shape[along] <= leading < _INT_LIMIT and (shape[0] == 1 or access.strides[0] >= 0):
            return _Matrix(access, bool(transposed), leading)
    return None


class GemmStep(NamedTuple):
    shape: tuple[int, ...]
    matrices: tuple[_Matrix, ...]  # the result, the left factor, the right one
    accumulates: bool
    workspace: Buffer | None = None  # filled in by the plan

    @property
    def operands(self) -> tuple[Access, ...]:
        return (*(x.access for x in self.matrices), *([Access(self.workspace, ())] if self.workspace else []))

    @property
    def written(self) -> frozenset[Buffer]:
        return frozenset([self.operands[0].buffer])

    def bind(self) -> Callable[..., None]:
        (batch, rows, columns, inner), (_, a, b), dtype = self.shape, self.matrices, self.operands[0].buffer.dtype
        gemm = cublas.gemm(dtype, batched=batch > 1)
        factors = np.array([1, self.accumulates], dtype)
        alpha, beta = factors.ctypes.data, factors[1:].ctypes.data
        # cuBLAS is column-major, so it computes the transposed result from the factors in the other order.
        head = (b.transposed, a.transposed, columns, rows, inner, alpha)
        after_c, after_a, after_b = ((x.leading, x.access.strides[0])[: 1 + (batch > 1)] for x in self.matrices)
        after_c += (batch,) * (batch > 1)

        # `alpha` and `beta` point into `factors`, which the default value keeps alive.
        def multiply(out: Any, left: Any, right: Any, workspace: Any, _alive: np.ndarray = factors) -> None:
            cublas.call(gemm, workspace, *head, right.ptr, *after_b, left.ptr, *after_a, beta, out.ptr, *after_c)

        return multiply


def schedule_product(product: Product) -> list[Loop | GemmStep]:
    """Schedules a product as a call of cuBLAS where possible.

    A factor whose strides cuBLAS can't take is copied first.
    """
    shape, (out, left, right) = product.shape, product.operands
    result = _as_matrix(out, shape, ROWS, COLUMNS)
    if out.buffer.dtype.kind != "f" or max(shape) >= _INT_LIMIT or result is None or result.transposed:
        return [product_as_loop(product)]
    copies: list[Loop] = []
    matrices = [result]
    for access, outer, inner in ((left, ROWS, INNER), (right, INNER, COLUMNS)):
        matrix = _as_matrix(access, shape, outer, inner)
        if matrix is None:
            own = (shape[0], shape[outer], shape[inner])
            packed = Access(Buffer(access.buffer.dtype, own[0] * own[1] * own[2]), Layout.dense(own).strides)
            source = access._replace(strides=tuple(access.strides[axis] for axis in (0, outer, inner)))
            copies.append(copy_loop(own, packed, source))
            matrix = _Matrix(packed, False, shape[inner])
        matrices.append(matrix)
    return [*copies, GemmStep(shape, tuple(matrices), product.stores[0].accumulates)]
