"""The conventions that all transforms share: which leaves are numeric, and when results are ndarrays."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import numpy as np

from stagejit.devices import library_of
from stagejit.eager.handle import read, read_in_mode
from stagejit.eager.tape import Var
from stagejit.eager.tensor import Tensor
from stagejit.func.nesting import flatten_data
from stagejit.trees import contains, flatten, is_dataclass, unflatten


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.number | np.bool_ | float | int | complex) or bool(
        library_of(leaf)
    )


def as_var(leaf: Any) -> Var:
    return read_in_mode(leaf) if isinstance(leaf, Tensor) else read(Tensor(leaf))


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor)


def is_none_of(given: Any) -> Callable[[Any], bool]:
    """Tests that a value isn't one of the caller's own leaves. A dataclass that is passed through stays itself."""
    return lambda value: not any(value is leaf for leaf in flatten(given)[0])


def delivered(result: Any, given: Any, opened: Any = None, closed: Any = None) -> Any:
    """`result` with ndarrays in place of tensors, if the caller passed no tensor and no gradient is lost by that.

    given: all of the caller's arguments.
    opened: those that were differentiated or mapped over. A tensor in any other dataclass doesn't count as passed.
    closed: the dataclasses in `result` that the transform left as they were. Like arguments, they aren't copied.
    """
    passed = flatten(given)[0]
    if any(map(is_tensor, passed)) or (any(map(is_dataclass, passed)) and contains(opened, is_tensor)):
        return result
    leaves, tree = flatten_data(result, is_tensor, is_none_of((given, closed)))
    found = {at: read(leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    if any(edge or not (isinstance(data, np.ndarray) or library_of(data)) for data, edge in found.values()):
        return result
    for at, (data, _) in found.items():
        leaves[at] = library.copy(data) if (library := library_of(data)) else data.copy()
    return unflatten(tree, iter(leaves))


def transform_of(fn: Callable[..., Any], name: str, compute: Callable[..., tuple[Any, Any, Any]]) -> Callable[..., Any]:
    """The function that a transform of `fn` returns. `compute` gives `delivered` its `result`, `opened` and `closed`.

    It wraps `fn`, so that `sj.compile` finds the state that `fn` captures through `__wrapped__`.
    """
    if not callable(fn):
        raise TypeError(f"{name} takes a function, not {type(fn).__name__}")

    def transformed(*args: Any, **kwargs: Any) -> Any:
        result, opened, closed = compute(*args, **kwargs)
        return delivered(result, (args, kwargs), opened, closed)

    return update_wrapper(transformed, fn, updated=())
