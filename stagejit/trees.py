"""Takes nested arguments and results apart into their leaves, and puts them together again.

Tuples, named tuples, lists and dicts always nest. A dataclass is a leaf unless the caller asks to open it, because
it may be an object whose identity or mutation matters, such as a model or a configuration.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

from stagejit.holders import attributes_of, has_native_state, own_dict, slots_of


class Tree(NamedTuple):
    """The structure of a container, without its leaves. A child that is None marks the place of a leaf."""

    kind: type
    keys: tuple[Any, ...] | None  # a dict's keys or a dataclass's field names, and None for a sequence
    children: tuple[Tree | None, ...]


class Carried:
    """The `kind` of a tree that has no leaves, and stands for a value that is handed on unchanged.

    The tree's only key is that value.
    """


class Pair:
    """The base of a complex tensor, which nests as a container of its real and imaginary parts.

    So the code that takes arguments and results apart sees only real leaves.
    """

    __slots__ = ()

    _parts: tuple[Any, Any]

    @classmethod
    def of(cls, real: Any, imag: Any) -> Any:
        """The complex value with these parts."""
        raise NotImplementedError


def flatten(value: Any) -> tuple[list[Any], Tree | None]:
    """The leaves in order, and the structure. Every dataclass is a leaf."""
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves)


def _flatten(value: Any, leaves: list[Any]) -> Tree | None:
    kind = type(value)
    if kind is list or kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return Tree(kind, None, tuple([_flatten(item, leaves) for item in value]))
    if kind is dict or kind is OrderedDict:
        return Tree(kind, tuple(value), tuple([_flatten(item, leaves) for item in value.values()]))
    if issubclass(kind, Pair):
        leaves += value._parts
        return Tree(kind, None, (None, None))
    leaves.append(value)
    return None


def is_changed(value: Any, leaves: list[Any], tree: Tree | None) -> bool:
    """Whether `value` no longer flattens to these very leaves."""
    now, now_tree = flatten(value)
    return now_tree != tree or any(x is not y for x, y in zip(now, leaves))


def unflatten(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    return container(tree, [unflatten(child, leaves) for child in tree.children])


def container(tree: Tree, items: list[Any]) -> Any:
    """The outermost container of `tree`, with `items` as its children."""
    kind, keys, _ = tree
    if keys is None:
        if issubclass(kind, Pair):
            return kind.of(*items)
        return items if kind is list else tuple.__new__(cast(Any, kind), items)
    if kind is dict or kind is OrderedDict:
        return kind(zip(keys, items))
    return keys[0] if kind is Carried else dataclass_with(kind, dict(zip(keys, items)))


def paths(tree: Tree | None, prefix: str = "") -> Iterator[str]:
    """How each leaf is reached, as Python would spell it."""
    if tree is None:
        yield prefix
        return
    for child, path in zip(tree.children, child_paths(tree, prefix)):
        yield from paths(child, path)


def leaf_count(tree: Tree | None) -> int:
    return 1 if tree is None else sum(map(leaf_count, tree.children))


def child_paths(tree: Tree, prefix: str) -> list[str]:
    if issubclass(tree.kind, Pair):
        return [f"{prefix}.real", f"{prefix}.imag"]
    keys = tree.keys or range(len(tree.children))
    return [f"{prefix}.{key}" for key in keys] if is_dataclass_tree(tree) else [f"{prefix}[{key!r}]" for key in keys]


def argument_paths(call: Tree | None) -> list[str]:
    """The paths of the leaves of `(args, kwargs)`."""
    assert call is not None
    return [*paths(call.children[0], "args"), *paths(call.children[1], "kwargs")]


# Dataclasses


def is_dataclass(value: Any) -> bool:
    """Whether it is an instance of a dataclass that can be rebuilt from its attributes, unlike a subclass of dict."""
    kind: Any = type(value)
    return _dataclass_slots(kind) is not None


@lru_cache(maxsize=512)  # every call of a transform asks this about each of its leaves
def _dataclass_slots(kind: type) -> dict[str, Any] | None:
    """The slots of a dataclass, by name. Gives None for any other class."""
    return slots_of(kind) if hasattr(kind, "__dataclass_fields__") and not has_native_state(kind) else None


def is_dataclass_tree(tree: Tree) -> bool:
    return tree.keys is not None and _dataclass_slots(tree.kind) is not None


def fields_of(instance: Any) -> dict[str, Any]:
    """The declared fields that are set, in order, and then any other attributes, as `__post_init__` may add.

    The stored result of a `cached_property` is left out. It was computed from the old fields, so a rebuilt instance
    has to compute its own.
    """
    kind, attributes = type(instance), attributes_of(instance)
    fields = {name: attributes.pop(name) for name in kind.__dataclass_fields__ if name in attributes}
    for name, value in attributes.items():
        if not isinstance(getattr(kind, name, None), cached_property):
            fields[name] = value
    return fields


def dataclass_with(kind: type, fields: dict[str, Any]) -> Any:
    """An instance with these fields, made without calling `__init__` or `__post_init__`.

    Those may check or convert their arguments, which would be wrong for a gradient or a batch.
    """
    instance: Any = object.__new__(kind)
    slots, namespace = _dataclass_slots(kind) or {}, own_dict(instance)
    for name, value in fields.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            namespace[name] = value
    return instance


def descendants(value: Any) -> Iterator[Any]:
    """`value` and all that nests in it, dataclasses included, once each. The dataclasses may form a cycle."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if not issubclass(type(item), Pair):  # its two parts stand for it
            yield item
        if parts := children_of(item):
            pending += parts[1]


def contains(value: Any, test: Callable[[Any], bool]) -> bool:
    """Whether a leaf of `value`, or of any dataclass in it, passes the test."""
    return any(map(test, descendants(value)))


def is_in_cycle(instance: Any) -> bool:
    """Whether a dataclass can be reached from its own fields. No tree could describe it, so it is always a leaf."""
    nested = [x for x in flatten(fields_of(instance))[0] if is_dataclass(x)]
    return bool(nested) and contains(nested, lambda item: item is instance)


def children_of(value: Any) -> tuple[tuple[Any, ...] | None, list[Any]] | None:
    """The keys and the children of a container or a dataclass. Gives None for any other value."""
    kind = type(value)
    if kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return None, list(value)
    if issubclass(kind, Pair):
        return None, list(value._parts)
    if kind is not dict and kind is not OrderedDict:
        if not is_dataclass(value):
            return None
        value = fields_of(value)
    return tuple(value), list(value.values())


def flatten_opening(value: Any, test: Callable[[Any], bool], passed: Any = ()) -> tuple[list[Any], Tree | None]:
    """Like `flatten`, but opens each dataclass that contains a leaf which passes the test.

    passed: the caller's own arguments. A dataclass among them stays a leaf, so that it keeps its identity.
    """
    leaves, tree = flatten(value)
    if not any(map(is_dataclass, leaves)):  # the common case, which `flatten` handles faster
        return leaves, tree
    leaves = []

    def stays_closed(instance: Any) -> bool:
        return any(instance is x for x in flatten(passed)[0]) or not contains(instance, test) or is_in_cycle(instance)

    def walk(item: Any) -> Tree | None:
        if (parts := children_of(item)) is None or (is_dataclass(item) and stays_closed(item)):
            leaves.append(item)
            return None
        return Tree(type(item), parts[0], tuple(map(walk, parts[1])))

    return leaves, walk(value)
