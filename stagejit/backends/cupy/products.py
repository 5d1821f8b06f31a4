"""Matrix products: cuBLAS for floats, and a generated reduction for the rest."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cupy.runtime import cupy
from stagejit.fuse.loop_ir import COLUMNS, INNER, LEFT, RIGHT, ROWS, Access, Buffer, Loop, Product, Store, copy_loop
from stagejit.ir.layout import Layout
from stagejit.ir.scalar import Instruction

_INT_LIMIT = 1 << 31  # cuBLAS takes extents as C ints


class _Matrix(NamedTuple):
    """A stack of matrices, as cuBLAS reads them."""

    access: Access
    transposed: bool
    leading: int


def _as_matrix(access: Access, shape: tuple[int, ...], outer: int, inner: int) -> _Matrix | None:
    """None unless the elements are adjacent along one axis, and the lines that they form don't overlap."""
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

    @property
    def operands(self) -> tuple[Access, ...]:
        return tuple(x.access for x in self.matrices)

    def bind(self, _functions: Mapping[Any, Any]) -> Callable[..., None]:
        cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle  # a handle belongs to one thread
        (batch, rows, columns, inner), (_, a, b), dtype = self.shape, self.matrices, self.operands[0].buffer.dtype
        gemm = getattr(cublas, f"{'s' if dtype.itemsize == 4 else 'd'}gemm{'StridedBatched' if batch > 1 else ''}")
        factors = np.array([1, self.accumulates], dtype)
        alpha, beta = factors.ctypes.data, factors[1:].ctypes.data
        # cuBLAS is column-major, so it computes the transposed result from the factors in the other order.
        ops = [cublas.CUBLAS_OP_T if x.transposed else cublas.CUBLAS_OP_N for x in (b, a)]
        head = (*ops, columns, rows, inner, alpha)
        after_c, after_a, after_b = ((x.leading, x.access.strides[0])[: 1 + (batch > 1)] for x in self.matrices)
        after_c += (batch,) * (batch > 1)

        def multiply(out: Any, left: Any, right: Any, _alive: np.ndarray = factors) -> None:
            gemm(handle(), *head, right.ptr, *after_b, left.ptr, *after_a, beta, out.ptr, *after_c)

        return multiply


def _as_loop(product: Product) -> Loop:
    dtype = product.operands[0].buffer.dtype
    loads = [Instruction("load", dtype, immediate=operand) for operand in (LEFT, RIGHT)]
    store = Store(0, 2, "add", product.stores[0].accumulates)
    return Loop(product.shape, product.operands, (store,), (INNER,), (*loads, Instruction("mul", dtype, (0, 1))))


def schedule_product(product: Product) -> list[Loop | GemmStep]:
    """A factor that cuBLAS can't read where it lies is copied first."""
    shape, (out, left, right) = product.shape, product.operands
    result = _as_matrix(out, shape, ROWS, COLUMNS)
    if out.buffer.dtype.kind != "f" or max(shape) >= _INT_LIMIT or result is None or result.transposed:
        return [_as_loop(product)]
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
