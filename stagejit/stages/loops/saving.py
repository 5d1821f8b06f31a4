"""Which of a scan's values a gradient flows through, and which it stacks for its derivative."""

from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from stagejit.ir.graph import Constant, Graph, Value
from stagejit.ir.primitive import Attrs
from stagejit.ir.types import INT64
from stagejit.stages.activity import backward_path, downstream
from stagejit.stages.loops.form import COUNT_TYPE, FLAG, LENGTH, Scan, once_per_body
from stagejit.stages.passes import add_saved_results
from stagejit.stages.saving import choose_saved, values_read


class Activity(NamedTuple):
    inputs: tuple[bool, ...]  # for each input of the body, whether it requires grad in some iteration
    results: tuple[bool, ...]


@once_per_body
def activity(scan: Scan, needed: tuple[bool, ...]) -> Activity:
    """A carry that starts without a gradient may get one from a later iteration, so this is a fixed point."""
    body, inputs = scan.body, list(needed[: len(scan.body.inputs)])
    while True:
        active = downstream(body, compress(body.inputs, inputs))
        results = [x in active for x in body.outputs]
        carried = [given or made for given, made in zip(inputs[: scan.carries], results)]
        if carried == inputs[: scan.carries]:
            break
        inputs[: scan.carries] = carried
    if scan.bound != LENGTH:  # without any iteration, the first values are the results
        results[: scan.carries] = carried
    return Activity(tuple(inputs), tuple(results))


def active_results(needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, ...]:
    return activity(Scan(**attrs), needed).results


def _read_by_rules(scan: Scan, body: Graph, needed: tuple[bool, ...]) -> list[Value]:
    active = downstream(body, compress(body.inputs, activity(scan, needed).inputs))
    return values_read(backward_path(body, body.outputs, active)[0], active)


@once_per_body
def sources_read(scan: Scan, needed: tuple[bool, ...]) -> frozenset[Value]:
    """The inputs of the body and the rows of the stacks from which the derivative gets all that its rules read."""
    body, stacked = scan.body, set(scan.split_results(scan.body.outputs)[2])
    wanted = set(_read_by_rules(scan, body, needed))
    for node in reversed(body.nodes):
        if any(x in wanted and x not in stacked for x in node.outputs):
            wanted.update(node.operands)
    return frozenset(wanted & {*body.inputs, *stacked})


def counts_iterations(scan: Scan) -> bool:
    """Whether the last result of a loop with a flag is the number of its iterations."""
    last = scan.body.outputs[-1]
    return bool(scan.sums) and isinstance(last, Constant) and last.type == COUNT_TYPE and bool(last.array == 1)


def lacks_saved_results(scan: Scan, needed: tuple[bool, ...]) -> bool:
    """Whether the derivative would have to run the loop again."""
    if scan.bound == FLAG:
        return not counts_iterations(scan)
    stacked = scan.split_results(scan.body.outputs)[2]
    return any(x in sources_read(scan, needed) and x not in stacked for x in scan.body.inputs[: scan.carries])


def _invariants(scan: Scan, body: Graph) -> set[Value]:
    """The values that are the same in every iteration. The derivative computes them again, once, before its loop."""
    found = set(scan.split_operands(body.inputs)[2])
    for node in body.nodes if scan.repeats else ():
        if all(x in found or isinstance(x, Constant) for x in node.operands):
            found.update(node.outputs)
    return found


@once_per_body
def with_saved_results(scan: Scan, needed: tuple[bool, ...]) -> Scan:
    """The scan with further results for its derivative: stacks or, if it has a flag, the number of iterations."""
    body = scan.body
    if scan.bound == FLAG:
        if counts_iterations(scan):
            return scan
        return scan._replace(
            body=replace(body, outputs=(*body.outputs, Constant(np.ones((), INT64)))), sums=scan.sums + 1
        )
    body = add_saved_results(body, downstream(body, compress(body.inputs, activity(scan, needed).inputs)))
    carries, sliced, _ = scan.split_operands(body.inputs)
    stacked = scan.split_results(body.outputs)[2]
    if scan.recomputes:
        read = sources_read(scan._replace(body=body), needed)
        saved = [x for x in carries if x in read and x not in stacked]
    else:
        free = {*_invariants(scan, body), *sliced, *stacked}
        saved = choose_saved(body, _read_by_rules(scan, body, needed), free)
    return scan._replace(body=replace(body, outputs=(*body.outputs, *saved)) if saved else body)


def saving_attributes(needed: tuple[bool, ...], attrs: Attrs) -> tuple[dict[str, Any], int]:
    saving = with_saved_results(Scan(**attrs), needed)
    return saving.attrs, len(saving.body.outputs) - len(attrs["body"].outputs)
