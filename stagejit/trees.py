"""Arguments and results that nest in tuples, lists and dicts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple


class Tree(NamedTuple):
    """A container without its leaves. A leaf's place is None."""

    kind: type
    keys: tuple[Any, ...] | None
    children: tuple[Tree | None, ...]


def flatten(value: Any) -> tuple[list[Any], Tree | None]:
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves)


def _flatten(value: Any, leaves: list[Any]) -> Tree | None:
    kind = type(value)
    if kind is list or kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return Tree(kind, None, tuple([_flatten(item, leaves) for item in value]))
    if kind is dict or kind is OrderedDict:
        return Tree(kind, tuple(value), tuple([_flatten(item, leaves) for item in value.values()]))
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
    if tree.keys is not None:
        return tree.kind(zip(tree.keys, items))
    return items if tree.kind is list else tuple.__new__(tree.kind, items)


def paths(tree: Tree | None, prefix: str = "") -> Iterator[str]:
    """How each leaf is reached, as Python would spell it."""
    if tree is None:
        yield prefix
        return
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children):
        yield from paths(child, f"{prefix}[{key!r}]")


def argument_paths(call: Tree | None) -> list[str]:
    """The paths of the leaves of `(args, kwargs)`."""
    assert call is not None
    return [*paths(call.children[0], "args"), *paths(call.children[1], "kwargs")]
