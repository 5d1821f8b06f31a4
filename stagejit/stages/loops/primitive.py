"""Declares `scan`."""

from collections.abc import Sequence
from typing import Any

from stagejit.ir.graph import Graph, GraphBuilder
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.sizes import CAPACITY
from stagejit.ir.types import FLOAT64, INT64
from stagejit.ops.arithmetic import add, cast
from stagejit.ops.masking import CarriesMasks, Mask, starts_masks
from stagejit.ops.transcendental import sqrt
from stagejit.stages.loops.batching import batched_scan
from stagejit.stages.loops.chunks import counted_in_chunks
from stagejit.stages.loops.counted_call import CountedCallDerivative
from stagejit.stages.loops.form import COUNT, COUNT_TYPE, FLAG, LENGTH, Scan, once_per_body, result_types
from stagejit.stages.loops.reversal import reverse_scan
from stagejit.stages.loops.running import evaluate_scan
from stagejit.stages.loops.saving import (
    active_results,
    lacks_saved_results,
    saving_attributes,
    sources_read,
    with_saved_results,
)


@once_per_body
def _starts_masks(scan: Scan) -> bool:
    return scan.bound != LENGTH or any(starts_masks(node.primitive, node.attrs) for node in scan.body.nodes)


@once_per_body
def _with_known_count(scan: Scan) -> Graph:
    """The body of a `counted_call` that repeats a loop with a flag. It takes the operands, the count and the rows."""
    builder = GraphBuilder(scan.body.stage)
    *operands, rows = map(builder.input, [*(x.type for x in scan.body.inputs), COUNT_TYPE, COUNT_TYPE])
    counted = scan._replace(bound=COUNT, length=CAPACITY)
    if scan.recomputes:
        return builder.finish(counted_in_chunks(builder, counted, operands, rows))
    return builder.finish(counted.apply(builder, operands))


class _ScanDerivative(CarriesMasks):
    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        loop = Scan(**attrs)
        if loop.bound == FLAG or lacks_saved_results(loop, needed):
            return True, (True,) * len(needed)
        read = sources_read(loop, needed)
        inputs = [position >= loop.carries and x in read for position, x in enumerate(loop.body.inputs)]
        reads_stacks = not read.isdisjoint(loop.split_results(loop.body.outputs)[2])
        return reads_stacks, (*inputs, *[True] * (loop.bound == COUNT))

    def starts_masks(self, attrs: Attrs) -> bool:
        return _starts_masks(Scan(**attrs))

    def masked_pull_back(
        self,
        ap: Apply,
        masks: Sequence[Mask | None],
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> tuple[Sequence[Any], Sequence[Mask | None]]:
        loop, needed = Scan(**attrs), tuple(needed)
        if lacks_saved_results(loop, needed):
            loop = with_saved_results(loop, needed)
            outputs = loop.apply(ap, operands)
        if loop.bound != FLAG:
            return reverse_scan(ap, loop, masks, cotangents, outputs, operands, needed)
        count = rows = outputs[-1]
        if loop.recomputes:
            rows = ap(add, ap(cast, ap(sqrt, ap(cast, count, dtype=FLOAT64)), dtype=INT64), 1)
        operands, needed = [rows, *operands, count, rows], (False, *needed, False, False)
        gradients, found = CountedCallDerivative().masked_pull_back(
            ap, masks, cotangents, (), operands, needed, {"body": _with_known_count(loop)}
        )
        return gradients[1:-2], found[1:-2]


scan: Primitive = Primitive(
    "scan",
    Family.CONTROL,
    result_types,
    evaluate_scan,
    _ScanDerivative(),
    has_several_results=True,
    batching=batched_scan,
    saving=saving_attributes,
    active_results=active_results,
)
