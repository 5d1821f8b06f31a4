"""What the transforms accept, and what they give back."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import numpy as np

from stagejit.devices import library_of
from stagejit.eager.handle import read, read_in_mode
from stagejit.eager.tape import Var
from stagejit.eager.tensor import Tensor
from stagejit.trees import Tree, flatten, unflatten


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.number | np.bool_ | float | int) or bool(library_of(leaf))


def as_var(leaf: Any) -> Var:
    return read_in_mode(leaf) if isinstance(leaf, Tensor) else read(Tensor(leaf))


def leaves_like(tree: Tree | None, value: Any, name: str, repeats: bool = False) -> list[Any]:
    """The part of `value` for each leaf of `tree`. With `repeats`, one part may stand for a whole container."""
    if tree is None:
        return [value]
    if repeats and not isinstance(value, tuple | list | dict):
        parts = [value] * len(tree.children)
    elif tree.keys is not None:
        if not isinstance(value, dict) or set(value) != set(tree.keys):
            raise ValueError(f"{name} must be a dict with the keys {list(tree.keys)}")
        parts = [value[key] for key in tree.keys]
    else:
        if not isinstance(value, tuple | list) or len(value) != len(tree.children):
            raise ValueError(f"{name} must be a tuple or a list of {len(tree.children)} items")
        parts = list(value)
    places = zip(tree.keys or range(len(parts)), tree.children, parts)
    return [leaf for key, child, part in places for leaf in leaves_like(child, part, f"{name}[{key!r}]", repeats)]


def delivered(result: Any, given: Any) -> Any:
    """`result` as plain arrays, if `given` held no tensor and nothing is lost by that."""
    if any(isinstance(leaf, Tensor) for leaf in flatten(given)[0]):
        return result
    leaves, tree = flatten(result)
    found = {at: read(leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    if any(edge or not (isinstance(data, np.ndarray) or library_of(data)) for data, edge in found.values()):
        return result
    for at, (data, _) in found.items():
        leaves[at] = library.copy(data) if (library := library_of(data)) else data.copy()
    return unflatten(tree, iter(leaves))


def transform_of(fn: Callable[..., Any], name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    """`compute`, with these conventions. `sj.compile` finds the state that `fn` captures through `__wrapped__`."""
    if not callable(fn):
        raise TypeError(f"{name} takes a function, not {type(fn).__name__}")

    def transformed(*args: Any, **kwargs: Any) -> Any:
        return delivered(compute(*args, **kwargs), (args, kwargs))

    return update_wrapper(transformed, fn, updated=())
