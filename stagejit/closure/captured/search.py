"""Follows names to values: the state that the code which has run can reach.

On a user's object, the attributes count whose names that code mentions, or all of them where it computes names.
A library's object counts whole. Finding more than a call reads costs only a retrace.
"""

from __future__ import annotations

import gc
import io
import operator
import os
import re
import sys
import threading
import weakref
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from enum import Enum, EnumType
from functools import cache, cached_property, partial, partialmethod
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.captured import contents, hazards, settings
from stagejit.closure.captured.bytecode import APPENDS, Chain, Use, attributes_in_format
from stagejit.closure.captured.facts import Fact, Link, Snapshot, has_python_lookup
from stagejit.closure.captured.hazards import UnguardableError
from stagejit.closure.captured.holders import (
    ABSENT,
    CONTAINERS,
    SEQUENCES,
    Originals,
    has_native_state,
    is_a,
    is_plain,
    own_dict,
)
from stagejit.closure.captured.libraries import (
    Author,
    author_of_class,
    author_of_function,
    author_of_module,
    package_of,
    users_classes,
)
from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.tensor import Tensor

_MOST_FACTS = 20_000
_MOST_LIBRARY_BYTES = 64 << 20
_LONG_SEQUENCE = 32
_FETCH = object()
_LRU_CACHE = type(cache(len))
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_NAMESPACES = (SimpleNamespace, Namespace, threading.local)  # a library's classes, for a user's attributes
_CONTAINER_SETTINGS = {defaultdict: "default_factory", deque: "maxlen"}
_SIGNATURE = ("__code__", "__defaults__", "__kwdefaults__")
_SIGNATURE_NAMES = (*_SIGNATURE, "signature", "getfullargspec")  # by which code asks about a function
_NEVER_GUARDED = {"__dict__", "__weakref__", "__class__", "__module__", "__doc__", "__name__", "__builtins__"}


class _Met(NamedTuple):
    """An object that is guarded by its identity, and so can be the fixed holder of further facts."""

    value: Any
    path: str
    takes_names: bool  # whether its attributes are guarded as they are mentioned


def _context_value(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _function_in(member: Any) -> Any:
    """The function behind a class's static method, class method or property."""
    return getattr(member, _WRAPPERS[type(member)][0]) if type(member) in _WRAPPERS else member


class Search:
    """Each method only notes what is to be followed. `settle` does that."""

    def __init__(self, on_function: Callable[[FunctionType], None]) -> None:
        self.keys: set[Tensor] = set()  # that are in a set or key a dict, so that their identity matters
        self.generators: list[Fact] = []  # the state of each random generator, guarded or not
        self.peeked_at: list[Any] = []  # the global generators whose state the code can ask for
        self.caches: list[tuple[Any, str, int]] = []  # of `functools`, each with its path and its misses so far
        self.written: list[Fact] = []  # logs and counters, which aren't guarded
        self.handed_on: list[Fact] = []  # built-in functions, whose calls from compiled code aren't reported
        self.hidden: set[int] = set()  # the identities of the objects whose state can't be summarised
        self.originals = Originals()
        self._on_function = on_function
        self._facts: dict[tuple[Any, Link, Any], Fact] = {}
        self._guarded: set[Fact] = set()
        self._opened: set[Fact] = set()
        self._work: deque[Callable[[], Any]] = deque()
        self._met: dict[int, _Met] = {}
        self._stored_into: dict[int, tuple[Any, str]] = {}
        self._mentions: defaultdict[str, set[Use]] = defaultdict(set)
        self._holders: defaultdict[str, list[_Met]] = defaultdict(list)  # by the names of their attributes
        self._alike: defaultdict[int, list[_Met]] = defaultdict(list)  # by the identity of their class or module
        self._methods: defaultdict[int, set[str]] = defaultdict(set)  # their names, by the identity of their code
        self._guarded_classes: set[int] = set()
        self._optional: set[str] = set()
        self._reflected: set[int] = set()  # the identities of classes and modules, and of `object` for all
        self._in_library: set[int] = set()
        self._library_bytes = 0

    @property
    def facts(self) -> list[Fact]:
        """Those to guard, each after its parent."""
        return [fact for fact in self._facts.values() if fact in self._guarded]

    def settle(self) -> None:
        while self._work:
            self._work.popleft()()

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._met or (id(value), Link.ITSELF, None) in self._facts

    def stores(self, names: Iterable[str]) -> Iterator[Fact]:
        """The attributes of these names as they were at first, on each object that the code may have stored into."""
        for value, path in [*self._stored_into.values(), *((x.value, x.path) for x in self._met.values())]:
            if is_a(own_dict(value), dict) and not is_a(value, FunctionType):
                before = self.originals.attributes(value)
                for name in names:
                    if before.get(name, ABSENT) is not own_dict(value).get(name, ABSENT):
                        yield Fact(None, value, Link.OWN_ATTRIBUTE, name, before.get(name, ABSENT), f"{path}.{name}")

    # What the code names

    def hold(self, value: Any, path: str, is_in_library: bool = False) -> None:
        """Anything in `value` may be read, and something else vouches that the function finds this very object."""
        if not (is_a(value, Tensor) or (is_plain(value) and not users_classes(type(value)))):
            fact = self._fact(value, Link.ITSELF, None, path)
            fact.is_in_library |= is_in_library
            self._explore(fact)

    def take(self, holder: Any, link: Link, key: Any, path: str) -> None:
        """Anything in what `holder` has there now may be read."""
        self._explore(self._fact(holder, link, key, path))

    def guard_content(self, holder: Any, summary: contents.Summary, path: str, parent: Fact | None = None) -> Fact:
        fact = self._fact(holder, Link.CONTENT, summary, path, parent)
        self._guarded.add(fact)
        return fact

    def mention(self, name: str, use: Use = Use.READ) -> None:
        if use not in self._mentions[name]:
            self._mentions[name].add(use)
            self._work.extend(partial(self._use_attribute, met, name, use) for met in self._holders.get(name, ()))

    def mention_methods(self, code: Any) -> None:
        """Syntax and libraries call methods without naming them."""
        for name in self._methods.get(id(code), ()):
            self.mention(name)

    def mention_optional(self, name: str) -> None:
        if name not in self._optional:
            self._optional.add(name)
            self._work.extend(partial(self._guard_absence, met, name) for met in self._met.values())
            self.mention(name)

    def look_up(self, subject: Any, name: str) -> None:
        """The code takes this attribute of `subject`, and would notice if it were absent."""
        self.mention(name)
        # An object that the trace made has the attributes of the one that it copies, or of its class.
        for met in [self._met[id(subject)]] if id(subject) in self._met else self._alike.get(id(type(subject)), ()):
            self._work.append(partial(self._guard_absence, met, name))

    def has_met_like(self, value: Any) -> bool:
        """Whether the attributes of this value, or of one of its class, count only where they are mentioned."""
        return id(value if is_a(value, type | ModuleType) else type(value)) in self._alike

    def guard_setting(self, getter: settings.Getter | None) -> None:
        if getter is not None:
            path = f"{getter.__name__.lstrip('_')}()"
            if not is_a(setting := self.guard_content(getter, settings.ask, path).value, dict):
                self.hold(setting, path)

    def guard_identities(self) -> None:
        """The code can tell a container or an array from an equal one."""
        for fact in self._guarded:
            fact.by_identity = True

    def guard_classes(self) -> None:
        """The code asks for the classes of objects."""
        for met in self._met.values():
            if users_classes(type(met.value)) and not is_a(met.value, type | Enum):
                self.guard_content(met.value, type, f"the class of {met.path}")

    def reflect(self, subject: Any) -> None:
        """Any attribute may be read, of this class or module, or of any object like `subject`, which may be a copy."""
        key = id(subject if is_a(subject, type | ModuleType) else type(subject))
        if key not in self._reflected:
            self._reflected.add(key)
            self._work.extend(partial(self._guard_if_reflected, met) for met in self._met.values())

    def follow_cell(self, cell: CellType, chain: Chain) -> None:
        value = self.originals.slots(cell)["cell_contents"]
        self._follow(self._fact(cell, Link.ATTRIBUTE, "cell_contents", chain.name, value=value), chain)

    def follow_global(self, namespace: dict[str, Any], builtins: dict[str, Any], chain: Chain) -> None:
        if chain.name not in self.originals.items(namespace) and chain.name in builtins:
            self._guarded.add(self._item(namespace, chain.name, chain.name))  # which would hide the built-in
            if getattr(builtins[chain.name], "__module__", None) in ("builtins", "io", "_io"):
                return
            namespace = builtins
        self._follow(self._item(namespace, chain.name, chain.name), chain)

    def guard_names(self, namespace: dict[str, Any], path: str) -> None:
        members = contents.Members(list(self.originals.items(namespace)))
        self._guarded.add(self._fact(namespace, Link.CONTENT, members, path, value=True))

    def _follow(self, fact: Fact, chain: Chain) -> None:
        """Guards just the item or the attribute that the code takes, where it names one."""
        passed = [fact]
        for is_attribute, key in chain.links:
            value, taken = fact.value, None
            if is_attribute and is_a(value, ModuleType) and not self._takes_names(value):
                return self._follow_into_library(passed, chain)
            if is_attribute and self._takes_names(value) and not (is_a(value, CONTAINERS) or has_python_lookup(value)):
                taken = self._attribute(value, key, fact.path)
            elif not is_attribute and value is not sys.modules and _has_item(value, self.originals, key):
                taken = self._item(value, key, f"{fact.path}[{key!r}]", fact)
            if taken is None:
                break
            passed.append(fact := taken)
        self._note_if_handed_on(fact, chain)
        is_new_entry = len(passed) == len(chain.links) and type(fact.value) is dict and chain.use is not Use.READ
        if self._matters(fact, chain.use) if len(passed) > len(chain.links) else not is_new_entry:
            self._guarded.update(passed)
            self._explore(fact)

    def _follow_into_library(self, passed: list[Fact], chain: Chain) -> None:
        """A user may replace a library's global, as `mock.patch` does. `passed` leads to the library's module."""
        self._guarded.update(passed)
        last, library = passed[-1], passed[-1].value.__name__
        links = chain.links[len(passed) - 1 :]
        while links and links[0][0] and is_a(last.value, ModuleType) and _may_guard_global(last.value, links[0][1]):
            last, links = self._guard_library_global(last.value, links[0][1], last.path), links[1:]
        self._note_if_handed_on(last, chain)
        self._note_if_peeks(last.value)
        self.guard_setting(settings.implied_by(library))
        is_table = is_a(last.value, CONTAINERS) and package_of(library) not in ("numpy", "stagejit")
        is_report = author_of_class(type(last.value)) is Author.REPORTER and not callable(last.value)
        if is_table or is_report:
            self._follow(last, chain._replace(links=links))
        elif is_a(last.value, ModuleType) and not links:
            self.hold(last.value, last.path)

    def _guard_library_global(self, module: ModuleType, name: str, path: str) -> Fact:
        """The library's own value is guarded by its identity alone, and one that the user put there is searched."""
        fact = self._fact(own_dict(module), Link.ITEM, name, f"{path}.{name}")
        value = fact.value
        if author_of_function(value) is Author.USER if is_a(value, FunctionType) else users_classes(type(value)):
            self._explore(fact)
        elif author_of_module(module.__name__) is not Author.STAGEJIT:
            self._guarded.add(fact)
        return fact

    def _note_if_peeks(self, function: Any) -> None:
        if (generator := contents.global_generator_read_by(function)) is not None:
            self.peeked_at.append(generator)

    def _note_if_handed_on(self, fact: Fact, chain: Chain) -> None:
        if chain.is_handed_on and is_a(fact.value, BuiltinMethodType):
            self.handed_on.append(fact)

    def _matters(self, fact: Fact, use: Use) -> bool:
        """Not where a log is only appended to, a number only counted up, or something only stored into."""
        value = fact.value
        if use is Use.READ or is_a(value, Tensor | np.ndarray | Stateful):
            return True
        if use is Use.COUNT:
            self.written += [fact] if is_plain(value) else []
            return not is_plain(value)
        if use is Use.APPEND and type(value) not in (list, deque, set):
            return True
        if use is Use.STORE_INTO and contents.array_summary(value):
            return True
        self.originals.remember(value)
        if use is Use.STORE_INTO:
            self._stored_into[id(value)] = value, fact.path
        else:
            log = Snapshot(value, self.originals.items(value))
            self.written.append(Fact(None, value, Link.ITSELF, None, value, fact.path, snapshot=log))
        return False

    # Facts

    def _fact(
        self, holder: Any, link: Link, key: Any, path: str, parent: Fact | None = None, value: Any = _FETCH
    ) -> Fact:
        """A container may be replaced by another like it, so its items are taken from its `parent`."""
        identity = (parent or id(holder), link, key)
        if identity not in self._facts:
            if len(self._facts) >= _MOST_FACTS:
                problem = f"it can reach more than {_MOST_FACTS} values, too many to guard, such as {path}"
                raise UnguardableError(f"{problem}; keep them in an array, or pass the part that it needs")
            fact = self._facts[identity] = Fact(parent, holder, link, key, value, path)
            fact.is_in_library = parent.is_in_library if parent else id(holder) in self._in_library
            if value is _FETCH:
                fact.value = fact.fetch()
        return self._facts[identity]

    def _item(self, container: Any, key: Any, path: str, parent: Fact | None = None) -> Fact:
        items = self.originals.items(container)
        value = items.get(key, ABSENT) if type(items) is dict else items[key]
        return self._fact(container, Link.ITEM, key, path, parent, value)

    def _own_attribute(self, holder: Any, name: str, path: str) -> Fact:
        value = self.originals.attributes(holder).get(name, ABSENT)
        return self._fact(holder, Link.OWN_ATTRIBUTE, name, path, value=value)

    def _guard_attribute_names(self, holder: Any, path: str) -> None:
        if own_dict(holder) is not None:
            names = tuple(self.originals.attributes(holder))
            self._guarded.add(self._fact(holder, Link.NAMES, None, f"the attributes of {path}", value=names))

    def _explore(self, fact: Fact | None) -> None:
        if fact is not None and fact not in self._opened:
            self._opened.add(fact)
            self._guarded.add(fact)
            self._work.append(partial(self._open, fact))

    # Attributes

    def _takes_names(self, value: Any) -> bool:
        if is_a(value, ModuleType):
            return author_of_module(own_dict(value).get("__name__")) is Author.USER or value is sys
        if value is ABSENT or is_a(value, Tensor | np.ndarray) or contents.array_summary(value):
            return False
        kind = value if is_a(value, type) else type(value)
        if author_of_class(kind) in (Author.STAGEJIT, Author.REPORTER) or _is_service(value):
            return True
        return bool(users_classes(kind)) or is_a(value, (*_NAMESPACES, FunctionType))

    def _classes(self, value: Any) -> list[type]:
        """Where its attributes are looked up, in order."""
        return [*value.__mro__, *type(value).__mro__] if is_a(value, type) else list(type(value).__mro__)

    def _users_classes(self, value: Any) -> list[type]:
        return [kind for kind in self._classes(value) if author_of_class(kind) is Author.USER]

    def _attribute_names(self, value: Any) -> list[str]:
        names = [*self.originals.attributes(value), *self.originals.slots(value)]
        names += [name for kind in self._users_classes(value) for name in self.originals.attributes(kind)]
        return [name for name in dict.fromkeys(names) if type(name) is str and name not in _NEVER_GUARDED]

    def _use_attribute(self, met: _Met, name: str, use: Use) -> None:
        if name == "__subclasses__":
            self.guard_content(met.value, type.__subclasses__, f"the subclasses of {met.path}")
            self.hold(type.__subclasses__(met.value), f"the subclasses of {met.path}")
        elif name == "grad" and contents.is_torch_leaf(met.value):
            self.take(met.value, Link.ATTRIBUTE, name, f"{met.path}.grad")
        elif name in _SIGNATURE_NAMES and is_a(met.value, FunctionType):
            for part in _SIGNATURE:
                self.take(met.value, Link.ATTRIBUTE, part, f"{met.path}.{part}")
        elif is_a(met.value, ModuleType) and not met.takes_names:
            self._note_if_peeks(self._guard_library_global(met.value, name, met.path).value)
        elif (fact := self._attribute(met.value, name, met.path)) and self._matters(fact, use):
            self._explore(fact)
            for field in fact.value if name == "__match_args__" else ():
                self.mention(field)

    def _attribute(self, value: Any, name: str, path: str) -> Fact | None:
        """Gives the fact if it is plain data. Runs none of the user's code: a property or a method isn't called."""
        if name in _NEVER_GUARDED or (value is sys and not _may_guard_global(sys, name)):
            return None
        path, is_class = f"{path}.{name}", is_a(value, type)
        own = {} if is_class else self.originals.attributes(value)
        users = self._users_classes(value)
        owners = [kind for kind in users if name in self.originals.attributes(kind)]
        in_classes = (self.originals.attributes(x) if x in users else vars(x) for x in self._classes(value))
        found = next((members[name] for members in in_classes if name in members), ABSENT)
        if type(found) is MemberDescriptorType and name in self.originals.slots(value):
            return self._fact(value, Link.ATTRIBUTE, name, path, value=self.originals.slots(value)[name])
        if owners and name not in own and not hasattr(type(found), "__get__") and len(owners) == 1:
            fact = self._fact(value, Link.ATTRIBUTE, name, path, value=found)
            fact.is_inherited = value is not owners[0]
            return fact
        # `super()` and `type(self)` look past the first that is found, and a new one would hide it.
        for kind in users[: users.index(owners[-1]) + 1] if owners else ():
            self._explore(self._own_attribute(kind, name, path))
        if name in own and not hasattr(type(found), "__set__"):
            return self._fact(value, Link.ATTRIBUTE, name, path, value=own[name])
        if owners and not (is_class or is_a(value, Stateful)):
            self.guard_content(value, type, f"the class of {path.rpartition('.')[0]}")
        is_fixed = is_class or is_a(value, Stateful) or _is_special(name) or own_dict(value) is None
        if name in own or (owners and not is_fixed):
            self._explore(self._own_attribute(value, name, path))
        return None

    def _guard_absence(self, met: _Met, name: str) -> None:
        if met.takes_names and name not in _NEVER_GUARDED and not (is_a(met.value, FunctionType) and _is_special(name)):
            for holder in [met.value, *self._users_classes(met.value)]:
                if own_dict(holder) is not None and name not in self.originals.attributes(holder):
                    self._guarded.add(self._own_attribute(holder, name, f"{met.path}.{name}"))

    def _guard_if_reflected(self, met: _Met) -> None:
        value = met.value
        author = author_of_class(type(value))
        is_private = author is Author.REPORTER or (author is Author.STAGEJIT and not is_a(value, Stateful))
        is_subject = id(value) in self._reflected or not self._reflected.isdisjoint(map(id, self._classes(value)))
        if is_subject and met.takes_names and value is not sys and not is_private:
            if users := self._users_classes(value):
                self._guard_attribute_names(users[0], met.path)
            self._guard_whole(value, met.path)

    def _guard_whole(self, value: Any, path: str) -> None:
        self._guard_attribute_names(value, path)
        hidden = self.originals.slots(value) if is_a(value, Stateful) else ()
        for name in self._attribute_names(value):
            if not _is_special(name) and name not in hidden and name != "_abc_impl":
                self._explore(self._attribute(value, name, path))

    # Values

    def _open(self, fact: Fact) -> None:
        """Anything in this value may be read."""
        value, path = fact.value, fact.path
        if is_a(value, Tensor) or value is ABSENT or value is sys.modules:
            return
        if type(value) is str:
            for name in attributes_in_format(value):
                self.mention(name)
        elif is_a(value, np.ndarray):
            self._open_array(fact)
        elif is_a(value, CONTAINERS) and not is_plain(value):
            self._open_container(fact)
        elif not is_plain(value) or users_classes(type(value)):
            return self._meet(value, path, fact.is_in_library)
        if own_dict(value):
            fact.by_identity = True
            self._meet(value, path, fact.is_in_library)
        elif users_classes(type(value)):
            self._meet(type(value), path, False)
            if own_dict(value) is not None:
                self._guarded.add(self._fact(value, Link.NAMES, None, f"the attributes of {path}", fact, ()))

    def _open_array(self, fact: Fact) -> None:
        array = fact.value
        if fact.is_in_library:
            self._count_library_bytes(array.nbytes, fact.path)
        summary = contents.text_content if array.dtype.kind == "T" else contents.array_content
        self.guard_content(array, summary, fact.path, fact).snapshot = Snapshot(array)
        self._hold_members(contents.objects_in(array), fact)

    def _open_container(self, fact: Fact) -> None:
        container, path = fact.value, fact.path
        items = self.originals.items(container)
        is_sequence = is_a(container, SEQUENCES)
        is_long = is_sequence and len(items) > _LONG_SEQUENCE and all(map(is_plain, items))
        if is_sequence and not is_long:
            fact.length, fact.snapshot = len(items), Snapshot(container, items)
        else:
            members = self._fact(container, Link.CONTENT, contents.Members(list(items)), path, fact, True)
            members.snapshot = Snapshot(container, items)
            self._guarded.add(members)
        for kind, name in _CONTAINER_SETTINGS.items():
            if is_a(container, kind):
                self._explore(self._fact(container, Link.ATTRIBUTE, name, f"{path}.{name}", fact))
        if is_long or any(x.value is container for x in fact.ancestors()):
            return
        if not is_sequence:
            self._hold_members(items, fact)
        if is_sequence or type(items) is dict:
            for key in range(len(items)) if is_sequence else items:
                spelled = repr(key) if is_plain(key) else f"<{type(key).__name__}>"
                self._explore(self._item(container, key, f"{path}[{spelled}]", fact))

    def _hold_members(self, members: Iterable[Any], fact: Fact) -> None:
        for member in members:
            if is_a(member, Tensor):
                self.keys.add(member)
            else:
                self.hold(member, f"a member of {fact.path}", fact.is_in_library)

    def _count_library_bytes(self, count: int, path: str) -> None:
        self._library_bytes += count
        if self._library_bytes > _MOST_LIBRARY_BYTES:
            problem = f"it can reach more than {_MOST_LIBRARY_BYTES >> 20} MiB in libraries' objects, such as {path}"
            raise UnguardableError(f"{problem}; pass the part that it needs as an argument")

    def _meet(self, value: Any, path: str, is_in_library: bool) -> None:
        if id(value) in self._met:
            return
        met = self._met[id(value)] = _Met(value, path, self._takes_names(value))
        self.guard_setting(settings.implied_by((value if is_a(value, type) else type(value)).__module__))
        if met.takes_names:
            self._meet_by_name(met)
        elif not is_a(value, type):  # a user may have put attributes on a library's object or module
            public = [name for name in self.originals.attributes(value) if not str(name).startswith("_")]
            self._await_mentions(met, [*public, *["grad"] * contents.is_torch_leaf(value)])
            if users_classes(type(value)):  # such as a subclass of `DataFrame`
                self._meet(type(value), path, False)
        self._note_if_peeks(value)
        if is_a(value, FunctionType):
            self._meet_function(met)
        elif not (is_a(value, type | ModuleType) or self._meet_wrapper(value, path)):
            self._meet_object(met, is_in_library)

    def _await_mentions(self, met: _Met, names: Iterable[str]) -> None:
        for name in names:
            self._holders[name].append(met)
            self._work.extend(partial(self._use_attribute, met, name, use) for use in self._mentions.get(name, ()))

    def _meet_by_name(self, met: _Met) -> None:
        value, path = met.value, met.path
        self._alike[id(value if is_a(value, type | ModuleType) else type(value))].append(met)
        self._await_mentions(met, [*self._attribute_names(value), *["__subclasses__"] * is_a(value, type)])
        self._work.extend(partial(self._guard_absence, met, name) for name in self._optional)
        self._work.append(partial(self._guard_if_reflected, met))
        for kind in self._users_classes(value):
            self._guard_special_names(kind)
            for name, member in self.originals.attributes(kind).items():
                if is_a(function := _function_in(member), FunctionType) and author_of_function(function) is Author.USER:
                    self._methods[id(function.__code__)].add(name)
                    self._on_function(function)
                elif _is_special(name) and (callable(member) or type(member) is partialmethod):
                    self._work.append(partial(self._use_attribute, met, name, Use.READ))  # it may run no Python
        if hasattr(type(value), "__getattr__") or (is_a(value, ModuleType) and "__getattr__" in own_dict(value)):
            self._guard_attribute_names(value, path)  # a new attribute would hide what that supplies
            self._explore(self._attribute(value, "__getattr__", path))
        if is_a(value, EnumType):
            for name, member in value.__members__.items():
                self.hold(member, f"{path}.{name}")
        elif is_a(value, Enum):
            self.hold(self.originals.attributes(value).get("_value_"), f"{path}.value")
        elif is_a(value, Stateful):
            self._guard_attribute_names(value, path)
            for name in value._guarded_attributes():
                self._explore(self._attribute(value, name, path))

    def _guard_special_names(self, kind: type) -> None:
        """Syntax would call a special method that the class gains."""
        if id(kind) not in self._guarded_classes:
            self._guarded_classes.add(id(kind))
            members = own_dict(kind)  # a live view
            self.guard_content(members, contents.SpecialMethods(members), f"the special methods of {kind.__name__}")

    def _meet_function(self, met: _Met) -> None:
        function, path, author = met.value, met.path, author_of_function(met.value)
        if author is Author.USER:
            self._await_mentions(met, _SIGNATURE_NAMES)
            return self._on_function(function)
        if author is Author.REPORTER or _is_libraries_own(function):
            return
        if "registry" in vars(function):  # `functools.singledispatch`, whose cells are caches
            return self.hold(function.registry, f"{path}.registry")
        if "__wrapped__" in vars(function):
            self._explore(self._attribute(function, "__wrapped__", path))
        for cell in function.__closure__ or ():  # which a library made from the user's objects
            content = self.originals.slots(cell)["cell_contents"]
            if content is not ABSENT and (author is not Author.STAGEJIT or callable(content)):
                self.hold(content, path, True)

    def _meet_wrapper(self, value: Any, path: str) -> bool:
        """Looks through an object that stands for others, and says whether it is one."""
        kind = type(value)
        if kind in _WRAPPERS:
            for name in _WRAPPERS[kind]:
                self.take(value, Link.ATTRIBUTE, name, path)
            if kind is partial and is_a(value.func, BuiltinMethodType) and (hazard := hazards.of_builtin(value.func)):
                raise UnguardableError(f"{hazard.problem} through {path}; {hazard.fix}")  # which calls it unreported
        elif is_a(value, BuiltinMethodType | MethodWrapperType):
            if value in (getattr, hasattr, vars, dir):  # under another name
                self.reflect(object)
            elif value.__name__ not in APPENDS or not is_a(value.__self__, CONTAINERS):
                self.hold(value.__self__, path)
        elif kind in weakref.ProxyTypes:
            self.hold(value.__init__.__self__, path)
        elif is_a(value, weakref.WeakMethod):
            self.hold(value(), f"{path}()")
        elif is_a(value, weakref.ref):
            self.take(value, Link.RESULT, weakref.ref.__call__, f"{path}()")
        elif kind is ContextVar:
            self.take(value, Link.RESULT, _context_value, f"{path}.get()")
        elif is_a(value, _VIEWS):
            for viewed in gc.get_referents(value):
                self.hold(viewed, path)
        elif kind in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
            for name in re.findall(r"\w+", repr(value)):
                self.mention(name)
            self.hold(value.__reduce__(), path)
        elif kind is _LRU_CACHE:
            if author_of_module(getattr(value, "__module__", None)) is Author.USER:
                self.caches.append((value, path, value.cache_info().misses))
                self.hold(value.__wrapped__, path)
                for result in contents.CacheEntries(value).results:
                    self.hold(result, f"a result of {path}")
        else:
            return False
        return True

    def _meet_object(self, met: _Met, is_in_library: bool) -> None:
        value, path, kind = met.value, met.path, type(met.value)
        author = author_of_class(kind)
        if contents.is_generator(value):
            self._meet_generator(value, path, is_in_library)
        elif is_a(value, io.IOBase):
            if hazards.has_more_to_read(value):
                raise UnguardableError(f"it can read from the file {path}; {hazards.FILE.fix}")
        elif author is Author.REPORTER:
            self._explore(self._attribute(value, "iterable", path))  # which a progress bar passes on
        elif contents.holds_an_address(value):
            raise UnguardableError(f"it can reach {path}, which points into compiled code; {hazards.HIDDEN.fix}")
        elif is_a(value, Iterator) and (author is not Author.USER or has_native_state(kind)):
            raise UnguardableError(f"it can take items from the iterator {path}; pass them as arguments instead")
        elif not is_a(value, np.ndarray) and (summary := contents.array_summary(value)):
            self._guard_library_content(value, summary, path)
        elif met.takes_names:
            for name in ("__wrapped__", "__func__", "__self__"):
                if name in self.originals.attributes(value):
                    self._explore(self._attribute(value, name, path))
            self._meet_native_state(value, path)
        elif not (contents.is_immutable(value) or value is os.environ):
            self._in_library.add(id(value))
            self._guard_whole(value, path)
            self._meet_native_state(value, path)

    def _meet_generator(self, generator: Any, path: str, is_in_library: bool) -> None:
        """A library's object may hold a generator that it seldom uses, and that others draw from."""
        fact = self._fact(generator, Link.CONTENT, contents.generator_content, f"the random generator {path}")
        fact.snapshot = fact.snapshot or Snapshot(generator)
        self.generators.append(fact)
        if not is_in_library and not any(generator is x for x in contents.global_generators().values()):
            self._guarded.add(fact)

    def _meet_native_state(self, value: Any, path: str) -> None:
        base = next((kind for kind in reversed(type(value).__mro__) if has_native_state(kind)), None)
        if base is None or (callable(value) and hasattr(value, "__name__")) or is_a(value, np.ndarray | np.generic):
            return
        author = author_of_class(base)
        if is_a(value, BaseException):
            return self.take(value, Link.ATTRIBUTE, "args", f"{path}.args")
        if author is Author.STANDARD_LIBRARY and self._takes_names(value):
            return  # such as a subclass of `float` or of `dict`, whose content is guarded as its base's is
        if author not in (Author.USER, Author.PURE_LIBRARY, Author.STANDARD_LIBRARY):
            return
        if summary := contents.native_summary(value):
            self._guard_library_content(value, summary, path)
        elif author is Author.STANDARD_LIBRARY:
            self.hidden.add(id(value))
        elif author is Author.PURE_LIBRARY:
            for part in gc.get_referents(value):
                if part is not own_dict(value):
                    self.hold(part, path, True)
        else:
            problem = f"it can reach {path}, a {type(value).__name__} whose state is hidden in compiled code"
            raise UnguardableError(f"{problem}; {hazards.HIDDEN.fix}")

    def _guard_library_content(self, value: Any, summary: contents.Summary, path: str) -> None:
        self._count_library_bytes(contents.byte_count(value, summary), path)
        self.guard_content(value, summary, path).is_in_library = True
        for cell in contents.objects_in(value):
            self.hold(cell, f"a cell of {path}", True)


def _has_item(container: Any, originals: Originals, key: Any) -> bool:
    if type(container) not in (list, tuple, dict):
        return False
    items = originals.items(container)
    return key in items if type(container) is dict else type(key) is int and -len(items) <= key < len(items)


def _may_guard_global(module: ModuleType, name: str) -> bool:
    """A redirected output or a new module is no reason to trace again."""
    return name in own_dict(module) and not (module is sys and name in ("stdout", "stderr", "modules"))


def _is_libraries_own(function: FunctionType) -> bool:
    """Whether a library exports it, and didn't make it for a user."""
    module = sys.modules.get(function.__module__) if author_of_module(function.__module__) is not Author.USER else None
    return module is not None and own_dict(module).get(function.__name__) is function


def _is_service(value: Any) -> bool:
    return is_a(value, threading.Thread) or f"{type(value).__module__}.".startswith(
        tuple(f"{name}." for name in hazards.SERVICES)
    )
