"""Decides which attributes of an object are guarded.

On a user's object, those count whose names the code mentions, or all of them where it computes names. Objects and
names turn up in any order, so each new object is matched with the names so far, and each new name with the objects.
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
from stagejit.closure.captured.findings import Findings, Met, may_guard_global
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

_NAMESPACES = (SimpleNamespace, Namespace, threading.local)  # a library's classes, for a user's attributes
_SIGNATURE = ("__code__", "__defaults__", "__kwdefaults__")
SIGNATURE_NAMES = (*_SIGNATURE, "signature", "getfullargspec")  # by which code asks about a function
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


def takes_names(value: Any) -> bool:
    """Whether its attributes count only as the code mentions them, and not all at once."""
    if is_a(value, ModuleType):
        return author_of_module(own_dict(value).get("__name__")) is Author.USER or value is sys
    if value is ABSENT or is_a(value, Tensor | np.ndarray) or contents.array_summary(value):
        return False
    kind = value if is_a(value, type) else type(value)
    if author_of_class(kind) in (Author.STAGEJIT, Author.REPORTER) or _is_service(value):
        return True
    return bool(users_classes(kind)) or is_a(value, (*_NAMESPACES, FunctionType))


def _classes(value: Any) -> list[type]:
    """Where its attributes are looked up, in order."""
    return [*value.__mro__, *type(value).__mro__] if is_a(value, type) else list(type(value).__mro__)


def _users_classes(value: Any) -> list[type]:
    return [kind for kind in _classes(value) if author_of_class(kind) is Author.USER]


class Attributes:
    def __init__(self, findings: Findings, on_function: Callable[[FunctionType], None]) -> None:
        self._findings, self._originals = findings, findings.originals
        self._on_function = on_function
        self._mentions: defaultdict[str, set[Use]] = defaultdict(set)
        self._holders: defaultdict[str, list[Met]] = defaultdict(list)  # by the names of their attributes
        self._alike: defaultdict[int, list[Met]] = defaultdict(list)  # by the identity of their class or module
        self._methods: defaultdict[int, set[str]] = defaultdict(set)  # their names, by the identity of their code
        self._guarded_classes: set[int] = set()
        self._optional: set[str] = set()
        self._reflected: set[int] = set()  # the identities of classes and modules, and of `object` for all

    def mention(self, name: str, use: Use = Use.READ) -> None:
        """The code takes an attribute of this name from some object, which may be any that has one."""
        if use not in self._mentions[name]:
            self._mentions[name].add(use)
            self._findings.work.extend(
                partial(self._use_attribute, met, name, use) for met in self._holders.get(name, ())
            )

    def mention_methods(self, code: Any) -> None:
        """Syntax and libraries call methods without naming them."""
        for name in self._methods.get(id(code), ()):
            self.mention(name)

    def mention_optional(self, name: str) -> None:
        """Like `mention`, where the code would also notice that an object has no such attribute."""
        if name not in self._optional:
            self._optional.add(name)
            self._findings.work.extend(partial(self._guard_absence, met, name) for met in self._findings.met.values())
            self.mention(name)

    def look_up(self, subject: Any, name: str) -> None:
        """The code takes this attribute of `subject`, and would notice if it were absent."""
        self.mention(name)
        # An object that the trace made has the attributes of the one that it copies, or of its class.
        itself = self._findings.met.get(id(subject))
        for met in [itself] if itself else self._alike.get(id(type(subject)), ()):
            self._findings.work.append(partial(self._guard_absence, met, name))

    def has_met_like(self, value: Any) -> bool:
        """Whether the attributes of this value, or of one of its class, count only where they are mentioned."""
        return id(value if is_a(value, type | ModuleType) else type(value)) in self._alike

    def reflect(self, subject: Any) -> None:
        """Any attribute may be read, of this class or module, or of any object like `subject`, which may be a copy."""
        key = id(subject if is_a(subject, type | ModuleType) else type(subject))
        if key not in self._reflected:
            self._reflected.add(key)
            self._findings.work.extend(partial(self._guard_if_reflected, met) for met in self._findings.met.values())

    def meet_by_name(self, met: Met) -> None:
        value, path = met.value, met.path
        self._alike[id(value if is_a(value, type | ModuleType) else type(value))].append(met)
        self.await_mentions(met, [*self._attribute_names(value), *["__subclasses__"] * is_a(value, type)])
        self._findings.work.extend(partial(self._guard_absence, met, name) for name in self._optional)
        self._findings.work.append(partial(self._guard_if_reflected, met))
        for kind in _users_classes(value):
            self._guard_special_names(kind)
            for name, member in self._originals.attributes(kind).items():
                if is_a(function := _function_in(member), FunctionType) and author_of_function(function) is Author.USER:
                    self._methods[id(function.__code__)].add(name)
                    self._on_function(function)
                elif _is_special(name) and (callable(member) or type(member) is partialmethod):
                    self._findings.work.append(
                        partial(self._use_attribute, met, name, Use.READ)
                    )  # it may run no Python
        if hasattr(type(value), "__getattr__") or (is_a(value, ModuleType) and "__getattr__" in own_dict(value)):
            self._findings.guard_attribute_names(value, path)  # a new attribute would hide what that supplies
            self._findings.explore(self.fact_for(value, "__getattr__", path))
        if is_a(value, EnumType):
            for name, member in value.__members__.items():
                self._findings.hold(member, f"{path}.{name}")
        elif is_a(value, Enum):
            self._findings.hold(self._originals.attributes(value).get("_value_"), f"{path}.value")
        elif is_a(value, Stateful):
            self._findings.guard_attribute_names(value, path)
            for name in value._guarded_attributes():
                self._findings.explore(self.fact_for(value, name, path))

    def await_mentions(self, met: Met, names: Iterable[str]) -> None:
        """Guards each of these attributes if the code has mentioned its name, or as soon as it does."""
        for name in names:
            self._holders[name].append(met)
            self._findings.work.extend(
                partial(self._use_attribute, met, name, use) for use in self._mentions.get(name, ())
            )

    def fact_for(self, value: Any, name: str, path: str) -> Fact | None:
        """Gives the fact if it is plain data. Runs none of the user's code: a property or a method isn't called."""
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
        # `super()` and `type(self)` look past the first that is found, and a new one would hide it.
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
        self._findings.guard_attribute_names(value, path)
        hidden = self._originals.slots(value) if is_a(value, Stateful) else ()
        for name in self._attribute_names(value):
            if not _is_special(name) and name not in hidden and name != "_abc_impl":
                self._findings.explore(self.fact_for(value, name, path))

    def _use_attribute(self, met: Met, name: str, use: Use) -> None:
        if name == "__subclasses__":
            self._findings.guard_content(met.value, type.__subclasses__, f"the subclasses of {met.path}")
            self._findings.hold(type.__subclasses__(met.value), f"the subclasses of {met.path}")
        elif name == "grad" and contents.is_torch_leaf(met.value):
            self._findings.take(met.value, Link.ATTRIBUTE, name, f"{met.path}.grad")
        elif name in SIGNATURE_NAMES and is_a(met.value, FunctionType):
            for part in _SIGNATURE:
                self._findings.take(met.value, Link.ATTRIBUTE, part, f"{met.path}.{part}")
        elif is_a(met.value, ModuleType) and not met.takes_names:
            self._findings.note_if_peeks(self._findings.guard_library_global(met.value, name, met.path).value)
        elif (fact := self.fact_for(met.value, name, met.path)) and self._findings.matters(fact, use):
            self._findings.explore(fact)
            for field in fact.value if name == "__match_args__" else ():
                self.mention(field)

    def _attribute_names(self, value: Any) -> list[str]:
        names = [*self._originals.attributes(value), *self._originals.slots(value)]
        names += [name for kind in _users_classes(value) for name in self._originals.attributes(kind)]
        return [name for name in dict.fromkeys(names) if type(name) is str and name not in _NEVER_GUARDED]

    def _guard_absence(self, met: Met, name: str) -> None:
        if met.takes_names and name not in _NEVER_GUARDED and not (is_a(met.value, FunctionType) and _is_special(name)):
            for holder in [met.value, *_users_classes(met.value)]:
                if own_dict(holder) is not None and name not in self._originals.attributes(holder):
                    self._findings.guarded.add(self._findings.own_attribute(holder, name, f"{met.path}.{name}"))

    def _guard_if_reflected(self, met: Met) -> None:
        value = met.value
        author = author_of_class(type(value))
        is_private = author is Author.REPORTER or (author is Author.STAGEJIT and not is_a(value, Stateful))
        is_subject = id(value) in self._reflected or not self._reflected.isdisjoint(map(id, _classes(value)))
        if is_subject and met.takes_names and value is not sys and not is_private:
            if users := _users_classes(value):
                self._findings.guard_attribute_names(users[0], met.path)
            self.guard_whole(value, met.path)

    def _guard_special_names(self, kind: type) -> None:
        """Syntax would call a special method that the class gains."""
        if id(kind) not in self._guarded_classes:
            self._guarded_classes.add(id(kind))
            members = own_dict(kind)  # a live view
            self._findings.guard_content(
                members, contents.SpecialMethods(members), f"the special methods of {kind.__name__}"
            )
