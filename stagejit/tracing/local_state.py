"""A snapshot of the Python variables that the body of a loop could change, which shows whether it did.

The guards of a compiled function look after the state that it finds when it starts. This looks after what it makes
itself: the local variables that its inner functions can see, and the containers, objects and arrays that those hold.
"""

import gc
import sys
import zlib
from collections import deque
from itertools import chain, islice
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from stagejit.errors import is_ours

_MOST_OBJECTS = 20_000  # the nearest ones to the variables are compared
_LARGEST_COMPARED = 1 << 20  # elements of an array


def _contents(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return [*value.flat[:_MOST_OBJECTS]]
        return [str(zlib.crc32(value.tobytes()))] if value.size <= _LARGEST_COMPARED else []
    if isinstance(value, dict):
        return [*chain.from_iterable(islice(dict.items(value), _MOST_OBJECTS))]
    if isinstance(value, list | tuple | set | deque):
        return [*islice(value, _MOST_OBJECTS)]
    if isinstance(value, FunctionType):
        is_own = value.__globals__.get("__name__", "").partition(".")[0] == "stagejit"
        return [value.__dict__, *(() if is_own else value.__closure__ or ())]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, CellType):
        return gc.get_referents(value)
    if isinstance(value, type | ModuleType) or type(value).__module__.partition(".")[0] in ("stagejit", "logging"):
        return []
    has_dict = type(value).__dictoffset__ != 0
    return [vars(value)] if has_dict else gc.get_referents(value) if hasattr(type(value), "__slots__") else []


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
                found += map(frame.f_locals.get, frame.f_code.co_cellvars)
            frame = frame.f_back
        opened: set[int] = set()
        for value in islice(found, _MOST_OBJECTS):  # the list grows as it is read, so the nearest come first
            if id(value) not in opened:
                opened.add(id(value))
                found += _contents(value)
        return found

    def has_changed(self) -> bool:
        now = self._now()
        pairs = zip(now, self._before)
        return len(now) != len(self._before) or any(
            x is not y and not (type(x) is type(y) is str and x == y) for x, y in pairs
        )
