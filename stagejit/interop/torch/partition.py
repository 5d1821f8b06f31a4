"""Divides the captured nodes into segments, which are compiled, and the nodes that PyTorch runs between them.

A tensor is *visible* if the user or one of PyTorch's operators gets hold of it. PyTorch's engine can take a gradient
by a tensor, or call its hooks, only if the gradient passes along an edge of the engine's own graph. So where a visible
tensor that requires grad goes on to feed other nodes, the segment ends, and those nodes start the next one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import torch

from stagejit.interop.torch.operators import DRAWS
from stagejit.interop.torch.records import CPU, CapturedNode, Ref, refs_in


def visible_refs(nodes: Sequence[CapturedNode]) -> set[Ref]:
    """The operands of all nodes that aren't compiled, including the node that returns the graph's results."""
    return {ref for each in nodes if each.reason is not None for ref in each.operands}


def partition(nodes: Sequence[CapturedNode]) -> Iterator[CapturedNode | list[CapturedNode]]:
    """Yields, in the order that they run, each node that PyTorch runs and each segment as a list of nodes."""
    # Dynamo passes a float that changes as a tensor, and calls `item` on it where it is first used. That call would
    # split a segment, so it is moved to the start.
    early = [each for each in nodes if each.node.op == "placeholder" or _unwraps_float(each)]
    yield from early
    rest, visible = [each for each in nodes if each not in set(early)], visible_refs(nodes)
    while rest:
        run = list(takewhile(lambda each: each.reason is None, rest))
        segment = _before_outside_write(_on_one_device(run))
        if not segment:
            if run:
                rest[0].reason = "it writes to a tensor from outside the compiled part"
            yield rest.pop(0)
            continue
        if (end := _first_feeding(segment, visible)) is not None:
            segment = segment[:end] + _readers_of_views(segment[:end], rest[end:], len(segment) - end, visible)
        yield segment
        taken = set(segment)
        rest = [each for each in rest if each not in taken]


def _unwraps_float(each: CapturedNode) -> bool:
    sources = each.node.all_input_nodes
    return each.name == "item" and getattr(sources[0].meta.get("grapharg"), "pass_arg_as_tensor", False)


def _allocated(nodes: Sequence[CapturedNode]) -> set[int]:
    """The storages that these nodes allocate."""
    outside: set[int] = set()
    inside: set[int] = set()
    for each in nodes:
        outside |= {ref.storage for ref in each.operands} - inside
        inside |= {ref.storage for call in each.calls for ref in refs_in(call.result)} - outside
    return inside


def device_of(segment: Sequence[CapturedNode]) -> torch.device:
    return next((each.device for each in segment if each.device is not None), CPU)


def _on_one_device(run: list[CapturedNode]) -> list[CapturedNode]:
    device = device_of(run)
    return list(takewhile(lambda each: each.device in (None, device), run))


def _before_outside_write(run: list[CapturedNode]) -> list[CapturedNode]:
    """The nodes before the first that writes to memory which the run didn't allocate."""
    own = _allocated(run)
    return list(takewhile(lambda each: each.writes <= own, run))


def _first_feeding(segment: list[CapturedNode], visible: Collection[Ref]) -> int | None:
    """Where the segment must end, as a count of nodes, or None if it needn't.

    That is after the last write to the first visible tensor that requires grad and that a later node reads.
    """
    made: dict[Ref, int] = {}
    last_write: dict[int, int] = {}
    last_read: dict[int, int] = {}
    active = set()
    for position, each in enumerate(segment):
        if each.calls and each.grad_enabled:
            made |= {ref: position for ref in each.results if ref in visible and ref not in each.operands}
            last_write |= dict.fromkeys(each.writes, position)
            last_read |= {ref.storage: position for ref in each.operands}
            active |= {ref.storage for ref, flag in (*each.operands.items(), *each.results.items()) if flag}
    finished = {ref: max(at, last_write.get(ref.storage, 0)) for ref, at in made.items() if ref.storage in active}
    return min((at + 1 for ref, at in finished.items() if last_read.get(ref.storage, 0) > at), default=None)


def _readers_of_views(
    segment: list[CapturedNode], later: list[CapturedNode], count: int, visible: Collection[Ref]
) -> list[CapturedNode]:
    """Those of the next `count` nodes that read only views of the segment's temporaries, as an LSTM's last gate does.

    They join the segment. If they were left to the next one, this one would have to return the whole base of the views.
    """
    private = _allocated(segment) - {ref.storage for ref in visible} - {x for each in later for x in each.writes}
    own = {each.node for each in segment}
    return [
        each
        for each in later[:count]
        if each.operands
        and own.issuperset(each.node.all_input_nodes)
        and all(ref.view_of and ref.storage in private for ref in each.operands)
        and not any(ref in visible for ref in each.results)
        and not any(call.op in DRAWS for call in each.calls)  # draws must keep their order
    ]


def independent_groups(segment: Sequence[CapturedNode], outputs: Sequence[Ref]) -> list[tuple[list[Ref], set[int]]]:
    """Divides the outputs into groups, each with the storages that eager code saves for it. Each becomes one stage.

    A backward pass frees all that a stage saved. Eager code can differentiate two outputs one after the other, without
    `retain_graph`, unless both depend on a node that saves something. So only such outputs may share a stage.
    """
    savers: dict[int, int] = {}  # for each storage, a bit set of the nodes in its history that save something
    for position, each in enumerate(segment):
        bits = bool(each.saves) << position
        for ref, requires_grad in each.operands.items():
            bits |= savers.get(ref.storage, 0) if requires_grad else 0
        for storage in each.writes | {ref.storage for ref, requires_grad in each.results.items() if requires_grad}:
            savers[storage] = savers.get(storage, 0) | bits
    groups: dict[int, list[Ref]] = {}
    for ref in outputs:
        bits, members = savers.get(ref.storage, 0), [ref]
        for other in [other for other in groups if other & bits or other == bits]:
            bits, members = bits | other, groups.pop(other) + members
        groups[bits] = members
    if 0 in groups and len(groups) > 1:  # an output that has no gradient can join any group
        active = {ref.storage for each in segment for ref, flag in each.results.items() if flag}
        active |= {storage for each in segment for storage in each.writes if any(each.operands.values())}
        joined = next(members for bits, members in groups.items() if bits)
        joined += [ref for ref in groups[0] if ref.storage not in active]
        groups[0] = [ref for ref in groups[0] if ref.storage in active]
    return [
        (members, {storage for at, each in enumerate(segment) if bits >> at & 1 for storage in each.saves})
        for bits, members in groups.items()
        if members
    ]
