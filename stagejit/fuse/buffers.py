"""Lays buffers out in one arena, reusing the space of those that are no longer needed."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)

ALIGNMENT = 64


def padded(nbytes: int) -> int:
    """Whole cache lines, but no multiple of 2 KiB: such neighbours would share cache sets."""
    aligned = -(-nbytes // ALIGNMENT) * ALIGNMENT
    return aligned + 3 * ALIGNMENT * (aligned % 2048 == 0)


def plan_arena(steps: Sequence[Sequence[_Key]], sizes: Mapping[_Key, int]) -> tuple[dict[_Key, int], int]:
    """Offsets for the keys of `sizes`, and the arena's size. Each step lists the keys that it uses."""
    last_use = {key: time for time, keys in enumerate(steps) for key in keys}
    offsets: dict[_Key, int] = {}
    blocks: dict[_Key, int] = {}
    free: dict[int, list[int]] = defaultdict(list)  # by size; the last one freed is the warmest
    end = 0
    for time, keys in enumerate(steps):
        used = [key for key in dict.fromkeys(keys) if key in sizes]
        for key in used:
            if key not in offsets:
                size = sizes[key]
                if not free[size]:
                    size = min(
                        (each for each, spare in free.items() if spare and size < each <= 4 * size), default=size
                    )
                if free[size]:
                    offsets[key] = free[size].pop()
                else:
                    offsets[key], end = end, end + size
                blocks[key] = size
        for key in used:
            if last_use[key] == time:
                free[blocks[key]].append(offsets[key])
    return offsets, end
