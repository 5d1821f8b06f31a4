"""Nested arguments and results, to and from JSON."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from stagejit.eager.complex_tensor import ComplexTensor
from stagejit.errors import UnsupportedError
from stagejit.saving.fields import require, row, rows, tagged, typed
from stagejit.saving.literals import MOST_DEPTH, read_literal, write_literal
from stagejit.trees import Tree, is_dataclass_tree

_KINDS: dict[str, type] = {"tuple": tuple, "list": list, "dict": dict, "ordered_dict": OrderedDict}
_KINDS["complex"] = ComplexTensor
_TAGS = {kind: tag for tag, kind in _KINDS.items()}

NamedTuples = dict[tuple[str, tuple[str, ...]], type]  # by name and fields


def write_tree(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    if is_dataclass_tree(tree):
        raise UnsupportedError(f"can't save the dataclass {tree.kind.__name__}; return a named tuple instead")
    children = [write_tree(child, leaves) for child in tree.children]
    if tree.keys is not None:
        return [_TAGS[tree.kind], [[write_literal(k, "a dict's key"), child] for k, child in zip(tree.keys, children)]]
    if tree.kind in _TAGS:
        return [_TAGS[tree.kind], children]
    name, fields = name_and_fields(tree.kind)
    return ["named_tuple", [name, [list(pair) for pair in zip(fields, children)]]]


def name_and_fields(kind: Any) -> tuple[str, tuple[str, ...]]:
    return kind.__name__, tuple(kind._fields)


def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    """Makes the class by hand, because `collections.namedtuple` would evaluate source that holds the file's names."""
    require(all(x.isidentifier() and not x.startswith("__") for x in fields), "a named tuple has a bad field name")
    members = {field: property(itemgetter(position)) for position, field in enumerate(fields)}
    return type(name, (tuple,), {**members, "_fields": fields, "__slots__": ()})


def read_tree(value: Any, on_leaf: Callable[[Any], None], classes: NamedTuples, depth: int = 0) -> Tree | None:
    require(depth <= MOST_DEPTH, f"arguments or results nest over {MOST_DEPTH} deep")
    keys = None
    match value:
        case ["tuple" | "list" as tag, children]:
            kind = _KINDS[tag]
        case ["complex", parts]:
            children = row(parts, 2)
            require(all(tagged(x)[0] in ("array", "operand", "output") for x in children), "a part is not an array")
            kind = ComplexTensor
        case ["dict" | "ordered_dict" as tag, pairs]:
            kind, children = _KINDS[tag], [child for _, child in rows(pairs, 2)]
            keys = tuple(read_literal(key) for key, _ in pairs)
            require(len(set(keys)) == len(keys), "a dict repeats a key")
        case ["named_tuple", content]:
            name, pairs = row(content, 2)
            key = typed(name, str), tuple(typed(field, str) for field, _ in rows(pairs, 2))
            kind, children = classes.setdefault(key, _named_tuple(*key)), [child for _, child in pairs]
        case _:
            on_leaf(value)
            return None
    return Tree(kind, keys, tuple(read_tree(child, on_leaf, classes, depth + 1) for child in typed(children, list)))


def with_classes(tree: Tree | None, classes: NamedTuples) -> Tree | None:
    """`tree`, with the file's named tuples in place of the caller's."""
    if tree is None:
        return None
    kind = tree.kind if tree.kind in _TAGS else classes.get(name_and_fields(tree.kind), tree.kind)
    return Tree(kind, tree.keys, tuple(with_classes(child, classes) for child in tree.children))
