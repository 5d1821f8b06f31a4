"""Runs our stages on PyTorch's own threads. Two pools that each spin after their work would fight over the cores."""

import ctypes
from contextlib import suppress

import torch

from stagejit.backends.cpu.threads import MOST_THREADS, POOL


def share_threads() -> None:
    """Every OpenMP runtime for Unix has GCC's entry point. Without one, our own pool goes on working."""
    follow_thread_count()
    if "backend: OpenMP" in torch.__config__.parallel_info() and not POOL.is_forked:
        with suppress(OSError, AttributeError):
            # Looked up through PyTorch's library, since the process may hold other runtimes.
            POOL.join_team(ctypes.CDLL(torch._C.__file__))


def follow_thread_count() -> None:
    if POOL.chosen is None:
        POOL.size = min(torch.get_num_threads(), MOST_THREADS)
