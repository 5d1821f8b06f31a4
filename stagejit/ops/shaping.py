"""`reshape`, `broadcast` and `sum`, which every other derivative relies on to fit shapes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.ir.graph import Constant, Node, Rewriter, Value
from stagejit.ir.layout import Layout
from stagejit.ir.primitive import PRIMITIVES, Apply, Example, Family, Primitive, Rules
from stagejit.ir.types import Shape, Type, broadcast_shapes, with_rank

_SMALL_BROADCAST = 4096  # elements; kernels and NumPy both take a dense array sooner


def filled(ap: Apply, number: float, like: Any) -> Any:
    """An array of one number that takes no memory."""
    return ap(broadcast, np.array(number, like.dtype), shape=like.shape)


def reshaped(ap: Apply, x: Any, shape: Shape) -> Any:
    return x if x.shape == shape else ap(reshape, x, shape=shape)


def sum_to(ap: Apply, x: Any, shape: Shape) -> Any:
    """Undoes a broadcast from `shape`."""
    if x.shape[1:] == shape and x.shape and x.shape[0] != 1:  # as for a bias
        return ap(sum_, x, axes=(0,))
    axes = tuple([axis for axis, size in enumerate(with_rank(shape, len(x.shape))) if size != x.shape[axis]])
    return reshaped(ap, ap(sum_, x, axes=axes) if axes else x, shape)


def unreduced(ap: Apply, x: Any, shape: Shape, axes: tuple[int, ...]) -> Any:
    """The result of a reduction, made to broadcast against its operand of `shape`."""
    if axes[-1] == len(axes) - 1:
        return x
    return ap(reshape, x, shape=tuple([1 if axis in axes else size for axis, size in enumerate(shape)]))


def unbroadcast(rw: Rewriter, x: Value) -> Value:
    """The array that `x` repeats, with the rank of `x`."""
    node = rw.producer(x, broadcast)
    return reshaped(rw, node.operands[0], with_rank(node.operands[0].shape, len(x.shape))) if node else x


def constant_of(rw: Rewriter, x: Value) -> np.ndarray | None:
    """An array that broadcasts to `x`, if that is a constant or repeats one."""
    source = node.operands[0] if (node := rw.producer(x, broadcast)) else x
    return source.array if isinstance(source, Constant) else None


def _has_negative(shape: Shape) -> bool:
    return any(isinstance(size, int) and size < 0 for size in shape)


def _reshape_type(x: Value, shape: Shape) -> Type:
    if math.prod(shape) != math.prod(x.shape) or _has_negative(shape):
        raise ValueError(f"cannot reshape array of size {math.prod(x.shape)} into shape {shape}")
    return Type(x.dtype, shape)


def _rewrite_reshape(rw: Rewriter, x: Value, shape: Shape) -> Value | None:
    if x.shape == shape:
        return x
    if inner := rw.producer(x, reshape):
        return rw(reshape, *inner.operands, shape=shape)
    if (inner := rw.producer(x, broadcast)) and inner.operands[0].type.size == 1:
        return rw(broadcast, reshaped(rw, inner.operands[0], ()), shape=shape)
    if inner and [size for size in x.shape if size != 1] == [size for size in shape if size != 1]:
        source = unbroadcast(rw, x)  # only axes of length 1 come or go, so the same axes are repeated
        sizes = iter([own for own, size in zip(source.shape, x.shape) if size != 1])
        return rw(
            broadcast, reshaped(rw, source, tuple([1 if size == 1 else next(sizes) for size in shape])), shape=shape
        )
    return None


reshape: Primitive = Primitive(
    "reshape",
    Family.VIEW,
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    Rules(lambda ap, g, _out, _x, shape: ap(reshape, g, shape=_x.shape)),
    body=Layout.reshaped,
    is_linear=True,
    rewrite=_rewrite_reshape,
    examples=(Example(((3, 4),), {"shape": (2, 1, 6)}),),
)


def _broadcast_type(x: Any, shape: Shape) -> Type:
    if broadcast_shapes(x.shape, shape) != shape or _has_negative(shape):
        raise ValueError(f"cannot broadcast shape {x.shape} to {shape}")
    return Type(x.dtype, shape)


def _evaluate_broadcast(x: np.ndarray, shape: Shape) -> np.ndarray:
    if x.ndim == 0:  # the seed of every sum's gradient; this is five times as quick
        repeated = np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
        return repeated if repeated.size > _SMALL_BROADCAST else repeated.copy()
    if x.shape == shape[-x.ndim :] and x.flags.c_contiguous and 0 not in shape:  # as in the gradient of a bias's sum
        return np.ndarray(shape, x.dtype, x, 0, (0,) * (len(shape) - x.ndim) + x.strides)
    return np.broadcast_to(x, shape)


def _rewrite_broadcast(rw: Rewriter, x: Value, shape: Shape) -> Value | None:
    if x.type.size == math.prod(shape):
        return reshaped(rw, x, shape)
    inner = rw.producer(x, broadcast)
    return rw(broadcast, *inner.operands, shape=shape) if inner else None


broadcast: Primitive = Primitive(
    "broadcast",
    Family.VIEW,
    _broadcast_type,
    _evaluate_broadcast,
    Rules(lambda ap, g, _out, _x, shape: sum_to(ap, g, _x.shape)),
    body=Layout.broadcast,
    is_linear=True,
    rewrite=_rewrite_broadcast,
    examples=(Example(((3, 1),), {"shape": (2, 3, 5)}),),
)


def reduction(
    name: str,
    ufunc: np.ufunc,
    combine: str,
    rule: Callable[..., Any],
    rewrite: Callable[..., Any] | None = None,
    **fields: Any,
) -> Primitive:
    """Declares a reduction over `axes`, which are sorted, not empty, and dropped from the result."""

    def infer(x: Value, axes: tuple[int, ...]) -> Type:
        if not axes or list(axes) != sorted(set(axes) & set(range(len(x.shape)))):
            raise ValueError(f"cannot reduce shape {x.shape} over axes {axes}")
        if ufunc.identity is None and any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"zero-size array to reduction operation {ufunc.__name__} which has no identity")
        return Type(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))

    def simplify(rw: Rewriter, x: Value, axes: tuple[int, ...]) -> Value | None:
        result = infer(x, axes)
        if x.type.size == 0:
            return filled(rw, ufunc.identity or 0, result)
        if x.type.size == result.size:
            return reshaped(rw, x, result.shape)
        return rewrite(rw, x, axes, result.shape) if rewrite else None

    return Primitive(
        name,
        Family.REDUCTION,
        infer,
        lambda x, axes: ufunc.reduce(x, axes, x.dtype),
        Rules(rule),
        body=combine,
        rewrite=simplify,
        examples=tuple(Example(((3, 5, 2),), {"axes": axes}) for axes in [(0,), (1,), (0, 2), (0, 1, 2)]),
        **fields,
    )


def _sum_of_broadcast(rw: Rewriter, x: Value, axes: tuple[int, ...], shape: Shape) -> Value | None:
    inner: Node | None = rw.producer(x, broadcast)
    if inner is None or x.dtype.kind != "f":
        return None
    source = unbroadcast(rw, x)
    copies = math.prod(x.shape[axis] for axis in axes if source.shape[axis] == 1)
    if not isinstance(copies, int):
        return None
    return rw(broadcast, rw(PRIMITIVES["mul"], rw(sum_, source, axes=axes), copies), shape=shape)


sum_: Primitive = reduction(
    "sum",
    np.add,
    "add",
    lambda ap, g, _out, _x, axes: ap(broadcast, unreduced(ap, g, _x.shape, axes), shape=_x.shape),
    _sum_of_broadcast,
    is_linear=True,
)
