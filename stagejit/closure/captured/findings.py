"""What a search has found so far, and what it has still to look into."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.captured import contents, settings
from stagejit.closure.captured.bytecode import Use
from stagejit.closure.captured.facts import Fact, Link, Snapshot
from stagejit.closure.captured.hazards import UnguardableError
from stagejit.closure.captured.libraries import Author, author_of_function, author_of_module, users_classes
from stagejit.closure.captured.originals import Originals
from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.tensor import Tensor
from stagejit.holders import ABSENT, is_a, is_plain, own_dict

_MOST_FACTS = 20_000
_FETCH = object()


class Visited(NamedTuple):
    """An object that the search has reached. It is guarded by identity, so further facts can use it as their holder."""

    value: Any
    path: str
    is_guarded_by_name: bool  # whether its attributes are guarded as they are mentioned


def may_guard_global(module: ModuleType, name: str) -> bool:
    """Leaves out `sys.stdout`, `sys.stderr` and `sys.modules`: a redirect or an import is no reason to trace again."""
    return name in own_dict(module) and not (module is sys and name in ("stdout", "stderr", "modules"))


class Findings:
    """The facts of one search, and its queue of work.

    `explore` only queues a fact. `settle` empties the queue, and calls `open_fact` to look inside each fact's value.
    With `guards_writes`, state that the code only writes to, such as a log, is guarded as if it were read.
    """

    def __init__(self, open_fact: Callable[[Fact], None], guards_writes: bool = False) -> None:
        self.guards_writes = guards_writes
        self.guarded: set[Fact] = set()
        self.work: deque[Callable[[], Any]] = deque()
        self.visited: dict[int, Visited] = {}  # by `id`
        self.originals = Originals()
        self.keys: set[Tensor] = set()  # tensors that are in a set or key a dict, so that their identity matters
        self.generators: list[Fact] = []  # the state of each random generator, guarded or not
        self.inspected_generators: list[Any] = []  # the global generators whose state the code can ask for
        self.caches: list[tuple[Any, str, int]] = []  # each cache of `functools`, its path and its misses so far
        self.written: list[Fact] = []  # logs and counters, which aren't guarded
        self.handed_on: list[Fact] = []  # built-ins passed as values; a call of one from C isn't reported
        self.hidden: set[int] = set()  # the identities of the objects whose state can't be summarised
        self.in_library: set[int] = set()  # the identities of libraries' objects, whose size is limited
        self._open = open_fact
        self._facts: dict[tuple[Any, Link, Any], Fact] = {}
        self._opened: set[Fact] = set()
        self._stored_into: dict[int, tuple[Any, str]] = {}

    @property
    def facts(self) -> list[Fact]:
        """The facts to guard, each after its parent."""
        return [fact for fact in self._facts.values() if fact in self.guarded]

    def settle(self) -> None:
        while self.work:
            self.work.popleft()()

    def has_seen(self, value: Any) -> bool:
        return id(value) in self.visited or (id(value), Link.ITSELF, None) in self._facts

    def stores(self, names: Iterable[str]) -> Iterator[Fact]:
        """The attributes of these names as they were at first, on each object that the code may have stored into."""
        for value, path in [*self._stored_into.values(), *((x.value, x.path) for x in self.visited.values())]:
            if is_a(own_dict(value), dict) and not is_a(value, FunctionType):
                before = self.originals.attributes(value)
                for name in names:
                    if before.get(name, ABSENT) is not own_dict(value).get(name, ABSENT):
                        yield Fact(None, value, Link.OWN_ATTRIBUTE, name, before.get(name, ABSENT), f"{path}.{name}")

    def guard_inside(self, value: Any, path: str, is_in_library: bool = False) -> None:
        """Guards what is inside `value`. Another guard must ensure that the function reaches this very object."""
        if not (is_a(value, Tensor) or (is_plain(value) and not users_classes(type(value)))):
            fact = self.fact(value, Link.ITSELF, None, path)
            fact.is_in_library |= is_in_library
            self.explore(fact)

    def guard_value(self, holder: Any, link: Link, key: Any, path: str) -> None:
        """Guards what `holder` now has under `key`, and what is inside that."""
        self.explore(self.fact(holder, link, key, path))

    def guard_content(self, holder: Any, summary: contents.Summary, path: str, parent: Fact | None = None) -> Fact:
        fact = self.fact(holder, Link.CONTENT, summary, path, parent)
        self.guarded.add(fact)
        return fact

    def guard_setting(self, getter: settings.Getter | None) -> None:
        if getter is not None:
            path = f"{getter.__name__.lstrip('_')}()"
            if not is_a(setting := self.guard_content(getter, settings.ask, path).value, dict):
                self.guard_inside(setting, path)

    def guard_identities(self) -> None:
        """Guards each container and array by identity, because the code compares some with `is`."""
        for fact in self.guarded:
            fact.by_identity = True

    def guard_classes(self) -> None:
        """Guards the class of each of the user's objects, because the code asks for classes, as with `isinstance`."""
        for visited in self.visited.values():
            if users_classes(type(visited.value)) and not is_a(visited.value, type | Enum):
                self.guard_content(visited.value, type, f"the class of {visited.path}")

    def guard_names(self, namespace: dict[str, Any], path: str) -> None:
        members = contents.Members(list(self.originals.items(namespace)))
        self.guarded.add(self.fact(namespace, Link.CONTENT, members, path, value=True))

    def guard_attribute_names(self, holder: Any, path: str) -> None:
        if own_dict(holder) is not None:
            names = tuple(self.originals.attributes(holder))
            self.guarded.add(self.fact(holder, Link.NAMES, None, f"the attributes of {path}", value=names))

    def guard_library_global(self, module: ModuleType, name: str, path: str) -> Fact:
        """The library's own value is guarded by its identity alone, and one that the user put there is searched."""
        fact = self.fact(own_dict(module), Link.ITEM, name, f"{path}.{name}")
        value = fact.value
        if author_of_function(value) is Author.USER if is_a(value, FunctionType) else users_classes(type(value)):
            self.explore(fact)
        elif author_of_module(module.__name__) is not Author.STAGEJIT:
            self.guarded.add(fact)
        return fact

    def note_if_inspects_generator(self, function: Any) -> None:
        if (generator := contents.global_generator_read_by(function)) is not None:
            self.inspected_generators.append(generator)

    def can_affect_result(self, fact: Fact, use: Use) -> bool:
        """Whether this use lets the value reach the result.

        It doesn't where a log is only appended to, a number only counted up, or an object only stored into.
        Those are remembered, so that a trace which is given up can be undone.
        """
        value = fact.value
        if use is Use.READ or self.guards_writes or is_a(value, Tensor | np.ndarray | Stateful):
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

    def fact(
        self, holder: Any, link: Link, key: Any, path: str, parent: Fact | None = None, value: Any = _FETCH
    ) -> Fact:
        """Finds or makes a fact, without guarding it.

        An equal container may replace the one that was seen. So an item has the container's fact as its `parent`, and
        the guard reads the item from whichever container is there at the time.
        """
        identity = (parent or id(holder), link, key)
        if identity not in self._facts:
            if len(self._facts) >= _MOST_FACTS:
                problem = f"it can reach more than {_MOST_FACTS} values, too many to guard, such as {path}"
                raise UnguardableError(f"{problem}; keep them in an array, or pass the part that it needs")
            fact = self._facts[identity] = Fact(parent, holder, link, key, value, path)
            fact.is_in_library = parent.is_in_library if parent else id(holder) in self.in_library
            if value is _FETCH:
                fact.value = fact.fetch()
        return self._facts[identity]

    def item(self, container: Any, key: Any, path: str, parent: Fact | None = None) -> Fact:
        items = self.originals.items(container)
        value = items.get(key, ABSENT) if type(items) is dict else items[key]
        return self.fact(container, Link.ITEM, key, path, parent, value)

    def own_attribute(self, holder: Any, name: str, path: str) -> Fact:
        value = self.originals.attributes(holder).get(name, ABSENT)
        return self.fact(holder, Link.OWN_ATTRIBUTE, name, path, value=value)

    def explore(self, fact: Fact | None) -> None:
        """Guards the fact, and queues its value to be looked into."""
        if fact is not None and fact not in self._opened:
            self._opened.add(fact)
            self.guarded.add(fact)
            self.work.append(partial(self._open, fact))
