"""Convolution and pooling in any number of dimensions, as slices of the padded input and a product or a reduction."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.dynamic import for_user
from stagejit.eager.tensor import shape_of
from stagejit.interop.torch.operators.movement import placed, sliced
from stagejit.interop.torch.operators.reductions import first_extremum, product
from stagejit.interop.torch.operators.table import cast, full, lowers, positions, require, with_flat_slope
from stagejit.ir.layout import Span, whole
from stagejit.ir.types import Type


class _Axis(NamedTuple):
    """How a window moves along one axis. `spread` is the distance between the input's elements."""

    size: Any  # of the result
    kernel: int
    stride: int
    padding: int
    dilation: int
    spread: int = 1


def _geometry(sizes: Sequence[Any], *settings: Any) -> list[_Axis]:
    """Each setting is one number, or one for each axis."""
    lists = [[int(n) for n in np.broadcast_to(np.array(x, object), len(sizes))] for x in settings]
    return [_Axis(*each) for each in zip(sizes, *lists)]


def _patches(x: Any, axes: list[_Axis], fill: Any = 0) -> Any:
    """Of shape (..., the elements of a window, *the result's sizes)."""
    rank = len(axes)
    batch, sizes = shape_of(x)[:-rank], shape_of(x)[-rank:]
    spans = [Span(axis.padding, size, axis.spread) for axis, size in zip(axes, sizes)]
    # The slack covers the windows that overhang, as in ceil mode.
    padded = [(size - 1) * a.spread + 1 + 2 * a.padding for a, size in zip(axes, sizes)]
    reached = [(a.size - 1) * a.stride + (a.kernel - 1) * a.dilation + 1 for a in axes]
    both = zip(axes, padded, reached)
    room = [max(n, m) if type(n - m) is int else n + max(a.stride, a.spread) - 1 for a, n, m in both]
    x = placed(x, (*whole(batch), *spans), (*batch, *room), fill)
    for at, axis in enumerate(axes, -rank):  # a slice for each row and column of the kernel, not for each cell
        shifts = [sliced(x, at, offset * axis.dilation, axis.size, axis.stride) for offset in range(axis.kernel)]
        x = np.stack(shifts, -rank - 1)
    return x.reshape((*batch, math.prod(axis.kernel for axis in axes), *(axis.size for axis in axes)))


@lowers("convolution")
def _convolution(
    out: Type, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, *rest: Any
) -> Any:
    (batch, channels, *sizes), groups, kernel = out.shape, int(rest[-1]), shape_of(weight)[2:]
    axes = _geometry(sizes, kernel, stride, padding, dilation)
    if transposed:  # a convolution of the spread-out input with the mirrored kernel
        axes = [a._replace(stride=1, padding=(a.kernel - 1) * a.dilation - a.padding, spread=a.stride) for a in axes]
        require(all(axis.padding >= 0 for axis in axes), "padding wider than the kernel")
        weight = np.flip(weight, tuple(range(2, weight.ndim))).reshape((groups, -1, channels // groups, *kernel))
        weight = np.swapaxes(weight, 1, 2)
    columns = _patches(x, axes).reshape((batch, groups, -1, math.prod(sizes)))
    # One product for each group, with the batch among its columns.
    columns = columns.transpose(1, 2, 0, 3).reshape((groups, -1, batch * math.prod(sizes)))
    weight = weight.reshape((groups, channels // groups, -1))
    y = product(out, weight[0], columns[0]) if groups == 1 else product(out, weight, columns)
    y = y.reshape((channels, -1)) if bias is None else y.reshape((channels, -1)) + bias[:, None]
    return np.swapaxes(y.reshape((channels, batch, *sizes)), 0, 1)


def _register_pooling(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        out: list[Type], x: Any, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
    ) -> Any:
        require(x.dtype.kind == "f", "an integer tensor")
        axes, sizes = _geometry(out[0].shape[-rank:], kernel, stride or kernel, padding, dilation), shape_of(x)[-rank:]
        values, chosen = first_extremum(_patches(with_flat_slope(x), axes, -math.inf), -rank - 1, np.max)
        places = _patches(positions((math.prod(sizes),), 0).reshape(sizes), axes)
        is_chosen = positions(shape_of(places), 0) == np.expand_dims(chosen, -rank - 1)
        return values, np.where(is_chosen, places, 0).sum(-rank - 1)

    @lowers(f"avg_pool{rank}d")
    def average_pool(
        out: Type,
        x: Any,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        counts_padding: bool = True,
        divisor: Any = None,
    ) -> Any:
        require(x.dtype.kind == "f", "an integer tensor")
        axes, sizes = _geometry(out.shape[-rank:], kernel, stride or kernel, padding, 1), shape_of(x)[-rank:]
        totals = _patches(with_flat_slope(x), axes).sum(-rank - 1)
        if counts_padding:
            sizes, axes = tuple(n + 2 * a.padding for a, n in zip(axes, sizes)), [a._replace(padding=0) for a in axes]
        return totals / (divisor or _patches(full(1, Type(x.dtype, sizes)), axes).sum(0))

    @lowers(f"_adaptive_avg_pool{rank}d")
    def adaptive_average_pool(out: Type, x: Any, sizes: Any) -> Any:
        x = with_flat_slope(x)
        for axis in range(-rank, 0):
            size, count = for_user(shape_of(x)[axis]), for_user(out.shape[axis])
            source, window = positions((shape_of(x)[axis], 1), 0), positions((out.shape[axis],), 0)
            inside = (source >= window * size // count) & (source * count < (window + 1) * size)
            spread = np.where(inside, np.moveaxis(x, axis, -1)[..., None], 0)
            x = np.moveaxis(spread.sum(-2) / cast(inside, x.dtype).sum(0), -1, axis)
        return x


_register_pooling(2)
_register_pooling(3)
