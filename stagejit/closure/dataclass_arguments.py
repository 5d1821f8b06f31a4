"""Decides when a compiled function takes a dataclass by its fields, and not as one object.

By default a dataclass argument is an object like any other: its trace belongs to that instance, and what it holds is
captured state. That suits a model or a configuration, but a loop that passes a new instance each time would be
retraced forever. So once a function is seen to use a class as a mere container of tensors, instances of that class
are passed as `Fields`, which nests as any named tuple does.

The function then gets a copy, which `is` and a dict lookup could tell from the original if they had another reference
to compare it with. So an instance stays an object if the call holds it twice, or if the function also captures it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.conversions import is_transformed
from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor
from stagejit.tracing.records import NeedsEagerError
from stagejit.trees import (
    Tree,
    children_of,
    container,
    contains,
    dataclass_with,
    descendants,
    fields_of,
    flatten,
    is_changed,
    is_dataclass,
    is_dataclass_tree,
)

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Fields(NamedTuple):
    """A dataclass in the form in which the cache and the guards see it."""

    kind: type
    values: dict[str, Any]


class _RepeatedError(Exception):
    """An instance is reached twice, perhaps in a cycle."""


def _as_fields(value: Any, opens: Callable[[Any], bool]) -> Any:
    if type(value) is Tensor:
        return value
    if opens(value):
        return Fields(type(value), {name: _as_fields(x, opens) for name, x in fields_of(value).items()})
    return _rebuilt(value, lambda item: _as_fields(item, opens))


def _as_dataclasses(value: Any, made: dict[int, Any]) -> Any:
    """The inverse of `_as_fields`. It enters each instance that it makes in `made`, by its `id`."""
    if type(value) is Fields:
        instance = dataclass_with(value.kind, _as_dataclasses(value.values, made))
        made[id(instance)] = instance
        return instance
    return _rebuilt(value, lambda item: _as_dataclasses(item, made))


def has_fields(call: Call) -> bool:
    return contains(call, lambda item: type(item) is Fields)


def _rebuilt(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of a tuple, a list or a dict with its children converted. Any other value is returned as it is."""
    if not isinstance(value, tuple | list | dict) or (parts := children_of(value)) is None:
        return value
    return container(Tree(type(value), parts[0], ()), list(map(convert, parts[1])))


def taking_fields(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function that is being traced, so that it gets dataclasses again where the call has `Fields`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        made: dict[int, Any] = {}
        rebuilt = _as_dataclasses((args, kwargs), made)
        if not made:
            return fn(*args, **kwargs)
        returned = fn(*rebuilt[0], **rebuilt[1])
        afterwards = _as_fields(rebuilt, lambda item: made.pop(id(item), None) is not None)
        if is_changed(afterwards, *flatten((args, kwargs))):
            raise NeedsEagerError("it changes a dataclass, a list or a dict that it was passed")
        return returned

    return call


def _classes_holding(value: Any, test: Callable[[Any], bool]) -> set[type]:
    """The dataclasses in `value` that contain a leaf which passes the test. They may form a cycle."""
    return {type(item) for item in descendants(value) if is_dataclass(item) and contains(item, test)}


def _dataclasses_in(tree: Tree | None) -> Iterator[type]:
    if tree is not None:
        if is_dataclass_tree(tree):
            yield tree.kind
        for child in tree.children:
            yield from _dataclasses_in(child)


def _is_under_vmap(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf._interceptor is not None


def _is_being_differentiated(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (edge := read(leaf).edge) is not None and is_transformed([edge])


class DataclassArguments:
    """The classes that one compiled function takes by their fields.

    A class is added when the function returns an instance that holds tensors which it computed, as a training step
    does, or when a transform passes the function one copy of its argument after another.
    """

    def __init__(self) -> None:
        self._classes: set[type] = set()
        self._differentiated: dict[type, Any] = {}  # the first such instance of each class
        self._captured: dict[int, Any] = {}  # the instances that the function reaches by itself, by their `id`

    def add_classes(self, tree: Tree | None) -> None:
        """Adds the dataclasses that are opened in this tree, such as that of a trace's result."""
        self._classes.update(_dataclasses_in(tree))

    def converted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """The call with `Fields` in place of those dataclasses, or None if it has none of them."""
        instances = [leaf for leaf in flatten((args, kwargs))[0] if is_dataclass(leaf)]
        for instance in instances:
            if type(instance) not in self._classes:
                self._note_transformed(instance)
        if not any(type(instance) in self._classes for instance in instances):
            return None
        classes, captured, opened = self._classes, self._captured, set()

        def opens(item: Any) -> bool:
            if type(item) not in classes or id(item) in captured:
                return False
            if id(item) in opened:
                raise _RepeatedError
            opened.add(id(item))
            return True

        try:
            return tuple([_as_fields(x, opens) for x in args]), {key: _as_fields(x, opens) for key, x in kwargs.items()}
        except _RepeatedError:
            return None

    def note_captured(self, objects: Iterable[Any], call: Call) -> bool:
        """Keeps the instances among a trace's captured `objects` from being converted in later calls.

        Gives whether `call` may have one of them as `Fields`, in which case the trace saw a copy in its place.
        """
        passed = list(descendants(call))
        kinds, identities = {x.kind for x in passed if type(x) is Fields}, set(map(id, passed))
        new = [x for x in objects if type(x) in kinds and id(x) not in self._captured]
        self._captured.update((id(x), x) for x in new)

        def is_other_array(item: Any) -> bool:
            return isinstance(item, Tensor | np.ndarray) and id(item) not in identities

        return not all(any(map(is_other_array, flatten(fields_of(x))[0])) for x in new)

    def _note_transformed(self, instance: Any) -> None:
        if contains(instance, _is_under_vmap):
            self._classes |= _classes_holding(instance, _is_under_vmap)
        elif contains(instance, _is_being_differentiated):
            first = self._differentiated.setdefault(type(instance), instance)
            if instance is not first:
                self._classes |= _classes_holding(instance, _is_being_differentiated)
