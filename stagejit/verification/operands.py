"""The arrays that a call reads, their names, and the state that must be put back afterwards."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from stagejit.closure.captured.stateful import Stateful
from stagejit.eager.tensor import Tensor
from stagejit.holders import attributes_of, outer_variables
from stagejit.trees import argument_paths, flatten, paths


def reachable(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The leaves of the arguments, then of the function's outer variables, then of the attributes of both."""
    leaves, tree = flatten((tuple(args), kwargs))
    named = list(zip(argument_paths(tree), leaves))
    if inspect.isfunction(function := getattr(fn, "__func__", fn)):
        named += _leaves(outer_variables(function).items())
    named.append(("self", getattr(fn, "__self__", fn)))
    yield from named
    seen: set[int] = set()
    for name, value in named:  # which grows, by the submodules
        if not (isinstance(value, ModuleType | type | Tensor) or id(value) in seen):
            seen.add(id(value))
            members = list(_leaves((f"{name}.{key}", x) for key, x in attributes_of(value).items()))
            yield from members
            named += [member for member in members if isinstance(member[1], Stateful)]


def _leaves(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in variables:
        leaves, tree = flatten(value)
        yield from zip(paths(tree, name), leaves)


def named_operands(
    arguments: Sequence[Any], captured: Sequence[Tensor], known: Sequence[tuple[str, Any]]
) -> dict[str, Tensor | np.ndarray]:
    """Each distinct array once, under the first name that it is `known` by."""
    names = {id(value): name for name, value in reversed(known)}
    operands = {names[id(x)]: x for x in arguments if isinstance(x, Tensor | np.ndarray)}
    passed = set(map(id, arguments))
    for position, tensor in enumerate(captured):
        if id(tensor) not in passed:
            operands[f"captured {names.get(id(tensor), f'tensor {position} of shape {tensor.shape}')}"] = tensor
    return operands


@contextmanager
def isolated(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Cuts each tensor off from its views and its `.grad`, and undoes all that is done to it in the block."""
    before = [(tensor, tensor._var, tensor._sharing, tensor._grad) for tensor in tensors]
    try:
        for tensor, *_ in before:
            tensor._sharing = tensor._grad = None
        yield
    finally:
        for tensor, var, sharing, grad in before:
            tensor._var, tensor._sharing, tensor._grad = var, sharing, grad


@contextmanager
def random_state_kept(values: Iterable[Any]) -> Iterator[None]:
    """Rewinds the global generators, and any among `values`, after the block."""
    with ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(random.setstate, random.getstate())
        for value in values:
            if isinstance(value, np.random.Generator):
                stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
            elif isinstance(value, np.random.RandomState):
                stack.callback(value.set_state, value.get_state(legacy=False))
            elif type(value) is random.Random:
                stack.callback(value.setstate, value.getstate())
        yield
