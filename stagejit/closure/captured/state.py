"""The captured state at the start of a trace, and the guards that it is the same at a later call."""

import keyword
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.closure.captured.facts import (
    ABSENT,
    USE_OUR_GENERATOR,
    Fact,
    Link,
    content_of,
    find_facts,
    is_container,
    is_plain,
)
from stagejit.closure.captured.stateful import Stateful
from stagejit.closure.guards import Miss, guard_static, miss_if
from stagejit.closure.signature import Static, static_key
from stagejit.closure.source import Source
from stagejit.eager.tensor import Tensor
from stagejit.errors import TracingError
from stagejit.trees import argument_paths, flatten

_GLOBAL_GENERATORS = {"np.random": vars(np.random)["random"].__self__, "random": vars(random)["random"].__self__}


def _holds_traced_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf._tracer is not None for leaf in flatten(value)[0])


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


class CapturedState:
    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves, tree = flatten((args, kwargs))
        objects = [each for each in zip(leaves, argument_paths(tree)) if not isinstance(each[0], Tensor | np.ndarray)]
        self._facts = find_facts([(fn, getattr(fn, "__name__", "fn")), *objects])
        self._draws = {name: content_of(generator) for name, generator in _GLOBAL_GENERATORS.items()}

    def changed_by_trace(self) -> str | None:
        """Names state that the function both reads and changes, which a replay would leave as it is."""
        changed = [fact for fact in self._facts if self._has_changed(fact)]
        rebound = [fact for fact in changed if fact.link is not Link.CONTENT and _holds_traced_tensor(fact.fetch())]
        if rebound:
            for fact in rebound:
                if fact.fetch() is not fact.value:
                    fact.restore()
            raise TracingError(
                f"a compiled function can't rebind {rebound[0].path} to a tensor. "
                f"Update it in place, as in {rebound[0].path}[...] = new, or return the new tensor."
            )
        drawn = [
            f"the state of {name} ({USE_OUR_GENERATOR})"
            for name, x in _GLOBAL_GENERATORS.items()
            if content_of(x) != self._draws[name]
        ]
        return next(iter([fact.path for fact in changed] + drawn), None)

    @staticmethod
    def _has_changed(fact: Fact) -> bool:
        now = fact.fetch()
        if fact.link is Link.CONTENT:
            return now != fact.value
        if is_plain(now):
            return static_key(now) != static_key(fact.value)
        return now is not fact.value or (fact.length is not None and len(now) != fact.length)

    def guard(self, source: Source) -> dict[Tensor, tuple[str, str]]:
        """Gives, for each tensor that was found, the variable that now holds it and its path."""
        names: dict[Fact, str] = {}
        tensors: dict[Tensor, tuple[str, str]] = {}
        for fact in self._facts:
            holder = names[fact.parent] if fact.parent else source.constant(fact.holder)
            reason, value = f"{fact.path} changed", fact.value
            if fact.link is Link.CONTENT:
                content = (
                    f"tuple({holder}.__dict__)"
                    if isinstance(fact.holder, Stateful)
                    else source.call(content_of, holder)
                )
                miss_if(source, f"{content} != {source.constant(value)}", reason)
                continue
            name = names[fact] = self._fetch(source, fact, holder, reason)
            if isinstance(value, Tensor):
                first, _ = tensors.setdefault(value, (name, fact.path))
                miss_if(
                    source,
                    f"type({name}) is not {source.constant(Tensor)}" if first == name else f"{name} is not {first}",
                    reason,
                )
            elif is_plain(value):
                guard_static(source, name, Static(static_key(value), value), reason)
            elif is_container(value) or isinstance(value, np.ndarray):
                length = "" if fact.length is None else f" or len({name}) != {fact.length}"
                miss_if(source, f"type({name}) is not {source.constant(type(value))}{length}", reason)
            else:
                miss_if(source, f"{name} is not {source.constant(value)}", reason)
        return tensors

    @staticmethod
    def _fetch(source: Source, fact: Fact, holder: str, reason: str) -> str:
        name, key = source.variable(), source.constant(fact.key)
        if fact.link is Link.OWN_ATTRIBUTE:
            expression = f"{holder}.__dict__.get({key}, {source.constant(ABSENT)})"
        elif fact.link is Link.ITEM:
            expression = f"{holder}[{key}]"
        else:
            expression = f"{holder}.{fact.key}" if _is_name(fact.key) else f"getattr({holder}, {key})"
        source.line(f"try: {name} = {expression}")
        source.line(f"except (AttributeError, LookupError, ValueError): return {source.constant(Miss(reason))}")
        return name
