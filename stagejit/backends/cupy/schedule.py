"""Divides a stage's launches into fused kernels and launches that run by themselves."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from stagejit.backends.cupy.fused_kernel import Arguments, FusedKernel, side_by_side, tile_kernel
from stagejit.backends.cupy.regions import find_regions, is_small
from stagejit.backends.cupy.tiling import Card, in_one_block, in_tiles
from stagejit.fuse.loop_ir import Buffer, Launch, Product, product_as_loop
from stagejit.fuse.regions import Member

MOST_POINTERS = 400  # a kernel's parameters must fit in 4 KiB
_MOST_MEMBERS = 1024  # in one kernel, since the assembler takes more than linear time
_FEWEST_TILED = 3  # fewer launches than this are faster as separate kernels than as a tiled one
_FEWEST_IN_ONE_BLOCK = 2

Part = Launch | FusedKernel


def _uses(launches: Sequence[Launch]) -> Counter[Buffer]:
    return Counter(access.buffer for launch in launches for access in launch.operands)


def fused_parts(launches: Sequence[Launch], arguments: Arguments, card: Card) -> list[Part]:
    """Gives the fused kernels and the remaining launches, in the order in which they are to run."""
    launches = [
        product_as_loop(x) if isinstance(x, Product) and x.operands[0].buffer.dtype.kind != "f" else x for x in launches
    ]
    all_uses = _uses(launches)

    def fuse(members: Sequence[Member], rows: int) -> Iterator[Part]:
        own = [member.launch for member in members]
        if len(own) < (_FEWEST_IN_ONE_BLOCK if rows == 1 else _FEWEST_TILED):
            yield from own
            return
        if len(own) <= _MOST_MEMBERS:
            private = {
                buffer for buffer, count in _uses(own).items() if buffer.is_scratch and all_uses[buffer] == count
            }
            tiling = in_one_block(own, private, card) if rows == 1 else in_tiles(members, rows, private, card)
            kernels = [
                *([side_by_side("packed weights", tiling.before, arguments)] if tiling.before else []),
                tile_kernel(tiling, own, arguments),
                *([side_by_side("totals", tiling.after, arguments)] if tiling.after else []),
            ]
            if all(len(kernel.operands) <= MOST_POINTERS for kernel in kernels):
                yield from kernels
                return
        yield from fuse(members[: len(own) // 2], rows)
        yield from fuse(members[len(own) // 2 :], rows)

    parts: list[Part] = []
    for is_tiled, regions in groupby(find_regions(launches), lambda x: x.rows != 1 and len(x.members) >= _FEWEST_TILED):
        if is_tiled:
            parts += [part for region in regions for part in fuse(region.members, region.rows)]
            continue
        for are_small, group in groupby([launch for region in regions for launch, _ in region.members], is_small):
            run = list(group)
            parts += fuse([Member(launch, None) for launch in run], 1) if are_small else run
    return parts
