"""Divides the captured nodes into segments, which are compiled, and the nodes that PyTorch runs between them.

PyTorch's engine finds a gradient *by* a tensor, or calls its hooks, only on edges of its own graph. So a segment
ends where a tensor that others can see goes on to feed another.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import torch

from stagejit.interop.torch.records import CPU, Captured, Ref, refs_in


def visible_refs(nodes: Sequence[Captured]) -> set[Ref]:
    """What the user or an operator of PyTorch's gets hold of."""
    return {ref for each in nodes if each.reason is not None for ref in each.operands}


def partition(nodes: Sequence[Captured]) -> Iterator[Captured | list[Captured]]:
    # Dynamo passes a changing float as a tensor, and reads it where it is first used.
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


def _unwraps_float(each: Captured) -> bool:
    sources = each.node.all_input_nodes
    return each.name == "item" and getattr(sources[0].meta.get("grapharg"), "pass_arg_as_tensor", False)


def _allocated(nodes: Sequence[Captured]) -> set[int]:
    """The storages that begin in these nodes."""
    outside: set[int] = set()
    inside: set[int] = set()
    for each in nodes:
        outside |= {ref.storage for ref in each.operands} - inside
        inside |= {ref.storage for call in each.calls for ref in refs_in(call.result)} - outside
    return inside


def device_of(segment: Sequence[Captured]) -> torch.device:
    return next((each.device for each in segment if each.device is not None), CPU)


def _on_one_device(run: list[Captured]) -> list[Captured]:
    device = device_of(run)
    return list(takewhile(lambda each: each.device in (None, device), run))


def _before_outside_write(run: list[Captured]) -> list[Captured]:
    own = _allocated(run)
    return list(takewhile(lambda each: each.writes <= own, run))


def _first_feeding(segment: list[Captured], visible: Collection[Ref]) -> int | None:
    """How many nodes it takes to finish the first visible tensor that requires grad and is then read."""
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
    segment: list[Captured], later: list[Captured], count: int, visible: Collection[Ref]
) -> list[Captured]:
    """Those of the next `count` nodes that read only the segment's private views, such as an LSTM's last gate.

    Left behind, they would make it give out the whole of the views' base.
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
    ]


def independent_groups(segment: Sequence[Captured], outputs: Sequence[Ref]) -> list[tuple[list[Ref], set[int]]]:
    """The outputs of each closure, with the storages that eager code saves for them.

    A backward pass frees a whole closure, so outputs share one only if they share something that eager code frees.
    """
    savers: dict[int, int] = {}  # for each storage, a bit for each node before it that saves something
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
    if 0 in groups and len(groups) > 1:  # what has no gradient may go anywhere
        active = {ref.storage for each in segment for ref, flag in each.results.items() if flag}
        active |= {storage for each in segment for storage in each.writes if any(each.operands.values())}
        host = next(members for bits, members in groups.items() if bits)
        host += [ref for ref in groups[0] if ref.storage not in active]
        groups[0] = [ref for ref in groups[0] if ref.storage in active]
    return [
        (members, {storage for at, each in enumerate(segment) if bits >> at & 1 for storage in each.saves})
        for bits, members in groups.items()
        if members
    ]
