"""The tables of operators, and what their entries share.

A *lowering* computes one ATen operator with our own tensors. It is called as `lowering(out, *args, **kwargs)`, where
`out` is the `Type` of the result, or a list of them, and the rest are ATen's own arguments. At ties and kinks its
derivative must be the one that PyTorch's formula gives.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch._decomp import decomposition_table

from stagejit.eager.complex_tensor import ComplexTensor, part_dtype
from stagejit.eager.dynamic import for_user
from stagejit.eager.handle import read
from stagejit.eager.interception import innermost
from stagejit.eager.tape import new_var, record, with_data
from stagejit.eager.tensor import Tensor, shape_of, wrap
from stagejit.interop.torch.fallback import LeftToPyTorchError
from stagejit.ir.types import Type
from stagejit.numpy_api.complex_rules.table import as_complex
from stagejit.numpy_api.ufuncs import as_dtype, weak_operand
from stagejit.ops.shaping import broadcast

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
TORCH_DTYPES = {dtype: key for key, dtype in DTYPES.items()}
LOWERINGS: dict[Any, Callable[..., Any]] = {}
# A complex tensor enters and leaves a stage as its `view_as_real`. An operator on one needs a lowering in this table.
COMPLEX_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("complex64", "complex128")}
COMPLEX_LOWERINGS: dict[Any, Callable[..., Any]] = {}
COPIED_VIEWS: set[Any] = set()  # the views that we can only copy, so that a write would not pass through them
VIEWS: dict[Any, Any] = {}  # each operator that takes a view, mapped to its form that is not in place
READING_LAYOUT: set[Any] = set()

_Lowering = TypeVar("_Lowering", bound=Callable[..., Any])


def operators_named(names: str) -> Iterator[tuple[Any, Any]]:
    """Yields `(op, op)` for each named operator, and `(inplace, op)` too if it has an in-place form."""
    for name in names.split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        yield op, op
        if inplace := getattr(getattr(torch.ops.aten, f"{packet}_", None), overload or "default", None):
            yield inplace, op


def lowers(names: str, is_view: bool = False, reads_layout: bool = False) -> Callable[[_Lowering], _Lowering]:
    """Registers a lowering for the ATen operators `names`, which are separated by spaces.

    It serves their in-place forms too, and the `_copy` form of a view. With `reads_layout`, the lowering is also told
    whether its first operand `is_contiguous`.
    """

    def register(lowering: _Lowering) -> _Lowering:
        for op, pure in operators_named(names):
            LOWERINGS[op] = lowering
            if reads_layout:
                READING_LAYOUT.add(op)
            if is_view:
                VIEWS[op] = pure
                packet, overload = pure.__name__.split(".")
                if copying := getattr(getattr(torch.ops.aten, f"{packet}_copy", None), overload, None):
                    LOWERINGS[copying] = lowering
        return lowering

    return register


def lowering_of(name: str) -> Callable[..., Any]:
    return LOWERINGS[next(operators_named(name))[0]]


# PyTorch's decompositions preserve values, but not always derivatives. These are the ones that preserve both.
_DECOMPOSED = """
    addmv addr baddbmm mv dot vdot linalg_cross trace stack roll rot90 repeat tril triu eye eye.m diag_embed
    pixel_shuffle pixel_unshuffle soft_margin_loss im2col channel_shuffle block_diag mvlgamma
"""
DECOMPOSITIONS = {op: decomposition_table[op] for op, pure in operators_named(_DECOMPOSED) if op is pure}

# These take random numbers from PyTorch's generator, and read no more of a tensor than its layout. PyTorch makes such a
# draw just before the stage that reads it, so a seed gives the same numbers as in eager code.
_DRAWS = """
    bernoulli_.float uniform_ normal_ exponential_ rand randn randint randint.low rand_like randn_like randint_like
"""
DRAWS = {op for op, pure in operators_named(_DRAWS) if op is pure}


def dtype_problem(tensor: torch.Tensor) -> str | None:
    """The reason, if no stage can take a tensor of this dtype."""
    if tensor.dtype not in COMPLEX_DTYPES:
        return None if tensor.dtype in DTYPES else f"the dtype {tensor.dtype} is not supported"
    # `view_as_complex` rejects the strides that NumPy gives an empty array.
    if tensor.device.type != "cpu" or any(type(size) is int and not size for size in tensor.shape):
        return "a complex tensor is empty, or is not on the CPU"
    return None


def require(holds: Any, what: str) -> None:
    if not holds:
        raise LeftToPyTorchError(f"{what} is not supported")


def cast(x: Any, dtype: np.dtype) -> Any:
    """A tensor or a number, as a tensor of `dtype`."""
    if dtype.kind == "c":
        return as_complex(x, part_dtype(dtype), Tensor(0.0))
    return wrap(as_dtype(weak_operand(x), dtype))


def type_of(x: Any) -> Type:
    return Type(x.dtype, shape_of(x))


def full(value: Any, out: Type) -> Any:
    if out.dtype.kind == "c":
        return ComplexTensor.of(*[full(x, Type(x.dtype, out.shape)) for x in cast(value, out.dtype)._parts])
    return wrap(record(broadcast, as_dtype(weak_operand(value), out.dtype), shape=out.shape))


def positions(shape: tuple[Any, ...], axis: int) -> Any:
    """The indices 0, 1, 2, ... along one axis, in an array that broadcasts against `shape`."""
    size = shape[axis]
    counted = np.arange(size) if type(size) is int else innermost().host_input(np.arange, (for_user(size),), (size,))
    return wrap(new_var((counted, None))).reshape((size, *[1] * (len(shape) - 1 - axis % len(shape))))


def with_flat_slope(x: Tensor) -> Any:
    """`x` itself, computed so that its second derivative is zero rather than absent.

    That is so in PyTorch for ReLU and other piecewise linear operators, and callers count on it.
    """
    return x * x**0 if x.requires_grad else x


def with_value(x: Any, value: Any) -> Any:
    """A tensor that has the derivatives of `x`, but equals `value`."""
    return wrap(with_data(read(x), read(full(value, type_of(x))).data))


def along_an_axis(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """Extends a lowering that works along an axis to operands of rank 0, which ATen treats as vectors of length 1."""

    def extended(out: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if x.ndim > 1 or (x.ndim and all(y.ndim for y in args if isinstance(y, Tensor))):
            return lowering(out, x, *args, **kwargs)
        types = out if isinstance(out, list) else [out]
        vectors = [Type(type.dtype, type.shape or (1,)) for type in types]
        operands = [np.atleast_1d(y) if isinstance(y, Tensor) else y for y in (x, *args)]
        if isinstance(out, list):
            return [y.reshape(type.shape) for y, type in zip(lowering(vectors, *operands, **kwargs), types)]
        return lowering(vectors[0], *operands, **kwargs).reshape(out.shape)

    return extended
