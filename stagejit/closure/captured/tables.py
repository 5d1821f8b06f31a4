"""A quick first check of many facts, for state as large as a library's model.

Nearly always, each fact finds the very object that it found before. Then no holder has changed either, so the facts
don't depend on one another, and can be checked from flat tables by loops that run in C. If that check fails, the
ordinary guards decide, since they may accept an equal value, and they can say what changed.
"""

from itertools import repeat, starmap
from operator import getitem, is_
from typing import Any

from stagejit.closure.captured.contents import Members
from stagejit.closure.captured.facts import Fact, Link, has_python_lookup
from stagejit.holders import ABSENT, CONTAINERS, is_a, own_dict

_KEYS: Any = type(dict[str, Any]().keys())


class _Lookups:
    """Holders, with a key for each and the value that it must give."""

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []

    def add(self, holder: Any, key: Any, value: Any) -> None:
        self.holders.append(holder)
        self.keys.append(key)
        self.values.append(value)


class FactTables:
    """Takes those of the facts that fit a table. The `others` need ordinary guards, and their holders are constants."""

    def __init__(self, facts: list[Fact]) -> None:
        self._attributes, self._items = _Lookups(), _Lookups()
        self._namespaces: dict[int, Any] = {}  # by the `id` of their owners
        self._absent: dict[int, tuple[Any, set[Any]]] = {}  # by `id`, each dict's keys and those that it must not have
        self._sized: list[Any] = []
        self._lengths: list[int] = []
        self._named: list[Any] = []
        self._names: list[tuple[Any, ...]] = []
        self.others: list[Fact] = []
        taken: set[Fact | None] = {None}
        for fact in facts:
            if fact.parent in taken and not fact.has_changed() and self._take(fact):
                taken.add(fact)
            else:
                self.others.append(fact)

    def _namespace(self, holder: Any) -> Any:
        """The holder's `__dict__`. An object can be given another one, so that is checked too, except for a class."""
        if id(holder) not in self._namespaces:
            namespace = self._namespaces[id(holder)] = own_dict(holder)
            if not is_a(holder, type):
                self._attributes.add(holder, "__dict__", namespace)
        return self._namespaces[id(holder)]

    def _add_item(self, container: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            self._absent.setdefault(id(container), (container.keys(), set()))[1].add(key)
        else:
            self._items.add(container, key, value)

    def _add_length(self, container: Any, length: int) -> None:
        self._sized.append(container)
        self._lengths.append(length)

    def _take_members(self, container: Any) -> bool:
        if not container:
            self._add_length(container, 0)
        elif all(type(x) is str for x in container):
            self._named.append(container)
            self._names.append(tuple(container))
        else:
            return False
        return True

    def _take(self, fact: Fact) -> bool:
        holder, link, value = fact.holder, fact.link, fact.value
        if link is Link.CONTENT:
            return type(fact.key) is Members and type(holder) in CONTAINERS and self._take_members(holder)
        if link is Link.RESULT or has_python_lookup(holder):
            return False
        if link is Link.NAMES:
            self._named.append(self._namespace(holder))
            self._names.append(value)
            return True
        can_resize = fact.length is not None and not is_a(value, tuple)
        if fact.fetch() is not value or (can_resize and type(value) not in CONTAINERS):
            return False
        if link is Link.ITSELF or (link is Link.ITEM and is_a(holder, tuple)):
            pass  # it can't change
        elif link is Link.OWN_ATTRIBUTE:
            self._add_item(self._namespace(holder), fact.key, value)
        elif link is Link.ITEM and (type(holder) is dict or (type(holder) is list and value is not ABSENT)):
            self._add_item(holder, fact.key, value)
        elif link is Link.ATTRIBUTE and value is not ABSENT:
            self._attributes.add(holder, fact.key, value)
        else:
            return False
        if can_resize:
            self._add_length(value, len(value))
        return True

    def hold(self) -> bool:
        attributes, items = self._attributes, self._items
        try:
            return (
                all(map(is_, map(getitem, items.holders, items.keys), items.values))
                and list(map(tuple, self._named)) == self._names
                and all(map(is_, map(getattr, attributes.holders, attributes.keys, repeat(ABSENT)), attributes.values))
                and list(map(len, self._sized)) == self._lengths
                and all(starmap(_KEYS.isdisjoint, self._absent.values()))
            )
        except (LookupError, ValueError):  # the second is for an empty closure cell
            return False
