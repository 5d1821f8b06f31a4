"""Calls a function eagerly, with the conventions of a compiled one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor
from stagejit.trees import flatten, unflatten


def _as_tensors(value: Any, made: dict[int, tuple[np.ndarray, Tensor]]) -> Any:
    leaves, tree = flatten(value)
    for leaf in leaves:
        if isinstance(leaf, np.ndarray) and id(leaf) not in made:
            made[id(leaf)] = leaf, Tensor(leaf)
    if not any(id(leaf) in made for leaf in leaves):
        return value
    return unflatten(tree, (made[id(leaf)][1] if id(leaf) in made else leaf for leaf in leaves))


def call_eagerly(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ndarrays go in as tensors and come out as tensors, and a write to one reaches the caller's array."""
    made: dict[int, tuple[np.ndarray, Tensor]] = {}
    args, kwargs = _as_tensors((args, kwargs), made)
    initial = [(array, tensor, read(tensor).data) for array, tensor in made.values()]
    returned = fn(*args, **kwargs)
    for array, tensor, data in initial:
        if read(tensor).data is not data:
            array[...] = tensor
    return _as_tensors(returned, {})
