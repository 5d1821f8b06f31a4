"""A scan under `vmap`.

If the examples have different counts, the loop runs for as long as any of them needs. An example that isn't *running*
keeps its carries, and its results are discarded. Meanwhile it computes on the operands of one that is running. Its own
might hold an index that is out of bounds or start a loop that never ends, and a NaN from them would reach the gradient
of an operand that all examples share.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stagejit.ir.graph import GraphBuilder, Value
from stagejit.ir.primitive import Attrs
from stagejit.ir.types import INT64
from stagejit.ops.arithmetic import add, less, stop_gradient, sub, where
from stagejit.ops.batching import Batch, Flags, axis_moved, batched_graph, batched_type, inline_batched
from stagejit.ops.indexing import gather
from stagejit.ops.reductions import max_
from stagejit.ops.shaping import filled, reshaped
from stagejit.stages.loops.form import COUNT, COUNT_TYPE, FLAG, FLAG_TYPE, Carry, Draft, Feed, Scan, once_per_body

# The operands that a loop with a count for each example has besides the original ones.
_POSITIONS, _COUNTS, _LONGEST, _FIRST_INDEX, _ANY_RUNNING = "positions", "counts", "longest", "first", "any"


class _Batched(NamedTuple):
    scan: Scan
    operands: Sequence[Any]  # each is the position of an original operand, or one of the names above
    carries: Flags  # which of them are batched
    results: Flags


def _settled_flags(scan: Scan, flags: Flags, size: int) -> tuple[list[bool], bool]:
    """Which of the body's inputs are batched in some iteration, and whether the examples' counts may differ."""
    inputs = list(flags[: len(scan.body.inputs)])
    while not ((scan.bound == COUNT and flags[-1]) or (scan.bound == FLAG and inputs[0])):
        made = batched_graph(scan.body, inputs, size)[1] if False in inputs[: scan.carries] else inputs
        carried = [given or result for given, result in zip(inputs[: scan.carries], made)]
        if carried == inputs[: scan.carries]:
            return inputs, False
        inputs[: scan.carries] = carried
    return [True] * scan.carries + inputs[scan.carries :], True


@once_per_body
def _batched(scan: Scan, flags: tuple[bool, ...], size: int) -> _Batched:
    flags_inside, counts_differ = _settled_flags(scan, flags, size)
    builder = GraphBuilder(scan.body.stage)
    batch = Batch(builder, size)
    inputs = [
        builder.input(batched_type(x.type, size) if f else x.type) for x, f in zip(scan.body.inputs, flags_inside)
    ]
    carries, sliced, fixed = scan.split_operands(list(map(Feed, range(len(inputs)), inputs)))
    draft = Draft(sliced=list(sliced), fixed=list(fixed), count=len(inputs))
    if counts_differ:
        outputs = [(x, True) for x in _for_running_examples(batch, scan, inputs, flags_inside, draft)]
    else:
        outputs = inline_batched(builder, size, scan.body, inputs, flags_inside)
    following, sums, stacks = scan.split_results(outputs)
    for feed, (output, is_batched), flag in zip(carries, following, flags_inside):
        draft.carries.append(Carry(feed.operand, feed.input, batch.spread(output, is_batched) if flag else output))
    draft.sums, draft.stacks = [x for x, _ in sums], [x for x, _ in stacks]
    carried = flags_inside[: scan.carries]
    return _Batched(*draft.finish(builder.nodes, scan), carried, [*carried, *(flag for _, flag in (*sums, *stacks))])


def _for_running_examples(batch: Batch, scan: Scan, inputs: Sequence[Value], flags: Flags, draft: Draft) -> list[Value]:
    """The body's outputs where the counts differ. Gives `draft` one more carry, ahead of the original ones."""
    builder = batch.ap
    assert isinstance(builder, GraphBuilder)
    positions, counts = (builder.input(batched_type(COUNT_TYPE, batch.size)) for _ in range(2))
    draft.fixed += [Feed(_POSITIONS, positions), Feed(_COUNTS, counts)]
    index = builder.input(COUNT_TYPE)
    running = inputs[0] if scan.bound == FLAG else builder(less, index, counts)
    donor = builder(max_, builder(where, running, positions, 0), axes=(0,))

    def if_running(x: Value, otherwise: Any) -> Value:
        return builder(where, reshaped(builder, running, (batch.size, *[1] * (len(x.shape) - 1))), x, otherwise)

    safe = [if_running(x, builder(gather, builder(stop_gradient, x), donor)) if f else x for x, f in zip(inputs, flags)]
    made = [batch.spread(*pair) for pair in inline_batched(builder, batch.size, scan.body, safe, flags)]
    outputs = [if_running(x, inputs[at] if at < scan.carries else 0) for at, x in enumerate(made)]
    if scan.bound == FLAG:
        draft.carries.append(Carry(_ANY_RUNNING, builder.input(FLAG_TYPE), builder(max_, outputs[0], axes=(0,))))
    else:
        draft.carries.append(Carry(_FIRST_INDEX, index, builder(sub if scan.reverse else add, index, 1)))
        draft.count = _LONGEST
    return outputs


def batched_scan(batch: Batch, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> tuple[Any, ...]:
    """Inside the loop the rows come before the batch, so that each iteration's part of an array is one block."""
    ap, scan = batch.ap, Scan(**attrs)
    if batch.size == 0:
        return tuple(batch.spread(filled(ap, 0, type), False) for type in scan.result_types)
    plan = _batched(scan, tuple(flags), batch.size)

    def operand(source: Any) -> Any:
        if isinstance(source, np.ndarray):
            return source
        if isinstance(source, int):
            x, is_batched = operands[source], flags[source]
            if source < scan.carries:
                return batch.spread(x, is_batched) if plan.carries[source] else x
            return axis_moved(ap, x, 0, 1) if is_batched and source < scan.carries + scan.sliced else x
        if source == _FIRST_INDEX:
            return ap(sub, operand(_LONGEST), 1) if scan.reverse else np.zeros((), INT64)
        if source in (_POSITIONS, _COUNTS):
            return batch.positions() if source == _POSITIONS else operands[-1]
        return ap(max_, operand(_COUNTS if source == _LONGEST else 0), axes=(0,))

    results = plan.scan.apply(ap, list(map(operand, plan.operands)))[plan.scan.carries - scan.carries :]
    first_stack = scan.carries + scan.sums
    return tuple(
        axis_moved(ap, x, 1, 0) if is_batched and position >= first_stack else batch.spread(x, is_batched)
        for position, (x, is_batched) in enumerate(zip(results, plan.results))
    )
