"""Gathers and scatters. An index that PyTorch would refuse fails the stage, and PyTorch then reports it."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from stagejit.eager.dynamic import for_user
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.interop.torch.operators.activations import MEAN, NONE
from stagejit.interop.torch.operators.pointwise import scaled
from stagejit.interop.torch.operators.table import (
    along_an_axis,
    cast,
    full,
    lowers,
    positions,
    require,
    type_of,
    with_flat_slope,
    with_value,
)
from stagejit.ir.types import INT64, Type
from stagejit.nn.patches import sliced
from stagejit.ops.indexing import gather, scatter_add, scatter_max
from stagejit.ops.movement import inverse

_OUT_OF_RANGE = 2**62  # an index that makes the stage fail


def _not_negative(index: Any) -> Any:
    return np.where(index < 0, _OUT_OF_RANGE, cast(index, INT64))


class Selection:
    """The elements of `x` that index arrays select, with one array for each of `axes`.

    Those axes are moved to the front and flattened, so that every access is a gather or a scatter of rows. `shape` is
    that of the selection: the shape of the indices, and then the other axes. With `wraps`, a negative index counts from
    the end; otherwise it is an error.
    """

    def __init__(self, x: Any, indices: Sequence[Any], axes: Sequence[int], wraps: bool = False) -> None:
        axes = [axis % x.ndim for axis in axes]
        self._order = (*axes, *(axis for axis in range(x.ndim) if axis not in axes))
        self._moved = shape_of(x := x.transpose(self._order))
        sizes, rest = self._moved[: len(axes)], self._moved[len(axes) :]
        self._table = x.reshape((math.prod(sizes), *rest))
        indices = [cast(index, INT64) for index in indices]
        if len(axes) == 1:
            self._index = indices[0] if wraps else _not_negative(indices[0])
        else:
            counts = [for_user(size) for size in sizes]
            indices = [np.where(i < 0, i + n, i) if wraps else i for i, n in zip(indices, counts)]
            inside = reduce(operator.and_, [(i >= 0) & (i < n) for i, n in zip(indices, counts)])
            flat = reduce(lambda total, pair: total * pair[1] + pair[0], zip(indices[1:], counts[1:]), indices[0])
            self._index = np.where(inside, flat, _OUT_OF_RANGE)
        self.rank, self.shape = self._index.ndim, (*shape_of(self._index), *rest)

    def read(self) -> Any:
        return wrap(record(gather, operand(self._table), operand(self._index)))

    def _restored(self, table: Any) -> Any:
        return table.reshape(self._moved).transpose(inverse(self._order))

    def _scattered(self, primitive: Any, values: Any) -> Any:
        values = full(values, Type(self._table.dtype, self.shape))
        return wrap(record(primitive, operand(values), operand(self._index), rows=shape_of(self._table)[0]))

    def added(self, values: Any) -> Any:
        return self._restored(self._table + self._scattered(scatter_add, values))

    def greatest(self, values: Any) -> Any:
        """For each element of `x`, the greatest of the `values` that go to it, or -inf. It has no gradient.

        Our scatter takes a maximum with zero. So a first scatter finds, from the reciprocals, a floor that lies just
        below each negative maximum. It is within a factor of two, which makes the height above it exact.
        """
        values, limits = values.detach(), np.finfo(values.dtype)
        nearness = self._scattered(scatter_max, np.where(values < 0, np.minimum(-1 / values, limits.max), math.inf))
        floor = np.where(nearness == math.inf, 0, np.clip(-1.25 / nearness, limits.min, -limits.tiny))
        heights = self._scattered(scatter_max, values - wrap(record(gather, operand(floor), operand(self._index))))
        return self._restored(np.where(nearness == 0, -math.inf, floor + heights))

    def replaced(self, values: Any) -> Any:
        table = self._table.copy()
        table[self._index] = full(values, Type(table.dtype, self.shape))
        return self._restored(table)


def failing_unless(holds: Any) -> Any:
    """Zeros, whose computation makes the stage fail unless `holds` is true everywhere. PyTorch then reports it."""
    return Selection(Tensor(np.arange(2, dtype=np.int8)), [np.where(holds, 0, _OUT_OF_RANGE)], [0]).read()


def _shifted(x: Any, count: int, start: int, to: int) -> Any:
    """Moves the `count` axes that begin at `start`, so that they begin at `to`."""
    return np.moveaxis(x, range(start, start + count), range(to, to + count))


def _subscripted(x: Any, indices: Sequence[Any]) -> tuple[Selection, int]:
    """What `x[indices]` selects, and the axis of the result at which the shape of the indices begins."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype.kind == "i" for index in given.values()), "a boolean index")
    is_adjacent = max(given) - min(given) == len(given) - 1
    return Selection(x, list(given.values()), list(given), wraps=True), min(given) if is_adjacent else 0


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(out: Type, x: Any, indices: Sequence[Any]) -> Any:
    selection, start = _subscripted(x, indices)
    return _shifted(selection.read(), selection.rank, 0, start)


@lowers("index_put _index_put_impl _unsafe_index_put")
def _index_put(
    out: Type, x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False, unsafe: bool = False
) -> Any:
    (mask, *others) = indices
    if mask is not None and mask.dtype.kind == "b" and not others and not values.ndim and not accumulate:
        return np.where(mask.reshape((*shape_of(mask), *[1] * (x.ndim - mask.ndim))), cast(values, x.dtype), x)
    selection, start = _subscripted(x, indices)
    values = values.reshape((*[1] * (len(selection.shape) - values.ndim), *shape_of(values)))
    return (selection.added if accumulate else selection.replaced)(_shifted(values, selection.rank, start, 0))


@lowers("index_select")
@along_an_axis
def index_select(out: Type, x: Any, dim: int, index: Any) -> Any:
    return np.moveaxis(Selection(x, [index.reshape(-1)], [dim]).read(), 0, dim)


@lowers("index_add")
@along_an_axis
def _index_add(out: Type, x: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
    require(shape_of(source)[dim] == shape_of(index := index.reshape(-1))[0], "an index of another length")
    return Selection(x, [index], [dim]).added(scaled(np.moveaxis(source, dim, 0), alpha))


def _edge_padding(source_of: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def lowering(out: Type, x: Any, widths: list[Any]) -> Any:
        x = with_flat_slope(x)
        for axis, before in zip(range(-1, -x.ndim - 1, -1), widths[::2]):
            x = index_select(out, x, axis, source_of(positions((out.shape[axis],), 0) - before, x.shape[axis] - 1))
        return x

    return lowering


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(_edge_padding(lambda at, last: last - abs(last - abs(at))))
lowers("replication_pad1d replication_pad2d replication_pad3d")(_edge_padding(lambda at, last: np.clip(at, 0, last)))


@lowers("embedding")
def _embedding(
    out: Type, weight: Any, index: Any, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    require(not (by_frequency or sparse), "a sparse or scaled gradient")
    rows = Selection(weight, [index], [0]).read()
    return rows if padding < 0 else np.where((index == padding)[..., None], rows.detach(), rows)


def along(x: Any, dim: int, index: Any) -> Selection:
    """What `torch.gather(x, dim, index)` selects."""
    indices = [index if axis == dim % x.ndim else positions(shape_of(index), axis) for axis in range(x.ndim)]
    return Selection(x, indices, range(x.ndim))


def _corner(source: Any, index: Any) -> Any:
    """The part of `source` that a scatter reads. It may be larger than `index` along any axis."""
    for axis, size in enumerate(shape_of(index)) if isinstance(source, Tensor) else ():
        source = sliced(source, axis, 0, size)
    return source


@lowers("gather")
@along_an_axis
def _gather(out: Type, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    require(not sparse_grad, "a sparse gradient")
    return along(x, dim, index).read()


@lowers("nll_loss_forward nll_loss2d_forward")
def _nll_loss(out: list[Type], x: Any, target: Any, weight: Any, reduction: int, ignored: Any) -> Any:
    axis, counts = min(x.ndim - 1, 1), target != ignored
    target = np.where(counts, cast(target, INT64), 0)
    weights = np.where(counts, cast(1, x.dtype) if weight is None else weight.detach()[target], 0)
    picked = along(with_flat_slope(x), axis, np.expand_dims(target, axis)).read().reshape(shape_of(target))
    losses, total = np.where(counts, -picked * weights, 0), weights.sum()
    return losses if reduction == NONE else losses.sum() / (total if reduction == MEAN else 1), total


@lowers("sort sort.stable")
@along_an_axis
def _sort(out: list[Type], x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    """Ties keep their order, and NaN counts as the greatest."""
    if descending:
        order = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x.detach(), dim), dim, kind="stable"), dim)
    else:
        order = np.argsort(x.detach(), dim, kind="stable")
    return along(x, dim, order).read(), order


@lowers("index_copy")
@along_an_axis
def _index_copy(out: Type, x: Any, dim: int, index: Any, new: Any) -> Any:
    return Selection(x, [index.reshape(-1)], [dim]).replaced(np.moveaxis(new, dim, 0))


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
@along_an_axis
def _index_fill(out: Type, x: Any, dim: int, index: Any, new: Any) -> Any:
    return Selection(x, [index.reshape(-1)], [dim], wraps=True).replaced(new)


@lowers("scatter.src scatter.value")
@along_an_axis
def _scatter(out: Type, x: Any, dim: int, index: Any, source: Any) -> Any:
    return along(x, dim, index).replaced(_corner(source, index))


@lowers("scatter_add")
@along_an_axis
def _scatter_add(out: Type, x: Any, dim: int, index: Any, source: Any) -> Any:
    return along(x, dim, index).added(_corner(source, index))


def _reduced_into(select: Callable[[Any], Selection], x: Any, source: Any, how: str, include_self: bool) -> Any:
    """Combines `source` with the elements of `x` that `select` selects from a tensor of that shape."""
    require(how == "sum" or (how != "prod" and x.dtype.kind == "f"), f"a scatter with the reduction {how!r}")
    zeros = full(0, type_of(x))
    counts = select(zeros).added(1)
    is_kept = include_self or counts == 0
    if how in ("sum", "mean"):
        totals = select(np.where(is_kept, x, 0)).added(source)
        return totals if how == "sum" else totals / np.maximum(counts + int(include_self), 1)
    sign = 1 if how == "amax" else -1
    best = sign * np.maximum(select(x).greatest(sign * source), np.where(is_kept, sign * x.detach(), -math.inf))
    # Ties share the gradient. PyTorch counts an element of `x` among them even if it isn't included, and so do we.
    is_own, is_best = x == best, source == select(best).read()
    ties = select(cast(is_own, x.dtype)).added(is_best)
    return with_value(select(np.where(is_own & is_kept, x, 0)).added(np.where(is_best, source, 0)) / ties, best)


@lowers("scatter_reduce.two")
@along_an_axis
def _scatter_reduce(out: Type, x: Any, dim: int, index: Any, source: Any, how: str, include_self: bool = True) -> Any:
    return _reduced_into(lambda y: along(y, dim, index), x, _corner(source, index), how, include_self)


@lowers("index_reduce")
@along_an_axis
def _index_reduce(out: Type, x: Any, dim: int, index: Any, source: Any, how: str, include_self: bool = True) -> Any:
    require(shape_of(source)[dim] == shape_of(index := index.reshape(-1))[0], "an index of another length")
    return _reduced_into(lambda y: Selection(y, [index], [dim]), x, np.moveaxis(source, dim, 0), how, include_self)


lowers("take")(lambda out, x, index: Selection(x.reshape(-1), [index], [0], wraps=True).read())


@lowers("put")
def _put(out: Type, x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return _index_put(out, x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).reshape(out.shape)


@lowers("masked_scatter")
def _masked_scatter(out: Type, x: Any, mask: Any, source: Any) -> Any:
    mask = np.broadcast_to(mask, out.shape)
    places = np.where(mask, np.cumsum(mask.reshape(-1)).reshape(out.shape) - 1, 0)
    return np.where(mask, Selection(source.reshape(-1), [places], [0]).read(), x)
