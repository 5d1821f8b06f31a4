"""Decides when a compiled function takes a dataclass by its fields, and not as one object.

By default a dataclass argument is an object like any other: its trace belongs to that instance, and what it holds is
captured state. That suits a model or a configuration, but a loop that passes a new instance each time would be
retraced forever. So once a function is seen to use a class as a mere container of tensors, instances of that class
are passed as `Fields`, which nests as any named tuple does.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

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
    fields_of,
    flatten,
    flatten_opening,
    is_changed,
    is_dataclass,
    is_dataclass_tree,
)

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Fields(NamedTuple):
    """A dataclass in the form in which the cache and the guards see it."""

    kind: type
    values: dict[str, Any]


def _as_fields(value: Any, classes: Collection[type]) -> Any:
    if type(value) in classes:
        return Fields(type(value), {name: _as_fields(x, classes) for name, x in fields_of(value).items()})
    return value if type(value) is Tensor else _rebuilt(value, lambda item: _as_fields(item, classes))


def _as_dataclasses(value: Any, classes: set[type]) -> Any:
    """The inverse of `_as_fields`. It adds each class that it meets to `classes`."""
    if type(value) is Fields:
        classes.add(value.kind)
        return dataclass_with(value.kind, _as_dataclasses(value.values, classes))
    return _rebuilt(value, lambda item: _as_dataclasses(item, classes))


def _rebuilt(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of a tuple, a list or a dict with its children converted. Any other value is returned as it is."""
    if not isinstance(value, tuple | list | dict) or (parts := children_of(value)) is None:
        return value
    return container(Tree(type(value), parts[0], ()), list(map(convert, parts[1])))


def taking_fields(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function that is being traced, so that it gets dataclasses again where the call has `Fields`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        classes: set[type] = set()
        rebuilt = _as_dataclasses((args, kwargs), classes)
        if not classes:
            return fn(*args, **kwargs)
        returned = fn(*rebuilt[0], **rebuilt[1])
        if is_changed(_as_fields(rebuilt, classes), *flatten((args, kwargs))):
            raise NeedsEagerError("it changes a dataclass, a list or a dict that it was passed")
        return returned

    return call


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
        classes = self._classes
        return tuple([_as_fields(x, classes) for x in args]), {key: _as_fields(x, classes) for key, x in kwargs.items()}

    def _note_transformed(self, instance: Any) -> None:
        if contains(instance, _is_under_vmap):
            self.add_classes(flatten_opening(instance, _is_under_vmap)[1])
        elif contains(instance, _is_being_differentiated):
            first = self._differentiated.setdefault(type(instance), instance)
            if instance is not first:
                self.add_classes(flatten_opening(instance, _is_being_differentiated)[1])
