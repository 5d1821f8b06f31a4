"""The passes over the scans of a lowered graph. They preserve values only."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value
from stagejit.ir.primitive import Family
from stagejit.stages.loops.counted_call import counted_call
from stagejit.stages.loops.form import FLAG, Draft, Feed, Scan, once_per_body
from stagejit.stages.loops.invariants import apply_with_invariants_outside
from stagejit.stages.loops.primitive import scan as scan_primitive


def has_control_flow(graph: Graph) -> bool:
    return any(node.family is Family.CONTROL for node in graph.nodes)


def with_bodies(graph: Graph, transform: Callable[..., Graph], *arguments: Any) -> Graph:
    """Applies `transform(body, *arguments)` to each body of the graph's own nodes, and once to one that they share."""

    def transformed(body: Graph) -> Graph:
        if (transform, arguments) not in body.memo:
            body.memo[transform, arguments] = transform(body, *arguments)
        return body.memo[transform, arguments]

    nodes = [
        x._replace(attrs={**x.attrs, "body": transformed(x.attrs["body"])}) if x.family is Family.CONTROL else x
        for x in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))


class _Pruned(NamedTuple):
    scan: Scan
    operands: Sequence[Any]  # each is the position of an original operand
    results: Sequence[bool]  # which of the original ones it still has


@once_per_body
def _pruned(scan: Scan, used: tuple[bool, ...]) -> _Pruned:
    """A carry that nothing outside uses stays if a later iteration reads it."""
    body, kept = scan.body, [used[0] or scan.bound == FLAG, *used[1:]]
    while True:
        live = prune_scans(replace(body, outputs=tuple(compress(body.outputs, kept))))
        read = {*live.outputs, *(x for node in live.nodes for x in node.operands)}
        needed = [flag or (scan.repeats and x in read) for flag, x in zip(kept, body.inputs[: scan.carries])]
        if needed == kept[: scan.carries]:
            break
        kept[: scan.carries] = needed
    draft = Draft.of(scan, range(len(body.inputs) + 1))
    carried, summed, stacked = scan.split_results(kept)
    draft.fixed += [Feed(x.operand, x.input) for x, flag in zip(draft.carries, carried) if not flag]
    draft.carries = list(compress(draft.carries, carried))
    draft.sums, draft.stacks = list(compress(draft.sums, summed)), list(compress(draft.stacks, stacked))
    return _Pruned(*draft.finish(live.nodes, scan, simplifies=False), kept)


def _without_unused_results(node: Node, used: tuple[bool, ...]) -> Node:
    if node.primitive is counted_call:
        body = node.attrs["body"]
        body = prune_scans(replace(body, outputs=tuple(compress(body.outputs, used))))
        return node._replace(attrs={"body": body}, outputs=tuple(compress(node.outputs, used)))
    scan, sources, kept = _pruned(Scan(**node.attrs), used)
    operands = tuple(Constant(x) if isinstance(x, np.ndarray) else node.operands[x] for x in sources)
    return node._replace(operands=operands, attrs=scan.attrs, outputs=tuple(compress(node.outputs, kept)))


def prune_scans(graph: Graph) -> Graph:
    """Removes dead code, within the bodies too, along with the results and the operands that only it concerns."""
    live, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if True in (used := tuple(x in live for x in node.outputs)):
            # A body isn't lowered yet, and so may hold control nodes that are no loops, such as `implicit`.
            is_loop = node.family is Family.CONTROL and not node.primitive.lowering
            nodes.append(_without_unused_results(node, used) if is_loop else node)
            live.update(nodes[-1].operands)
    return replace(graph, nodes=tuple(reversed(nodes)))


class _Tidied(NamedTuple):
    scan: Scan
    operands: Sequence[Any]
    results: Sequence[int]  # for each original result, a position among the new results followed by the operands


@once_per_body
def _tidied(scan: Scan, firsts: tuple[int, ...]) -> _Tidied:
    """`firsts` has, for each operand, the first position of the same value."""
    old, builder, draft = (
        Draft.of(scan, range(len(firsts))),
        GraphBuilder(scan.body.stage),
        Draft(count=len(firsts) - 1),
    )
    is_constant = [x.output is x.input and not (at == 0 and scan.bound == FLAG) for at, x in enumerate(old.carries)]
    inputs = {x.input: x.input for x in old.carries}
    for feeds, kept in ((old.sliced, draft.sliced), (old.fixed, draft.fixed)):
        seen: dict[int, Value] = {}
        for feed in feeds:
            inputs[feed.input] = seen.setdefault(firsts[feed.operand], feed.input)
            kept.append(feed)
    draft.fixed += [Feed(x.operand, x.input) for x in compress(old.carries, is_constant)]
    following, draft.sums, stacks = map(
        list, scan.split_results(builder.inline(scan.body, map(inputs.__getitem__, scan.body.inputs)))
    )
    draft.carries = [x._replace(output=y) for x, y, flag in zip(old.carries, following, is_constant) if not flag]
    rows = {feed.input: feed.operand for feed in draft.sliced}
    draft.stacks = [x for x in dict.fromkeys(stacks) if x not in rows]

    count = len(draft.carries) + len(draft.sums) + len(draft.stacks)
    new = iter(range(count))
    results = [count + x.operand if flag else next(new) for x, flag in zip(old.carries, is_constant)]
    results += [next(new) for _ in draft.sums]
    places = dict(zip(draft.stacks, new)) | {x: count + position for x, position in rows.items()}
    return _Tidied(*draft.finish(builder.nodes, scan, simplifies=False), [*results, *map(places.__getitem__, stacks)])


def tidy_scans(graph: Graph) -> Graph:
    """Takes out of each scan what it needn't do: repeat invariant work, pass a value on, or take or stack one twice."""
    builder = GraphBuilder(graph.stage, graph.inputs)

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.primitive is not scan_primitive:
            return builder.keep(node, operands)
        builder.origin, firsts = node.origin, {x: at for at, x in reversed(list(enumerate(operands)))}
        scan, sources, results = _tidied(Scan(**node.attrs), tuple(map(firsts.__getitem__, operands)))
        taken = [Constant(x) if isinstance(x, np.ndarray) else operands[x] for x in sources]
        known = [*(apply_with_invariants_outside(builder, scan, taken) if scan.body.outputs else ()), *operands]
        return [known[position] for position in results]

    return builder.finish(builder.inline(graph, graph.inputs, step))
