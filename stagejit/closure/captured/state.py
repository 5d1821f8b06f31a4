"""The captured state at the start of a trace, and the guards that it is the same at a later call."""

import keyword
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stagejit.closure.captured.facts import (
    ABSENT,
    SEQUENCES,
    USE_OUR_GENERATOR,
    Fact,
    Link,
    Snapshot,
    content_of,
    is_plain,
)
from stagejit.closure.captured.search import Search
from stagejit.closure.guards import Miss, guard_static, miss_if
from stagejit.closure.signature import Static, static_key
from stagejit.closure.source import Source
from stagejit.eager.tensor import Tensor
from stagejit.trees import Tree, argument_paths, flatten

_GLOBAL_GENERATORS = {"np.random": vars(np.random)["random"].__self__, "random": vars(random)["random"].__self__}


def _as_plain(value: Any) -> Any:
    """A container as one that `flatten` opens."""
    return (
        [*value, *value.values()]
        if isinstance(value, dict)
        else list(value)
        if isinstance(value, deque | set)
        else value
    )


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _container_classes(tree: Tree | None) -> Iterator[tuple[type, str]]:
    """A named tuple's methods are code that the function may run."""
    if tree is not None:
        yield tree.kind, tree.kind.__name__
        for child in tree.children:
            yield from _container_classes(child)


class CapturedState:
    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves, tree = flatten((args, kwargs))
        objects = [each for each in zip(leaves, argument_paths(tree)) if not isinstance(each[0], Tensor | np.ndarray)]
        search = Search([(fn, getattr(fn, "__name__", "fn")), *objects, *dict(_container_classes(tree)).items()])
        self._facts, self.keys, self.asks_for_types = search.facts, frozenset(search.keys), search.asks_for_types
        self._watched = search.watched
        self.flags: list[tuple[Fact, Any]] = []  # that each replay sets, as the trace did
        self._draws = [
            Fact(None, x, Link.CONTENT, None, content_of(x), f"{name} ({USE_OUR_GENERATOR})", snapshot=Snapshot(x))
            for name, x in _GLOBAL_GENERATORS.items()
        ]

    def changed(self) -> list[Fact]:
        """State that the function both reads and changes, which a replay would leave as it is."""
        return [fact for fact in [*self._facts, *self._draws] if fact.has_changed()]

    def bound_to_tensor(self) -> Fact | None:
        """Something that the trace pointed at a tensor, which can't be replayed."""
        for fact in self.changed():
            now = (
                fact.holder
                if fact.link is Link.CONTENT
                else vars(fact.holder)
                if fact.link is Link.NAMES
                else fact.fetch()
            )
            if any(isinstance(leaf, Tensor) and leaf._tracer is not None for leaf in flatten(_as_plain(now))[0]):
                return fact
        return next((x for x in self._watched if isinstance(x.fetch(), Tensor) and x.has_changed()), None)

    def adopt_flags(self) -> bool:
        """Where the trace only flipped flags, as `model.eval()` does, leaves that to each replay instead."""
        made = [(fact, fact.fetch()) for fact in self.changed()]
        if not all(fact.link is Link.ATTRIBUTE and type(fact.value) is type(now) is bool for fact, now in made):
            return False
        self.flags = made
        self.restore()
        return True

    def restore(self) -> None:
        """Undoes a trace that is given up."""
        for fact in [*self.changed(), *(x for x in self._watched if isinstance(x.fetch(), Tensor))]:
            fact.restore()

    def guard(self, source: Source) -> dict[Tensor, tuple[str, str]]:
        """Gives, for each tensor that was found, the variable that now holds it and its path."""
        names: dict[Fact, str] = {}
        tensors: dict[Tensor, tuple[str, str]] = {}
        for fact in self._facts:
            holder = names[fact.parent] if fact.parent else source.constant(fact.holder)
            reason, value = f"{fact.path} changed", fact.value
            if fact.link in (Link.CONTENT, Link.NAMES):
                content = f"tuple({holder}.__dict__)" if fact.link is Link.NAMES else source.call(content_of, holder)
                miss_if(source, f"{content} != {source.constant(value)}", reason)
                continue
            name = names[fact] = self._fetch(source, fact, holder, reason)
            if isinstance(value, Tensor) and value not in self.keys:
                first, _ = tensors.setdefault(value, (name, fact.path))
                other = f"type({name}) is not {source.constant(Tensor)}" if first == name else f"{name} is not {first}"
                miss_if(source, other, reason)
            elif is_plain(value):
                guard_static(source, name, Static(static_key(value), value), reason)
            elif isinstance(value, (*SEQUENCES, dict, set, np.ndarray)) and not fact.by_identity:
                length = "" if fact.length is None else f" or len({name}) != {fact.length}"
                miss_if(source, f"type({name}) is not {source.constant(type(value))}{length}", reason)
            else:
                length = "" if fact.length is None else f" or len({name}) != {fact.length}"
                miss_if(source, f"{name} is not {source.constant(value)}{length}", reason)
        return tensors

    @staticmethod
    def _fetch(source: Source, fact: Fact, holder: str, reason: str) -> str:
        name, key = source.variable(), source.constant(fact.key)
        if fact.link is Link.OWN_ATTRIBUTE:
            expression = f"{holder}.__dict__.get({key}, {source.constant(ABSENT)})"
        elif fact.link is Link.ITEM and isinstance(fact.holder, defaultdict):
            expression = f"{holder}.get({key}, {source.constant(ABSENT)})"
        elif fact.link is Link.ITEM:
            expression = f"{holder}[{key}]"
        else:
            expression = f"{holder}.{fact.key}" if _is_name(fact.key) else f"getattr({holder}, {key})"
        source.line(f"try: {name} = {expression}")
        source.line(f"except (AttributeError, LookupError, ValueError): return {source.constant(Miss(reason))}")
        return name
