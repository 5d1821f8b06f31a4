"""Keeps NumPy's OpenBLAS on the calling thread, while our own threads each call it for a part of a product.

Its threads spin for tens of milliseconds after a product, and would take the cores from whatever we run next.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import numpy as np

# OpenBLAS has a fixed table of buffers, one for each call in progress, and prints a warning when that overflows. The
# table has at least 50 places, of which its own threads may hold half.
MOST_CALLERS = 24
_OWN_THREADS = 1  # what `openblas_get_parallel` gives for a build that has threads of its own, and not OpenMP's

# The setting is the whole process's, so the last of the products that are running puts it back.
_running, _usual_count = 0, 1


def _forget_other_threads() -> None:
    global _running
    _running = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


@cache
def thread_setting() -> tuple[Callable[[], int], Callable[[int], None]] | None:
    """The functions that get and set the number of threads, or None if NumPy has some other BLAS."""
    # They are looked up through NumPy's library, since SciPy has an OpenBLAS of its own.
    library = ctypes.PyDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
    for prefix, suffix in product(("scipy_", ""), ("64_", "")):
        names = [f"{prefix}openblas_{name}{suffix}" for name in ("get_parallel", "get_num_threads", "set_num_threads")]
        if all(hasattr(library, name) for name in names) and library[names[0]]() == _OWN_THREADS:
            return library[names[1]], library[names[2]]
    return None


def without_blas_threads(run: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Gives `run(*arrays)`. There must be a `thread_setting`.

    Python changes threads and raises `KeyboardInterrupt` only at calls and loops. So each group of plain statements
    here is one indivisible step, whereas taking a lock could itself be interrupted.
    """
    global _running, _usual_count
    get_count, set_count = thread_setting()  # type: ignore[misc]
    _running += 1
    try:
        if (count := get_count()) > 1:
            _usual_count = count
            set_count(1)
        return run(*arrays)
    finally:
        _running -= 1
        if not _running and _usual_count > 1:
            count, _usual_count = _usual_count, 1
            set_count(count)
