"""Gives captured results the strides that eager code gives them.

Strides decide whether `reshape` and `contiguous` copy, and so what a later write reaches. Those of fake tensors come
from PyTorch's decompositions and meta functions, which don't always agree with its kernels. So we run the real kernel
once, on zeros, and look at its result.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from stagejit.interop.torch.records import SYMBOLIC, Ref, example_size
from stagejit.source import Source


def as_operand(source: Source, tensor: str, ref: Ref) -> str:
    """The expression for a tensor as a stage takes it. A complex one has its two parts along a further axis."""
    return source.call(torch.view_as_real, f"{tensor}.resolve_conj()") if ref.dtype.is_complex else tensor


def as_result(source: Source, tensor: str, ref: Ref) -> str:
    """The inverse of `as_operand`."""
    return source.call(torch.view_as_complex, tensor) if ref.dtype.is_complex else tensor


def example_of(size: Any) -> int:
    return example_size(size.node.expr, size.node.shape_env) if isinstance(size, torch.SymInt) else size


def memory_order(shape: Sequence[Any], strides: Sequence[Any]) -> list[int]:
    """The axes in the order of their strides, largest first. Axes of size 1 keep their places."""
    long = [axis for axis, size in enumerate(shape) if not statically_known_true(size == 1)]
    ordered = iter(sorted(long, key=lambda axis: -example_of(strides[axis])))
    return [next(ordered) if axis in long else axis for axis in range(len(shape))]


def is_contiguous(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    sizes = list(map(example_of, shape))
    return all(
        sizes[axis] == 1 or example_of(step) == math.prod(sizes[axis + 1 :]) for axis, step in enumerate(strides)
    )


def has_strides(x: torch.Tensor, strides: Sequence[int]) -> bool:
    """Axes of size 1 are not compared, since their strides are never used."""
    return not x.numel() or all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides))


def _real(value: Any) -> Any:
    """A real argument for a fake one. A tensor has the same strides, and holds zeros, which are valid indices too."""
    if isinstance(value, torch.Tensor):
        shape, strides = ([*map(example_of, sizes)] for sizes in (value.shape, value.stride()))
        tensor = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
        tensor.untyped_storage().fill_(0)
        return tensor
    if isinstance(value, torch.SymInt):
        return example_of(value)
    return value.node.pytype(value.node.hint or 1) if isinstance(value, SYMBOLIC) else value


def eager_orders(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[list[int]] | None:
    """The memory order of each result of the operator's own kernel, or None if that refuses to run on zeros."""
    with _disable_current_modes(), no_python_dispatcher(), torch.no_grad():
        try:
            real_args, real_kwargs = tree_map(_real, (args, kwargs))
            results = tree_leaves(op(*real_args, **real_kwargs))
        except (RuntimeError, IndexError, ValueError):
            return None
    return [memory_order(x.shape, x.stride()) for x in results if x is not None]


def empty_in_order(like: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    strides, step = [0] * like.ndim, 1
    for axis in reversed(order):
        strides[axis], step = step, step * like.shape[axis]
    return torch.empty_strided(like.shape, strides, dtype=like.dtype, device=like.device)
