"""Large blocks of memory, kept for reuse so that a steady loop takes no page faults.

A block is free again when no array refers to it, which its reference count tells.
"""

import itertools
import mmap
import os
import sys
import threading

import numpy as np

SMALL_BYTES = 32 << 10  # below this, malloc keeps its pages
MOST_IDLE_BYTES = 256 << 20
_STALE_AFTER_TAKES = 4096

_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


def _size_class(nbytes: int) -> int:
    """At most an eighth larger, so that arrays of nearly the same size share blocks."""
    unit = max(mmap.PAGESIZE, 1 << max(0, nbytes.bit_length() - 4))
    return -(-nbytes // unit) * unit


class _Blocks:
    def __init__(self) -> None:
        self._blocks: dict[int, list[np.ndarray]] = {}
        self._last_taken: dict[int, int] = {}
        self._takes = itertools.count()
        self._shifts = itertools.cycle(range(0, 4096, 320))  # so that blocks don't all share cache sets
        self._unreferenced = self._references([np.empty(0)], 0)
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    @staticmethod
    def _references(blocks: list[np.ndarray], index: int) -> int:
        return sys.getrefcount(blocks[index])

    def take(self, nbytes: int) -> np.ndarray:
        """At least `nbytes` bytes that start on a cache line."""
        size = _size_class(nbytes)
        with self._lock:
            now = self._last_taken[size] = next(self._takes)
            blocks = self._blocks.setdefault(size, [])
            counts = list(map(sys.getrefcount, reversed(blocks)))
            if self._unreferenced in counts:
                block = blocks.pop(len(blocks) - 1 - counts.index(self._unreferenced))
            else:
                self._release_idle(now)
                block = self._allocate(size)
            self._blocks.setdefault(size, blocks).append(block)
            return block

    def _allocate(self, size: int) -> np.ndarray:
        try:
            pages = mmap.mmap(-1, size + 4096, **_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError(f"unable to allocate {size} bytes") from None
        return np.ndarray(size, np.uint8, pages, next(self._shifts))

    def _release_idle(self, now: int) -> None:
        kept = 0
        for size in sorted(self._blocks, key=self._last_taken.__getitem__, reverse=True):
            blocks, is_stale = self._blocks[size], now - self._last_taken[size] > _STALE_AFTER_TAKES
            for index in reversed(range(len(blocks))):
                if self._references(blocks, index) == self._unreferenced:
                    kept += size
                    if is_stale or kept > MOST_IDLE_BYTES:
                        del blocks[index]


_BLOCKS = _Blocks()
take = _BLOCKS.take

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_BLOCKS.renew_lock)


def aligned_bytes(nbytes: int) -> np.ndarray:
    """Memory outside the pool that starts on a cache line."""
    raw = np.empty(nbytes + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:nbytes]
