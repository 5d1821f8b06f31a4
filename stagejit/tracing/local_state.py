"""A snapshot of the Python variables that the body of a loop could change, which shows whether it did.

The guards of a compiled function look after the state that it finds when it starts. This looks after what it makes
itself: the body itself, the local variables that inner functions can see, and the objects and arrays that those hold.
"""

import gc
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, count, islice
from operator import length_hint
from types import BuiltinMethodType, CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from stagejit.errors import is_ours

_MOST_OBJECTS = 20_000  # the nearest ones to the variables are compared
_LARGEST_COMPARED = 1 << 20  # elements of an array


def _contents(value: Any) -> list[Any]:
    kind = type(value)  # `isinstance` would take a proxy for the object that it stands for
    if issubclass(kind, np.ndarray):
        if value.dtype == object:
            return [*np.asarray(value).flat[:_MOST_OBJECTS]]
        return [zlib.crc32(value.tobytes())] if value.size <= _LARGEST_COMPARED else []
    if issubclass(kind, dict):
        return [*chain.from_iterable(islice(dict.items(value), _MOST_OBJECTS))]
    if issubclass(kind, list | tuple | set | deque):
        return [*islice(value, _MOST_OBJECTS)]
    if kind is FunctionType:
        is_own = value.__globals__.get("__name__", "").partition(".")[0] == "stagejit"
        return [value.__dict__, *(() if is_own else (value.__closure__, value.__defaults__, value.__kwdefaults__))]
    if issubclass(kind, MethodType | BuiltinMethodType):
        return [value.__self__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind is CellType:
        return gc.get_referents(value)
    if kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator):
        return [_position(value), *gc.get_referents(value)]
    if issubclass(kind, type | ModuleType) or kind.__module__.partition(".")[0] in ("stagejit", "logging"):
        return []
    has_dict = kind.__dictoffset__ != 0
    return [vars(value)] if has_dict else gc.get_referents(value) if hasattr(kind, "__slots__") else []


def _position(iterator: Any) -> Any:
    """The part of a built-in iterator's progress that the objects which it holds don't show."""
    if type(iterator) is GeneratorType:
        return iterator.gi_frame and iterator.gi_frame.f_lasti
    return repr(iterator) if type(iterator) is count else length_hint(iterator)


def _is_same(x: Any, y: Any) -> bool:
    kind = type(x)
    if x is y or kind is not type(y):
        return x is y
    return _are_same(x, y) if kind is tuple else kind in (str, int, float) and x == y


def _are_same(xs: Sequence[Any], ys: Sequence[Any]) -> bool:
    return len(xs) == len(ys) and all(map(_is_same, xs, ys))


def _reached(roots: Sequence[Any]) -> dict[int, tuple[Any, list[Any]]]:
    """Each object that the roots lead to, with its contents, by its id."""
    found, opened = [*roots], {}
    for value in islice(found, _MOST_OBJECTS):  # the list grows as it is read, so the nearest come first
        if id(value) not in opened:
            opened[id(value)] = value, _contents(value)
            found += opened[id(value)][1]
    return opened


class LocalState:
    """`first_frame` is the id of the frame from which the trace was started. `given` holds the body's functions."""

    def __init__(self, first_frame: int, given: Sequence[Any]) -> None:
        self._frames: list[FrameType] = []  # the user's, from the innermost
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != first_frame:
            if not is_ours(frame):
                self._frames.append(frame)
            frame = frame.f_back
        self._values = self._variables()
        self._held, self._given = _reached(self._values), _reached(given)

    def _variables(self) -> list[Any]:
        return [frame.f_locals.get(name) for frame in self._frames for name in frame.f_code.co_cellvars]

    def _from_outside(self) -> set[int]:
        """The ids of what the compiled function found when it started, such as a count of the body's calls."""
        names = {name for frame in self._frames for name in frame.f_code.co_freevars}
        roots = [frame.f_locals.get(name) for frame in self._frames for name in frame.f_code.co_freevars]
        roots += [frame.f_globals.get(name) for frame in self._frames for name in frame.f_code.co_names]
        for frame in self._frames[-1:]:
            roots += map(frame.f_locals.get, frame.f_code.co_varnames[: frame.f_code.co_argcount])
        for value, _ in self._given.values():
            if type(value) is FunctionType:  # a frame shows the values of its cells, but not the cells
                roots += [x for name, x in zip(value.__code__.co_freevars, value.__closure__ or ()) if name in names]
        return set(_reached(roots))

    def has_changed(self) -> bool:
        objects = (self._given | self._held).items()
        changed = {key for key, (value, before) in objects if not _are_same(_contents(value), before)}
        if not (changed.isdisjoint(self._held) and _are_same(self._variables(), self._values)):
            return True
        return bool(changed and changed - self._from_outside())
