"""Large blocks of memory, kept for reuse so that a steady loop takes no page faults.

A block is free again when no array refers to it, which its reference count tells.
"""

import itertools
import math
import mmap
import os
import sys
import threading
from contextlib import suppress
from operator import indexOf

import numpy as np

from stagejit.locks import Lock

SMALL_BYTES = 32 << 10  # smaller blocks aren't pooled, since malloc reuses their pages anyway
HUGE_BYTES = 1 << 20  # a block of this size or more is placed in huge pages
MOST_POOLED_BYTES = 512 << 20  # counts both used and free blocks; beyond it, blocks are allocated and freed as usual
_STALE_AFTER_TAKES = 4096
_HUGE_PAGE = 2 << 20

_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


def aligned_bytes(nbytes: int) -> np.ndarray:
    """Memory outside the pool that starts on a cache line."""
    raw = np.empty(nbytes + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:nbytes]


class ThreadArena(threading.local):
    """Each thread's scratch memory for small stages. One block is enough, since a native stage calls no Python code."""

    def __init__(self, nbytes: int) -> None:
        self.block = aligned_bytes(nbytes)


def _size_class(nbytes: int) -> int:
    """Rounds a size up by at most an eighth, so that arrays of nearly the same size share blocks."""
    unit = max(mmap.PAGESIZE, 1 << max(0, nbytes.bit_length() - 4))
    return -(-nbytes // unit) * unit


def _pages(size: int, shift: int) -> tuple[mmap.mmap, int]:
    """Maps memory for a block, and gives the mapping and the block's offset in it.

    A large block asks for huge pages, which need fewer TLB entries and spread evenly over the caches.
    """
    if size < HUGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return mmap.mmap(-1, size + shift, **_PRIVATE), shift
    pages = mmap.mmap(-1, (-(-(size + shift) // _HUGE_PAGE) + 1) * _HUGE_PAGE, **_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages, -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE + shift


def _references(blocks: list[np.ndarray]) -> list[int]:
    return list(map(sys.getrefcount, blocks))


(_UNREFERENCED,) = _references([np.empty(0)])


class _Blocks:
    def __init__(self) -> None:
        # The blocks of each size. The one taken last comes first, since it is the most likely to be in cache.
        self._blocks: dict[int, list[np.ndarray]] = {}
        self._last_taken: dict[int, int] = {}
        self._takes = itertools.count()
        self._shifts = itertools.cycle(range(0, 4096, 320))  # so that blocks don't all share cache sets
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = Lock()

    def take(self, nbytes: int) -> np.ndarray:
        """At least `nbytes` bytes that start on a cache line."""
        size = _size_class(nbytes)
        with self._lock:
            now = self._last_taken[size] = next(self._takes)
            blocks = self._blocks.setdefault(size, [])
            try:
                block = blocks.pop(indexOf(map(sys.getrefcount, blocks), _UNREFERENCED))
            except ValueError:
                try:
                    if not self._make_room(size, now):
                        return aligned_bytes(nbytes)
                    block = np.ndarray(size, np.uint8, *_pages(size, next(self._shifts)))
                except (OSError, MemoryError):
                    # Releasing the pool's free blocks may leave enough memory. If it doesn't, NumPy raises
                    # `MemoryError`.
                    self._make_room(MOST_POOLED_BYTES, now)
                    return aligned_bytes(nbytes)
            blocks.insert(0, block)
            return block

    def _make_room(self, wanted: int, now: int) -> bool:
        """Releases free blocks, and gives whether `wanted` bytes now fit in the pool.

        It releases those of sizes that haven't been asked for lately, and then others for as long as the pool is full.
        """
        # Counted afresh, since an interrupt could fall between a change and the update of a running total.
        pooled = sum(size * len(blocks) for size, blocks in self._blocks.items())
        for size in sorted(self._blocks, key=self._last_taken.__getitem__):
            if pooled + wanted <= MOST_POOLED_BYTES and now - self._last_taken[size] < _STALE_AFTER_TAKES:
                break
            blocks = self._blocks[size]
            in_use = [count != _UNREFERENCED for count in _references(blocks)]
            pooled -= size * in_use.count(False)
            blocks[:] = itertools.compress(blocks, in_use)
        return pooled + wanted <= MOST_POOLED_BYTES


_BLOCKS = _Blocks()
take = _BLOCKS.take

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_BLOCKS.renew_lock)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but from the pool if it is large."""
    nbytes = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if nbytes < SMALL_BYTES else np.ndarray(shape, dtype, take(nbytes))
