"""Operators on complex tensors, and Fourier transforms. An operator that isn't named here is left to PyTorch."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.eager.complex_tensor import ComplexTensor, joined, part_dtype
from stagejit.eager.tensor import shape_of
from stagejit.interop.torch.operators.table import (
    COMPLEX_LOWERINGS,
    COPIED_VIEWS,
    LOWERINGS,
    cast,
    lowers,
    operators_named,
    require,
)
from stagejit.ir.types import Type

_Lowering = Callable[..., Any]


def _adapt(names: str, adapted: Callable[[_Lowering], _Lowering]) -> None:
    """Gives these operators lowerings for complex tensors, which are `adapted` from their real ones."""
    for op, _ in operators_named(names):
        COMPLEX_LOWERINGS[op] = adapted(LOWERINGS[op])


def _complex_only(names: str, is_view: bool = False) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        lowers(names, is_view)(lowering)
        _adapt(names, lambda same: same)
        return lowering

    return register


def _unchanged(lowering: _Lowering) -> _Lowering:
    """The real lowering, where it is written with functions that take complex tensors."""

    def checked(out: Type, *args: Any, **kwargs: Any) -> Any:
        require(out.dtype.kind == "c", "a conversion of complex numbers to real ones")
        return lowering(out, *args, **kwargs)

    return checked


def _by_parts(*positions: int) -> Callable[[_Lowering], _Lowering]:
    """For an operator that is linear in the arguments at these positions."""

    def adapted(lowering: _Lowering) -> _Lowering:
        def on_both(out: Any, *args: Any, **kwargs: Any) -> Any:
            types = out if isinstance(out, list) else [out]
            wholes = {at: cast(args[at], types[0].dtype) for at in positions if at < len(args)}
            types = [Type(part_dtype(x.dtype), x.shape) for x in types]
            real, imag = (
                lowering(
                    types if isinstance(out, list) else types[0],
                    *[wholes[at]._parts[part] if at in wholes else x for at, x in enumerate(args)],
                    **kwargs,
                )
                for part in (0, 1)
            )
            return list(map(ComplexTensor.of, real, imag)) if isinstance(out, list) else ComplexTensor.of(real, imag)

        return on_both

    return adapted


_UNCHANGED = """
    add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar neg
    reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh
    atanh addcmul addcdiv where.self masked_fill.Scalar masked_fill.Tensor clone _to_copy lift_fresh
    lift_fresh_copy copy fill.Scalar fill.Tensor zero cat sum sum.dim_IntList mean mean.dim cumsum mm bmm addmm
    zeros zeros_like new_zeros _efficientzerotensor empty.memory_format empty_like new_empty empty_strided
    new_empty_strided ones ones_like new_ones full full_like new_full scalar_tensor
"""
_MOVEMENTS = """
    view _unsafe_view _reshape_alias alias unsqueeze squeeze squeeze.dim squeeze.dims detach expand permute t
    transpose.int flip diagonal slice.Tensor select.int unfold split.Tensor split_with_sizes unbind.int
    index.Tensor index_select gather slice_backward select_backward diagonal_backward
"""
_adapt(_UNCHANGED, _unchanged)
_adapt(_MOVEMENTS, _by_parts(0))
_adapt("slice_scatter select_scatter diagonal_scatter", _by_parts(0, 1))
_adapt("constant_pad_nd index_put", _by_parts(0, 2))
_adapt("abs", lambda _: lambda out, z: abs(z))
_adapt("angle", lambda _: lambda out, z: np.angle(z))
_adapt("sgn", lambda _: lambda out, z: np.sign(z))
_adapt("isnan", lambda _: lambda out, z: np.isnan(z))


def _power(out: Type, z: Any, exponent: Any) -> Any:
    """Another exponent would give a NaN at a base of zero, where PyTorch has a gradient."""
    require(
        type(exponent) in (int, float) and exponent % 1 == 0 and abs(exponent) < 64, "this power of complex numbers"
    )
    return z**exponent


_adapt("pow.Tensor_Scalar", lambda _: _power)
_complex_only("complex")(lambda out, real, imag: joined(real, imag))
_complex_only("polar")(lambda out, length, angle: joined(length * np.cos(angle), length * np.sin(angle)))
_complex_only("_conj_physical")(lambda out, z: np.conjugate(z))
_complex_only("view_as_complex", is_view=True)(lambda out, x: ComplexTensor.of(x[..., 0], x[..., 1]))
_complex_only("view_as_real", is_view=True)(lambda out, z: np.stack(z._parts, -1))
_complex_only("_conj", is_view=True)(lambda out, z: np.conjugate(z))


@_complex_only("linalg_eig")
def _eig(out: list[Type], a: Any) -> Any:
    require(a.dtype.kind == "f", "the eigenvalues of a complex matrix")
    return list(np.linalg.eig(a))


COPIED_VIEWS.update(op for op, _ in operators_named("view_as_real _conj"))


def _scaled(x: Any, lengths: list[Any], normalization: int) -> Any:
    """ATen's `normalization` divides by nothing, by the square root of the signal's size, or by that size."""
    return x * (1 / math.prod(map(operator.index, lengths)) ** (normalization / 2)) if normalization else x


@_complex_only("_fft_r2c")
def _real_to_complex(out: Type, x: Any, axes: list[int], normalization: int, is_one_sided: bool) -> Any:
    spectrum = (np.fft.rfftn if is_one_sided else np.fft.fftn)(x, axes=axes)
    return _scaled(spectrum, [shape_of(x)[axis] for axis in axes], normalization)


@_complex_only("_fft_c2c")
def _complex_to_complex(out: Type, z: Any, axes: list[int], normalization: int, is_forward: bool) -> Any:
    spectrum = np.fft.fftn(z, axes=axes) if is_forward else np.fft.ifftn(z, axes=axes, norm="forward")
    return _scaled(spectrum, [out.shape[axis] for axis in axes], normalization)


@_complex_only("_fft_c2r")
def _complex_to_real(out: Type, z: Any, axes: list[int], normalization: int, _last_size: Any) -> Any:
    lengths = [operator.index(out.shape[axis]) for axis in axes]
    return _scaled(np.fft.irfftn(z, lengths, axes, norm="forward"), lengths, normalization)
