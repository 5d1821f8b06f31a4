"""One fact about the state that a function can reach: how to read it again, and how to put it back."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from stagejit.closure.signature import static_key

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice)
SEQUENCES = (list, tuple, deque)
RANDOM = (np.random.Generator, np.random.RandomState, random.Random)
ABSENT = object()
USE_OUR_GENERATOR = "draw from sj.random.default_rng() instead"


class Link(Enum):
    """How a value is taken from its holder."""

    ATTRIBUTE = "."
    ITEM = "[]"
    OWN_ATTRIBUTE = "vars"  # from the holder's own dict, where it may be absent
    NAMES = "names"  # of the holder's own attributes
    CONTENT = "content"  # a comparable summary of the holder itself


def _random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.getstate()


def content_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, np.random.RandomState):
        return [content_of(x) if isinstance(x, np.ndarray) else x for x in value.get_state()]
    if isinstance(value, RANDOM):
        return repr(_random_state(value)) if isinstance(value, np.random.Generator) else _random_state(value)
    return static_key(list(value) if isinstance(value, Iterable) else value)


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (type(value) in (tuple, frozenset) and all(map(is_plain, value)))


def is_container(value: Any) -> bool:
    return isinstance(value, (*SEQUENCES, dict))


class Snapshot:
    """The insides of a mutable container, an array or a random generator."""

    KINDS = (list, deque, dict, set, np.ndarray, *RANDOM)

    def __init__(self, value: Any) -> None:
        self._value = value
        self._insides: Any
        if isinstance(value, (*RANDOM, np.ndarray)):
            self._insides = value.copy() if isinstance(value, np.ndarray) else _random_state(value)
        else:
            self._insides = list(value.items() if isinstance(value, dict) else value)

    def restore(self) -> None:
        value, insides = self._value, self._insides
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = insides
        elif isinstance(value, np.random.RandomState):
            value.set_state(insides)
        elif isinstance(value, random.Random):
            value.setstate(insides)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.shape == insides.shape:
                value[...] = insides
        else:
            value.clear()
            (value.update if isinstance(value, dict | set) else value.extend)(insides)


@dataclass(eq=False)
class Fact:
    """That `value` is found under `key` in the holder: the value of `parent` if there is one."""

    parent: Fact | None
    holder: Any
    link: Link
    key: Any
    value: Any
    path: str
    length: int | None = None  # of a sequence whose items are all guarded
    by_identity: bool = False  # though it is a container or a tensor, which another like it could replace
    snapshot: Snapshot | None = None

    def fetch(self) -> Any:
        try:
            match self.link:
                case Link.CONTENT:
                    return content_of(self.holder)
                case Link.NAMES:
                    return tuple(vars(self.holder))
                case Link.OWN_ATTRIBUTE:
                    return vars(self.holder).get(self.key, ABSENT)
                case Link.ATTRIBUTE:
                    return getattr(self.holder, self.key)
            return ABSENT if isinstance(self.holder, dict) and self.key not in self.holder else self.holder[self.key]
        except (AttributeError, LookupError, ValueError):
            return ABSENT

    def has_changed(self) -> bool:
        now = self.fetch()
        if self.link in (Link.CONTENT, Link.NAMES):
            return now != self.value
        if is_plain(now):
            return static_key(now) != static_key(self.value)
        return now is not self.value or (self.length is not None and len(now) != self.length)

    def restore(self) -> None:
        if self.snapshot is not None:
            self.snapshot.restore()
        if self.link is Link.NAMES:
            for name in set(vars(self.holder)).difference(self.value):
                del vars(self.holder)[name]
        elif self.link is not Link.CONTENT and self.fetch() is not self.value:
            if self.link is Link.ITEM:
                self.holder[self.key] = self.value
            elif self.value is ABSENT:
                delattr(self.holder, self.key)
            else:
                setattr(self.holder, self.key, self.value)
