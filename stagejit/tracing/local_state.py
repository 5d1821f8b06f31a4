"""A snapshot of the Python variables that the body of a loop could change, which shows whether it did.

The guards of a compiled function look after the state that it finds when it starts. This looks after what it makes
itself: the local variables that its inner functions can see, with the contents of lists, dicts, sets and arrays.
"""

import sys
from types import FrameType
from typing import Any

import numpy as np

from stagejit.errors import is_ours

_LARGEST_COMPARED = 1 << 16  # elements of an array


def _contents(value: Any) -> list[Any]:
    if type(value) is np.ndarray:
        return [value.tobytes()] if value.size <= _LARGEST_COMPARED else []
    if type(value) is dict:
        return [*value.keys(), *value.values()]
    return [*value] if type(value) in (list, set) else []


class LocalState:
    """`first_frame` is the id of the frame from which the trace was started."""

    def __init__(self, first_frame: int) -> None:
        self._first_frame = first_frame
        self._before = self._now()

    def _now(self) -> list[Any]:
        found: list[Any] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and id(frame) != self._first_frame:
            if frame.f_code.co_cellvars and not is_ours(frame):
                variables = frame.f_locals
                for value in map(variables.get, frame.f_code.co_cellvars):
                    found += [value, *_contents(value)]
            frame = frame.f_back
        return found

    def has_changed(self) -> bool:
        now = self._now()
        pairs = zip(now, self._before)
        return len(now) != len(self._before) or any(
            x is not y and not (type(x) is type(y) is bytes and x == y) for x, y in pairs
        )
