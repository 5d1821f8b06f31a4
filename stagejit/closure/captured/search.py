"""Finds the state that a function can reach through its cells, its globals and its object arguments.

It follows the user's own functions and classes, and on an object the attributes whose names their code
mentions, or all of them where the code computes names. Finding more than a call reads costs only a retrace.
"""

from __future__ import annotations

import array
import io
import operator
import sys
import threading
import weakref
from collections import UserList, deque
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence
from contextlib import suppress
from functools import cached_property, partial, partialmethod
from inspect import getattr_static
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from stagejit.closure.captured.bytecode import APPENDS, Chain, Use, reads_of
from stagejit.closure.captured.facts import (
    ABSENT,
    RANDOM,
    SEQUENCES,
    USE_OUR_GENERATOR,
    Fact,
    Link,
    Snapshot,
    is_container,
    is_plain,
)
from stagejit.closure.captured.ownership import Ownership
from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.function import Function
from stagejit.eager.tensor import Tensor
from stagejit.tracing.records import NeedsEagerError

_MOST_FACTS = 20_000
_LONG_SEQUENCE = 32
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_HOLDERS = (*SEQUENCES, Mapping, MappingView, set, frozenset, UserList, array.array, bytearray)
_REFLECTION = frozenset({"getattr", "hasattr", "vars", "dir", "attrgetter", "__dict__", "asdict", "AttributeError"})
_GENERATOR_MAKERS = ("default_rng", "RandomState", "Random")


class Search:
    """A root is an object and its name."""

    def __init__(self, roots: Sequence[tuple[Any, str]]) -> None:
        self.keys: set[Tensor] = set()  # that are in a set or key a dict, so that their identity matters
        self.asks_for_types = False
        self._reflects = False
        self._own = Ownership(value for value, _ in roots)
        self._facts: dict[tuple[Any, Link, Any], Fact] = {}
        self._guarded: set[Fact] = set()
        self._names: set[tuple[str, Use]] = set()  # of attributes
        self._stored: set[str] = set()
        self._stored_into: dict[int, tuple[Any, str]] = {}
        self._objects: dict[int, tuple[Any, str, set[tuple[str, Use]]]] = {}  # with the names tried on each so far
        self._opened: set[Fact] = set()
        self._unexplored: deque[Fact] = deque()
        self._run(roots)
        self.facts = [fact for fact in self._facts.values() if fact in self._guarded]  # each after its parent
        self.watched = list(self._watched())  # not guarded, but binding one to a tensor can't be replayed

    def _run(self, roots: Iterable[tuple[Any, str]]) -> None:
        for value, path in roots:
            self._meet(value, path)
        while True:
            while self._unexplored:
                self._open(self._unexplored.popleft())
            untried = [(each, names) for each in list(self._objects.values()) if (names := self._names_for(*each))]
            if not untried:
                return
            for (value, path, tried), names in untried:
                tried |= names
                for name, use in sorted(names):
                    if (fact := self._attribute(value, name, path)) and self._matters(fact, use):
                        self._explore(fact)

    def _matters(self, fact: Fact, use: Use) -> bool:
        """Not where a log is only appended to, a number only counted up, or something only stored into."""
        if use is Use.APPEND:
            return type(fact.value) not in (list, deque, set)
        if use is Use.COUNT:
            return not is_plain(fact.value)
        if use is Use.STORE_INTO:
            self._stored_into[id(fact.value)] = fact.value, fact.path
            return isinstance(fact.value, Tensor | np.ndarray)
        return True

    def _watched(self) -> Iterator[Fact]:
        holders = [*self._stored_into.values(), *((value, path) for value, path, _ in self._objects.values())]
        for value, path in holders:
            if isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, FunctionType):
                for name in self._stored:
                    yield Fact(None, value, Link.OWN_ATTRIBUTE, name, vars(value).get(name, ABSENT), f"{path}.{name}")

    def _names_for(self, value: Any, path: str, tried: set[tuple[str, Use]]) -> set[tuple[str, Use]]:
        """The state of NumPy's and SciPy's objects is read by code that isn't followed, so all of it counts."""
        is_numerical = getattr_static(value, "__qualname__", None) is None and type(value).__module__.startswith(
            ("numpy", "scipy")
        )
        if not (self._reflects or is_numerical) or isinstance(value, Stateful) or not hasattr(value, "__dict__"):
            return self._names - tried
        if isinstance(value, type) and value not in self._user_classes(value):
            return self._names - tried
        self._fact(value, Link.NAMES, None, f"the attributes of {path}")
        inherited = [name for owner in self._user_classes(value) for name in vars(owner)]
        unread = {name for name, use in self._names if use is not Use.READ}
        own = vars(value)
        if isinstance(value, ModuleType):  # its numbers and arrays, and not all of the code that it can reach
            own = {name: x for name, x in own.items() if is_plain(x) or isinstance(x, Tensor | np.ndarray)}
        return (self._names | {(name, Use.READ) for name in [*own, *inherited] if name not in unread}) - tried

    def _fact(self, holder: Any, link: Link, key: Any, path: str, parent: Fact | None = None) -> Fact | None:
        """A container may be replaced by another like it, so its items are taken from its `parent`."""
        identity = (parent or id(holder), link, key)
        if identity not in self._facts:
            fact = Fact(parent, holder, link, key, None, path)
            fact.value = fact.fetch()
            if fact.value is ABSENT and link is not Link.OWN_ATTRIBUTE:
                return None
            self._facts[identity] = fact
            if len(self._facts) > _MOST_FACTS:
                raise NeedsEagerError(f"it can reach more than {_MOST_FACTS} values, too many to guard, such as {path}")
            if link is Link.CONTENT and isinstance(holder, Snapshot.KINDS):
                fact.snapshot = Snapshot(holder)
            if link in (Link.CONTENT, Link.NAMES, Link.OWN_ATTRIBUTE):
                self._guarded.add(fact)
        return self._facts[identity]

    def _explore(self, fact: Fact | None) -> None:
        if fact is not None and fact not in self._opened:
            self._opened.add(fact)
            self._guarded.add(fact)
            self._unexplored.append(fact)

    def _open(self, fact: Fact) -> None:
        """Anything in this value may be read."""
        value, path = fact.value, fact.path
        if isinstance(value, Tensor) or value is ABSENT or is_plain(value):
            return
        if isinstance(value, Stateful) or not isinstance(value, (*_HOLDERS, np.ndarray)):
            return self._meet(value, path)
        self._meet(type(value), path)
        if getattr(value, "__dict__", None) and not isinstance(value, np.ndarray):
            fact.by_identity = True
            self._meet(value, path)
        is_long = isinstance(value, SEQUENCES) and len(value) > _LONG_SEQUENCE and all(map(is_plain, value))
        if is_long or not isinstance(value, SEQUENCES):
            self._fact(value, Link.CONTENT, None, path, fact)
        else:
            fact.length, fact.snapshot = len(value), None if isinstance(value, tuple) else Snapshot(value)
        if is_long or any(x.value is value for x in _ancestors(fact)):
            return
        if isinstance(value, (*SEQUENCES, Mapping)):
            for key in list(value) if isinstance(value, Mapping) else range(len(value)):
                self._explore(self._fact(value, Link.ITEM, key, f"{path}[{_spelled(key)}]", fact))
        if not isinstance(value, SEQUENCES) and (not isinstance(value, np.ndarray) or value.dtype.hasobject):
            for member in value.flat if isinstance(value, np.ndarray) else list(value):
                if isinstance(member, Tensor):
                    self.keys.add(member)
                else:
                    self._meet(member, f"a member of {path}")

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
        if isinstance(value, RANDOM):
            self._fact(value, Link.CONTENT, None, f"the random generator {path} ({USE_OUR_GENERATOR})")
        elif isinstance(value, Stateful):
            self._fact(value, Link.NAMES, None, f"the attributes of {path}")
            for name in value._guarded_attributes():
                self._explore(self._attribute(value, name, path))
        elif isinstance(value, FunctionType) and self._own.is_users(value.__globals__.get("__name__", "")):
            self._read_code(value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise NeedsEagerError(f"it can take items from the iterator {path}; pass them as arguments instead")
        elif isinstance(value, type) and issubclass(value, Function) and vars(value).get("_traceable"):
            self._names |= {("forward", Use.READ), ("backward", Use.READ)}
        elif isinstance(value, BuiltinMethodType) and value.__name__ not in APPENDS:
            self._explore(self._fact(value, Link.ATTRIBUTE, "__self__", path))
        elif isinstance(value, weakref.ref):
            self._meet(value(), f"{path}()")
        self._reflects |= isinstance(value, operator.attrgetter)
        wrapped = [name for name in ("__wrapped__", "__func__", "__self__") if name in getattr(value, "__dict__", ())]
        for name in (*_WRAPPERS.get(type(value), ()), *wrapped):
            self._explore(self._fact(value, Link.ATTRIBUTE, name, path))
        for owner in self._user_classes(value):
            for name, member in vars(owner).items():  # syntax calls these without naming them
                if (
                    name.startswith("__")
                    and isinstance(member, FunctionType)
                    and (name != "__init__" or owner is value)
                ):
                    self._meet(member, f"{path}.{name}")
                    if name == "__call__":
                        self._fact(owner, Link.OWN_ATTRIBUTE, name, f"{path}.{name}")

    def _is_library_module(self, value: Any) -> bool:
        return isinstance(value, ModuleType) and not self._own.is_users(value.__name__)

    def _user_classes(self, value: Any) -> list[type]:
        classes = (value if isinstance(value, type) else type(value)).__mro__
        return [owner for owner in classes if self._own.is_users(owner.__module__)]

    def _attribute(self, value: Any, name: str, path: str) -> Fact | None:
        """Runs none of the user's code: a property or a method is read, not called."""
        found, path = getattr_static(value, name, ABSENT), f"{path}.{name}"
        if (
            (found is ABSENT and not isinstance(value, threading.local))
            or name.startswith("__")
            or self._is_library_module(value)
        ):
            return None
        owners = [owner for owner in self._user_classes(value) if name in vars(owner)]
        is_own = not isinstance(value, type) and name in getattr(value, "__dict__", ())
        for owner in owners if is_own else ():  # `type(self).name` looks past the object's own
            self._explore(self._fact(owner, Link.OWN_ATTRIBUTE, name, path))
        if is_own or isinstance(found, MemberDescriptorType) or (owners and not hasattr(found, "__get__")):
            return self._fact(value, Link.ATTRIBUTE, name, path)
        if owners and not isinstance(value, type | Stateful) and hasattr(value, "__dict__"):
            self._fact(value, Link.OWN_ATTRIBUTE, name, path)  # which would hide the method
        classes = self._user_classes(value)
        for owner in classes[: classes.index(owners[-1]) + 1] if owners else ():  # `super()` may reach any of them
            self._explore(self._fact(owner, Link.OWN_ATTRIBUTE, name, path))
        return None

    def _read_code(self, function: FunctionType) -> None:
        reads = reads_of(function.__code__)
        self._names |= reads.attributes
        self._stored |= reads.stored_attributes
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        self._reflects |= not _REFLECTION.isdisjoint(
            [*(name for name, _ in reads.attributes), *(x.name for x in reads.chains)]
        )
        self.asks_for_types |= any(chain.name == "type" for chain in reads.chains)
        for module in reads.imports:
            self._meet(sys.modules.get(module), module)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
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
        last = chain.links[-1][1] if chain.links else chain.name
        origin = getattr(fact.value, "__name__" if isinstance(fact.value, ModuleType) else "__module__", "")
        if not chain.is_given_a_constant and last in _GENERATOR_MAKERS and str(origin).startswith(("numpy", "random")):
            raise NeedsEagerError(f"it makes a random generator without a literal seed; {USE_OUR_GENERATOR}")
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
        is_new_entry = len(passed) == len(chain.links) and isinstance(fact.value, dict) and chain.use is not Use.READ
        if self._matters(fact, chain.use) if len(passed) > len(chain.links) else not is_new_entry:
            self._guarded.update(passed)
            self._explore(fact)


def _spelled(key: Any) -> str:
    return repr(key) if is_plain(key) else f"<{type(key).__name__}>"


def _ancestors(fact: Fact) -> Iterator[Fact]:
    while fact.parent is not None:
        fact = fact.parent
        yield fact
