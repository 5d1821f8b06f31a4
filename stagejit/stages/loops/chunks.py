"""A scan as an outer scan over *chunks*, each of which is a shorter scan that is recomputed for the derivative.

With chunks of about the square root of the length, both scans stack that many rows, where the plain one stacks all.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stagejit.ir.graph import GraphBuilder
from stagejit.ir.layout import Span, along
from stagejit.ir.primitive import Apply
from stagejit.ir.types import INT64, Type
from stagejit.ops.arithmetic import add, minimum, mul, sub
from stagejit.ops.movement import pad, slice_
from stagejit.ops.rounding import floor_divide
from stagejit.ops.shaping import reshape
from stagejit.stages.loops.form import COUNT, COUNT_TYPE, Carry, Draft, Feed, Scan


def _over_chunks(
    ap: Apply, scan: Scan, operands: Sequence[Any], total: Any, chunk: Any, inner_length: Any, outer: Scan
) -> Sequence[Any]:
    """`total` iterations, `chunk` at a time. The sliced operands and the stacks have one more axis, for the chunks."""
    builder, draft = GraphBuilder(), Draft()
    carries, sliced, fixed = scan.split_operands(list(zip(operands, scan.body.inputs)))
    inner = scan._replace(length=inner_length, bound=COUNT, recomputes=False)
    firsts = [Feed(operand, builder.input(x.type)) for operand, x in carries]
    draft.sliced = [Feed(operand, builder.input(inner.stacked(x))) for operand, x in sliced]
    draft.fixed = [Feed(operand, builder.input(x.type)) for operand, x in fixed]
    start, own_total, own_chunk = (builder.input(COUNT_TYPE) for _ in range(3))
    count = builder(minimum, own_chunk, builder(sub, own_total, start))
    results = inner.apply(builder, [*(x.input for x in (*firsts, *draft.sliced, *draft.fixed)), count])
    lasts, draft.sums, draft.stacks = map(list, inner.split_results(results))

    last_chunk = ap(floor_divide, ap(sub, total, 1), chunk)
    first_start = ap(mul, last_chunk, chunk) if scan.reverse else np.zeros((), INT64)
    draft.carries = [Carry(*feed, last) for feed, last in zip(firsts, lasts)]
    draft.carries.append(Carry(first_start, start, builder(sub if scan.reverse else add, start, own_chunk)))
    draft.fixed += [Feed(total, own_total), Feed(chunk, own_chunk)]
    draft.count = ap(add, last_chunk, 1)
    outer, outer_operands = draft.finish(builder.nodes, outer._replace(recomputes=True))
    results = outer.apply(ap, outer_operands)
    return [*results[: scan.carries], *results[scan.carries + 1 :]]


def counted_in_chunks(ap: Apply, scan: Scan, operands: Sequence[Any], chunk: Any) -> Sequence[Any]:
    """For a scan with a count and without rows. Its length need only be as great as `chunk`, and the chunks' number."""
    return _over_chunks(ap, scan, operands, operands[-1], chunk, scan.length, scan)


def in_chunks(ap: Apply, scan: Scan, operands: Sequence[Any], total: Any, chunk: int) -> Sequence[Any]:
    """For a scan that runs over all of its rows. `total` is its length, as a value."""
    chunks = (scan.length + (chunk - 1)) // chunk
    room, rows = chunks * chunk, Span(0, scan.length)

    def chunked(x: Any) -> Any:
        if room != scan.length:
            x = ap(pad, x, window=along(x.shape, 0, rows), shape=(room, *x.shape[1:]))
        return ap(reshape, x, shape=(chunks, chunk, *x.shape[1:]))

    def joined(x: Any, type: Type) -> Any:
        return ap(slice_, ap(reshape, x, shape=(room, *type.shape[1:])), window=along(type.shape, 0, rows))

    carries, sliced, fixed = scan.split_operands(operands)
    operands, outer = [*carries, *map(chunked, sliced), *fixed], scan._replace(length=chunks)
    results = _over_chunks(ap, scan, operands, total, np.array(chunk, INT64), chunk, outer)
    lasts, sums, stacks = scan.split_results(results)
    return [*lasts, *sums, *map(joined, stacks, scan.split_results(scan.result_types)[2])]
