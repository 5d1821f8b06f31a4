"""A CuPy or JAX array, or a complex ndarray, that is passed to a compiled function goes in as a tensor."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.devices import library_of
from stagejit.eager.complex_tensor import data_of, datas_of
from stagejit.eager.tensor import Tensor
from stagejit.trees import flatten, unflatten

Call = tuple[tuple[Any, ...], dict[str, Any]]


def _needs_tensor(leaf: Any) -> bool:
    return leaf.dtype.kind == "c" if isinstance(leaf, np.ndarray) else bool(library_of(leaf))


def has_device_arrays(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(_needs_tensor, flatten((args, kwargs))[0]))


def as_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return _converted(args, kwargs)[0] if has_device_arrays(args, kwargs) else (args, kwargs)


def _converted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[tuple[Any, Tensor]]]:
    """The call with tensors, and each array with the tensor that replaces it."""
    leaves, tree = flatten((args, kwargs))
    made = {id(x): (x, Tensor(x)) for x in leaves if _needs_tensor(x)}
    return unflatten(tree, (made[id(x)][1] if id(x) in made else x for x in leaves)), list(made.values())


def call_with_tensors(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As with an ndarray, a write reaches the caller's array."""
    call, made = _converted(args, kwargs)
    before = [datas_of(tensor) for _, tensor in made]
    returned = fn(*call[0], **call[1])
    for (array, tensor), datas in zip(made, before):
        if any(map(operator.is_not, datas_of(tensor), datas)):
            array[...] = data_of(tensor)
    return returned
