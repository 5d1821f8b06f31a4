"""Decides which attributes of an object are guarded.

An attribute of a user's object is guarded if any code that ran mentions its name. If the code computes names, as with
`getattr` or `vars` (reflection), all of the object's attributes are guarded. Objects and names are found in any order,
so each new object is matched against the names found so far, and each new name against the objects.
"""

from __future__ import annotations

import sys
import threading
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, EnumType
from functools import partial, partialmethod
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from stagejit.closure.captured import contents, hazards
from stagejit.closure.captured.bytecode import Use
from stagejit.closure.captured.facts import Fact, Link
from stagejit.closure.captured.findings import Findings, Visited, may_guard_global
from stagejit.closure.captured.libraries import (
    Author,
    author_of_class,
    author_of_function,
    author_of_module,
    users_classes,
)
from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.tensor import Tensor
from stagejit.holders import ABSENT, WRAPPERS, is_a, own_dict

_NAMESPACES = (SimpleNamespace, Namespace, threading.local)  # a library's classes whose attributes the user sets
_SIGNATURE = ("__code__", "__defaults__", "__kwdefaults__")
SIGNATURE_NAMES = (*_SIGNATURE, "signature", "getfullargspec")  # code that mentions one inspects a function
_NEVER_GUARDED = {"__dict__", "__weakref__", "__class__", "__module__", "__doc__", "__name__", "__builtins__"}


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _function_in(member: Any) -> Any:
    """The function behind a class's static method, class method or property."""
    return getattr(member, WRAPPERS[type(member)][0]) if type(member) in WRAPPERS else member


def _is_service(value: Any) -> bool:
    return is_a(value, threading.Thread) or f"{type(value).__module__}.".startswith(
        tuple(f"{name}." for name in hazards.SERVICES)
    )


def is_guarded_by_name(value: Any) -> bool:
    """Whether an attribute of this value is guarded only if the code mentions its name, and not in any case."""
    if is_a(value, ModuleType):
        return author_of_module(own_dict(value).get("__name__")) is Author.USER or value is sys
    if value is ABSENT or is_a(value, Tensor | np.ndarray) or contents.array_summary(value):
        return False
    kind = value if is_a(value, type) else type(value)
    if author_of_class(kind) in (Author.STAGEJIT, Author.REPORTER) or _is_service(value):
        return True
    return bool(users_classes(kind)) or is_a(value, (*_NAMESPACES, FunctionType))


def _classes(value: Any) -> list[type]:
    """The classes in which the value's attributes are looked up, in order."""
    return [*value.__mro__, *type(value).__mro__] if is_a(value, type) else list(type(value).__mro__)


def _users_classes(value: Any) -> list[type]:
    return [kind for kind in _classes(value) if author_of_class(kind) is Author.USER]


class Attributes:
    """Matches the attribute names that the code mentions with the objects that the search visits."""

    def __init__(self, findings: Findings, on_function: Callable[[FunctionType], None]) -> None:
        self._findings, self._originals = findings, findings.originals
        self._on_function = on_function
        self._mentions: defaultdict[str, set[Use]] = defaultdict(set)
        self._holders: defaultdict[str, list[Visited]] = defaultdict(list)  # the objects that have each attribute
        self._by_class: defaultdict[int, list[Visited]] = defaultdict(list)  # objects, by the `id` of their class
        self._methods: defaultdict[int, set[str]] = defaultdict(set)  # a method's names, by the `id` of its code
        self._guarded_classes: set[int] = set()
        self._optional: set[str] = set()
        self._reflected: set[int] = set()  # the `id`s of classes and modules; that of `object` means every class

    def mention(self, name: str, use: Use = Use.READ) -> None:
        """Notes that the code uses an attribute of this name. Every object that has one is guarded."""
        if use not in self._mentions[name]:
            self._mentions[name].add(use)
            self._findings.work.extend(
                partial(self._use_attribute, visited, name, use) for visited in self._holders.get(name, ())
            )

    def mention_methods(self, code: Any) -> None:
        """Counts a running method as mentioned, since an operator or a library may call it without naming it."""
        for name in self._methods.get(id(code), ()):
            self.mention(name)

    def mention_optional(self, name: str) -> None:
        """Like `mention`, where the code would also notice that an object has no such attribute."""
        if name not in self._optional:
            self._optional.add(name)
            self._findings.work.extend(
                partial(self._guard_absence, visited, name) for visited in self._findings.visited.values()
            )
            self.mention(name)

    def look_up(self, subject: Any, name: str) -> None:
        """Notes that the code asks `subject` for this attribute, as by `hasattr`, so its absence is guarded too."""
        self.mention(name)
        # If the trace made `subject`, it may be a copy of a captured object, so guard all those of its class.
        itself = self._findings.visited.get(id(subject))
        for visited in [itself] if itself else self._by_class.get(id(type(subject)), ()):
            self._findings.work.append(partial(self._guard_absence, visited, name))

    def has_visited_like(self, value: Any) -> bool:
        """Whether this value, or another object of its class, has been visited and is guarded by name."""
        return id(value if is_a(value, type | ModuleType) else type(value)) in self._by_class

    def reflect(self, subject: Any) -> None:
        """Guards every attribute of a class or a module, or of each object that has the class of `subject`.

        The whole class is covered because `subject` may be a copy that the trace made of a captured object.
        """
        key = id(subject if is_a(subject, type | ModuleType) else type(subject))
        if key not in self._reflected:
            self._reflected.add(key)
            self._findings.work.extend(
                partial(self._guard_if_reflected, visited) for visited in self._findings.visited.values()
            )

    def visit_by_name(self, visited: Visited) -> None:
        """Starts to follow an object whose attributes are guarded as their names are mentioned."""
        value, path = visited.value, visited.path
        self._by_class[id(value if is_a(value, type | ModuleType) else type(value))].append(visited)
        self.await_mentions(visited, [*self._attribute_names(value), *["__subclasses__"] * is_a(value, type)])
        self._findings.work.extend(partial(self._guard_absence, visited, name) for name in self._optional)
        self._findings.work.append(partial(self._guard_if_reflected, visited))
        for kind in _users_classes(value):
            self._guard_special_names(kind)
            for name, member in self._originals.attributes(kind).items():
                if is_a(function := _function_in(member), FunctionType) and author_of_function(function) is Author.USER:
                    self._methods[id(function.__code__)].add(name)
                    self._on_function(function)
                elif _is_special(name) and (callable(member) or type(member) is partialmethod):
                    # This special method may run no Python, in which case its call would not be reported.
                    self._findings.work.append(partial(self._use_attribute, visited, name, Use.READ))
        if hasattr(type(value), "__getattr__") or (is_a(value, ModuleType) and "__getattr__" in own_dict(value)):
            self._findings.guard_attribute_names(value, path)  # a new attribute would bypass `__getattr__`
            self._findings.explore(self.fact_for(value, "__getattr__", path))
        if is_a(value, EnumType):
            for name, member in value.__members__.items():
                self._findings.guard_inside(member, f"{path}.{name}")
        elif is_a(value, Enum):
            self._findings.guard_inside(self._originals.attributes(value).get("_value_"), f"{path}.value")
        elif is_a(value, Stateful):
            self._findings.guard_attribute_names(value, path)
            for name in value._guarded_attributes():
                self._findings.explore(self.fact_for(value, name, path))

    def await_mentions(self, visited: Visited, names: Iterable[str]) -> None:
        """Guards each of these attributes if the code has mentioned its name, or as soon as it does."""
        for name in names:
            self._holders[name].append(visited)
            self._findings.work.extend(
                partial(self._use_attribute, visited, name, use) for use in self._mentions.get(name, ())
            )

    def fact_for(self, value: Any, name: str, path: str) -> Fact | None:
        """The fact for an attribute that is stored data, which the caller decides whether to guard.

        For a method or a property, this guards how the name is resolved, and gives None. It runs no user code.
        """
        if name in _NEVER_GUARDED or (value is sys and not may_guard_global(sys, name)):
            return None
        path, is_class = f"{path}.{name}", is_a(value, type)
        own = {} if is_class else self._originals.attributes(value)
        users = _users_classes(value)
        owners = [kind for kind in users if name in self._originals.attributes(kind)]
        in_classes = (self._originals.attributes(x) if x in users else vars(x) for x in _classes(value))
        found = next((members[name] for members in in_classes if name in members), ABSENT)
        if type(found) is MemberDescriptorType and name in self._originals.slots(value):
            return self._findings.fact(value, Link.ATTRIBUTE, name, path, value=self._originals.slots(value)[name])
        if owners and name not in own and not hasattr(type(found), "__get__") and len(owners) == 1:
            fact = self._findings.fact(value, Link.ATTRIBUTE, name, path, value=found)
            fact.is_inherited = value is not owners[0]
            return fact
        # Guard the name in each class up to the last that defines it. `super()` reaches the later definitions, and a
        # new definition in an earlier class would hide them.
        for kind in users[: users.index(owners[-1]) + 1] if owners else ():
            self._findings.explore(self._findings.own_attribute(kind, name, path))
        if name in own and not hasattr(type(found), "__set__"):
            return self._findings.fact(value, Link.ATTRIBUTE, name, path, value=own[name])
        if owners and not (is_class or is_a(value, Stateful)):
            self._findings.guard_content(value, type, f"the class of {path.rpartition('.')[0]}")
        is_fixed = is_class or is_a(value, Stateful) or _is_special(name) or own_dict(value) is None
        if name in own or (owners and not is_fixed):
            self._findings.explore(self._findings.own_attribute(value, name, path))
        return None

    def guard_whole(self, value: Any, path: str) -> None:
        """Guards the set of attributes and the value of each, whether the code mentions it or not."""
        self._findings.guard_attribute_names(value, path)
        hidden = self._originals.slots(value) if is_a(value, Stateful) else ()
        for name in self._attribute_names(value):
            if not _is_special(name) and name not in hidden and name != "_abc_impl":
                self._findings.explore(self.fact_for(value, name, path))

    def _use_attribute(self, visited: Visited, name: str, use: Use) -> None:
        if name == "__subclasses__":
            self._findings.guard_content(visited.value, type.__subclasses__, f"the subclasses of {visited.path}")
            self._findings.guard_inside(type.__subclasses__(visited.value), f"the subclasses of {visited.path}")
        elif name == "grad" and contents.is_torch_leaf(visited.value):
            self._findings.guard_value(visited.value, Link.ATTRIBUTE, name, f"{visited.path}.grad")
        elif name in SIGNATURE_NAMES and is_a(visited.value, FunctionType):
            for part in _SIGNATURE:
                self._findings.guard_value(visited.value, Link.ATTRIBUTE, part, f"{visited.path}.{part}")
        elif is_a(visited.value, ModuleType) and not visited.is_guarded_by_name:
            self._findings.note_if_inspects_generator(
                self._findings.guard_library_global(visited.value, name, visited.path).value
            )
        elif (fact := self.fact_for(visited.value, name, visited.path)) and self._findings.can_affect_result(fact, use):
            self._findings.explore(fact)
            for field in fact.value if name == "__match_args__" else ():
                self.mention(field)

    def _attribute_names(self, value: Any) -> list[str]:
        names = [*self._originals.attributes(value), *self._originals.slots(value)]
        names += [name for kind in _users_classes(value) for name in self._originals.attributes(kind)]
        return [name for name in dict.fromkeys(names) if type(name) is str and name not in _NEVER_GUARDED]

    def _guard_absence(self, visited: Visited, name: str) -> None:
        if (
            visited.is_guarded_by_name
            and name not in _NEVER_GUARDED
            and not (is_a(visited.value, FunctionType) and _is_special(name))
        ):
            for holder in [visited.value, *_users_classes(visited.value)]:
                if own_dict(holder) is not None and name not in self._originals.attributes(holder):
                    self._findings.guarded.add(self._findings.own_attribute(holder, name, f"{visited.path}.{name}"))

    def _guard_if_reflected(self, visited: Visited) -> None:
        value = visited.value
        author = author_of_class(type(value))
        is_private = author is Author.REPORTER or (author is Author.STAGEJIT and not is_a(value, Stateful))
        is_subject = id(value) in self._reflected or not self._reflected.isdisjoint(map(id, _classes(value)))
        if is_subject and visited.is_guarded_by_name and value is not sys and not is_private:
            if users := _users_classes(value):
                self._findings.guard_attribute_names(users[0], visited.path)
            self.guard_whole(value, visited.path)

    def _guard_special_names(self, kind: type) -> None:
        """Guards which special methods the class has, since an operator would call a new one without naming it."""
        if id(kind) not in self._guarded_classes:
            self._guarded_classes.add(id(kind))
            members = own_dict(kind)  # a live view
            self._findings.guard_content(
                members, contents.SpecialMethods(members), f"the special methods of {kind.__name__}"
            )
