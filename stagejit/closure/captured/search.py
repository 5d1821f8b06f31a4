"""Looks inside each value that the code can reach, and decides from its type how its contents are guarded.

`attributes.py` guards a user's object by the names that the code mentions. A library's object is guarded whole, since
the library's code isn't searched. When in doubt the search guards more, which at worst costs a needless retrace.
"""

from __future__ import annotations

import gc
import io
import operator
import os
import re
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from stagejit.closure.captured import contents, hazards, settings
from stagejit.closure.captured.attributes import SIGNATURE_NAMES, Attributes, is_guarded_by_name
from stagejit.closure.captured.bytecode import APPENDS, attributes_in_format
from stagejit.closure.captured.chains import Chains
from stagejit.closure.captured.facts import Fact, Link, Snapshot
from stagejit.closure.captured.findings import Findings, Visited
from stagejit.closure.captured.hazards import UnguardableError
from stagejit.closure.captured.libraries import (
    Author,
    author_of_class,
    author_of_function,
    author_of_module,
    users_classes,
)
from stagejit.eager.complex_tensor import real_tensors
from stagejit.eager.tensor import Tensor
from stagejit.holders import ABSENT, CONTAINERS, SEQUENCES, WRAPPERS, has_native_state, is_a, is_plain, own_dict

_MOST_LIBRARY_BYTES = 64 << 20
_LONG_SEQUENCE = 32
_LRU_CACHE = type(cache(len))
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_CONTAINER_SETTINGS = {defaultdict: "default_factory", deque: "maxlen"}


def _context_value(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _is_libraries_own(function: FunctionType) -> bool:
    """Whether a library defines the function at its top level, as opposed to making it from a user's objects."""
    module = sys.modules.get(function.__module__) if author_of_module(function.__module__) is not Author.USER else None
    return module is not None and own_dict(module).get(function.__name__) is function


class Policy:
    """What differs between the front ends that search. The methods here do what `sj.compile` needs."""

    guards_writes = False  # whether state that the code only writes to, such as a log, is guarded too

    def adopts(self, value: Any, path: str, findings: Findings) -> bool:
        """Whether the front end guards what is inside this object, so that the search leaves it closed."""
        return False

    def hides_private_attributes(self, value: Any) -> bool:
        """Whether an adopted object's private attributes go unguarded even if the code mentions their names."""
        return True


class Search:
    """One search. The observer gives names to `chains` and `attributes`, and `findings.settle()` then follows them."""

    def __init__(self, on_function: Callable[[FunctionType], None], policy: Policy) -> None:
        self.findings, self._policy = Findings(self._open, policy.guards_writes), policy
        self.attributes = Attributes(self.findings, on_function)
        self.chains = Chains(self.findings, self.attributes)
        self._originals, self._on_function = self.findings.originals, on_function
        self._library_bytes = 0

    def _open(self, fact: Fact) -> None:
        """Looks inside the fact's value, any part of which the code may read."""
        value, path = fact.value, fact.path
        if is_a(value, Tensor) or value is ABSENT or value is sys.modules:
            return
        if type(value) is str:
            for name in attributes_in_format(value):
                self.attributes.mention(name)
        elif is_a(value, np.ndarray):
            self._open_array(fact)
        elif is_a(value, CONTAINERS) and not is_plain(value):
            self._open_container(fact)
        elif not is_plain(value) or users_classes(type(value)):
            return self._visit(value, path, fact.is_in_library)
        if own_dict(value):
            fact.by_identity = True
            self._visit(value, path, fact.is_in_library)
        elif users_classes(type(value)):
            self._visit(type(value), path, False)
            if own_dict(value) is not None:
                self.findings.guarded.add(
                    self.findings.fact(value, Link.NAMES, None, f"the attributes of {path}", fact, ())
                )

    def _open_array(self, fact: Fact) -> None:
        array = fact.value
        if fact.is_in_library:
            self._count_library_bytes(array.nbytes, fact.path)
        summary = contents.text_content if array.dtype.kind == "T" else contents.array_content
        self.findings.guard_content(array, summary, fact.path, fact).snapshot = Snapshot(array)
        self._guard_members(contents.objects_in(array), fact)

    def _open_container(self, fact: Fact) -> None:
        container, path = fact.value, fact.path
        items = self._originals.items(container)
        is_sequence = is_a(container, SEQUENCES)
        is_long = is_sequence and len(items) > _LONG_SEQUENCE and all(map(is_plain, items))
        if is_sequence and not is_long:
            fact.length, fact.snapshot = len(items), Snapshot(container, items)
        else:
            members = self.findings.fact(container, Link.CONTENT, contents.Members(list(items)), path, fact, True)
            members.snapshot = Snapshot(container, items)
            self.findings.guarded.add(members)
        for kind, name in _CONTAINER_SETTINGS.items():
            if is_a(container, kind):
                self.findings.explore(self.findings.fact(container, Link.ATTRIBUTE, name, f"{path}.{name}", fact))
        if is_long or any(x.value is container for x in fact.ancestors()):
            return
        if not is_sequence:
            self._guard_members(items, fact)
        if is_sequence or type(items) is dict:
            for key in range(len(items)) if is_sequence else items:
                spelled = repr(key) if is_plain(key) else f"<{type(key).__name__}>"
                self.findings.explore(self.findings.item(container, key, f"{path}[{spelled}]", fact))

    def _guard_members(self, members: Iterable[Any], fact: Fact) -> None:
        for member in members:
            if is_a(member, Tensor):
                self.findings.keys.update((member, *real_tensors(member)))
            else:
                self.findings.guard_inside(member, f"a member of {fact.path}", fact.is_in_library)

    def _count_library_bytes(self, count: int, path: str) -> None:
        self._library_bytes += count
        if self._library_bytes > _MOST_LIBRARY_BYTES:
            problem = f"it can reach more than {_MOST_LIBRARY_BYTES >> 20} MiB in libraries' objects, such as {path}"
            raise UnguardableError(f"{problem}; pass the part that it needs as an argument")

    def _visit(self, value: Any, path: str, is_in_library: bool) -> None:
        """Looks inside an object that is guarded by identity. Each object is visited once."""
        if id(value) in self.findings.visited:
            return
        visited = self.findings.visited[id(value)] = Visited(value, path, is_guarded_by_name(value))
        if self._policy.adopts(value, path, self.findings):
            is_hiding = self._policy.hides_private_attributes(value)
            names = self._public_names(value) if is_hiding else self._originals.attributes(value)
            return self.attributes.await_mentions(visited, names)
        self.findings.guard_setting(settings.implied_by((value if is_a(value, type) else type(value)).__module__))
        if visited.is_guarded_by_name:
            self.attributes.visit_by_name(visited)
        elif not is_a(value, type):  # a user may have put attributes on a library's object or module
            public = self._public_names(value)
            self.attributes.await_mentions(visited, [*public, *["grad"] * contents.is_torch_leaf(value)])
            if users_classes(type(value)):  # such as a subclass of `DataFrame`
                self._visit(type(value), path, False)
        self.findings.note_if_inspects_generator(value)
        if is_a(value, FunctionType):
            self._visit_function(visited)
        elif not (is_a(value, type | ModuleType) or self._visit_wrapper(value, path)):
            self._visit_object(visited, is_in_library)

    def _public_names(self, value: Any) -> list[str]:
        return [name for name in self._originals.attributes(value) if not str(name).startswith("_")]

    def _visit_function(self, visited: Visited) -> None:
        function, path, author = visited.value, visited.path, author_of_function(visited.value)
        if author is Author.USER:
            self.attributes.await_mentions(visited, SIGNATURE_NAMES)
            return self._on_function(function)
        if author is Author.REPORTER or _is_libraries_own(function):
            return
        if "registry" in vars(function):  # `functools.singledispatch`, whose cells are caches
            return self.findings.guard_inside(function.registry, f"{path}.registry")
        if "__wrapped__" in vars(function):
            self.findings.explore(self.attributes.fact_for(function, "__wrapped__", path))
        for cell in function.__closure__ or ():  # a library's closure may hold the user's objects
            content = self._originals.slots(cell)["cell_contents"]
            if content is not ABSENT and (author is not Author.STAGEJIT or callable(content)):
                self.findings.guard_inside(content, path, True)

    def _visit_wrapper(self, value: Any, path: str) -> bool:
        """Looks through an object that stands for others, and says whether it is one."""
        kind = type(value)
        if kind in WRAPPERS:
            for name in WRAPPERS[kind]:
                self.findings.guard_value(value, Link.ATTRIBUTE, name, path)
            if kind is partial and is_a(value.func, BuiltinMethodType) and (hazard := hazards.of_builtin(value.func)):
                raise UnguardableError(f"{hazard.problem} through {path}; {hazard.fix}")  # `partial` calls it from C
        elif is_a(value, BuiltinMethodType | MethodWrapperType):
            if value in (getattr, hasattr, vars, dir):  # reflection through an alias, which the bytecode doesn't show
                self.attributes.reflect(object)
            elif value.__name__ not in APPENDS or not is_a(value.__self__, CONTAINERS):
                self.findings.guard_inside(value.__self__, path)
        elif kind in weakref.ProxyTypes:
            self.findings.guard_inside(value.__init__.__self__, path)
        elif is_a(value, weakref.WeakMethod):
            self.findings.guard_inside(value(), f"{path}()")
        elif is_a(value, weakref.ref):
            self.findings.guard_value(value, Link.RESULT, weakref.ref.__call__, f"{path}()")
        elif kind is ContextVar:
            self.findings.guard_value(value, Link.RESULT, _context_value, f"{path}.get()")
        elif is_a(value, _VIEWS):
            for viewed in gc.get_referents(value):
                self.findings.guard_inside(viewed, path)
        elif kind in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
            for name in re.findall(r"\w+", repr(value)):
                self.attributes.mention(name)
            self.findings.guard_inside(value.__reduce__(), path)
        elif kind is _LRU_CACHE:
            if author_of_module(getattr(value, "__module__", None)) is Author.USER:
                self.findings.caches.append((value, path, value.cache_info().misses))
                self.findings.guard_inside(value.__wrapped__, path)
                for result in contents.CacheEntries(value).results:
                    self.findings.guard_inside(result, f"a result of {path}")
        else:
            return False
        return True

    def _visit_object(self, visited: Visited, is_in_library: bool) -> None:
        value, path, kind = visited.value, visited.path, type(visited.value)
        author = author_of_class(kind)
        if contents.is_generator(value):
            self._visit_generator(value, path, is_in_library)
        elif is_a(value, io.IOBase):
            if hazards.has_more_to_read(value):
                raise UnguardableError(f"it can read from the file {path}; {hazards.FILE.fix}")
        elif author is Author.REPORTER:
            self.findings.explore(self.attributes.fact_for(value, "iterable", path))  # a progress bar yields its items
        elif contents.holds_an_address(value):
            raise UnguardableError(f"it can reach {path}, which points into compiled code; {hazards.HIDDEN.fix}")
        elif is_a(value, Iterator) and (author is not Author.USER or has_native_state(kind)):
            raise UnguardableError(f"it can take items from the iterator {path}; pass them as arguments instead")
        elif not is_a(value, np.ndarray) and (summary := contents.array_summary(value)):
            self._guard_library_content(value, summary, path)
        elif visited.is_guarded_by_name:
            for name in ("__wrapped__", "__func__", "__self__"):
                if name in self._originals.attributes(value):
                    self.findings.explore(self.attributes.fact_for(value, name, path))
            self._visit_native_state(value, path)
        elif not (contents.is_immutable(value) or value is os.environ):
            self.findings.in_library.add(id(value))
            self.attributes.guard_whole(value, path)
            self._visit_native_state(value, path)

    def _visit_generator(self, generator: Any, path: str, is_in_library: bool) -> None:
        """Remembers a generator's state, so that a draw is detected, and guards it if it is the user's own.

        A global generator, or one in a library's object, isn't guarded: other code draws from it between calls.
        """
        fact = self.findings.fact(generator, Link.CONTENT, contents.generator_content, f"the random generator {path}")
        fact.snapshot = fact.snapshot or Snapshot(generator)
        self.findings.generators.append(fact)
        if not is_in_library and not any(generator is x for x in contents.global_generators().values()):
            self.findings.guarded.add(fact)

    def _visit_native_state(self, value: Any, path: str) -> None:
        """Guards what the object keeps in C, where possible. It refuses a user's object that hides such state."""
        base = next((kind for kind in reversed(type(value).__mro__) if has_native_state(kind)), None)
        if base is None or (callable(value) and hasattr(value, "__name__")) or is_a(value, np.ndarray | np.generic):
            return
        author = author_of_class(base)
        if is_a(value, BaseException):
            return self.findings.guard_value(value, Link.ATTRIBUTE, "args", f"{path}.args")
        if author is Author.STANDARD_LIBRARY and is_guarded_by_name(value):
            return  # such as a subclass of `float` or of `dict`, whose content is guarded as its base's is
        if author not in (Author.USER, Author.PURE_LIBRARY, Author.STANDARD_LIBRARY):
            return
        if summary := contents.native_summary(value):
            self._guard_library_content(value, summary, path)
        elif author is Author.STANDARD_LIBRARY:
            self.findings.hidden.add(id(value))
        elif author is Author.PURE_LIBRARY:
            for part in gc.get_referents(value):
                if part is not own_dict(value):
                    self.findings.guard_inside(part, path, True)
        else:
            problem = f"it can reach {path}, a {type(value).__name__} whose state is hidden in compiled code"
            raise UnguardableError(f"{problem}; {hazards.HIDDEN.fix}")

    def _guard_library_content(self, value: Any, summary: contents.Summary, path: str) -> None:
        self._count_library_bytes(contents.byte_count(value, summary), path)
        self.findings.guard_content(value, summary, path).is_in_library = True
        for cell in contents.objects_in(value):
            self.findings.guard_inside(cell, f"a cell of {path}", True)
