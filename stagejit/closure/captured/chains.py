"""Follows a global or a closure cell along the attributes and items that the code spells out, as in `a.b["c"]`."""

from __future__ import annotations

import sys
from types import BuiltinMethodType, CellType, ModuleType
from typing import Any

from stagejit.closure.captured import settings
from stagejit.closure.captured.attributes import Attributes, is_guarded_by_name
from stagejit.closure.captured.bytecode import Chain, Use
from stagejit.closure.captured.facts import Fact, Link, has_python_lookup
from stagejit.closure.captured.findings import Findings, may_guard_global
from stagejit.closure.captured.libraries import Author, author_of_class, package_of
from stagejit.closure.captured.originals import Originals
from stagejit.holders import CONTAINERS, is_a


def _has_item(container: Any, originals: Originals, key: Any) -> bool:
    if type(container) not in (list, tuple, dict):
        return False
    items = originals.items(container)
    return key in items if type(container) is dict else type(key) is int and -len(items) <= key < len(items)


class Chains:
    def __init__(self, findings: Findings, attributes: Attributes) -> None:
        self._findings, self._attributes, self._originals = findings, attributes, findings.originals

    def follow_cell(self, cell: CellType, chain: Chain) -> None:
        value = self._originals.slots(cell)["cell_contents"]
        self._follow(self._findings.fact(cell, Link.ATTRIBUTE, "cell_contents", chain.name, value=value), chain)

    def follow_global(self, namespace: dict[str, Any], builtins: dict[str, Any], chain: Chain) -> None:
        if chain.name not in self._originals.items(namespace) and chain.name in builtins:
            # Guard that the global stays absent, since it would hide the built-in.
            self._findings.guarded.add(self._findings.item(namespace, chain.name, chain.name))
            if getattr(builtins[chain.name], "__module__", None) in ("builtins", "io", "_io"):
                return
            namespace = builtins
        self._follow(self._findings.item(namespace, chain.name, chain.name), chain)

    def _follow(self, fact: Fact, chain: Chain) -> None:
        """Guards only the items and attributes along the chain, and not the rest of each holder on the way."""
        passed = [fact]
        for is_attribute, key in chain.links:
            value, taken = fact.value, None
            if is_attribute and is_a(value, ModuleType) and not is_guarded_by_name(value):
                return self._follow_into_library(passed, chain)
            if is_attribute and is_guarded_by_name(value) and not (is_a(value, CONTAINERS) or has_python_lookup(value)):
                taken = self._attributes.fact_for(value, key, fact.path)
            elif not is_attribute and value is not sys.modules and _has_item(value, self._originals, key):
                taken = self._findings.item(value, key, f"{fact.path}[{key!r}]", fact)
            if taken is None:
                break
            passed.append(fact := taken)
        self._note_if_handed_on(fact, chain)
        is_new_entry = len(passed) == len(chain.links) and type(fact.value) is dict and chain.use is not Use.READ
        is_new_entry &= not self._findings.guards_writes
        if self._findings.can_affect_result(fact, chain.use) if len(passed) > len(chain.links) else not is_new_entry:
            self._findings.guarded.update(passed)
            self._findings.explore(fact)

    def _follow_into_library(self, passed: list[Fact], chain: Chain) -> None:
        """Guards the rest of a chain whose facts so far, `passed`, have reached a library's module.

        A library's globals need guards because a user may replace them, as `mock.patch` does.
        """
        self._findings.guarded.update(passed)
        last, library = passed[-1], passed[-1].value.__name__
        links = chain.links[len(passed) - 1 :]
        while links and links[0][0] and is_a(last.value, ModuleType) and may_guard_global(last.value, links[0][1]):
            last, links = self._findings.guard_library_global(last.value, links[0][1], last.path), links[1:]
        self._note_if_handed_on(last, chain)
        self._findings.note_if_inspects_generator(last.value)
        self._findings.guard_setting(settings.implied_by(library))
        is_table = is_a(last.value, CONTAINERS) and package_of(library) not in ("numpy", "stagejit")
        is_report = author_of_class(type(last.value)) is Author.REPORTER and not callable(last.value)
        if is_table or is_report:
            self._follow(last, chain._replace(links=links))
        elif is_a(last.value, ModuleType) and not links:
            self._findings.guard_inside(last.value, last.path)

    def _note_if_handed_on(self, fact: Fact, chain: Chain) -> None:
        if chain.is_handed_on and is_a(fact.value, BuiltinMethodType):
            self._findings.handed_on.append(fact)
