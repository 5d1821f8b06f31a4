"""`torch.linalg` on real matrices.

Where PyTorch would report a failure in `info`, the stage fails, and PyTorch runs that call itself. So `info` is 0 here.
"""

import operator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes

from stagejit.interop.torch.operators.indexing import failing_unless
from stagejit.interop.torch.operators.table import lowers, require, with_value
from stagejit.ir.types import Type
from stagejit.numpy_api.decompositions import symmetric_from
from stagejit.numpy_api.least_squares import pseudo_inverse
from stagejit.scipy import linalg
from stagejit.scipy.linalg._solvers import lu_packed, lu_unpacked


def _symmetric(a: Any) -> Any:
    """`a`, with the derivatives of its symmetric part. PyTorch shares the gradient of one triangle between both."""
    return with_value((a + a.mT) / 2, a) if a.requires_grad else a


def _info(out: Type, result: Any) -> Any:
    """Zeros that are computed from `result`, so that a stage which reads only them still fails where it should."""
    return (result.detach() < -np.inf).sum(tuple(range(len(out.shape), result.ndim)))


def _nothing(out: Type, a: Any) -> Any:
    """The empty tensor in place of a result that wasn't asked for. It requires grad as the other results do."""
    return a.reshape(-1)[:0].reshape(out.shape)


@cache
def _factors_the_transpose(name: str) -> bool:
    """Whether the operator factors the transpose of a contiguous matrix, to spare a copy. Releases differ in that."""
    with _disable_current_modes(), no_python_dispatcher():
        a = torch.tensor([[2.0, 1.0], [0.0, 3.0]], device="cpu")
        results = getattr(torch.ops.aten, name)(*[a] * (2 if name == "_linalg_solve_ex" else 1))
        return not torch.equal([x for x in results if x.shape == a.shape][-1], a)


def _saved_factors(name: str, a: Any, is_contiguous: bool) -> list[Any]:
    """The further results that only PyTorch's own backward pass reads. Its pivots count from 1."""
    packed, swaps = lu_packed((a.mT if is_contiguous and _factors_the_transpose(name) else a).detach())
    return [packed, swaps + 1]


lowers("_linalg_check_errors")(lambda out, info, name, is_matrix: [])


@lowers("linalg_cholesky_ex")
def _cholesky(out: list[Type], a: Any, upper: bool = False, check_errors: bool = False) -> Any:
    factor: Any = np.linalg.cholesky(_symmetric(a), upper=upper)
    return factor, failing_unless(np.linalg.diagonal(factor.detach()) > 0).sum(-1)  # PyTorch reports a NaN too


@lowers("cholesky_solve")
def _cholesky_solve(out: Type, b: Any, factor: Any, upper: bool = False) -> Any:
    return linalg.cho_solve((factor, not upper), b, check_finite=False)


@lowers("cholesky_inverse")
def _cholesky_inverse(out: Type, factor: Any, upper: bool = False) -> Any:
    return _cholesky_solve(out, np.eye(operator.index(factor.shape[-1]), dtype=factor.dtype), factor, upper)


@lowers("linalg_solve_triangular")
def _solve_triangular(out: Type, a: Any, b: Any, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    x = linalg.solve_triangular(a, b if left else b.mT, int(not left), not upper, unitriangular, check_finite=False)
    return x if left else x.mT


@lowers("_linalg_solve_ex", reads_layout=True)
def _solve(out: list[Type], a: Any, b: Any, is_contiguous: bool, left: bool = True, check_errors: bool = False) -> Any:
    if len(out[0].shape) < a.ndim:  # `b` is a vector, or one for each matrix
        x = np.linalg.solve(a, b[..., None])[..., 0]
    else:
        x = np.linalg.solve(a, b) if left else np.linalg.solve(a.mT, b.mT).mT
    return (
        x,
        *_saved_factors("_linalg_solve_ex", a, is_contiguous),
        _info(out[3], np.linalg.solve(a, np.ones((operator.index(a.shape[-1]), 1), a.dtype))),
    )


lowers("linalg_inv_ex")(lambda out, a, check_errors=False: (inverse := np.linalg.inv(a), _info(out[1], inverse)))
lowers("linalg_matrix_exp")(lambda out, a: linalg.expm(a))


@lowers("_linalg_det", reads_layout=True)
def _det(out: list[Type], a: Any, is_contiguous: bool) -> Any:
    return np.linalg.det(a), *_saved_factors("_linalg_det", a, is_contiguous)


@lowers("_linalg_slogdet", reads_layout=True)
def _slogdet(out: list[Type], a: Any, is_contiguous: bool) -> Any:
    sign, logarithm = np.linalg.slogdet(a)
    sign = sign * logarithm**0  # in PyTorch it requires grad
    return sign, logarithm, *_saved_factors("_linalg_slogdet", a, is_contiguous)


@lowers("linalg_lu_factor_ex")
def _lu_factor(out: list[Type], a: Any, pivot: bool = True, check_errors: bool = False) -> Any:
    require(pivot, "LU without pivoting")
    packed, swaps = lu_packed(a)
    return packed, swaps[..., : min(a.shape[-2:])] + 1, failing_unless(np.linalg.diagonal(packed.detach()) != 0).sum(-1)


@lowers("linalg_lu")
def _lu(out: list[Type], a: Any, pivot: bool = True) -> Any:
    require(pivot, "LU without pivoting")
    return lu_unpacked(*lu_packed(a))


@lowers("lu_unpack")
def _lu_unpack(out: list[Type], packed: Any, swaps: Any, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    require(unpack_data and unpack_pivots, "unpacking only a part of an LU factorisation")
    unmoved = np.arange(*map(operator.index, (swaps.shape[-1], packed.shape[-2])), dtype=np.int32)
    unmoved = np.zeros_like(swaps, shape=(*swaps.shape[:-1], len(unmoved))) + unmoved
    return lu_unpacked(packed, np.concatenate([swaps - 1, unmoved], axis=-1))


@lowers("linalg_lu_solve")
def _lu_solve(out: Type, packed: Any, swaps: Any, b: Any, left: bool = True, adjoint: bool = False) -> Any:
    x = linalg.lu_solve((packed, swaps - 1), b if left else b.mT, int(adjoint == left), check_finite=False)
    return x if left else x.mT


@lowers("linalg_qr")
def _qr(out: list[Type], a: Any, mode: Any = "reduced") -> Any:
    return (_nothing(out[0], a), np.linalg.qr(a, "r")) if mode == "r" else tuple(np.linalg.qr(a, mode))


@lowers("_linalg_eigh")
def _eigh(out: list[Type], a: Any, UPLO: Any = "L", compute_v: bool = True) -> Any:
    if compute_v:
        return tuple(np.linalg.eigh(_symmetric(a), UPLO))
    return np.linalg.eigvalsh(_symmetric(a), UPLO), _nothing(out[1], a)


@lowers("_linalg_svd")
def _svd(out: list[Type], a: Any, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None) -> Any:
    require(driver is None, "choosing the driver of svd")
    if not compute_uv:
        return _nothing(out[0], a), np.linalg.svdvals(a), _nothing(out[2], a)
    u, values, vt = np.linalg.svd(a, full_matrices=False)
    if full_matrices and a.shape[-2] != a.shape[-1]:  # in PyTorch, no gradient flows through the further vectors
        whole, size = np.linalg.svd(a.detach()), values.shape[-1]
        u, vt = (
            np.concatenate([u, whole.U[..., size:]], axis=-1),
            np.concatenate([vt, whole.Vh[..., size:, :]], axis=-2),
        )
    return u, values, vt


@lowers("linalg_pinv.atol_rtol_tensor")
def _pinv(out: Type, a: Any, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    """The cutoff is the larger of the two tolerances. The relative one has a default only if the other is 0."""
    usual = max(map(operator.index, a.shape[-2:])) * float(np.finfo(a.dtype).eps)
    rtol = rtol if rtol is not None else usual if atol is None else np.where(atol > 0, 0, usual)
    a = with_value(a, symmetric_from(a)) if hermitian else a
    return pseudo_inverse(a, rtol, 0.0 if atol is None else atol, np.maximum)[0]
