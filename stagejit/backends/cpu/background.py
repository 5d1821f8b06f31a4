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
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")

_POLL_SECONDS = 0.05  # on Windows, a signal doesn't end a wait for a lock
_GRACE_SECONDS = 0.2  # for cancelled work to stop, so that the next call has the cores to itself

_running: set[_thread.LockType] = set()  # each is locked until its call ends


def _wait_for(finished: _thread.LockType) -> None:
    while finished in _running and not finished.acquire(timeout=_POLL_SECONDS):
        pass


def interruptibly(work: Callable[[], _T], cancel: Callable[[], Any] | None = None) -> _T:
    """Gives `work()`. If a signal's handler raises meanwhile, `cancel` asks the work to stop early."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[_T] = []
    errors: list[BaseException] = []
    finished = threading.Lock()
    finished.acquire()

    def run() -> None:
        _running.add(finished)
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        _running.remove(finished)
        finished.release()

    try:
        has_thread = _start(run)
        while has_thread and not finished.acquire(timeout=_POLL_SECONDS):
            pass
    except BaseException:
        if cancel is not None:
            cancel()
            if finished in _running:
                finished.acquire(timeout=_GRACE_SECONDS)
        raise
    if not has_thread:
        return work()
    if errors:
        raise errors.pop()
    return results.pop()


def _start(run: Callable[[], None]) -> bool:
    """Unlike `threading.Thread.start`, this is one step, which an interrupt can't leave half done."""
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # the system has no thread to spare, or Python is shutting down
        return False
    return True


@atexit.register
def _wait_for_abandoned_calls() -> None:
    """A normal exit unloads LAPACK and LLVM, under any call still in them. An exit by Ctrl-C unloads nothing."""
    if getattr(sys, "last_type", None) is not KeyboardInterrupt or hasattr(sys, "ps1"):
        for finished in list(_running):
            _wait_for(finished)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
