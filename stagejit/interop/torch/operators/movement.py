"""Views, joins and new tensors. Each takes its sizes from the result's type, which PyTorch has worked out."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stagejit.eager.dynamic import as_size
from stagejit.eager.handle import Step
from stagejit.eager.tensor import shape_of
from stagejit.interop.torch.operators.table import cast, full, lowers, positions, require, type_of
from stagejit.ir.layout import Span
from stagejit.ir.types import FLOAT64, Type
from stagejit.nn.patches import placed, sliced
from stagejit.numpy_api.matrices import diagonal_steps
from stagejit.numpy_api.shapes import view
from stagejit.ops.shaping import reshape


@lowers("_unsafe_view")
@lowers("view _reshape_alias alias unsqueeze squeeze squeeze.dim squeeze.dims", is_view=True)
def _reshaped(out: Type, x: Any, *_how: Any) -> Any:
    return view(x, [Step(reshape, {"shape": out.shape}, shape_of(x))])


lowers("detach", is_view=True)(lambda out, x: x.detach())
lowers("expand", is_view=True)(lambda out, x, sizes, implicit=False: np.broadcast_to(x, out.shape))
lowers("permute", is_view=True)(lambda out, x, axes: x.transpose(axes))
lowers("t", is_view=True)(lambda out, x: x.transpose())
lowers("transpose.int", is_view=True)(lambda out, x, first, second: np.swapaxes(x, first, second) if x.ndim else x[...])
lowers("flip")(lambda out, x, axes: np.flip(x, tuple(axes)) if x.ndim else x)


@lowers("diagonal", is_view=True)
def _diagonal(out: Type, x: Any, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    return view(x, diagonal_steps(shape_of(x), first % x.ndim, second % x.ndim, int(offset))[0])


@lowers("slice.Tensor", is_view=True)
def _slice(out: Type, x: Any, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    start = as_size(start or 0)
    return sliced(x, axis, max(start + shape_of(x)[axis], 0) if start < 0 else start, out.shape[axis], int(step))


lowers("narrow_copy")(lambda out, x, axis, start, length: _slice(out, x, axis, start))


@lowers("select.int", is_view=True)
def _select(out: Type, x: Any, axis: int, index: Any) -> Any:
    index = as_size(index)
    return _reshaped(out, sliced(x, axis, index + shape_of(x)[axis] if index < 0 else index, 1))


@lowers("unfold", is_view=True)
def _unfold(out: Type, x: Any, axis: int, size: Any, step: Any) -> Any:
    """The windows slide over the longest blocks that divide them, so that few are made only to be skipped."""
    if not x.ndim:
        return sliced(_reshaped(Type(x.dtype, (1,)), x), 0, 0, out.shape[0])
    axis, block = axis % x.ndim, math.gcd(int(size), int(step))
    require(block and int(size), "an empty window")
    before, after, count = out.shape[:axis], out.shape[axis + 1 : -1], out.shape[axis]
    width, stride = int(size) // block, int(step) // block
    blocks = (count - 1) * stride + width
    x = _reshaped(Type(x.dtype, (*before, blocks, block, *after)), sliced(x, axis, 0, blocks * block))
    windows = sliced(sliding_window_view(x, width, axis), axis, 0, count, stride)
    return _reshaped(out, np.moveaxis(windows, axis + 1, -1))


def _scatter_into(taken: Callable[..., Any]) -> Callable[..., Any]:
    """The lowering that returns a copy of a tensor, with new values in the view that the lowering `taken` takes."""

    def lowering(out: Type, x: Any, new: Any, *args: Any, **kwargs: Any) -> Any:
        x = x.copy()
        taken(type_of(new), x, *args, **kwargs)[...] = cast(new, out.dtype)
        return x

    return lowering


lowers("slice_scatter")(_scatter_into(_slice))
lowers("select_scatter")(_scatter_into(_select))
lowers("diagonal_scatter")(_scatter_into(_diagonal))


@lowers("unsafe_split.Tensor unsafe_split_with_sizes")
@lowers("split.Tensor split_with_sizes", is_view=True)
def _split(out: list[Type], x: Any, sizes: Any, axis: int = 0) -> Any:
    lengths = [part.shape[axis] for part in out]
    return [sliced(x, axis, start, length) for start, length in zip(accumulate([0, *lengths]), lengths)]


@lowers("unbind.int", is_view=True)
def _unbind(out: list[Type], x: Any, axis: int = 0) -> Any:
    return [_select(part, x, axis, index) for index, part in enumerate(out)]


@lowers("cat")
def _cat(out: Type, parts: list[Any], axis: int = 0) -> Any:
    require(all(x.ndim == len(out.shape) or not x.requires_grad for x in parts), "an empty part of another rank")
    return np.concatenate([cast(x, out.dtype) for x in parts if x.ndim == len(out.shape)], axis)


@lowers("constant_pad_nd")
def _constant_pad(out: Type, x: Any, widths: list[Any], fill: Any = 0) -> Any:
    window = [Span(0, size) for size in shape_of(x)]
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), map(as_size, widths[::2]), map(as_size, widths[1::2])):
        window[axis] = Span(max(before, 0), shape_of(x)[axis] + min(before, 0) + min(after, 0))
        x = sliced(x, axis, -min(before, 0), window[axis].length)
    return placed(x, tuple(window), out.shape, fill)


@lowers("zeros zeros_like new_zeros _efficientzerotensor")
@lowers("empty.memory_format empty_like new_empty empty_strided new_empty_strided")
def _zeros(out: Type, *_size: Any, **_placement: Any) -> Any:
    return full(0, out)


lowers("ones ones_like new_ones")(lambda out, *_size, **_placement: full(1, out))
lowers("full full_like new_full scalar_tensor")(lambda out, *args, **_placement: full(args[-1], out))


@lowers("arange arange.start arange.start_step")
def _arange(out: Type, *bounds: Any, **_placement: Any) -> Any:
    steps = positions(out.shape, 0)
    return steps if len(bounds) == 1 else bounds[0] + steps * (*bounds, 1)[2]


@lowers("linspace")
def _linspace(out: Type, start: Any, end: Any, count: Any, **_placement: Any) -> Any:
    steps = cast(positions(out.shape, 0), out.dtype if out.dtype.kind == "f" else FLOAT64)
    step = (cast(end, steps.dtype) - start) / max(count - 1, 1)
    return np.where(steps < max(count // 2, 1), start + step * steps, end - step * (count - 1 - steps))
