"""Runs a loop over flat lists of values: in a trace as one node, and otherwise as Python's own loop would."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from stagejit.eager.draws import Draw
from stagejit.eager.interception import intercepting, is_tracing
from stagejit.eager.tape import Var, owned, record
from stagejit.eager.tensor import Tensor, converted, wrap
from stagejit.func.lanes import Condition, PassThrough
from stagejit.ir.layout import Span, along
from stagejit.ir.types import Type
from stagejit.modes import errstate
from stagejit.ops.movement import concatenate, slice_
from stagejit.ops.shaping import filled
from stagejit.stages.loops.form import FLAG
from stagejit.stages.loops.running import row_of, stack_rows
from stagejit.tracing.control import (
    BRANCH,
    CHECKPOINT,
    Construct,
    MustPeelError,
    MustUnrollError,
    Step,
    apply_body,
    apply_branches,
    placeholders,
    scan_like,
)
from stagejit.tracing.draws import trial_sample

_ROWS_PER_PART = 16


def _rows(array: Var, reverse: bool) -> Iterator[Var]:
    """The gradient of a row is as large as the array that it was taken from. So a long one is split in stages."""
    length, order = operator.index(array.shape[0]), -1 if reverse else 1
    if length <= _ROWS_PER_PART or array.edge is None:
        yield from (row_of(record, array, index) for index in range(length)[::order])
        return
    size = -(-length // _ROWS_PER_PART)
    for start in range(0, length, size)[::order]:
        window = along(array.shape, 0, Span(start, min(size, length - start)))
        yield from _rows(record(slice_, array, window=window), reverse)


class _Rehearsal(PassThrough):
    """For a run of a body that only shows the types of its results, and so must draw no numbers."""

    def draw(self, draw: Draw) -> Tensor:
        return wrap(_zeros(Type(trial_sample(draw).dtype, draw.shape)))


def _zeros(type: Any, *leading: int) -> Var:
    return owned(filled(record, 0, Type(type.dtype, (*leading, *type.shape))))


def run_for_length(
    construct: Construct,
    step: Step,
    carries: Sequence[Var],
    arrays: Sequence[Var],
    length: Any,
    reverse: bool = False,
    checkpoint: bool = False,
) -> tuple[Sequence[Var], Sequence[Var]]:
    """The last carries and the stacks."""
    if is_tracing() and length > 1:
        try:
            like = scan_like(length=length, reverse=reverse, recomputes=checkpoint)
            results = construct.loop(step, carries, arrays, like)
            return results[: len(carries)], results[len(carries) :]
        except MustUnrollError:
            pass
        except MustPeelError:
            parts = []
            for span in [Span(length - 1, 1), Span(0, length - 1)] if reverse else [Span(0, 1), Span(1, length - 1)]:
                own = [record(slice_, x, window=along(x.shape, 0, span)) for x in arrays]
                carries, stacks = run_for_length(construct, step, carries, own, span.length, reverse, checkpoint)
                parts.append(stacks)
            pairs = ((converted(first, rest.dtype), rest) for first, rest in zip(*parts))
            return carries, [record(concatenate, *pair[:: -1 if reverse else 1], axis=0) for pair in pairs]
    if operator.index(length) == 0:  # only the body can tell the types of the empty stacks
        with errstate(all="ignore"), intercepting(_Rehearsal()):
            _, row = step(carries, [_zeros(Type(x.dtype, x.shape[1:])) for x in arrays])
        return carries, [_zeros(x, 0) for x in row]
    sources, rows = [_rows(x, reverse) for x in arrays], []
    for _ in range(length):
        carries, row = step(carries, list(map(next, sources)))
        rows.append(row)
    columns = zip(*rows[:: -1 if reverse else 1])
    return carries, [stack_rows(record, [converted(x, last.dtype) for x in each]) for each, last in zip(columns, row)]


def run_while_flagged(construct: Construct, step: Step, carries: Sequence[Var], checkpoint: bool) -> Sequence[Var]:
    """Applies `step` for as long as the first carry is true, and gives the last carries."""
    if is_tracing():
        try:
            return construct.loop(step, carries, (), scan_like(bound=FLAG, recomputes=checkpoint))
        except MustUnrollError:
            pass
        except MustPeelError:
            stepped = construct.once(lambda: step(carries, ())[0], BRANCH)
            kept = construct.once(lambda: [converted(x, y.dtype) for x, y in zip(carries, stepped.carries)], BRANCH)
            return run_while_flagged(construct, step, apply_branches(carries[0], stepped, kept), checkpoint)
    while (running := Condition(carries[0])).holds_for_any:
        if running.holds_for_all:
            carries = step(carries, ())[0]
        else:
            following = running.run(lambda safe: step(safe, ())[0], carries)
            carries = [running.select(new, converted(old, new.dtype)) for new, old in zip(following, carries)]
    return carries


def run_recomputed(construct: Construct, run: Callable[[], Sequence[Var]]) -> Sequence[Var]:
    """What `run()` gives, which a compiled derivative will compute again."""
    if is_tracing():
        with suppress(MustUnrollError):
            body = construct.once(run, CHECKPOINT)
            return apply_body(body, placeholders(body.carries), (), CHECKPOINT)
    return run()
