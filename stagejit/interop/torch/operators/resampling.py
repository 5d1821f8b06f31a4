"""Interpolation and `grid_sample`. Each result is a weighted sum of a few *taps*, which are elements of the input."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from stagejit.eager.dynamic import for_user
from stagejit.eager.tensor import Tensor, shape_of
from stagejit.interop.torch.operators.indexing import Selection, index_select
from stagejit.interop.torch.operators.table import cast, lowers, positions, require
from stagejit.ir.types import INT64, Type

Taps = list[tuple[Any, Any]]  # the place and the weight of each tap along one axis

BILINEAR, NEAREST, BICUBIC = range(3)  # ATen's codes for the interpolation of `grid_sample`
ZEROS, BORDER, REFLECTION = range(3)  # and for its padding
_CUBIC_SHAPE = -0.75  # the free parameter of Keys's cubic kernel, as PyTorch sets it


def _linear_taps(place: Any, floor: Any) -> Taps:
    return [(floor, 1 - (place - floor)), (floor + 1, place - floor)]


def _cubic_taps(place: Any, floor: Any) -> Taps:
    def near(distance: Any) -> Any:
        return ((_CUBIC_SHAPE + 2) * distance - (_CUBIC_SHAPE + 3)) * distance * distance + 1

    def far(distance: Any) -> Any:
        return _CUBIC_SHAPE * (((distance - 5) * distance + 8) * distance - 4)

    t = place - floor
    return [(floor - 1, far(t + 1)), (floor, near(t)), (floor + 1, near(1 - t)), (floor + 2, far(2 - t))]


def _step(size: int, count: int, scale: Any, dtype: Any) -> Any:
    """How far apart the results lie in the input, rounded as PyTorch rounds it."""
    # Some of PyTorch's kernels ignore the scale for these sizes, and others don't.
    require(not scale or count not in (size, 2 * size) or scale * size == count, "a scale that the sizes hide")
    return dtype(1 / float(scale)) if scale else dtype(size) / dtype(count)


def _nearest(out: Type, x: Any, sizes: Any, *scales: Any, offset: float) -> Any:
    for axis, scale in zip(range(2, x.ndim), (*scales, None, None, None)):
        size, count = shape_of(x)[axis], out.shape[axis]
        if (factor := count // size) * size == count and scale in (None, factor):  # this serves symbolic sizes too
            x = index_select(out, x, axis, positions((count,), 0) // factor)
            continue
        size, count = int(for_user(size)), int(for_user(count))
        # PyTorch's kernels find the places in one precision or the other, so we take only those where both agree.
        single, double = (
            np.float32((np.arange(count) + offset) * np.float64(_step(size, count, scale, dtype))).astype(INT64)
            for dtype in (np.float32, np.float64)
        )
        require(np.array_equal(single, double), "a scale that puts a result on the edge between two elements")
        x = index_select(out, x, axis, Tensor(np.minimum(single, size - 1)))
    return x


def _interpolated(
    out: Type, x: Any, sizes: Any, align_corners: bool, *scales: Any, taps_of: Callable[..., Taps]
) -> Any:
    require(x.dtype.kind == "f", "an integer tensor")
    for axis, scale in zip(range(2, x.ndim), (*scales, None, None, None)):
        size, count = int(for_user(shape_of(x)[axis])), int(for_user(out.shape[axis]))
        steps = np.arange(count, dtype=x.dtype)
        if align_corners:
            places = steps * _step(size - 1, max(count - 1, 1), None, x.dtype.type)
        else:
            places = (steps + 0.5) * _step(size, count, scale, x.dtype.type) - 0.5
        terms = [
            index_select(out, x, axis, Tensor(np.clip(place, 0, size - 1).astype(INT64)))
            * weight.reshape((-1, *[1] * (x.ndim - 1 - axis)))
            for place, weight in taps_of(places, np.floor(places))
        ]
        x = reduce(operator.add, terms)
    return x


UPSAMPLING: dict[str, Callable[..., Any]] = {
    **{f"upsample_nearest{rank}d": partial(_nearest, offset=0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, offset=0.5) for rank in (1, 2, 3)},
    **{
        f"upsample_{kind}": partial(_interpolated, taps_of=_linear_taps)
        for kind in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "upsample_bicubic2d": partial(_interpolated, taps_of=_cubic_taps),
}
for _name, _lowering in UPSAMPLING.items():
    lowers(_name)(_lowering)


def _padded(place: Any, size: Any, padding: int, align_corners: bool) -> Any:
    """The place inside the image that stands for `place`. As in PyTorch, it has no slope on the border itself."""
    if padding == REFLECTION and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        folded = np.fmod(abs(place - low), 2 * span)
        place = np.where(folded > span, 2 * span - folded, folded) + low
    return place if padding == ZEROS else np.where(place > 0, np.where(place < size - 1, place, size - 1), 0)


def _grid_taps(coordinate: Any, size: Any, mode: int, padding: int, align_corners: bool) -> Taps:
    place = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    if mode == BICUBIC:
        taps = _cubic_taps(place, np.floor(place.detach()))
        return [(_padded(tap, size, padding, align_corners), weight) for tap, weight in taps]
    place = _padded(place, size, padding, align_corners)
    if mode == NEAREST:  # the weight is 1, and gives the grid a gradient of zero
        return [(np.rint(place.detach()), place**0)]
    return _linear_taps(place, np.floor(place.detach()))


@lowers("grid_sampler_2d grid_sampler_3d")
def _grid_sample(out: Type, x: Any, grid: Any, mode: int, padding: int, align_corners: bool) -> Any:
    """The grid's coordinates run from -1 to 1, and are given for the last axis first."""
    require(x.dtype == grid.dtype, "a grid of another dtype")
    sizes, taps_by_axis = [for_user(size) for size in shape_of(x)[2:]], []
    for axis, size in enumerate(sizes):
        taps = _grid_taps(grid[..., -1 - axis], size, mode, padding, align_corners)
        inside = [(place >= 0) & (place < size) for place, _ in taps]
        taps_by_axis.append([(cast(np.where(ok, at, 0), INT64), weight, ok) for (at, weight), ok in zip(taps, inside)])
    images, terms = positions(shape_of(grid)[:-1], 0), []
    for corner in product(*taps_by_axis):
        places, weights, are_inside = zip(*corner)
        values = Selection(x, [images, *places], [0, *range(2, x.ndim)]).read()  # with the channels last
        is_inside, weight = reduce(operator.and_, are_inside), reduce(operator.mul, weights)
        terms.append(np.where(is_inside[..., None], values, 0) * weight[..., None])
    return np.moveaxis(reduce(operator.add, terms), -1, 1)
