"""How the transforms see nested values, dataclasses included, and the public `tree_map` and `tree_leaves`.

A dataclass usually mixes data (arrays and floats) with settings (names, counts, functions). Only the data become
leaves. The settings belong to the structure, so a gradient or a mapped copy has the same ones as the original.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.closure.captured.watching import note_all_attributes_read
from stagejit.devices import library_of
from stagejit.eager.complex_tensor import ComplexTensor, is_complex, parts_of
from stagejit.eager.tensor import Tensor
from stagejit.trees import (
    Carried,
    Tree,
    child_paths,
    children_of,
    contains,
    fields_of,
    flatten,
    is_dataclass,
    is_dataclass_tree,
    is_in_cycle,
    leaf_count,
    paths,
    unflatten,
)

Test = Callable[[Any], bool]


def is_array(leaf: Any) -> bool:
    """A tensor, or an array of numbers from NumPy or another library."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, Tensor) or bool(library_of(leaf))


def is_array_or_float(leaf: Any) -> bool:
    return isinstance(leaf, float | complex | np.inexact) or is_array(leaf)


def _is_marked_static(kind: Any, name: str) -> bool:
    """Whether the field was declared with `field(metadata={"static": True})`, which JAX also honours."""
    field = kind.__dataclass_fields__.get(name)
    return field is not None and bool(field.metadata.get("static"))


def flatten_data(
    value: Any,
    is_data: Test = is_array_or_float,
    may_open: Test | None = None,
    is_leaf: Test | None = None,
    opens_complex: bool = True,
) -> tuple[list[Any], Tree | None]:
    """Like `flatten`, but opens each dataclass that holds data. Its other contents are carried in the tree.

    may_open: is asked about each outermost dataclass. One that it rejects stays a leaf.
    is_leaf: marks further values as leaves, even if they are containers or settings.
    opens_complex: whether a complex tensor, array or number that is data gives two real leaves.
    """
    if is_leaf is None:
        leaves, tree = flatten(value)
        if all(map(_is_plain_leaf, leaves)):  # the common case, which `flatten` handles faster
            return leaves, tree
    return _flatten_data(value, is_data, may_open, is_leaf, opens_complex)


def _is_plain_leaf(leaf: Any) -> bool:
    """Whether it is no dataclass, no complex value and no part of one."""
    return not hasattr(leaf, "_whole") if type(leaf) is Tensor else not (is_dataclass(leaf) or is_complex(leaf))


def _flatten_data(
    value: Any, is_data: Test, may_open: Test | None, is_leaf: Test | None, opens_complex: bool
) -> tuple[list[Any], Tree | None]:
    leaves: list[Any] = []

    def is_wanted(item: Any) -> bool:
        return is_data(item) or (is_leaf is not None and is_leaf(item))

    def is_wanted_inside(item: Any) -> bool:
        if is_dataclass(item):  # a setting now, but the outcome would differ if one of its fields became an array
            note_all_attributes_read(item)
        return is_wanted(item)

    def is_outermost_to_open(instance: Any) -> bool:
        return (may_open is None or may_open(instance)) and contains(instance, is_wanted)

    def walk(item: Any, is_inside: bool) -> Tree | None:
        if is_inside and not contains(item, is_wanted_inside):
            return Tree(Carried, (item,), ())
        if is_complex(item) and opens_complex and (isinstance(item, Tensor) or is_data(item)):
            leaves.extend(parts_of(item))
            return Tree(ComplexTensor, None, (None, None))
        parts = None if is_complex(item) or (is_leaf is not None and is_leaf(item)) else children_of(item)
        if parts is not None and not is_dataclass(item):
            return Tree(type(item), parts[0], tuple([walk(child, is_inside) for child in parts[1]]))
        if parts is None or not (is_inside or is_outermost_to_open(item)) or is_in_cycle(item):
            leaves.append(item)
            return None
        note_all_attributes_read(item)
        children = [
            Tree(Carried, (child,), ()) if _is_marked_static(type(item), name) else walk(child, True)
            for name, child in zip(parts[0] or (), parts[1])
        ]
        return Tree(type(item), parts[0], tuple(children))

    return leaves, walk(value, False)


def _is_carried(tree: Tree | None) -> bool:
    return tree is not None and tree.kind is Carried


def _matching_fields(tree: Tree, value: Any, name: str) -> list[Any]:
    """A dict may stand for the dataclass, whose constructor might reject axes or labels. Settings may be left out."""
    if type(value) is tree.kind:
        note_all_attributes_read(value)
        value = fields_of(value)
    elif not isinstance(value, dict):
        raise ValueError(f"{name} must be a {tree.kind.__name__} or a dict of its fields, not {_described(value)}")
    keys = tree.keys or ()
    needed = [key for key, child in zip(keys, tree.children) if not _is_carried(child)]
    if not set(needed) <= set(value) <= set(keys):
        raise ValueError(f"{name} must have the fields {needed} of {tree.kind.__name__}, but has {list(value)}")
    return [value.get(key) for key in keys]


def _matching_children(tree: Tree, value: Any, name: str) -> list[Any]:
    if is_dataclass_tree(tree):
        return _matching_fields(tree, value, name)
    if tree.kind is ComplexTensor:
        if not (is_array_or_float(value) or isinstance(value, int)):
            raise ValueError(f"{name} stands for a complex array, and so can't be {_described(value)}")
        if is_complex(value):
            return list(parts_of(value))
        return [value, np.zeros_like(value) if hasattr(value, "dtype") else 0.0]
    if tree.keys is not None:
        if not isinstance(value, dict) or set(value) != set(tree.keys):
            raise ValueError(f"{name} must be a dict with the keys {list(tree.keys)}, not {_described(value)}")
        return [value[key] for key in tree.keys]
    if not isinstance(value, tuple | list) or len(value) != len(tree.children):
        raise ValueError(f"{name} must be a tuple or a list of {len(tree.children)} items, not {_described(value)}")
    return list(value)


def _described(value: Any) -> str:
    if isinstance(value, dict):
        return (
            f"one with the keys {list(value)}" if type(value) is dict else f"a {type(value).__name__} of {list(value)}"
        )
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def leaves_like(tree: Tree | None, value: Any, name: str, repeats: bool = False, strict: bool = False) -> list[Any]:
    """The part of `value` that corresponds to each leaf of `tree`. `name` is what an error calls `value`.

    repeats: lets one item, such as an axis, stand for a whole container.
    strict: requires the same container types, and rejects data in the place of a dataclass's setting.
    """
    if tree is None:
        return [value]
    if tree.kind is Carried:
        return []
    if repeats and not (isinstance(value, tuple | list | dict) or is_dataclass(value)):
        return [value] * leaf_count(tree)
    places = list(zip(tree.children, _matching_children(tree, value, name), child_paths(tree, name)))
    if strict:
        _check_same_structure(tree, value, name, places)
    return [leaf for child, part, path in places for leaf in leaves_like(child, part, path, repeats, strict)]


def _check_same_structure(tree: Tree, value: Any, name: str, places: list[tuple[Tree | None, Any, str]]) -> None:
    if tree.kind is ComplexTensor:
        if is_array(value) and not is_complex(value):  # a Python number has no dtype to keep
            raise ValueError(f"{name} went from complex to real; convert it with astype")
    elif type(value) is not tree.kind:
        raise ValueError(f"{name} is a {type(value).__name__}, but the first tree has a {tree.kind.__name__} there")
    for child, part, path in places:
        if child is not None and child.kind is Carried and child.keys:
            (setting,) = child.keys
            if contains(part, is_array) and not contains(setting, is_array_or_float):
                raise ValueError(f"{path} holds an array, but the first tree has the setting {setting!r} there")


def _is_empty(leaf: Any, is_leaf: Test | None) -> bool:
    return leaf is None and not (is_leaf is not None and is_leaf(None))


def tree_map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: Test | None = None) -> Any:
    """A copy of `tree` in which each leaf is replaced by `f(leaf, *the matching parts of rest)`.

    Tuples, named tuples, lists, dicts and dataclasses nest, and None is an empty container. In a dataclass, only
    arrays and floats are leaves, and its other fields are copied from `tree`.

    rest: trees with the structure of `tree`. Each may nest deeper where `tree` has a leaf. Dicts match by key.
    is_leaf: says which further values `f` takes whole, such as a kind of container, None, or a dataclass's integers.
    """
    leaves, structure = flatten_data(tree, is_leaf=is_leaf, opens_complex=False)
    others = [leaves_like(structure, each, f"rest[{at}]", strict=True) for at, each in enumerate(rest)]
    empty = [at for at, leaf in enumerate(leaves) if _is_empty(leaf, is_leaf)]
    for position, parts in enumerate(others):
        for at in empty:
            if parts[at] is not None:
                path = list(paths(structure, f"rest[{position}]"))[at]
                raise ValueError(f"{path} is {_described(parts[at])}, but the first tree has None there")
    results = [None if _is_empty(parts[0], is_leaf) else f(*parts) for parts in zip(leaves, *others)]
    return unflatten(structure, iter(results))


def tree_leaves(tree: Any, is_leaf: Test | None = None) -> list[Any]:
    """The leaves that `tree_map` would visit, in the same order. A dict's come in the order of its keys' insertion."""
    leaves, _ = flatten_data(tree, is_leaf=is_leaf, opens_complex=False)
    return [leaf for leaf in leaves if not _is_empty(leaf, is_leaf)]
