"""How a primitive, or a graph, is applied to a whole batch at once. Each family of primitives has one rule.

A batched operand has the batch as its first axis. At least one operand is batched, and the result always is.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagejit.ir.graph import Graph, GraphBuilder, Node, Value
from stagejit.ir.interpreter import Interpreter
from stagejit.ir.layout import Span
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.sizes import estimate
from stagejit.ir.types import INT64, TAPE, Type, with_rank
from stagejit.ops.arithmetic import add, mul, sub
from stagejit.ops.indexing import gather
from stagejit.ops.movement import transpose
from stagejit.ops.sequences import cumsum
from stagejit.ops.shaping import broadcast, filled, reshaped, sum_

# An example with this many columns is a large product of its own. Joining such examples into one product would only
# transpose them all, and leave the results in an order that the loops after it can't read in vectors.
_WIDE = 192


class Batch(NamedTuple):
    ap: Apply  # over values that have the batch's axis
    size: int

    def spread(self, x: Any, is_batched: bool) -> Any:
        """`x` with the batch's axis, repeated along it if it had none."""
        return x if is_batched else self.ap(broadcast, x, shape=(self.size, *x.shape))

    def with_rank(self, x: Any, rank: int) -> Any:
        """A batched value whose examples have `rank` axes, so that broadcasting leaves the batch alone."""
        return reshaped(self.ap, x, (self.size, *with_rank(x.shape[1:], rank)))

    def positions(self) -> Any:
        """The number of each example."""
        if isinstance(self.size, int):
            return np.arange(self.size, dtype=INT64)
        return self.ap(sub, self.ap(cumsum, filled(self.ap, 1, Type(INT64, (self.size,)))), 1)


def axis_moved(ap: Apply, x: Any, source: int, destination: int) -> Any:
    """`x` with one axis moved. Where the elements keep their order this is a reshape, which never copies."""
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    axes.insert(destination, source)
    long = [axis for axis in axes if x.shape[axis] != 1]
    if long == sorted(long):
        return reshaped(ap, x, tuple([x.shape[axis] for axis in axes]))
    return ap(transpose, x, axes=tuple(axes))


Flags = Sequence[bool]  # for each operand, whether it is batched


def _elementwise(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    rank = max([len(getattr(x, "shape", ())) - flag for x, flag in zip(operands, flags)])
    return batch.ap(primitive, *[batch.with_rank(x, rank) if flag else x for x, flag in zip(operands, flags)], **attrs)


def _reduction(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    return batch.ap(primitive, *operands, axes=tuple([axis + 1 for axis in attrs["axes"]]))


# What each attribute of a movement becomes.
_WITH_BATCH: dict[str, Callable[[Any, int], Any]] = {
    "shape": lambda shape, size: (size, *shape),
    "window": lambda window, size: (Span(0, size), *window),
    "axes": lambda axes, size: (0, *[axis + 1 for axis in axes]),
    "axis": lambda axis, size: axis + 1,
}


def _movement(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    if primitive is broadcast:
        operands = [batch.with_rank(operands[0], len(attrs["shape"]))]
    attrs = {name: _WITH_BATCH[name](value, batch.size) for name, value in attrs.items()}
    return batch.ap(primitive, *map(batch.spread, operands, flags), **attrs)


def _as_more_rows(batch: Batch, primitive: Primitive, x: Any, y: Any) -> Any:
    """The product of a batched `x` with one `y`, which is a single product."""
    ap, (*stack, rows, inner) = batch.ap, x.shape[1:]
    tall = reshaped(ap, axis_moved(ap, x, 0, len(stack)), (*stack, batch.size * rows, inner))
    product = reshaped(ap, ap(primitive, tall, y), (*stack, batch.size, rows, y.shape[-1]))
    return axis_moved(ap, product, len(stack), 0)


def _contraction(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    ap, (x, y) = batch.ap, operands

    def flipped(x: Any) -> Any:
        return axis_moved(ap, x, len(x.shape) - 1, len(x.shape) - 2)

    if not flags[1]:
        return _as_more_rows(batch, primitive, x, y)
    if not flags[0] and estimate(y.shape[-1]) >= max(_WIDE, estimate(x.shape[-2])):
        x = batch.spread(x, False)
    elif not flags[0]:
        return flipped(_as_more_rows(batch, primitive, flipped(y), flipped(x)))
    stack, shape = x.shape[:-2], (*x.shape[:-1], y.shape[-1])
    if shape[-2:] == (1, 1):  # a stack of dot products is a loop that fuses
        return reshaped(ap, ap(sum_, ap(mul, x, flipped(y)), axes=(len(shape) - 1,)), shape)
    return reshaped(ap, ap(primitive, *[reshaped(ap, z, (math.prod(stack), *z.shape[-2:])) for z in (x, y)]), shape)


def _joint_index(batch: Batch, index: Any, rows: int) -> Any:
    """The same places in the examples' tables, once those are laid end to end."""
    ap, rows = batch.ap, operator.index(rows)
    starts = batch.positions() * rows if isinstance(batch.size, int) else ap(mul, batch.positions(), rows)
    # Looking an index up in a range checks its bounds and wraps it if it is negative.
    return ap(add, ap(gather, np.arange(rows), index), batch.with_rank(starts, len(index.shape) - 1))


def _gather(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    ap, (table, index) = batch.ap, operands
    if not flags[0]:
        return ap(primitive, table, index)
    if not flags[1]:
        return axis_moved(ap, ap(primitive, axis_moved(ap, table, 0, 1), index), len(index.shape), 0)
    rows, *row = table.shape[1:]
    return ap(primitive, reshaped(ap, table, (batch.size * rows, *row)), _joint_index(batch, index, rows))


def _scatter(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    ap, (updates, index), rows = batch.ap, operands, attrs["rows"]
    if not flags[1]:
        return axis_moved(ap, ap(primitive, axis_moved(ap, updates, 0, len(index.shape)), index, rows=rows), 1, 0)
    joint = ap(primitive, batch.spread(updates, flags[0]), _joint_index(batch, index, rows), rows=batch.size * rows)
    return reshaped(ap, joint, (batch.size, rows, *joint.shape[1:]))


def _library(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    return batch.ap(primitive, *map(batch.spread, operands, flags), **attrs)


_RULES: dict[Family, Callable[[Batch, Primitive, Sequence[Any], Flags, Attrs], Any]] = {
    Family.ELEMENTWISE: _elementwise,
    Family.REDUCTION: _reduction,
    Family.VIEW: _movement,
    Family.ASSEMBLY: _movement,
    Family.CONTRACTION: _contraction,
    Family.GATHER: _gather,
    Family.SCATTER: _scatter,
    Family.LIBRARY: _library,
}


def apply_batched(batch: Batch, primitive: Primitive, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    """Applies `primitive` to each example of the flagged operands. The results are batched if any operand is."""
    if True not in flags:
        return batch.ap(primitive, *operands, **attrs)
    if primitive.batching:
        return primitive.batching(batch, operands, flags, attrs)
    return _RULES[primitive.family](batch, primitive, operands, flags, attrs)


def batched_type(type: Type, size: int) -> Type:
    """The handles of a batch's private tapes are kept together in one handle, so that type gains no axis."""
    return type if type == TAPE else Type(type.dtype, (size, *type.shape))


def inline_batched(
    builder: GraphBuilder, size: int, graph: Graph, inputs: Sequence[Value], flags: Flags
) -> list[tuple[Value, bool]]:
    """Applies `graph` to a batch of the flagged inputs. Gives each output, and whether it is batched."""

    def step(node: Node, pairs: list[tuple[Value, bool]]) -> list[tuple[Value, bool]]:
        operands, own_flags = zip(*pairs)
        builder.origin = node.origin
        made = apply_batched(Batch(builder, size), node.primitive, operands, own_flags, node.attrs)
        return [(value, True in own_flags) for value in node.primitive.results(made)]

    return Interpreter(step, constant=lambda value: (value, False)).run(graph, zip(inputs, flags))


def batched_graph(graph: Graph, flags: Flags, size: int) -> tuple[Graph, list[bool]]:
    """`graph` for a batch of the flagged inputs, and which of its outputs are batched."""
    builder = GraphBuilder(graph.stage)
    inputs = [builder.input(batched_type(x.type, size) if flag else x.type) for x, flag in zip(graph.inputs, flags)]
    outputs = inline_batched(builder, size, graph, inputs, flags)
    return builder.finish([x for x, _ in outputs]), [flag for _, flag in outputs]
