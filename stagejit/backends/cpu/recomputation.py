"""Lets a region repeat work of an earlier one over the same rows, where that is faster than fetching the results.

A sum over all rows, such as a scatter, ends a region. Whatever the next region reads of it is then written out whole
and read back, from beyond the core's cache. A value that each region computes for itself stays within a tile.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from stagejit.backends.cpu.regions import cycles
from stagejit.backends.cpu.target import Target, core_cache_bytes
from stagejit.fuse.loop_ir import Buffer, Launch, Loop, with_stores
from stagejit.fuse.regions import Member, Region, kept_within_tiles
from stagejit.ir.cuts import minimum_cut
from stagejit.ir.sizes import estimate

_CYCLES_PER_BYTE = 0.1  # of a read or a write that misses the core's cache
_MOST_CUTS = 8  # for one region. Each goes through all of its launches, so without a limit planning is quadratic.


def recompute_across_regions(regions: list[Region], threads: int, target: Target) -> None:
    """Changes the regions' members."""
    tiled = [region for region in regions if region.rows != 1]
    if len({region.rows for region in tiled}) == len(tiled):
        return
    users: dict[Buffer, set[Region]] = defaultdict(set)

    def note_uses(region: Region) -> None:
        for launch, _ in region.members:
            for access in launch.operands:
                users[access.buffer].add(region)

    for region in regions:
        note_uses(region)
    cuts: Counter[Region] = Counter()
    for early in tiled:
        written = {buffer for launch, _ in early.members for buffer in launch.written if buffer.is_scratch}
        passed_to: dict[Region, list[Buffer]] = defaultdict(list)
        for buffer in written:
            for late in users[buffer] - {early}:
                passed_to[late].append(buffer)
        for late in sorted((x for x in passed_to if x.rows == early.rows), key=lambda region: region.phase):
            shared = {buffer for buffer in passed_to[late] if users[buffer] == {early, late}}
            is_large = sum(estimate(buffer.nbytes) for buffer in shared) > threads * core_cache_bytes()
            if is_large and max(cuts[early], cuts[late]) < _MOST_CUTS:
                _recompute(early, late, shared, {buffer for buffer in written if users[buffer] == {early}}, target)
                note_uses(late)
                cuts.update([early, late])


def _read(launch: Launch) -> list[Buffer]:
    written = launch.written
    return [access.buffer for access in launch.operands if access.buffer not in written]


def _recompute(early: Region, late: Region, shared: set[Buffer], private: set[Buffer], target: Target) -> None:
    """Only these two regions use the `shared` buffers, and only the early one uses the `private` ones."""
    writers: dict[Buffer, list[Launch]] = defaultdict(list)
    for launch, _ in early.members:
        for buffer in launch.written:
            writers[buffer].append(launch)
    candidates = (shared | private).difference(*(launch.written for launch, _ in late.members))
    in_tiles = dict.fromkeys(kept_within_tiles([*early.members, *late.members], candidates))
    # Products are never repeated, not even those that run as loops: fetching their results is about as fast.
    repeatable = {x for x in in_tiles if writers[x] and all(type(y) is Loop for y in writers[x])}
    wanted = [x for x in in_tiles if x in repeatable and x in shared]

    # The cut separates what is wanted from the end. A buffer that it crosses is fetched, and a launch is repeated.
    edges: dict[tuple[object, object], float | None] = {("start", buffer): None for buffer in wanted}
    for launch, _ in early.members:
        edges[launch, "end"] = cycles(launch, target)
        for buffer in launch.written & repeatable:
            edges[buffer, launch] = 2 * _CYCLES_PER_BYTE * estimate(buffer.nbytes)
        for buffer in _read(launch):
            edges[launch, buffer] = None
            if buffer not in repeatable:
                edges[buffer, "end"] = _CYCLES_PER_BYTE * estimate(buffer.nbytes)
    near = minimum_cut(edges, "start", "end")
    copies = {x: replace(x) for x in repeatable if x in near and all(launch in near for launch in writers[x])}

    def with_copies(member: Member) -> Member:
        operands = tuple(x._replace(buffer=copies.get(x.buffer, x.buffer)) for x in member.launch.operands)
        return member._replace(launch=replace(member.launch, operands=operands))

    # The late region gets the stores into the copied buffers. Then each region drops what it no longer needs.
    repeated = _without_unread(early.members, writers.keys() - copies.keys(), keeps_read=False)
    late.members = _without_unread(list(map(with_copies, [*repeated, *late.members])), {*copies.values()})
    still_read = {buffer for launch, _ in late.members for buffer in _read(launch)}
    early.members = _without_unread(early.members, {*copies, *(private & repeatable)} - still_read)


def _without_unread(members: list[Member], optional: set[Buffer], keeps_read: bool = True) -> list[Member]:
    """Drops the stores into the `optional` buffers. With `keeps_read`, those that a later member reads stay."""
    kept, read = [], set[Buffer]()
    for launch, axis in reversed(members):
        buffers = [launch.operands[store.operand].buffer for store in launch.stores]
        stores = [store for store, x in zip(launch.stores, buffers) if x not in optional or x in read]
        if stores:
            if isinstance(launch, Loop) and len(stores) < len(launch.stores):
                launch = with_stores(launch, stores)
            kept.append(Member(launch, axis))
            read.update(_read(launch) if keeps_read else ())
    return kept[::-1]
