"""Warns where `t += dt` changes a 0-d tensor that the program also holds elsewhere.

NumPy gives `x[0]` and `x.sum()` as immutable scalars, so there the statement only rebinds `t`. A 0-d tensor is changed
in place, as in PyTorch. Code that imports `stagejit.numpy` was written for NumPy's rule, so only that code is watched.
"""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from stagejit.errors import is_ours

_DEPTH = 3  # as in `self.history.append((t, y))`
_MOST_FIELDS = 32


def _places(value: Any, depth: int, scalar: object) -> Iterator[tuple[int, Any]]:
    """Where `value` holds the scalar. Of a list, only the end is looked at, since that is where a loop appends."""
    if type(value) is list:
        fields = [*enumerate(value[-1:])]
    elif type(value) is dict and len(value) <= _MOST_FIELDS:
        fields = [*value.items()]
    elif isinstance(value, tuple) and depth < _DEPTH:  # a variable's own tuple is one that was unpacked, like a carry
        fields = [*enumerate(value[:_MOST_FIELDS])]
    else:
        fields = []
    for key, field in fields:
        if field is scalar:
            yield id(value), key
        elif depth > 1:
            yield from _places(field, depth - 1, scalar)


def _places_in(frame: FrameType, scalar: object) -> Iterator[tuple[int, Any]]:
    """Where the frame's variables, and the globals that its code names, hold the scalar."""
    names = {name: (frame.f_globals, frame.f_globals.get(name)) for name in frame.f_code.co_names}
    owner = frame.f_globals if frame.f_locals is frame.f_globals else frame
    shared = (*frame.f_code.co_cellvars, *frame.f_code.co_freevars)  # each is one variable, in whichever frame
    own = {name: (None if name in shared else owner, value) for name, value in frame.f_locals.items()}
    for name, (holder, value) in (names | own).items():
        if value is scalar:
            yield id(holder), name
        yield from _places(vars(value) if type(value).__dictoffset__ else value, _DEPTH, scalar)


def _is_watched(frame: FrameType, namespace: object) -> bool:
    return not is_ours(frame) and id(namespace) in map(id, frame.f_globals.values())


def warn_if_shared(scalar: object, writer: FrameType) -> None:
    """`writer` is the frame that runs the augmented assignment."""
    if (namespace := sys.modules.get("stagejit.numpy")) is None or not _is_watched(writer, namespace):
        return
    places: set[tuple[int, Any]] = set()
    frame: FrameType | None = writer
    while frame is not None:
        if _is_watched(frame, namespace):
            places.update(_places_in(frame, scalar))
        frame = frame.f_back
    if len(places) > 1:
        warnings.warn(
            "this changes a 0-d tensor in place, and so also where another variable or a list holds it. A NumPy scalar "
            "would stay as it was. Write `t = t + dt` for NumPy's result, or `t[...] += dt` to change it everywhere.",
            stacklevel=3,
        )
