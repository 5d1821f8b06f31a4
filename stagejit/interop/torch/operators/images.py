"""Convolution and pooling in any number of dimensions, as the input's patches and then a product or a reduction."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stagejit.eager.dynamic import current, for_user
from stagejit.eager.tensor import shape_of
from stagejit.interop.torch.fallback import LeftToPyTorchError
from stagejit.interop.torch.operators.reductions import first_extremum, product
from stagejit.interop.torch.operators.table import cast, full, lowers, positions, require, with_flat_slope
from stagejit.ir.types import Type
from stagejit.nn.patches import WindowAxis, patches

# We write every patch to memory, and PyTorch's kernels don't. A gradient penalty through one layer, timed at 32 sizes,
# ran 1.04 to 2.8 times as fast with PyTorch's convolution beyond both of these limits. Within either, ours mostly won.
# The patches of a transposed convolution are largely zeros, so even short ones lose.
_LONGEST_PATCH = 64
_MOST_PATCH_ELEMENTS = 200_000


def _geometry(sizes: Sequence[Any], kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[WindowAxis]:
    """`sizes` are the result's. PyTorch gives each other setting as one number, or as one for each axis."""
    settings = kernel, stride, dilation, padding, padding
    lists = [[int(n) for n in np.broadcast_to(np.array(x, object), len(sizes))] for x in settings]
    return [WindowAxis(*each) for each in zip(sizes, *lists)]


def _with_overhang(axis: WindowAxis, size: Any) -> WindowAxis:
    """Adds padding for a last window that reaches past the end, as it may in ceil mode or a transposed convolution."""
    reached = (axis.size - 1) * axis.stride + (axis.kernel - 1) * axis.dilation
    overhang = reached - (axis.before + (size - 1) * axis.spread + axis.after)
    if type(overhang) is not int:  # the sizes are symbolic, so allow for the largest that it can be
        overhang = max(axis.stride, axis.spread) - 1
    return axis._replace(after=axis.after + max(overhang, 0))


def _patches(x: Any, axes: list[WindowAxis], fill: Any = 0) -> Any:
    """`patches`, with the elements of each window along a single axis."""
    batch, sizes = shape_of(x)[: -len(axes)], shape_of(x)[-len(axes) :]
    windows = patches(x, list(map(_with_overhang, axes, sizes)), fill)
    return windows.reshape((*batch, math.prod(axis.kernel for axis in axes), *(axis.size for axis in axes)))


@lowers("convolution")
def _convolution(
    out: Type, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, *rest: Any
) -> Any:
    (batch, channels, *sizes), groups, kernel = out.shape, int(rest[-1]), shape_of(weight)[2:]
    patch_length, patch_count = current((shape_of(x)[1] * math.prod(kernel), batch * math.prod(sizes)))
    if patch_length * patch_count > _MOST_PATCH_ELEMENTS and (transposed or patch_length > _LONGEST_PATCH):
        raise LeftToPyTorchError("PyTorch's own convolution is faster at this size")
    axes = _geometry(sizes, kernel, stride, padding, dilation)
    if transposed:  # a convolution of the spread-out input with the mirrored kernel
        borders = [(a.kernel - 1) * a.dilation - a.before for a in axes]
        require(all(border >= 0 for border in borders), "padding wider than the kernel")
        axes = [a._replace(stride=1, before=n, after=n, spread=a.stride) for a, n in zip(axes, borders)]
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
        if counts_padding:  # the divisor counts the ones in each window, so make the padding ones too
            sizes = tuple(a.before + n + a.after for a, n in zip(axes, sizes))
            axes = [a._replace(before=0, after=0) for a in axes]
        return totals / (divisor or _patches(full(1, Type(x.dtype, sizes)), axes).sum(0))

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(out: list[Type], x: Any, sizes: Any) -> Any:
        pairs = [(int(for_user(n)), int(for_user(m))) for n, m in zip(shape_of(x)[-rank:], out[0].shape[-rank:])]
        require(all(size % count == 0 for size, count in pairs), "a window that changes in size")
        return max_pool(out, x, [size // count for size, count in pairs])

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
