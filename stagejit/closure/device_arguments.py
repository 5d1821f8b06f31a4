"""A CuPy or JAX array that is passed to a compiled function goes in as a tensor."""

from collections.abc import Callable
from typing import Any

from stagejit.devices import library_of
from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor
from stagejit.trees import flatten, unflatten

Call = tuple[tuple[Any, ...], dict[str, Any]]


def has_device_arrays(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(library_of, flatten((args, kwargs))[0]))


def as_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if not has_device_arrays(args, kwargs):
        return args, kwargs
    leaves, tree = flatten((args, kwargs))
    tensors = {id(x): Tensor(x) for x in leaves if library_of(x)}
    return unflatten(tree, (tensors.get(id(x), x) for x in leaves))


def call_with_tensors(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As with an ndarray, a write reaches the caller's array."""
    call = as_tensors(args, kwargs)
    made = [(x, y, read(y).data) for x, y in zip(flatten((args, kwargs))[0], flatten(call)[0]) if x is not y]
    returned = fn(*call[0], **call[1])
    for array, tensor, data in made:
        if read(tensor).data is not data:
            array[...] = read(tensor).data
    return returned
