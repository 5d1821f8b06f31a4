"""Sums over a region's rows. Each part (a thread, or a GPU's block) adds into a copy of its own."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stagejit.fuse.buffers import padded
from stagejit.fuse.loop_ir import Access, Buffer, Loop, Store, fill_loop, identity
from stagejit.fuse.regions import Member, Write, write_kind
from stagejit.ir.scalar import Instruction
from stagejit.ir.sizes import most
from stagejit.ir.types import FLOAT64


class Accumulated(NamedTuple):
    members: list[Member]  # as before, but with their sums pointed at the accumulators
    buffers: list[Buffer]  # the accumulators, each of which holds one equal piece for every part
    fills: list[Loop]  # each part runs these on its own pieces before its first tile
    totals: list[Loop]  # these combine the pieces after the region


def accumulate_by_part(
    members: Sequence[Member], parts: int, scatters: bool = True, copies: Callable[[Member], int] = lambda _: 1
) -> Accumulated:
    """Without `scatters`, those are left to write to their targets. A part keeps `copies` of a member's sums."""
    accumulators: dict[tuple[Buffer, np.dtype], Buffer] = {}
    writers: dict[Buffer, list[Member]] = defaultdict(list)
    for member in members:
        for buffer in member.launch.written:
            writers[buffer].append(member)
    redirected, fills, totals = [], [], []
    for member in members:
        launch, axis = member
        operands, stores = list(launch.operands), list(launch.stores)
        for position, store in enumerate(stores):
            access = operands[store.operand]
            if write_kind(launch, store, axis or 0) is not Write.PARTIAL or (access.indirect and not scatters):
                continue
            whole, combine = access.buffer, str(store.combine)
            widens = isinstance(launch, Loop) and not access.indirect and whole.dtype.kind == "f" and combine == "add"
            dtype = FLOAT64 if widens else whole.dtype
            if (whole, dtype) not in accumulators:
                # The products of one sum share its accumulator, which needs room for the one with the most copies.
                count = max(copies(each) for each in writers[whole])
                piece = padded(count * most(whole.size) * dtype.itemsize) // dtype.itemsize
                pieces = accumulators[whole, dtype] = Buffer(dtype, parts * piece)
                fills.append(fill_loop((count * whole.size,), Access(pieces, (1,)), identity(combine, dtype)))
                totals.append(_total(whole, pieces, parts, count, store))
            operands[store.operand] = access._replace(buffer=accumulators[whole, dtype])
            stores[position] = store._replace(accumulates=True)
        redirected.append(Member(replace(launch, operands=tuple(operands), stores=tuple(stores)), axis))
    return Accumulated(redirected, list(accumulators.values()), fills, totals)


def _total(whole: Buffer, pieces: Buffer, parts: int, copies: int, store: Store) -> Loop:
    rank = 2 if copies == 1 else 3
    operands = Access(whole, (1, 0, 0)[:rank]), Access(pieces, (1, pieces.size // parts, whole.size)[:rank])
    body, stores = (Instruction("load", pieces.dtype, (), 1),), (Store(0, 0, store.combine, store.accumulates),)
    return Loop((whole.size, parts, copies)[:rank], operands, stores, tuple(range(1, rank)), body)
