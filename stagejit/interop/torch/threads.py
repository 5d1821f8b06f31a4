"""Runs our stages on PyTorch's own threads. It changes our thread pool, and none of PyTorch's settings.

The threads of both pools spin for a while after their work, so two separate pools would compete for the cores.
"""

import ctypes
from contextlib import suppress

import torch

from stagejit.backends.cpu.threads import MOST_THREADS, POOL


def share_threads() -> None:
    """Uses GCC's entry point, which every OpenMP runtime for Unix has. Where it is missing, we keep our own threads."""
    follow_thread_count()
    if "backend: OpenMP" in torch.__config__.parallel_info() and not POOL.is_forked:
        with suppress(OSError, AttributeError):
            # The entry point is looked up through PyTorch's library, since the process may hold other OpenMP runtimes.
            POOL.join_team(ctypes.CDLL(torch._C.__file__))


def follow_thread_count() -> None:
    """Uses as many threads as PyTorch does, unless the user has called `sj.set_num_threads`."""
    if POOL.chosen is None:
        POOL.size = min(torch.get_num_threads(), MOST_THREADS)
