"""One fact about the state that a function can reach: how to read it again, and how to put it back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from types import FunctionType
from typing import Any

import numpy as np

from stagejit.closure.captured.contents import generator_state, is_generator, set_generator_state
from stagejit.closure.signature import static_key
from stagejit.holders import ABSENT, builtin_base, is_a, is_plain, item_of, own_dict, put_attribute


class Link(Enum):
    """How a value is taken from its holder."""

    ITSELF = auto()  # the holder is the value
    ATTRIBUTE = auto()
    ITEM = auto()
    OWN_ATTRIBUTE = auto()  # an entry of the holder's `__dict__`, which may be absent
    RESULT = auto()  # the key is a function that fetches it
    NAMES = auto()  # the value is the tuple of the names in the holder's `__dict__`
    CONTENT = auto()  # the key is a function that gives a comparable summary of the holder


class Snapshot:
    """The contents of an array, a random generator or a mutable container, saved so that a trace can be undone."""

    def __init__(self, value: Any, items: Any = None) -> None:
        self._value = value
        if is_generator(value):
            self._contents = generator_state(value)
        else:
            self._contents = np.array(value) if is_a(value, np.ndarray) else items

    def restore(self) -> None:
        value, contents = self._value, self._contents
        if is_generator(value):
            set_generator_state(value, contents)
        elif is_a(value, np.ndarray):
            if value.flags.writeable and value.shape == contents.shape:
                np.asarray(value)[...] = contents
        elif not is_a(value, tuple | frozenset):
            base = builtin_base(value)
            base.clear(value)
            (base.update if is_a(value, dict | set) else base.extend)(value, contents)


def has_python_lookup(holder: Any) -> bool:
    """Whether taking any attribute from it runs Python code."""
    return type(type(holder).__getattribute__) is FunctionType


def attribute_of(holder: Any, name: str) -> Any:
    if has_python_lookup(holder):
        return (type if is_a(holder, type) else object).__getattribute__(holder, name)
    return getattr(holder, name)


@dataclass(eq=False)
class Fact:
    """Says that `value` was found under `key` in `holder`, in the way that `link` names.

    If there is a `parent`, the holder is that fact's value, and the guard takes it from there on each call.
    """

    parent: Fact | None
    holder: Any
    link: Link
    key: Any
    value: Any
    path: str  # how messages spell it, such as `model.layers[0]`
    length: int | None = None  # the length of a sequence whose items are all guarded
    by_identity: bool = False  # whether even an equal container or array may not replace the value
    is_inherited: bool = False  # an attribute that the holder has from its class
    is_in_library: bool = False  # part of a library's object
    snapshot: Snapshot | None = None

    def ancestors(self) -> Iterator[Fact]:
        fact = self
        while fact.parent is not None:
            fact = fact.parent
            yield fact

    def fetch(self) -> Any:
        try:
            match self.link:
                case Link.ITSELF:
                    return self.holder
                case Link.CONTENT | Link.RESULT:
                    return self.key(self.holder)
                case Link.NAMES:
                    return tuple(own_dict(self.holder))
                case Link.OWN_ATTRIBUTE:
                    return own_dict(self.holder).get(self.key, ABSENT)
                case Link.ATTRIBUTE:
                    return attribute_of(self.holder, self.key)
            return item_of(self.holder, self.key)
        except (AttributeError, LookupError, ValueError):
            return ABSENT

    def has_changed(self) -> bool:
        now = self.fetch()
        if self.link in (Link.CONTENT, Link.NAMES):
            return now != self.value
        if now is not self.value:
            return not is_plain(now) or static_key(now) != static_key(self.value)
        return self.length is not None and builtin_base(now).__len__(now) != self.length

    def restore(self) -> None:
        if self.snapshot is not None:
            self.snapshot.restore()
        if self.link is Link.NAMES:
            for name in set(own_dict(self.holder)).difference(self.value):
                put_attribute(self.holder, name, ABSENT)
        elif self.link in (Link.ATTRIBUTE, Link.OWN_ATTRIBUTE) and self.fetch() is not self.value:
            put_attribute(self.holder, self.key, ABSENT if self.is_inherited else self.value)
        elif self.link is Link.ITEM and self.fetch() is not self.value:
            base = builtin_base(self.holder)
            if self.value is ABSENT:
                base.__delitem__(self.holder, self.key)
            else:
                base.__setitem__(self.holder, self.key, self.value)
