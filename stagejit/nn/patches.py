"""The windows of a convolution or a pooling, cut from the input by slices (often called im2col).

The layers of `sj.nn` and the PyTorch bridge both use this. Slices need no index arrays, and their derivatives are pads,
so a convolution is differentiable to any order without a primitive of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.handle import Step
from stagejit.eager.tape import record
from stagejit.eager.tensor import operand, shape_of, wrap
from stagejit.ir.layout import Span, Window, along, whole
from stagejit.numpy_api.shapes import view
from stagejit.ops.movement import pad, slice_


class WindowAxis(NamedTuple):
    """How the window moves along one axis."""

    size: Any  # the number of positions that it takes, which is the result's size; it may be symbolic
    kernel: int
    stride: int
    dilation: int  # the distance between the kernel's elements
    before: int  # the padding before the first element
    after: Any  # the padding after the last element; it may be symbolic
    spread: int = 1  # the distance between the input's elements, which exceeds 1 in a transposed convolution


def sliced(x: Any, axis: int, start: Any, length: Any, step: int = 1) -> Any:
    """A view of `length` elements along one axis. Unlike indexing, it adds no guard on symbolic bounds."""
    span = Span(0, 0) if length == 0 else Span(start, length, 1 if length == 1 else step)
    return view(x, [Step(slice_, {"window": along(shape_of(x), axis % x.ndim, span)}, shape_of(x))])


def placed(x: Any, window: Window, shape: tuple[Any, ...], fill: Any = 0) -> Any:
    """An array of `fill`, with `x` in `window`."""
    if shape == shape_of(x):
        return x
    padded = wrap(record(pad, operand(x), window=window, shape=shape))
    return padded if fill == 0 else np.where(placed(np.ones_like(x, bool), window, shape), padded, fill)


def patches(x: Any, axes: Sequence[WindowAxis], fill: Any = 0) -> Any:
    """The windows over the last axes of `x`, which is padded with `fill`.

    The result has the shape (*the leading axes, *the kernel's shape, *the sizes in `axes`).
    """
    rank = len(axes)
    batch, sizes = shape_of(x)[:-rank], shape_of(x)[-rank:]
    spans = [Span(axis.before, size, axis.spread) for axis, size in zip(axes, sizes)]
    padded = [axis.before + (size - 1) * axis.spread + 1 + axis.after for axis, size in zip(axes, sizes)]
    x = placed(x, (*whole(batch), *spans), (*batch, *padded), fill)
    # Taking one axis at a time needs a slice for each row and each column of the kernel, and not for each cell.
    for at, axis in enumerate(axes, -rank):
        shifts = [sliced(x, at, offset * axis.dilation, axis.size, axis.stride) for offset in range(axis.kernel)]
        x = np.stack(shifts, -rank - 1)
    return x
