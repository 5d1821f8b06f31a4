"""Runs a scan from Python, one iteration at a time."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count, takewhile
from typing import Any

from stagejit.devices import to_host
from stagejit.ir.evaluation import evaluate, evaluate_graph
from stagejit.ir.layout import Span, along
from stagejit.ir.primitive import Apply
from stagejit.ops.arithmetic import add
from stagejit.ops.movement import concatenate, pad, slice_
from stagejit.ops.shaping import filled, reshape
from stagejit.stages.loops.form import COUNT, FLAG, Scan

_MOST_JOINED = 64  # a device compiles a kernel for each number of parts


def row_of(ap: Apply, array: Any, index: int) -> Any:
    return ap(reshape, ap(slice_, array, window=along(array.shape, 0, Span(index, 1))), shape=array.shape[1:])


def stack_rows(ap: Apply, rows: Sequence[Any]) -> Any:
    parts = [ap(reshape, row, shape=(1, *row.shape)) for row in rows]
    while len(parts) > 1:
        parts = [ap(concatenate, *parts[at : at + _MOST_JOINED], axis=0) for at in range(0, len(parts), _MOST_JOINED)]
    return parts[0]


def run_scan(
    scan: Scan,
    operands: Sequence[Any],
    run_body: Callable[[list[Any]], Sequence[Any]],
    ap: Apply = evaluate,
    as_array: Callable[[Any], Any] = to_host,
) -> tuple[Any, ...]:
    """The results. `as_array` gives the flag or the count as an ndarray."""
    carries, sliced, fixed = scan.split_operands(operands)
    _, summed, stacked = scan.split_results(scan.body.outputs)
    indices: Iterable[int]
    if scan.bound == FLAG:
        indices = takewhile(lambda _: as_array(carries[0]), count())
    else:
        iterations = int(as_array(operands[-1])) if scan.bound == COUNT else scan.length
        if iterations > scan.length:
            raise IndexError(f"a loop of {iterations} iterations has room for only {scan.length}")
        indices = range(iterations)[:: -1 if scan.reverse else 1]
    sums, rows = [filled(ap, 0, x) for x in summed], []
    for index in indices:
        outputs = run_body([*carries, *(row_of(ap, x, index) for x in sliced), *fixed])
        carries, terms, row = scan.split_results(outputs)
        sums = [ap(add, total, term) for total, term in zip(sums, terms)]
        rows += [row] if row else []

    stacks = []
    for position, type in enumerate(map(scan.stacked, stacked)):
        parts = [row[position] for row in rows][:: -1 if scan.reverse else 1]
        stack = stack_rows(ap, parts) if parts else filled(ap, 0, type)
        if stack.shape != type.shape:
            stack = ap(pad, stack, window=along(type.shape, 0, Span(0, len(parts))), shape=type.shape)
        stacks.append(stack)
    return (*carries, *sums, *stacks)


def evaluate_scan(*arrays: Any, **attrs: Any) -> tuple[Any, ...]:
    return run_scan(Scan(**attrs), arrays, lambda inputs: evaluate_graph(attrs["body"], inputs))
