"""Calls a function eagerly, with the conventions of a compiled one."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.eager.complex_tensor import datas_of
from stagejit.eager.tensor import Tensor
from stagejit.trees import flatten, is_changed, unflatten


def _as_tensors(value: Any, made: dict[int, tuple[np.ndarray, Tensor]]) -> Any:
    leaves, tree = flatten(value)
    for leaf in leaves:
        if isinstance(leaf, np.ndarray) and id(leaf) not in made:
            made[id(leaf)] = leaf, Tensor(leaf)
    if not any(id(leaf) in made for leaf in leaves):
        return value
    return unflatten(tree, (made[id(leaf)][1] if id(leaf) in made else leaf for leaf in leaves))


def _copy_changes(copy: Any, original: Any, arrays: dict[int, np.ndarray]) -> Any:
    """The function was given copies of the caller's lists and dicts. This makes its changes to the originals too."""
    if type(copy) is not type(original) or not isinstance(copy, list | tuple | dict):
        return arrays.get(id(copy), copy)
    old = dict(original.items() if isinstance(original, dict) else enumerate(original))
    new = {
        key: _copy_changes(x, old.get(key), arrays)
        for key, x in (copy.items() if isinstance(copy, dict) else enumerate(copy))
    }
    if isinstance(original, tuple):
        return original if list(map(id, new.values())) == list(map(id, original)) else copy
    original.clear()
    original.update(new) if isinstance(original, dict) else original.extend(new.values())
    return original


def call_eagerly(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each ndarray among the arguments and the results becomes a tensor, and a write reaches the caller's array."""
    made: dict[int, tuple[np.ndarray, Tensor]] = {}
    given = (args, kwargs)
    args, kwargs = call = _as_tensors(given, made)
    before = flatten(call)
    initial = [(array, tensor, datas_of(tensor)) for array, tensor in made.values()]
    returned = fn(*args, **kwargs)
    if call is not given and is_changed(call, *before):
        _copy_changes(call, given, {id(tensor): array for array, tensor in made.values()})
    for array, tensor, datas in initial:
        if any(map(operator.is_not, datas_of(tensor), datas)):
            array[...] = tensor
    return _as_tensors(returned, {})
