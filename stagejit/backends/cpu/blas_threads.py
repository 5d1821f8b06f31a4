"""Keeps NumPy's OpenBLAS on the calling thread, while our own threads each call it for a part of a product.

Its threads spin for tens of milliseconds after a product, and would take the cores from whatever we run next.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np

from stagejit.locks import Lock

_OWN_THREADS = 1  # what `openblas_get_parallel` gives for a build that has threads of its own, and not OpenMP's

_lock = Lock()  # the setting is the whole process's

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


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


def without_blas_threads(run: Callable[..., int], *arrays: np.ndarray) -> int:
    get_count, set_count = thread_setting()  # type: ignore[misc]
    with _lock:
        count = get_count()
        try:
            set_count(1)
            return run(*arrays)
        finally:
            set_count(count)
