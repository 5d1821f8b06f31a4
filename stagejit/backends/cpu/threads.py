"""The one pool of native threads, and how many of them may be used."""

import ctypes
import operator
import os
from functools import cache

import numpy as np

from stagejit.backends.cpu import jit
from stagejit.backends.cpu import pool_kernels as words
from stagejit.backends.cpu.cores import available_cores
from stagejit.locks import Lock
from stagejit.memory import aligned_bytes

MOST_THREADS = 256
_ROOMY_STACK_BYTES = 256 << 10


def _python_function(name: str, *arguments: type) -> "ctypes._FuncPointer":
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *arguments)(jit.python_api(name))


class _Pool:
    def __init__(self) -> None:
        self.table = jit.forever(aligned_bytes(8 * (words.SEATS + words.SEAT_WORDS * MOST_THREADS)).view(np.int64))
        self.chosen: int | None = None
        self.is_forked = False
        self._has_small_stacks = False
        self.reset()

    def reset_in_child(self) -> None:
        self.is_forked = True  # an OpenMP team doesn't survive a fork either, and waiting for it would hang
        self.reset()

    def reset(self) -> None:
        """Empties the pool, as is needed after a fork: the child inherits the table, but none of the workers."""
        self.table[:] = 0
        self._lock = Lock()
        self.size = self.chosen or min(available_cores(), MOST_THREADS)
        self.workers = 0

    @property
    def is_in_team(self) -> bool:
        return bool(self.table[words.RUN_IN_TEAM])

    def has_small_stacks(self) -> bool:
        """Whether `threading.stack_size` has been seen to ask for small stacks, which the workers then get too."""
        size = _python_function("PyThread_get_stacksize")()  # `threading.stack_size()` would also reset it
        self._has_small_stacks |= 0 < size < _ROOMY_STACK_BYTES
        return self._has_small_stacks

    def join_team(self, runtime: ctypes.CDLL) -> None:
        """From now on, tasks run on the threads of this OpenMP runtime. Ours go to sleep, and no more are started."""
        functions = runtime.omp_get_thread_num, runtime.omp_get_num_threads, runtime.GOMP_parallel
        addresses = [
            jit.load(words.team_member_function()),
            *(ctypes.cast(x, ctypes.c_void_p).value for x in functions),
        ]
        with self._lock:
            for index, address in enumerate(addresses, words.TEAM_MEMBER):  # writing the last one enables the team
                self.table[index] = address or 0
            self.workers = MOST_THREADS

    def start_workers(self, count: int) -> None:
        _, work = entry_points()
        self.has_small_stacks()  # so that it remembers, if the setting changes back while these workers live on
        with self._lock:
            self.table[words.ACQUIRE] = jit.python_api("PyThread_acquire_lock")
            self.table[words.RELEASE] = jit.python_api("PyThread_release_lock")
            start = _python_function("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
            while self.workers < count:
                seat = self.table[words.SEATS + words.SEAT_WORDS * self.workers :]
                lock = _python_function("PyThread_allocate_lock")()
                _python_function("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 1)
                seat[words.LOCK], seat[words.POOL] = lock, self.table.ctypes.data
                # The worker is counted before it starts, so that an interrupt can't lead to two workers sharing one
                # record.
                self.table[words.WORKERS] = self.workers = self.workers + 1
                start(work, seat.ctypes.data)  # if this fails, the calling thread runs the worker's parts


@cache
def entry_points() -> list[int]:
    """The addresses of the caller's code and of the worker's."""
    return jit.load_forever([words.caller_function(), words.worker_function()])


POOL = _Pool()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset_in_child)


def set_num_threads(count: int) -> None:
    """Sets how many threads stages and large eager operations use. For a given count, results repeat bit for bit."""
    if not 1 <= operator.index(count) <= MOST_THREADS:
        raise ValueError(f"the number of threads must be between 1 and {MOST_THREADS}, not {count}")
    POOL.chosen = POOL.size = int(count)


def get_num_threads() -> int:
    """By default, the cores that the affinity mask, a CPU quota and `OMP_NUM_THREADS` all allow."""
    return POOL.size
