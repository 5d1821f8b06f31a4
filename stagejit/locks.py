"""A lock that Ctrl-C can't leave held. Use it in place of those of `threading`."""

import _thread


class Lock(_thread.RLock):  # type: ignore[misc]
    """Re-entrant.

    Python 3.14 may raise `KeyboardInterrupt` after a built-in `__enter__` has returned and before the block begins, and
    then skips `__exit__`. It never does so after an `__enter__` that is written in Python.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        acquired: list[bool] = []
        try:
            acquired.extend(map(_thread.RLock.acquire, (self,)))  # one built-in call, so no signal falls within it
        except BaseException:
            if acquired:
                self.release()
            raise
