"""Finds the state that a function can reach through its cells, its globals and its object arguments.

It follows the user's own functions and classes, and on an object the attributes whose names their code
mentions. So it may find more than a call reads, which can cost a retrace but never a wrong result.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from inspect import getattr_static
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from stagejit.closure.captured.bytecode import Chain, reads_of
from stagejit.closure.captured.ownership import Ownership
from stagejit.closure.captured.stateful import Stateful
from stagejit.closure.signature import static_key
from stagejit.eager.tensor import Tensor
from stagejit.tracing.records import NeedsEagerError

_MOST_FACTS = 20_000
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice, set, frozenset)
_SEQUENCES = (list, tuple, deque)
_LONG_SEQUENCE = 32
_RANDOM = (np.random.Generator, np.random.RandomState, random.Random)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
ABSENT = object()
USE_OUR_GENERATOR = "draw from sj.random.default_rng() instead"


class Link(Enum):
    """How a value is taken from its holder."""

    ATTRIBUTE = "."
    ITEM = "[]"
    OWN_ATTRIBUTE = "vars"  # from the holder's own dict, where it may be absent
    CONTENT = "content"  # a comparable summary of the holder itself


def content_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, Stateful):
        return tuple(vars(value))
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return [content_of(x) if isinstance(x, np.ndarray) else x for x in value.get_state()]
    if isinstance(value, random.Random):
        return value.getstate()
    return static_key(list(value)) if isinstance(value, (*_SEQUENCES, dict)) else static_key(value)


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (type(value) is tuple and all(map(is_plain, value)))


def is_container(value: Any) -> bool:
    return isinstance(value, (*_SEQUENCES, dict))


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

    def fetch(self) -> Any:
        try:
            if self.link is Link.CONTENT:
                return content_of(self.holder)
            if self.link is Link.OWN_ATTRIBUTE:
                return vars(self.holder).get(self.key, ABSENT)
            return getattr(self.holder, self.key) if self.link is Link.ATTRIBUTE else self.holder[self.key]
        except (AttributeError, LookupError, ValueError):
            return ABSENT

    def restore(self) -> None:
        if self.link is Link.ITEM:
            self.holder[self.key] = self.value
        elif self.value is ABSENT:
            delattr(self.holder, self.key)
        else:
            setattr(self.holder, self.key, self.value)


class _Search:
    def __init__(self, own: Ownership) -> None:
        self._own = own
        self.facts: dict[tuple[Any, Link, Any], Fact] = {}
        self.guarded: set[Fact] = set()
        self._names: set[tuple[str, bool]] = set()  # of attributes, and whether the use is incidental
        self._objects: dict[int, tuple[Any, str, set[tuple[str, bool]]]] = {}  # with the names tried on each so far
        self._opened: set[Fact] = set()
        self._unexplored: deque[Fact] = deque()

    def run(self, roots: Iterable[tuple[Any, str]]) -> None:
        for value, path in roots:
            self._meet(value, path)
        while True:
            while self._unexplored:
                self._open(self._unexplored.popleft())
            untried = [(each, names) for each in self._objects.values() if (names := self._names - each[2])]
            if not untried:
                return
            for (value, path, tried), names in untried:
                tried |= names
                for name, is_incidental in sorted(names):
                    fact = self._attribute(value, name, path)
                    if fact and (not is_incidental or isinstance(fact.value, Tensor | np.ndarray)):
                        self._explore(fact)

    def _fact(self, holder: Any, link: Link, key: Any, path: str, parent: Fact | None = None) -> Fact | None:
        """A container may be replaced by another like it, so its items are taken from its `parent`."""
        identity = (parent or id(holder), link, key)
        if identity not in self.facts:
            fact = Fact(parent, holder, link, key, None, path)
            fact.value = fact.fetch()
            if fact.value is ABSENT and link is not Link.OWN_ATTRIBUTE:
                return None
            self.facts[identity] = fact
            if len(self.facts) > _MOST_FACTS:
                raise NeedsEagerError(f"it can reach more than {_MOST_FACTS} values, too many to guard, such as {path}")
            if link in (Link.CONTENT, Link.OWN_ATTRIBUTE):
                self.guarded.add(fact)
        return self.facts[identity]

    def _explore(self, fact: Fact | None) -> None:
        if fact is not None and fact not in self._opened:
            self._opened.add(fact)
            self.guarded.add(fact)
            self._unexplored.append(fact)

    def _open(self, fact: Fact) -> None:
        """Anything in this value may be read."""
        value, path = fact.value, fact.path
        if isinstance(value, Tensor) or value is ABSENT or (is_plain(value) and not isinstance(value, set)):
            return
        if not is_container(value) and not isinstance(value, np.ndarray | set):
            return self._meet(value, path)
        is_long = isinstance(value, _SEQUENCES) and len(value) > _LONG_SEQUENCE and all(map(is_plain, value))
        if is_long or not isinstance(value, _SEQUENCES):
            self._fact(value, Link.CONTENT, None, path, fact)
        else:
            fact.length = len(value)
        if is_container(value) and not is_long and not any(x.value is value for x in _ancestors(fact)):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self._explore(self._fact(value, Link.ITEM, key, f"{path}[{key!r}]", fact))

    def _meet(self, value: Any, path: str) -> None:
        """`value` is guarded by its identity, and so can be the fixed holder of further facts."""
        if (
            id(value) in self._objects
            or is_plain(value)
            or isinstance(value, np.ufunc)
            or self._is_library_module(value)
        ):
            return
        self._objects[id(value)] = value, path, set()
        if isinstance(value, _RANDOM):
            self._fact(value, Link.CONTENT, None, f"the random generator {path} ({USE_OUR_GENERATOR})")
        elif isinstance(value, Stateful):
            self._fact(value, Link.CONTENT, None, f"the attributes of {path}")
            for name in value._guarded_attributes():
                self._explore(self._attribute(value, name, path))
        elif isinstance(value, FunctionType) and self._own.is_users(value.__globals__.get("__name__", "")):
            self._read_code(value)
        for name in (*_WRAPPERS.get(type(value), ()), "__wrapped__"):
            if name != "__wrapped__" or name in getattr(value, "__dict__", ()):
                self._explore(self._fact(value, Link.ATTRIBUTE, name, path))
        for owner in self._user_classes(value):
            for name, member in vars(owner).items():  # syntax calls these without naming them
                if (
                    name.startswith("__")
                    and isinstance(member, FunctionType)
                    and (name != "__init__" or owner is value)
                ):
                    self._meet(member, f"{path}.{name}")

    def _is_library_module(self, value: Any) -> bool:
        return isinstance(value, ModuleType) and not self._own.is_users(value.__name__)

    def _user_classes(self, value: Any) -> list[type]:
        classes = (value if isinstance(value, type) else type(value)).__mro__
        return [owner for owner in classes if self._own.is_users(owner.__module__)]

    def _attribute(self, value: Any, name: str, path: str) -> Fact | None:
        """Runs none of the user's code: a property or a method is read, not called."""
        found, path = getattr_static(value, name, ABSENT), f"{path}.{name}"
        if found is ABSENT or name.startswith("__") or self._is_library_module(value):
            return None
        owners = [owner for owner in self._user_classes(value) if name in vars(owner)]
        is_own = not isinstance(value, type) and name in getattr(value, "__dict__", ())
        if is_own or isinstance(found, MemberDescriptorType) or (owners and not hasattr(found, "__get__")):
            return self._fact(value, Link.ATTRIBUTE, name, path)
        if owners and not isinstance(value, type | Stateful) and hasattr(value, "__dict__"):
            self._fact(value, Link.OWN_ATTRIBUTE, name, path)  # which would hide the method
        for owner in owners:  # `super()` may reach any of them
            self._explore(self._fact(owner, Link.OWN_ATTRIBUTE, name, path))
        return None

    def _read_code(self, function: FunctionType) -> None:
        reads = reads_of(function.__code__)
        self._names |= {(x, False) for x in reads.attributes} | {(x, True) for x in reads.incidental_attributes}
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._explore(self._fact(function, Link.ATTRIBUTE, name, f"{function.__name__}.{name}"))
        for chain in reads.chains:
            if chain.is_global:
                self._follow(self._fact(function.__globals__, Link.ITEM, chain.name, chain.name), chain)
            else:
                self._follow(self._fact(cells[chain.name], Link.ATTRIBUTE, "cell_contents", chain.name), chain)

    def _follow(self, fact: Fact | None, chain: Chain) -> None:
        """Guards just the item or the attribute that the code takes, where it names one."""
        if fact is None:
            return
        passed = [fact]
        for is_attribute, key in chain.links:
            value, taken = fact.value, None
            if is_attribute and not (is_container(value) or is_plain(value) or isinstance(value, Tensor | np.ndarray)):
                taken = self._attribute(value, key, fact.path)
            elif not is_attribute and type(value) in (list, tuple, dict):
                with suppress(TypeError):
                    taken = self._fact(value, Link.ITEM, key, f"{fact.path}[{key!r}]", fact)
            if taken is None:
                break
            passed.append(fact := taken)
        is_whole = len(passed) > len(chain.links) or is_container(fact.value)
        if not (chain.is_incidental and is_whole) or isinstance(fact.value, Tensor | np.ndarray):
            self.guarded.update(passed)
            self._explore(fact)


def _ancestors(fact: Fact) -> Iterator[Fact]:
    while fact.parent is not None:
        fact = fact.parent
        yield fact


def find_facts(roots: Sequence[tuple[Any, str]]) -> list[Fact]:
    """Each fact comes after its parent. A root is an object and its name."""
    search = _Search(Ownership(value for value, _ in roots))
    search.run(roots)
    return [fact for fact in search.facts.values() if fact in search.guarded]
