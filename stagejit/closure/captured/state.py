"""The captured state at the start of a trace, and the guards that it is the same at a later call."""

import keyword
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from stagejit.closure.captured.contents import (
    CacheEntries,
    Members,
    SpecialMethods,
    array_content,
    generator_content,
    global_generators,
)
from stagejit.closure.captured.facts import Fact, Link, Snapshot, attribute_of, has_python_lookup
from stagejit.closure.captured.hazards import USE_OUR_GENERATOR, UnguardableError
from stagejit.closure.captured.observer import Observer, StopTracing
from stagejit.closure.captured.tables import FactTables
from stagejit.closure.captured.watching import CannotWatchError, run_watched
from stagejit.closure.guards import Miss, guard_static, miss_if
from stagejit.closure.signature import Static, static_key
from stagejit.eager.complex_tensor import ComplexTensor
from stagejit.eager.tensor import Tensor
from stagejit.holders import ABSENT, CONTAINERS, SEQUENCES, builtin_base, is_a, is_plain, item_of, own_dict
from stagejit.source import Source
from stagejit.trees import Tree, argument_paths, flatten

_MOST_FACTS_OF_A_PATH = 500  # the facts that are found first are those that decide the first branches
_DRAWING_NAMES = ("rvs", "sample", "random", "torch")  # one of them is on the line that draws from a global generator


def _as_plain(value: Any) -> Any:
    """The contents of any built-in container, in a form that `flatten` opens."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, deque | set) else value


def _has_traced_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf._interceptor is not None for leaf in flatten(_as_plain(value))[0])


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _container_classes(tree: Tree | None) -> Iterator[type]:
    """A named tuple's class may hold state that the function reads."""
    if tree is not None:
        yield tree.kind
        for child in tree.children:
            yield from _container_classes(child)


def _misses(cached: Any) -> int:
    return cached.cache_info().misses


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_data, value))
    return is_plain(value) or is_a(value, np.ndarray | Tensor | FunctionType | type)


class CapturedState:
    """The state that one trace reads. The facts are complete once the function from `watched` has been traced."""

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], observer: Observer | None = None
    ) -> None:
        self.facts: list[Fact] = []
        self.flags: list[tuple[Fact, Any]] = []  # the booleans that the trace set, which each replay sets again
        self._observer = observer or Observer()
        self._draws = [
            Fact(None, x, Link.CONTENT, generator_content, generator_content(x), name, snapshot=Snapshot(x))
            for name, x in global_generators().items()
        ]
        self._filled_caches: list[Fact] = []
        self._module_count = len(sys.modules)
        leaves, tree = flatten((args, kwargs))
        objects = [each for each in zip(leaves, argument_paths(tree)) if not isinstance(each[0], Tensor | np.ndarray)]
        classes = [(kind, kind.__name__) for kind in set(_container_classes(tree))]
        self._observer.start(fn, [(fn, getattr(fn, "__name__", "fn")), *objects, *classes])
        self.keys = frozenset(self._observer.findings.keys)  # tensors whose identity matters, as the keys of a dict

    @property
    def asks_for_types(self) -> bool:
        return self._observer.asks_for_types

    @property
    def objects(self) -> list[Any]:
        """The objects that the search has reached."""
        return [visited.value for visited in self._observer.findings.visited.values()]

    def watched(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `fn` for its one call in the trace. The call raises `UnguardableError` if the search has to give up."""

        def call(*args: Any, **kwargs: Any) -> Any:
            observer = self._observer
            observer.base = sys._getframe()
            try:
                result = None if observer.refusal else run_watched(observer, partial(fn, *args, **kwargs))
                self._guard_caches()
                observer.finish()
            except UnguardableError as error:
                observer.refusal = observer.refusal or observer.located(str(error))
            except (StopTracing, CannotWatchError):
                if not observer.refusal:
                    raise
            finally:
                observer.base = None
                self.facts, self.keys = observer.findings.facts, frozenset(observer.findings.keys)
            if observer.refusal:
                raise UnguardableError(observer.refusal)
            return result

        return call

    def _guard_caches(self) -> None:
        """A function that `functools` caches may not run at all, so its entries are guarded in its place."""
        findings = self._observer.findings
        for cached, path, misses in findings.caches:  # the list may grow during the loop
            entries = CacheEntries(cached)
            findings.guard_content(cached, entries, f"the cache of {path}")
            new = [x for x in entries.results if not (findings.has_seen(x) or _has_traced_tensor(x))]
            for result in new:
                findings.guard_inside(result, f"a result of {path}")
            findings.settle()
            # The trace may have changed an object since it made it, so only the next one can guard that.
            if self._observer.hazard or not all(map(_is_data, new)):
                self._filled_caches.append(Fact(None, cached, Link.CONTENT, _misses, misses, f"the cache of {path}"))

    # What the trace did

    def changed(self) -> list[Fact]:
        """State that the function both reads and changes, which a replay would leave as it is."""
        facts = dict.fromkeys([*self.facts, *self._filled_caches, *self._observer.findings.generators, *self._draws])
        return [fact for fact in facts if fact.has_changed()]

    def hazard(self) -> str | None:
        """Describes an input that no guard can check, such as the clock or a random draw, with its line and the fix."""
        observer = self._observer
        if observer.refusal or observer.hazard:
            return observer.refusal or observer.hazard
        drawn = next((fact for fact in self.changed() if fact.key is generator_content), None)
        if drawn is None:
            return None
        if drawn not in self._draws:
            return observer.located(f"it draws from {drawn.path}; {USE_OUR_GENERATOR}")
        line = next((observer.lines[name] for name in _DRAWING_NAMES if name in observer.lines), observer.first_line)
        return f"{line}: it draws from the global generator of {drawn.path}; {USE_OUR_GENERATOR}"

    def may_be_initialising(self) -> bool:
        """Whether the hazard may belong to one-time set-up, because this call stored, imported or seeded something."""
        stores = [x for x in self.changed() if x.key is not generator_content and not x.is_in_library]
        has_imported = len(sys.modules) > self._module_count  # a module may draw random numbers as it loads
        if stores or self._observer.library_read_file:
            return True
        return not self._observer.hazard and (self._observer.sets_seed() or has_imported)

    def _stored_tensors(self) -> list[Fact]:
        """Attributes that aren't guarded, since nothing reads them, and that the trace pointed at tensors."""
        stores = self._observer.findings.stores(self._observer.stored_attributes)
        return [fact for fact in stores if isinstance(fact.fetch(), Tensor)]

    def bound_to_tensor(self) -> Fact | None:
        """A variable, an attribute or an item to which the trace assigned a tensor. A replay couldn't repeat that."""
        for fact in self.changed():
            whole = own_dict(fact.holder) if fact.link is Link.NAMES else fact.holder
            if _has_traced_tensor(whole if fact.link in (Link.CONTENT, Link.NAMES) else fact.fetch()):
                return fact
        return next(iter(self._stored_tensors()), None)

    def adopt_flags(self) -> bool:
        """Whether the trace changed nothing but booleans, as `model.eval()` does.

        If so, the changes are undone and recorded in `flags`, so that each replay makes them.
        """
        made = [(fact, fact.fetch()) for fact in self.changed()]
        if not all(fact.link is Link.ATTRIBUTE and type(fact.value) is type(now) is bool for fact, now in made):
            return False
        self.flags = made
        self.restore()
        return True

    def restore(self, logs_too: bool = False) -> None:
        """Undoes the changes of an abandoned trace. `logs_too` also undoes its appends to lists and its counting."""
        logs = self._observer.findings.written if logs_too else []
        # Classes come first, since an object may have a value from its class.
        for fact in sorted([*self.changed(), *self._stored_tensors(), *logs], key=lambda x: not is_a(x.holder, type)):
            fact.restore()

    def forget_search(self) -> None:
        """A trace that is kept needs only its facts, and not the copies of all that the search saw."""
        self._observer, self._draws = Observer(), []

    # Guards

    def has_data(self) -> bool:
        """Whether anything is guarded besides the identity of code, and constants such as `np.pi`."""
        facts = [fact for fact in self.facts if fact.holder is not vars(np) and fact.holder is not vars(math)]
        values = [fact.value for fact in facts if fact.link is not Link.ITSELF or fact.length is not None]
        return not all(x is ABSENT or callable(x) or is_a(x, ModuleType | CodeType) for x in values)

    def guard(self, source: Source) -> dict[Tensor, tuple[str, str]]:
        """Gives, for each tensor that was found, the variable that now holds it and its path."""
        return _guard(source, self.facts, self.keys)

    def tabled_guard(self) -> Callable[[], bool]:
        """A quicker check than `guard`'s, which may fail where that passes."""
        tables, source = FactTables(self.facts), Source("untabled", "")
        _guard(source, tables.others, self.keys)
        source.line("return None")
        check_others = source.build()
        return lambda: tables.hold() and check_others() is None

    def unchanged_part(self) -> Callable[[], Miss | None]:
        """Guards the state that the trace left unchanged. While that passes, the function takes the same path."""
        changed = set(self.changed())
        facts = [x for x in self.facts[:_MOST_FACTS_OF_A_PATH] if changed.isdisjoint([x, *x.ancestors()])]
        source = Source("unchanged", "")
        _guard(source, [x for x in facts if x.link is not Link.CONTENT], self.keys)
        source.line("return None")
        return source.build()


def _guard(source: Source, facts: Sequence[Fact], keys: frozenset[Tensor]) -> dict[Tensor, tuple[str, str]]:
    names: dict[Fact, str] = {}
    tensors: dict[Tensor, tuple[str, str]] = {}
    for fact in facts:
        if fact.link is Link.ITSELF and fact.length is None:
            names[fact] = source.constant(fact.holder)
            continue
        holder = names[fact.parent] if fact.parent in names else source.constant(fact.holder)
        reason, value = f"{fact.path} changed", fact.value
        if fact.link in (Link.CONTENT, Link.NAMES):
            miss_if(source, _content_differs(source, fact, holder), reason)
            continue
        if value is ABSENT and (namespace := _namespace(source, fact, holder)):
            miss_if(source, f"{source.constant(fact.key)} in {namespace}", reason)
            names[fact] = source.constant(ABSENT)
            continue
        name = names[fact] = source.variable()
        source.line(f"try: {name} = {_fetch(source, fact, holder)}")
        failure = (
            f"{name} = {source.constant(ABSENT)}" if value is ABSENT else f"return {source.constant(Miss(reason))}"
        )
        source.line(f"except (AttributeError, LookupError, ValueError): {failure}")
        length = "" if fact.length is None else f" or {_length(source, value, name)} != {fact.length}"
        if is_a(value, Tensor) and value not in keys:
            first, _ = tensors.setdefault(value, (name, fact.path))
            kind = source.constant(type(value))
            miss_if(source, f"type({name}) is not {kind}" if first == name else f"{name} is not {first}", reason)
            if type(value) is ComplexTensor and first == name:  # the trace captured its two parts
                for part, variable in zip(value._parts, source.unpack(f"{name}._parts", 2)):
                    tensors[part] = variable, f"a part of {fact.path}"
        elif is_plain(value):
            guard_static(source, name, Static(static_key(value), value), reason)
        elif is_a(value, (*SEQUENCES, dict, set, np.ndarray)) and not fact.by_identity:
            miss_if(source, f"type({name}) is not {source.constant(type(value))}{length}", reason)
        else:
            miss_if(source, f"{name} is not {source.constant(value)}{length}", reason)
    return tensors


def _own_dict(source: Source, fact: Fact, holder: str) -> str:
    if is_a(fact.holder, type):  # a class's view of its attributes is live, and slow to make
        return source.constant(own_dict(fact.holder))
    return source.call(own_dict, holder) if has_python_lookup(fact.holder) else f"{holder}.__dict__"


def _namespace(source: Source, fact: Fact, holder: str) -> str | None:
    """The dict that the fact is an entry of."""
    if fact.link is Link.OWN_ATTRIBUTE:
        return _own_dict(source, fact, holder)
    return holder if fact.link is Link.ITEM and type(fact.holder) is dict else None


def _content_differs(source: Source, fact: Fact, holder: str) -> str:
    if fact.link is Link.NAMES:
        return f"tuple({_own_dict(source, fact, holder)}) != {source.constant(fact.value)}"
    if type(fact.key) is SpecialMethods:
        return f"len({holder}) != {source.constant(fact.key)}.count and not {source.call(fact.key, holder)}"
    if type(fact.key) is Members and fact.key.is_empty and type(fact.holder) in CONTAINERS:
        return holder  # a PyTorch module has a dozen empty dicts of hooks
    if fact.key is type:
        return f"type({holder}) is not {source.constant(fact.value)}"
    if fact.key is array_content and type(fact.holder) is np.ndarray:  # common enough to be worth inlining
        parts = zip([f"{holder}.dtype", f"{holder}.shape", f"{holder}.tobytes()"], fact.value)
        return " or ".join(f"{now} != {source.constant(before)}" for now, before in parts)
    return f"{source.call(fact.key, holder)} != {source.constant(fact.value)}"


def _length(source: Source, sequence: Any, name: str) -> str:
    is_overridden = type(type(sequence).__len__) is FunctionType
    return source.call(builtin_base(sequence).__len__, name) if is_overridden else f"len({name})"


def _fetch(source: Source, fact: Fact, holder: str) -> str:
    """Source code that fetches the fact's value from `holder` without running any of the user's code."""
    key, kind = source.constant(fact.key), type(fact.holder)
    match fact.link:
        case Link.ITSELF:
            return holder
        case Link.RESULT:
            return f"{key}({holder})"
        case Link.OWN_ATTRIBUTE:
            return f"{_own_dict(source, fact, holder)}[{key}]"
        case Link.ITEM if type(kind.__getitem__) is FunctionType:
            return source.call(item_of, holder, key)
        case Link.ITEM if hasattr(kind, "__missing__") or fact.value is ABSENT:
            return source.call(dict.get, holder, key, source.constant(ABSENT))
        case Link.ITEM:
            return f"{holder}[{key}]"
    if has_python_lookup(fact.holder):
        return source.call(attribute_of, holder, key)
    return f"{holder}.{fact.key}" if _is_name(fact.key) else source.call(getattr, holder, key)
