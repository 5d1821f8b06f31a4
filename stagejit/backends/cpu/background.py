"""Runs native code on a thread of its own, so that Ctrl-C ends the wait for it.

Python handles signals only in the main thread, and only between bytecodes. So the main thread waits while
another one is inside LLVM, LAPACK or a long kernel. That thread holds everything that the code reads and
writes, so it is safe to leave behind.
"""

import _thread
import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

_POLL_SECONDS = 0.05  # on Windows, a signal doesn't end a wait for a lock
_GRACE_SECONDS = 0.2  # how long to wait for cancelled work, so that it doesn't slow the next call
_EXIT_POLLS, _EXIT_POLL_SECONDS = 1000, 2e-5


class _BackgroundCall(Generic[_T]):
    result: _T
    thread_id: int

    def __init__(self, work: Callable[[], _T]) -> None:
        self._work, self._finished = work, threading.Lock()
        self._finished.acquire()
        self.errors: list[BaseException] = []

    def start(self) -> bool:
        """Starts the thread, and gives whether that worked. Unlike `threading.Thread.start`, Ctrl-C can't split it."""
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # the system has no thread to spare, or Python is shutting down
            return False
        return True

    def _run(self) -> None:
        _running.add(self)
        self.thread_id = threading.get_native_id()
        try:
            self.result = self._work()
        except BaseException as error:
            self.errors.append(error)
        del self._work  # so that its arrays are free for reuse by the time that the caller goes on
        _running.remove(self)
        self._finished.release()

    def ends_within(self, seconds: float) -> bool:
        return self._finished.acquire(timeout=seconds)

    def join(self) -> None:
        while not self.ends_within(_POLL_SECONDS):
            pass
        # Wait until Linux stops listing the thread. Otherwise a fork just after this call would make Python warn.
        for _ in range(_EXIT_POLLS):
            if not os.path.exists(f"/proc/self/task/{self.thread_id}"):
                break
            time.sleep(_EXIT_POLL_SECONDS)


_running: set[_BackgroundCall[Any]] = set()


def interruptibly(work: Callable[[], _T], cancel: Callable[[], Any] | None = None) -> _T:
    """Runs `work()` so that Ctrl-C can end the wait. If a signal's handler raises, `cancel` asks the work to stop."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    call = _BackgroundCall(work)
    try:
        if has_thread := call.start():
            call.join()
    except BaseException:
        if cancel is not None:
            cancel()
            if call in _running:
                call.ends_within(_GRACE_SECONDS)
        raise
    if call.errors:
        raise call.errors.pop()
    return call.result if has_thread else work()


@atexit.register
def _wait_for_abandoned_calls() -> None:
    """Waits for interrupted calls that are still running, since a normal exit would unload LAPACK and LLVM under them.

    An exit by Ctrl-C unloads nothing, and so need not wait.
    """
    if getattr(sys, "last_type", None) is not KeyboardInterrupt or hasattr(sys, "ps1"):
        while _running:
            time.sleep(_POLL_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
