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
from stagejit.interop.torch.operators.table import cast, full, lowers, positions, require, with_flat_slope
from stagejit.ir.types import INT64, Type
from stagejit.nn.patches import sliced
from stagejit.ops.indexing import gather, scatter_add
from stagejit.ops.movement import inverse

_OUT_OF_RANGE = 2**62  # an index that makes the stage fail


def _not_negative(index: Any) -> Any:
    return np.where(index < 0, _OUT_OF_RANGE, cast(index, INT64))


class _Selection:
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

    def added(self, values: Any) -> Any:
        values = full(values, Type(self._table.dtype, self.shape))
        sums = record(scatter_add, operand(values), operand(self._index), rows=shape_of(self._table)[0])
        return self._restored(self._table + wrap(sums))

    def replaced(self, values: Any) -> Any:
        table = self._table.copy()
        table[self._index] = full(values, Type(table.dtype, self.shape))
        return self._restored(table)


def _shifted(x: Any, count: int, start: int, to: int) -> Any:
    """Moves the `count` axes that begin at `start`, so that they begin at `to`."""
    return np.moveaxis(x, range(start, start + count), range(to, to + count))


def _subscripted(x: Any, indices: Sequence[Any]) -> tuple[_Selection, int]:
    """What `x[indices]` selects, and the axis of the result at which the shape of the indices begins."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype.kind == "i" for index in given.values()), "a boolean index")
    is_adjacent = max(given) - min(given) == len(given) - 1
    return _Selection(x, list(given.values()), list(given), wraps=True), min(given) if is_adjacent else 0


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
def _index_select(out: Type, x: Any, dim: int, index: Any) -> Any:
    return np.moveaxis(_Selection(x, [index.reshape(-1)], [dim]).read(), 0, dim)


@lowers("index_add")
def _index_add(out: Type, x: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
    require(shape_of(source)[dim] == shape_of(index := index.reshape(-1))[0], "an index of another length")
    return _Selection(x, [index], [dim]).added(scaled(np.moveaxis(source, dim, 0), alpha))


def _edge_padding(source_of: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def lowering(out: Type, x: Any, widths: list[Any]) -> Any:
        x = with_flat_slope(x)
        for axis, before in zip(range(-1, -x.ndim - 1, -1), widths[::2]):
            x = _index_select(out, x, axis, source_of(positions((out.shape[axis],), 0) - before, x.shape[axis] - 1))
        return x

    return lowering


lowers("reflection_pad1d reflection_pad2d")(_edge_padding(lambda at, last: last - abs(last - abs(at))))
lowers("replication_pad1d replication_pad2d")(_edge_padding(lambda at, last: np.clip(at, 0, last)))


@lowers("embedding")
def _embedding(
    out: Type, weight: Any, index: Any, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    require(not (by_frequency or sparse), "a sparse or scaled gradient")
    rows = _Selection(weight, [index], [0]).read()
    return rows if padding < 0 else np.where((index == padding)[..., None], rows.detach(), rows)


def along(x: Any, dim: int, index: Any) -> _Selection:
    """What `torch.gather(x, dim, index)` selects."""
    indices = [index if axis == dim % x.ndim else positions(shape_of(index), axis) for axis in range(x.ndim)]
    return _Selection(x, indices, range(x.ndim))


def _corner(source: Any, index: Any) -> Any:
    """The part of `source` that a scatter reads. It may be larger than `index` along any axis."""
    for axis, size in enumerate(shape_of(index)) if isinstance(source, Tensor) else ():
        source = sliced(source, axis, 0, size)
    return source


@lowers("gather")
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
def _sort(out: list[Type], x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    """Ties keep their order, and NaN counts as the greatest."""
    if descending:
        order = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x.detach(), dim), dim, kind="stable"), dim)
    else:
        order = np.argsort(x.detach(), dim, kind="stable")
    return along(x, dim, order).read(), order


@lowers("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def _upsample(out: Type, x: Any, sizes: Any, *scales: Any) -> Any:
    for axis, scale in zip(range(2, x.ndim), (*scales, None, None, None)):
        factor = out.shape[axis] // shape_of(x)[axis]
        require(factor * shape_of(x)[axis] == out.shape[axis] and scale in (None, factor), "a fractional scale")
        x = _index_select(out, x, axis, positions((out.shape[axis],), 0) // factor)
    return x


lowers("index_copy")(lambda out, x, dim, index, new: _Selection(x, [index], [dim]).replaced(np.moveaxis(new, dim, 0)))
lowers("index_fill.int_Scalar")(lambda out, x, dim, index, new: _Selection(x, [index], [dim], wraps=True).replaced(new))
lowers("scatter_add")(lambda out, x, dim, index, source: along(x, dim, index).added(_corner(source, index)))


@lowers("scatter_reduce.two")
def _scatter_reduce(out: Type, x: Any, dim: int, index: Any, source: Any, how: str, include_self: bool = True) -> Any:
    require(how == "sum" or (how == "mean" and x.dtype.kind == "f"), f"a scatter with the reduction {how!r}")
    counts = along(full(0, out), dim, index).added(1)
    totals = along(x if include_self else np.where(counts > 0, 0, x), dim, index).added(_corner(source, index))
    return totals if how == "sum" else totals / np.maximum(counts + int(include_self), 1)


@lowers("scatter.src scatter.value")
def _scatter(out: Type, x: Any, dim: int, index: Any, source: Any) -> Any:
    return along(x, dim, index).replaced(_corner(source, index))
